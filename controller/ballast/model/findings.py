"""What a stage of the decision has to say, beside its result. Findings add up, in order."""

import math
from collections.abc import Iterable

from msgspec import Struct

from ballast.model.decision import Notice
from ballast.model.objects import Ref
from ballast.model.problems import Cause, Problem
from ballast.model.snapshot import Cluster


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
