"""What one pass of the loop asks for."""

import math
from collections.abc import Iterable

from msgspec import Struct

from ballast.model.objects import Ref
from ballast.model.problems import Cause, Problem
from ballast.model.report import Report
from ballast.model.sharing import ApplicationMove
from ballast.model.snapshot import Cluster, Controller
from ballast.model.state import Intent, State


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


class Decision(Struct, frozen=True):
    report: Report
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
    application_moves: tuple[ApplicationMove, ...] = ()

    @property
    def acts(self) -> bool:
        return bool(self.writes or self.scale or self.application_moves)


class Findings(Struct, frozen=True):
    problems: tuple[Problem, ...] = ()
    # A server and a message, to be shown wherever that cluster is.
    remarks: tuple[tuple[str, str], ...] = ()
    notices: tuple[Notice, ...] = ()
    # The servers whose Applications' status could change the result.
    watched: tuple[str, ...] = ()
    # When time alone could.
    wake_at: float = math.inf

    def __add__(self, other: "Findings") -> "Findings":
        return merged((self, other))


NOTHING = Findings()


def merged(findings: Iterable[Findings]) -> Findings:
    parts = [each for each in findings if each is not NOTHING]
    if len(parts) <= 1:
        return parts[0] if parts else NOTHING
    return Findings(
        tuple(problem for each in parts for problem in each.problems),
        tuple(remark for each in parts for remark in each.remarks),
        tuple(notice for each in parts for notice in each.notices),
        tuple(server for each in parts for server in each.watched),
        min(each.wake_at for each in parts),
    )


def problem(reason: Cause, about: Ref, message: str, advice: bool = False) -> Findings:
    return Findings(problems=(Problem(reason, about, message, advice),))


def cluster_problem(reason: Cause, of: Cluster, message: str, advice: bool = False) -> Findings:
    return Findings((Problem(reason, of.ref, message, advice),), ((of.server, message),))


def notice(reason: str, message: str, about: Ref | None = None, warning: bool = False) -> Findings:
    return Findings(notices=(Notice(reason, message, about, warning),))


def watch(*servers: str) -> Findings:
    return Findings(watched=servers)


def wake_at(moment: float) -> Findings:
    """For a deadline that is still ahead, so that the loop decides again when it comes."""
    return Findings(wake_at=moment)
