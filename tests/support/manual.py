"""The manifests of docs/guides/gitops.md, as a reader would copy them."""

import re

import yaml

from tests.generated.chart import ROOT


def blocks_of_the_manual():
    """Ballast's values file, and then the Applications."""
    return re.findall(r"```yaml\n(.*?)```", (ROOT / "docs/guides/gitops.md").read_text(), re.S)


def applications_of_the_manual():
    return {
        each["metadata"]["name"]: each for each in yaml.safe_load_all(blocks_of_the_manual()[1])
    }
