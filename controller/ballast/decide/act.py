"""Builds the next state from the stages' results. Nothing else does."""

from ballast.decide.applications import ApplicationPlan
from ballast.decide.clusters import Clusters, departed_records
from ballast.decide.handover import Handovers
from ballast.decide.health import Shards
from ballast.decide.inputs import Inputs
from ballast.decide.memory import Memory
from ballast.decide.pacing import Paced
from ballast.decide.resize import ResizeStep
from ballast.decide.sizing import asked_by
from ballast.decide.targets import Targets, targets_to_store
from ballast.decide.topology import Topology
from ballast.decide.watchdog import Claims
from ballast.model.state import State


def next_state(
    inputs: Inputs,
    topology: Topology,
    shards: Shards,
    clusters: Clusters,
    memory: Memory,
    handovers: Handovers,
    claims: Claims,
    targets: Targets,
    application_plan: ApplicationPlan,
    resize: ResizeStep,
    paced: Paced,
) -> State:
    records = {server: each.record for server, each in clusters.by_server.items()}
    for server, footprint in memory.footprints.items():
        records[server] = records[server].sized(footprint)
    for server, handover in handovers.advanced.items():
        records[server] = records[server].handed_over(handover)
    for server, since in claims.misclaimed_since.items():
        records[server] = records[server].misclaimed(since)
    for server, since in paced.syncing_since.items():
        records[server] = records[server].awaiting_sync(since)
    for server, intent in paced.intents.items():
        records[server] = records[server].intending(intent)
    for server, target in targets_to_store(clusters, targets, paced.moved).items():
        records[server] = records[server].bound_for(target)
    return State(
        clusters=records | departed_records(inputs, clusters.absent),
        shards={shard.number: shard.record for shard in shards.each},
        drains=shards.drains.by_command,
        moves=paced.budget.moves,
        next_record_at=paced.budget.next_record_at,
        count=topology.count,
        count_since=topology.count_since,
        departure_at=paced.departure_at,
        discovered=inputs.snapshot.controller is not None,
        pod_counts=topology.pod_counts,
        rollout=topology.rollout.progress,
        rollout_since=topology.rollout.since,
        layout=targets.layout,
        pending_resize=resize.pending,
        resize=resize.resize,
        ceiling=topology.ceiling,
        app_moves=application_plan.spent,
        asked_by=asked_by(inputs),
        memory_costs=memory.costs,
        disproved=clusters.disproved,
    )
