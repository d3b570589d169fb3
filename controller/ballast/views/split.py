"""A proposed split as text."""

from textwrap import fill, indent

import msgspec
import yaml

from ballast.model.words import some
from ballast.planning.whatif.sharing import SIDECAR_MIB, Proposal
from ballast.planning.whatif.split import Split
from ballast.views.memory import memory_table
from ballast.views.overview import bulleted
from ballast.views.plan import shards_table
from ballast.views.text import WIDTH, printable, table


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


def _as_yaml(document: object) -> str:
    # By way of JSON, which leaves no aliases.
    plain = msgspec.json.decode(msgspec.json.encode(document))
    return yaml.safe_dump(plain, sort_keys=False, default_flow_style=None, width=WIDTH).rstrip()


def sharing_text(shared: Proposal) -> str:
    before, after = shared.unsplit.busiest_load, shared.split.busiest_load
    gain = f"The busiest shard would carry {after:,}. Without sharing it is {before:,}."
    gain += " On these shards it does not help." if after >= before else ""
    cost = (
        f"Each member caches the whole cluster, which takes up to {shared.cache_mib:,} MiB, and "
        f"every pod gets a sidecar of about {SIDECAR_MIB} MiB. If memory is what you lack, see "
        "--into."
    )
    memory = {row.shard: row.memory for row in shared.shards if row.memory}
    patches = (
        f"{_as_yaml([{'target': each['target']}])}\n  patch: |\n"
        + indent(_as_yaml(each["patch"]), " " * 4)
        for each in shared.kustomize_patches
    )
    parts = [
        "Experimental: this divides CPU and not memory, and rests on an alpha Argo CD annotation.",
        shards_table(shared.shards),
        gain,
        memory_table(memory) if memory else "",
        fill(cost, WIDTH),
        f"1. In Ballast's Helm values:\n{_as_yaml({'policy': {'spec': shared.policy}})}",
        f"2. In argo-helm's values:\n{_as_yaml(shared.helm_values)}",
        "\n".join(["Or in your kustomization:", "patches:", *patches]),
        "\n".join(["Nothing was changed. Before you do this:", *map(bulleted, shared.caveats)]),
    ]
    return "\n\n".join(filter(None, parts))
