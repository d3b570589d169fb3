"""Each pod's memory now and after the plan, and what does not fit."""

from collections.abc import Iterator, Mapping
from itertools import chain

from msgspec import Struct
from msgspec.structs import replace

from ballast.model.findings import NOTHING, Findings, cluster_problem, merged, problem
from ballast.model.memory import Outlook, ShardMemory, basis, mostly_measured
from ballast.model.objects import Ref
from ballast.model.placement import Priority
from ballast.model.problems import Cause
from ballast.planning.decide.clusters.assess import Clusters
from ballast.planning.decide.inputs import Inputs
from ballast.planning.decide.memory.sizes import Memory
from ballast.planning.decide.shards.health import Shards
from ballast.planning.decide.targets import Targets
from ballast.planning.headroom import Losses, outlook, shard_memories, worsening
from ballast.planning.placement.capacity import past_capacity


class Prospects(Struct, frozen=True):
    # None and empty where the policy turns memory off.
    outlook: Outlook | None
    by_shard: Mapping[int, ShardMemory]
    # For the report alone: it comes after the writes, and sets no deadline.
    findings: Findings


def _explain_shortage(
    shards: Shards, clusters: Clusters, memory: Memory, targets: Targets, prospects: Prospects
) -> Iterator[Findings]:
    assert prospects.outlook
    remedy = prospects.outlook.remedy
    for server, lack in sorted(targets.stranded.items()):
        each, size = clusters.by_server[server], memory.sizes[server]
        message = (
            f"{each.cluster.name} stays on shard {each.applied}, since no pod that it may go to "
            f"has room for its {size:,} MiB ({basis(server in memory.measured)}): {lack:,} MiB "
            f"are missing for it, and {prospects.outlook.missing_mib:,} in all. {remedy}"
        )
        yield cluster_problem(Cause.NO_ROOM, each.cluster, message)
    used = {n: row.target_mib - prospects.outlook.base_mib for n, row in prospects.by_shard.items()}
    for number, excess in past_capacity(memory.slots, used).items():
        row, killed = prospects.by_shard[number], shards.each[number].killed
        message = (
            f"it keeps {row.target_mib:,} MiB ({basis(row.measured)}) against a capacity of "
            f"{row.capacity_mib:,}, and nothing more can leave it: {excess:,} MiB are missing. "
            f"{remedy}"
        )
        if killed or not memory.measuring:
            about, advice = Ref("Shard", str(number)), not (row.measured or killed)
            yield problem(Cause.OVER_CAPACITY, about, message, advice)


def _warn_of_estimate(inputs: Inputs, memory: Memory, rows: Mapping[int, ShardMemory]) -> Findings:
    worse = worsening(rows.values())
    if memory.priority is not Priority.LOAD_ALONE or memory.measuring or not worse:
        return NOTHING
    message = (
        f"by an estimate, {worse}. To have memory balanced too, let Ballast reach the pods' "
        "metrics, or give them a memory limit."
    )
    return problem(Cause.MEMORY_WORSENS, inputs.policy, message, advice=True)


def look_ahead(
    inputs: Inputs,
    shards: Shards,
    clusters: Clusters,
    memory: Memory,
    targets: Targets,
    memo: Losses,
) -> Prospects:
    if (pods := memory.pods) is None:
        return Prospects(None, {}, NOTHING)
    placed = targets.placement.shards
    held = (
        (each.applied, placed.get(server), memory.sizes[server], server in memory.measured)
        for server, each in clusters.by_server.items()
    )
    guests = ((i.pin, i.pin, i.memory, pods.measured) for i in targets.guests)
    rows = shard_memories(
        chain(held, guests), range(len(memory.slots)), targets.placement.memory, pods
    )
    rows |= {number: replace(rows[number], measured=False) for number in memory.silent}
    # The plan keeps to the last measurement when pods fall silent, but the figures are estimates.
    heard = mostly_measured((row.mib - pods.base, row.measured) for row in rows.values())
    pods = replace(pods, measured=pods.measured and heard)
    summed = outlook(targets.items, memory.slots, targets.shards, targets.stranded, pods, memo)
    prospects = Prospects(summed, rows, NOTHING)
    shortage = _explain_shortage(shards, clusters, memory, targets, prospects)
    optional = any(reason.rebalances for reason in targets.reasons.values())
    warning = _warn_of_estimate(inputs, memory, rows) if optional else NOTHING
    return replace(prospects, findings=merged([*shortage, warning]))
