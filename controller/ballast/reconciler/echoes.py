"""Knows Ballast's own writes when they come back, since looking at those is in no hurry."""

from msgspec.structs import replace

from ballast.discovery.configmaps import ConfigMap
from ballast.model.decision import Choice
from ballast.model.objects import ClusterSecret, Policy
from ballast.model.state import State

# That look waits this many times as long as a decision takes, so that news can share it.
PATIENCE = 10
LONGEST_SECONDS = 1


class Echoes:
    def __init__(self) -> None:
        self._state: State | None = None
        self._shards: dict[str, int | None] = {}
        self.wait = 0.0

    def expect(self, choice: Choice, took: float) -> None:
        self._state = choice.state
        self._shards = {name: write.shard for write in choice.writes for name in write.secrets}
        self.wait = min(LONGEST_SECONDS, PATIENCE * took)

    def heard(self, record: object, before: object = None) -> bool:
        """Each write counts once."""
        if isinstance(record, Policy) and isinstance(before, Policy):
            return replace(before, status=record.status) == record
        if isinstance(record, ClusterSecret) and record.name in self._shards:
            return self._shards.pop(record.name) == record.shard
        if isinstance(record, ConfigMap) and record.state and self._state:
            expected, self._state = self._state, None
            return expected == record.state
        return False
