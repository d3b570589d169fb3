"""Which of the policy's `discovery.clusters` entries speak of a cluster."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from ballast.model.policy import ClusterEntry
from ballast.model.snapshot import Cluster

Label = tuple[str, str]


def names_of(cluster: Cluster) -> set[str]:
    """What an entry may call it."""
    return {cluster.name, *(secret.name for secret in cluster.secrets)}


class Entries:
    """An index, so that a cluster is not held against each of a thousand entries."""

    def __init__(self, entries: Sequence[ClusterEntry]) -> None:
        self._entries = entries
        self._by_name: dict[str, list[int]] = defaultdict(list)
        # Each selector is filed under its rarest label, and the empty one under None.
        self._by_label: dict[Label | None, list[int]] = defaultdict(list)
        uses = Counter(label for each in entries for label in (each.match_labels or {}).items())
        for position, entry in enumerate(entries):
            if entry.name is not None:
                self._by_name[entry.name].append(position)
            else:
                labels = (entry.match_labels or {}).items()
                self._by_label[min(labels, key=uses.__getitem__, default=None)].append(position)

    def selecting(self, cluster: Cluster) -> Iterator[tuple[int, ClusterEntry]]:
        """Each with its position, in the policy's order."""
        if not self._entries:
            return
        found = {at for name in names_of(cluster) for at in self._by_name.get(name, ())}
        for labels in (secret.labels.items() for secret in cluster.secrets):
            for label in (None, *labels):
                for at in self._by_label.get(label, ()):
                    if (self._entries[at].match_labels or {}).items() <= labels:
                        found.add(at)
        yield from ((at, self._entries[at]) for at in sorted(found))
