"""Clusters whose Applications are shared among shards, for the sidecar and the operator.

Each of a shared cluster's members reconciles a part of its Applications. The operator chooses the
part by annotating them, and a sidecar in each pod hides the others' from its controller.
"""

import re
from collections.abc import Iterable
from contextlib import suppress

from msgspec import Struct

from ballast.model.messages import BadInput, quoted
from ballast.model.names import PREFIX

# The annotation that names the shard which reconciles an Application of a shared cluster.
OWNER = f"{PREFIX}shard"
# The annotation that marks an object which a sidecar has changed for its pod. It is never stored.
MASKED = f"{PREFIX}masked"
# The key of argocd-cmd-params-cm that keeps ApplicationSets from stripping OWNER.
PRESERVED = "applicationsetcontroller.global.preserved.annotations"
# The value of --split: NAME=SERVER@SHARDS. A name may be a URL or hold "=", so the server starts at
# the last "=" before http:// or https://. A server without a scheme starts after the first "=".
_FLAG = re.compile(r"(.*(?==https?://)|[^=]*)=(.+)@([0-9]{1,3}(?:,[0-9]{1,3})+)")


class Sharing(Struct, frozen=True, order=True):
    """One shared cluster and its members. `str` gives the value of the sidecar's --split."""

    server: str
    name: str
    # The members. The first is the cluster's home.
    shards: tuple[int, ...]

    def __str__(self) -> str:
        return f"{self.name}={self.server}@{','.join(map(str, self.shards))}"

    @property
    def home(self) -> int:
        return self.shards[0]

    @property
    def fits_the_flag(self) -> bool:
        """Whether --split can express this sharing. It cannot if a credential is masked."""
        with suppress(BadInput):
            return "redacted-" not in str(self) and parse_sharings([str(self)]) == (self,)
        return False

    def owner(self, annotation: str | None) -> int:
        """Return the shard of an Application with this OWNER: the member named, or else home."""
        return next((shard for shard in self.shards if str(shard) == annotation), self.home)


def parse_sharings(flags: Iterable[str]) -> tuple[Sharing, ...]:
    """Return the sharings that these values of --split describe, sorted, or raise BadInput."""
    sharings: list[Sharing] = []
    for number, text in enumerate(flags, 1):
        found = _FLAG.fullmatch(text.strip())
        if not found or ("://" in found[1] and "://" not in found[2]):
            # The message does not quote the text, since a URL can hold a credential.
            raise BadInput(
                f"--split number {number} is not NAME=SERVER@SHARDS with two or more shards, such "
                "as in-cluster=https://kubernetes.default.svc@0,1,2"
            )
        name, server, shards = found.groups()
        new = Sharing(server.rstrip("/"), name, tuple(map(int, shards.split(","))))
        if len(set(new.shards)) < len(new.shards):
            raise BadInput(f"--split number {number} names a shard twice")
        if any(new.server == each.server or new.name == each.name != "" for each in sharings):
            raise BadInput(f"--split names the cluster {quoted(new.name)} or its server twice")
        sharings.append(new)
    return tuple(sorted(sharings))


class Sidecar(Struct, frozen=True):
    """What a pod's spec says of its sidecar."""

    sharings: tuple[Sharing, ...]
    # The text of --shard. Without that flag, the sidecar takes the number in its pod's name.
    shard: str | None = None
    # Why the sidecar cannot work as it is set up, in words for the user. Empty if it can.
    defect: str = ""


class ApplicationMove(Struct, frozen=True, gc=False):
    """A move of one Application to another member of its cluster."""

    # As namespace/name.
    application: str
    # Its OWNER annotation as it was seen, and as it is to be. None is no annotation, and so home.
    before: str | None
    after: str | None
    # No pod runs it where it is, so a pending sync or deletion is no reason to wait.
    forced: bool = False
