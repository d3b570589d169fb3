"""Clusters whose Secrets have gone. They may only be being replaced."""

from collections.abc import Set

from ballast.model.cluster_record import ClusterRecord
from ballast.model.snapshot import Cluster
from ballast.planning.decide.clusters.facts import FleetFacts
from ballast.planning.decide.inputs import Inputs

# A Secret that is deleted and made again within this time gets its old shard back.
DEPARTED_SECONDS = 24 * 3600
MAX_DEPARTED = 1000


def welcome_back(cluster: Cluster, record: ClusterRecord, fleet: FleetFacts) -> ClusterRecord:
    """A Secret that is made again gets its old shard only if that shard takes work."""
    if record.gone_at is None:
        return record
    usable = [number for number, shard in enumerate(fleet.shards) if shard.usable]
    blank = all(secret.shard_text is None for secret in cluster.secrets)
    if blank and record.shard not in usable:
        return record.returned().starting_over(arriving=fleet.spec.writes)
    return record.returned()


def departed_records(inputs: Inputs, absent: Set[str]) -> dict[str, ClusterRecord]:
    """Those that are worth keeping, the latest first."""
    known = inputs.previous.clusters
    departed = [
        (record.gone_at or 0, server, record)
        for server in absent
        if (record := known[server].departed(inputs.now)).intent or record.last_shard is not None
    ]
    return {
        server: record
        for gone_at, server, record in sorted(departed, reverse=True)[:MAX_DEPARTED]
        if inputs.now < gone_at + DEPARTED_SECONDS
    }


def last_departure(inputs: Inputs, absent: Set[str]) -> float:
    """Rebalancing settles after it, so that a Secret that is away for a moment sets off none."""
    known, before = inputs.previous.clusters, inputs.previous.departure_at
    left = any(known[server].gone_at is None for server in absent)
    # A steady trickle of departures must leave time for moves.
    rested = inputs.now >= before + 2 * inputs.spec.moves.settle_seconds
    return inputs.now if left and rested else before
