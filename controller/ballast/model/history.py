"""What has happened to the fleet, which is the content of the ConfigMap ballast-history.

A decision saves its entries with the state, in the same write that takes note of what they tell.
They are copied here afterwards. Each has a serial number, so a copy that a crash cuts short is
made again, and none is made twice. `ballast release` writes its own entries here directly.
"""

from collections.abc import Iterable, Mapping
from enum import StrEnum

from msgspec import field
from msgspec.structs import force_setattr, replace

from ballast.model.policy import Record

# So many entries always fit in a ConfigMap, since their texts are cut to these lengths.
MAX_ENTRIES = 2000
_LONGEST_NAME, _LONGEST_TEXT = 100, 200


class Happened(StrEnum):
    """The kind of an entry."""

    MOVED = "Moved"
    FAILED_OVER = "FailedOver"
    PLACED = "Placed"
    RESTORED = "Restored"
    # `ballast release` is about to move the cluster, or was cut short before it saw the outcome.
    RELEASING = "Releasing"
    # The new pod works on the cluster. This completes the cluster's last entry, and is not kept.
    CONFIRMED = "Confirmed"
    KILLED = "Killed"
    SHARD_DOWN = "ShardDown"
    SHARD_BACK = "ShardBack"
    RESIZED = "Resized"
    APPROVED = "Approved"
    REVOKED = "Revoked"
    WITHDRAWN = "Withdrawn"


class Entry(Record, frozen=True, omit_defaults=True):
    """One thing that happened, to a cluster or else to a shard, the shard count or a plan."""

    at: float
    kind: str
    cluster: str = ""
    server: str = ""
    applications: int | None = None
    # Shards or, in a resize, shard counts.
    source: int | None = field(default=None, name="from")
    to: int | None = None
    reason: str = ""
    plan: str = ""
    # From when no pod watched the cluster, and when the new one was seen to.
    unwatched_from: float | None = None
    unwatched_until: float | None = None
    serial: int = 0

    def __post_init__(self) -> None:
        force_setattr(self, "cluster", self.cluster[:_LONGEST_NAME])
        force_setattr(self, "server", self.server[-_LONGEST_TEXT:])
        force_setattr(self, "reason", self.reason[:_LONGEST_TEXT])


class History(Record, frozen=True, omit_defaults=True):
    """The latest entries, in the order in which they were noticed."""

    entries: tuple[Entry, ...] = ()
    # The serial number of the last entry that was taken in.
    serial: int = 0

    def plus(self, news: Iterable[Entry]) -> "History":
        """Return the history with those of the entries that it lacks, less any too old to fit."""
        entries, serial = list(self.entries), self.serial
        last = {each.server: position for position, each in enumerate(entries)}
        # A Pod goes on showing its last kill, so a state that has forgotten one tells it again.
        kills = {(each.at, each.source) for each in entries if each.kind == Happened.KILLED}
        for each in (each for each in news if each.serial > self.serial):
            serial = each.serial
            if each.kind == Happened.KILLED and (each.at, each.source) in kills:
                continue
            if each.kind != Happened.CONFIRMED:
                last[each.server] = len(entries)
                entries.append(each)
            elif (at := last.get(each.server)) is not None and not entries[at].unwatched_until:
                entries[at] = replace(entries[at], unwatched_until=each.at)
        return History(tuple(entries[-MAX_ENTRIES:]), serial)

    def with_entry(self, entry: Entry) -> "History":
        """Return the history with this entry of `ballast release` added, unless it is there."""
        news = () if entry in self.entries else (entry,)
        return replace(self, entries=(*self.entries, *news)[-MAX_ENTRIES:])

    def settled(self, released: Mapping[str, bool]) -> "History":
        """Return the history with the outcome of `ballast release` filled in.

        `released` tells, by server, whether the cluster's shard is gone. If so, its Releasing entry
        becomes Moved, and otherwise it is dropped. If the cluster has a later entry, the Releasing
        one stays, since its outcome can no longer be told.
        """
        entries = list(self.entries)
        last = {each.server: each for each in entries}
        for server, moved in released.items():
            entry = last.pop(server[-_LONGEST_TEXT:], None)
            if entry and entry.kind == Happened.RELEASING:
                at = entries.index(entry)
                entries[at : at + 1] = [replace(entry, kind=Happened.MOVED)] if moved else []
        return replace(self, entries=tuple(entries))
