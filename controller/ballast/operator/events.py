"""Tells people what has happened, as a line in the log and a Kubernetes Event."""

import logging
from collections.abc import Callable

from ballast.model.decision import Decision, Notice
from ballast.model.messages import some
from ballast.model.problems import Problem
from ballast.model.report import Report
from ballast.model.state import Change

log = logging.getLogger("ballast")


class EventLog:
    """Logs notices and problems, and passes each to `announce` to be posted as an Event."""

    def __init__(self, announce: Callable[[Notice], None]) -> None:
        self._announce = announce
        self._told: set[Problem | str] = set()

    def _tell(self, notice: Notice) -> None:
        level = logging.WARNING if notice.warning else logging.INFO
        log.log(level, "%s", notice.message, extra={"reason": notice.reason})
        self._announce(notice)

    def problems(self, report: Report) -> None:
        """Tell of the problems that the last report lacked. Advice with new figures is not new."""
        current = {f"{p.reason} {p.about}" if p.advice else p: p for p in report.problems}
        for key, problem in current.items():
            if key not in self._told:
                self._tell(Notice(problem.reason, str(problem), problem.about, not problem.advice))
        self._told = set(current)

    def news(self, decision: Decision) -> None:
        """Tell of the decision's notices. Shards that were only recorded share one log line."""
        for notice in decision.notices:
            self._tell(notice)
        if which := [each.name for each in decision.landed if each.intent.change is Change.RECORD]:
            log.info("Recorded the present shard of %s", some(which), extra={"reason": "Pinned"})
