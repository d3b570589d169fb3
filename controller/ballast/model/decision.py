"""What one pass of the loop asks for."""

from collections.abc import Callable
from typing import Generic, TypeVar

from msgspec import Struct
from msgspec.structs import astuple

from ballast.model.cluster_record import Intent
from ballast.model.objects import Ref
from ballast.model.report import Report
from ballast.model.snapshot import Controller
from ballast.model.split import Handoff
from ballast.model.state import State

R_co = TypeVar("R_co", covariant=True)


class Write(Struct, frozen=True):
    """Set data.shard on these Secrets of one server; None removes it."""

    server: str
    secrets: tuple[str, ...]
    shard: int | None


class Scale(Struct, frozen=True):
    controller: Controller
    shards: int
    # 0: the variable follows the replicas.
    ceiling: int = 0

    @property
    def variable(self) -> int:
        return self.ceiling or self.shards


class Notice(Struct, frozen=True):
    """Something that happened: one log line and one Event, on the policy unless `about` is set."""

    reason: str
    message: str
    about: Ref | None = None
    warning: bool = False


class Landed(Struct, frozen=True):
    """A write that has been seen in the Secrets."""

    name: str
    intent: Intent
    apps: int


class Actions(Struct, Generic[R_co], frozen=True):
    report: R_co
    # To be saved before anything else is done. None leaves the saved state as it is.
    state: State | None = None
    writes: tuple[Write, ...] = ()
    # Applications to refresh, as namespace/name.
    nudges: tuple[str, ...] = ()
    scale: Scale | None = None
    notices: tuple[Notice, ...] = ()
    landed: tuple[Landed, ...] = ()
    handover_seconds: tuple[float, ...] = ()
    # When time alone could change the answer, and the clusters whose Applications' status could.
    wake_at: float = float("inf")
    watched: frozenset[str] = frozenset()
    # The pods should be asked which clusters they run, even if nothing else needs their metrics.
    asks_pods: bool = False
    handoffs: tuple[Handoff, ...] = ()

    @property
    def acts(self) -> bool:
        return bool(self.writes or self.scale or self.handoffs)


class Decision(Actions[Report], frozen=True):
    """What to do, and what people are told."""

    report: Report


class Choice(Actions[Callable[[], Report]], frozen=True):
    """A decision whose report is built when it is first asked for, so no write waits for that."""

    def reported(self) -> Decision:
        build, *actions = astuple(self)
        return Decision(build(), *actions)
