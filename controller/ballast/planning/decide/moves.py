"""A plan's targets as moves and intents, and the room that the shards have for them."""

from collections import Counter
from collections.abc import Mapping

from msgspec import Struct

from ballast.model.cluster_record import Change, Intent
from ballast.model.health import Health
from ballast.model.placement import Reason
from ballast.model.report import Part
from ballast.planning.decide import waits
from ballast.planning.decide.clusters.assess import Assessed, Clusters
from ballast.planning.decide.clusters.load import Loads
from ballast.planning.decide.inputs import Inputs
from ballast.planning.decide.memory.sizes import Memory
from ballast.planning.decide.room import Move, Room
from ballast.planning.decide.shards.health import Shards
from ballast.planning.decide.targets import Targets


class Plan(Struct, frozen=True):
    inputs: Inputs
    shards: Shards
    clusters: Clusters
    loads: Loads
    memory: Memory
    targets: Targets
    # Of the clusters that several shards share.
    parts: Mapping[str, tuple[Part, ...]]

    def move(self, assessed: Assessed) -> Move:
        server = assessed.cluster.server
        urgent = self.targets.reasons[server] in (Reason.PIN, Reason.OUT_OF_MEMORY)
        pressing = urgent or self.shards.frozen or waits.is_stranded(assessed, self.shards)
        to = self.targets.placement.shards[server]
        return Move(
            server,
            assessed.applied,
            to,
            self.loads.by_server[server],
            pressing,
            self.memory.sizes[server],
        )

    def intent(
        self, assessed: Assessed, change: Change, to: int, detail: str = "", syncing: bool = False
    ) -> Intent:
        cluster, source, baseline = assessed.cluster, assessed.applied, assessed.baseline
        reason = self.targets.reasons.get(cluster.server)
        if change is Change.REPAIR and reason is Reason.SHARD_GONE:
            source = next((s.shard for s in cluster.secrets if s.shard is not None), None)
        return Intent(
            change=change,
            at=self.inputs.now,
            to=to,
            source=source,
            reason=None if change in (Change.RECORD, Change.ALIGN) else reason,
            detail=detail,
            leaves_failing_shard=baseline is not None
            and self.shards.each[baseline].record.health is not Health.PASSING,
            reconciled_at=cluster.tally.reconciled_at,
            guessed=assessed.baseline_is_guessed,
            during_sync=syncing,
        )

    def start_of(self, assessed: Assessed) -> int:
        """The shard that a required write names: the baseline, or else the target."""
        if assessed.baseline is not None:
            return assessed.baseline
        return self.targets.placement.shards[assessed.cluster.server]


def room_for(plan: Plan, moves: Mapping[str, Move]) -> Room:
    """A cluster whose patches fail counts as staying, so that it holds up no other."""
    settled, used = Counter[int](), Counter[int | None]()
    for guest in plan.targets.guests:
        used[guest.pin] += guest.memory
    for server, shard in plan.targets.placement.shards.items():
        each = plan.clusters.by_server[server]
        start = shard if each.baseline is None else each.baseline
        if parts := plan.parts.get(server):
            settled.update({part.shard: part.target_load for part in parts})
        elif server not in moves:
            settled[start] += plan.loads.by_server[server]
        used[each.applied if each.moves_when_written else start] += plan.memory.sizes[server]
        if (
            (sent := each.record.intent)
            and sent.paced
            and not (server in moves and sent.to == shard)
        ):
            # A write with no answer may yet land.
            used[sent.to] += plan.memory.sizes[server]
    free = {
        s.shard: s.capacity - used[s.shard] for s in plan.memory.slots if s.capacity is not None
    }
    return Room(settled, moves.values(), plan.targets.placement.bound, free)
