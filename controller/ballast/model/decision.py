"""What a decision asks the operator to do, and the findings that its stages add up to."""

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
    """An order to set data.shard on these Secrets of one server. A `shard` of None removes it."""

    server: str
    secrets: tuple[str, ...]
    shard: int | None


class Scale(Struct, frozen=True):
    """An order to change the number of controller pods."""

    controller: Controller
    shards: int
    # What ARGOCD_CONTROLLER_REPLICAS is to be, or 0 if it is to be the new count.
    ceiling: int

    @property
    def variable(self) -> int:
        return self.ceiling or self.shards


class Notice(Struct, frozen=True):
    """Something that has happened. It becomes a log line, and an Event on `about` or the policy."""

    reason: str
    message: str
    about: Ref | None = None
    warning: bool = False


class Landed(Struct, frozen=True):
    """A write that has been seen in the Secrets."""

    name: str
    server: str
    intent: Intent
    apps: int


class Decision(Struct, frozen=True):
    """What one turn of the loop is to save, write and report."""

    report: Report
    # This is saved before anything else is done. None leaves the saved state as it is.
    state: State | None = None
    writes: tuple[Write, ...] = ()
    # The Applications that Argo CD is asked to refresh, as namespace/name.
    nudges: tuple[str, ...] = ()
    scale: Scale | None = None
    notices: tuple[Notice, ...] = ()
    # For the metrics: the writes that have now been seen, and how long each handover took.
    landed: tuple[Landed, ...] = ()
    handover_seconds: tuple[float, ...] = ()
    # When time alone could change the decision.
    wake_at: float = math.inf
    # The servers whose Applications' status could change it.
    watched: frozenset[str] = frozenset()
    # The pods should be asked which clusters they run, even if nothing else needs their metrics.
    asks_pods: bool = False
    application_moves: tuple[ApplicationMove, ...] = ()

    @property
    def acts(self) -> bool:
        """Whether it changes who runs anything."""
        return bool(self.writes or self.scale or self.application_moves)


class Findings(Struct, frozen=True):
    """What a stage of the decision has to say beside its result. Findings add up, in order."""

    problems: tuple[Problem, ...] = ()
    # Each is a server and a message, to be shown beside that cluster in every output.
    remarks: tuple[tuple[str, str], ...] = ()
    notices: tuple[Notice, ...] = ()
    # The servers whose Applications' status could change the result.
    watched: tuple[str, ...] = ()
    # When time alone could change it.
    wake_at: float = math.inf

    def __add__(self, other: "Findings") -> "Findings":
        return merged((self, other))


NOTHING = Findings()


def merged(findings: Iterable[Findings]) -> Findings:
    """Return the sum of the findings."""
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
    """Return one problem. With `advice` it is worth knowing, though nothing is wrong."""
    return Findings(problems=(Problem(reason, about, message, advice),))


def cluster_problem(reason: Cause, of: Cluster, message: str, advice: bool = False) -> Findings:
    """Return a problem of one cluster, which is also shown beside that cluster."""
    return Findings((Problem(reason, of.ref, message, advice),), ((of.server, message),))


def notice(reason: str, message: str, about: Ref | None = None, warning: bool = False) -> Findings:
    return Findings(notices=(Notice(reason, message, about, warning),))


def watch(*servers: str) -> Findings:
    """Return findings that wake the loop when an Application of these servers changes status."""
    return Findings(watched=servers)


def wake_at(moment: float) -> Findings:
    """Return findings that wake the loop at a deadline that is still ahead."""
    return Findings(wake_at=moment)
