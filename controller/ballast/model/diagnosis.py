"""What `ballast doctor` prints."""

from enum import StrEnum

from ballast.model.objects import Ref
from ballast.model.policy import Record
from ballast.model.problems import Cause


class Severity(StrEnum):
    # It keeps Ballast, or Argo CD's sharding, from working.
    ERROR = "error"
    WARNING = "warning"
    NOTE = "note"


class Diagnosed(Record, frozen=True):
    severity: Severity
    reason: Cause
    about: Ref
    message: str
    evidence: tuple[str, ...]
    # Shell commands, in the order to run them. A line that starts with # is a comment.
    fix: tuple[str, ...]


class Diagnosis(Record, frozen=True, kw_only=True):
    api_version: str
    kind: str
    namespace: str
    ok: bool
    # What was found to be there, by topic.
    seen: dict[str, str]
    findings: tuple[Diagnosed, ...]
    not_checked: tuple[str, ...]
