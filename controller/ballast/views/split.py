"""A proposed split as text."""

from textwrap import fill

import yaml

from ballast.model.words import some
from ballast.planning.whatif.split import Split
from ballast.views.plan import shards_table
from ballast.views.text import printable, table


def split_text(split: Split) -> str:
    rows = ([a.name, f"{a.apps:,}", a.shard, some(a.namespaces, 4)] for a in split.aliases)
    before, after = split.unsplit.busiest_load, split.split.busiest_load
    verdict = f"The busiest shard would carry {after:,}. Without the split it is {before:,}."
    if after >= before:
        verdict += " On this many shards the split does not help."
    # Without allow_unicode, PyYAML escapes everything that a terminal could act on.
    secrets = yaml.safe_dump_all(split.secrets, explicit_start=True, sort_keys=False)
    caveats = (
        fill(printable(each), 100, initial_indent="- ", subsequent_indent="  ")
        for each in split.caveats
    )
    return "\n\n".join(
        [
            table(["ALIAS", "APPS", "SHARD", "NAMESPACES"], rows, right=["APPS", "SHARD"]),
            shards_table(split.shards, split.oversized_shards),
            verdict,
            f"The alias Secrets, for Argo CD's namespace, without credentials:\n{secrets.rstrip()}",
            "\n".join(["Nothing was changed. Before you do this:", *caveats]),
        ]
    )
