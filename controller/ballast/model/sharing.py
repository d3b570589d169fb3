"""A cluster whose Applications are shared among shards, for the sidecar and the operator."""

import re
from collections.abc import Iterable

from msgspec import Struct

from ballast.model.messages import BadInput, quoted
from ballast.model.names import PREFIX

OWNER = f"{PREFIX}shard"
# Only ever in what a sidecar shows its pod.
MASKED = f"{PREFIX}masked"
# The key of argocd-cmd-params-cm that keeps ApplicationSets from stripping OWNER.
PRESERVED = "applicationsetcontroller.global.preserved.annotations"
# A name may be a URL, or hold "=". A server without a scheme starts after the first "=".
_FLAG = re.compile(r"(.*(?==https?://)|[^=]*)=(.+)@([0-9]{1,3}(?:,[0-9]{1,3})+)")


class Sharing(Struct, frozen=True, order=True):
    server: str
    name: str
    # The first is its home.
    shards: tuple[int, ...]

    def __str__(self) -> str:
        return f"{self.name}={self.server}@{','.join(map(str, self.shards))}"

    @property
    def home(self) -> int:
        return self.shards[0]

    def owner(self, annotation: str | None) -> int:
        return next((shard for shard in self.shards if str(shard) == annotation), self.home)


def parse_sharings(flags: Iterable[str]) -> tuple[Sharing, ...]:
    sharings: list[Sharing] = []
    for number, text in enumerate(flags, 1):
        # The text is not quoted, since a URL can hold a credential.
        if not (found := _FLAG.fullmatch(text.strip())) or (
            "://" in found[1] and "://" not in found[2]
        ):
            raise BadInput(
                f"--split number {number} is not NAME=SERVER@SHARDS with two or more shards, such "
                "as in-cluster=https://kubernetes.default.svc@0,1,2"
            )
        new = Sharing(found[2].rstrip("/"), found[1], tuple(map(int, found[3].split(","))))
        if len(set(new.shards)) < len(new.shards):
            raise BadInput(f"--split number {number} names a shard twice")
        if any(new.server == each.server or new.name == each.name != "" for each in sharings):
            raise BadInput(f"--split names the cluster {quoted(new.name)} or its server twice")
        sharings.append(new)
    return tuple(sorted(sharings))


class Sidecar(Struct, frozen=True):
    """What a pod's spec says of its sidecar."""

    sharings: tuple[Sharing, ...]
    # From --shard.
    shard: str | None = None
    # Why the controller does not get what the sidecar is there for.
    defect: str = ""


class ApplicationMove(Struct, frozen=True, gc=False):
    """One Application's move."""

    # As namespace/name.
    application: str
    # Its annotation as it was seen, and as it is to be. None is home.
    before: str | None
    after: str | None
    # Nothing runs it where it is, so a pending sync or deletion is no reason to wait.
    forced: bool = False
