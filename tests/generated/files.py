"""Each rendered file, after those that it is rendered from."""

from functools import partial

from ballast.views.crd import manifest_text
from tests.generated import chart, dashboard, references, values

FILES = {
    "charts/ballast/Chart.yaml": chart.description,
    "crds/shardpolicies.yaml": manifest_text,
    "charts/ballast/crds/shardpolicies.yaml": manifest_text,
    "charts/ballast/values.schema.json": values.schema_text,
    "charts/ballast/files/dashboard.json": dashboard.text,
    "deploy/crd.yaml": manifest_text,
    "deploy/ballast.yaml": partial(chart.plain_manifests, policy=False),
    "deploy/policy.yaml": partial(chart.plain_manifests, policy=True),
    **{
        f"docs/reference/{page}.md": partial(references.filled, f"docs/reference/{page}.md")
        for page in ("policy", "commands", "values", "metrics")
    },
}
