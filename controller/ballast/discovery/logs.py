"""Reads from a controller's log which Applications it reconciles, and why. No metric tells that."""

import re
from collections import Counter
from collections.abc import Iterator

import msgspec

from ballast.discovery.credentials import server_url, shown
from ballast.model.names import kind_name
from ballast.model.top import Reconciled

# A field of a line, in Argo CD's JSON format or in its text format.
_FIELD = re.compile(r'([\w-]+)(?:=|": ?)("(?:[^"\\]|\\.)*"|[^\s,}]*)')
_DONE = "Reconciliation completed"
_CAUSED = "Requesting app refresh caused by object update"


def _entries(log: str, message: str) -> Iterator[dict[str, str]]:
    """Yield the fields of each line that has this message and names an Application."""
    for line in log.splitlines():
        if message in line:
            fields = {key: _unquoted(text) for key, text in _FIELD.findall(line)}
            if fields.get("msg") == message and "application" in fields:
                yield fields


def _unquoted(text: str) -> str:
    try:
        return msgspec.json.decode(text, type=str)
    except msgspec.DecodeError:
        return text


def read_log(log: str) -> list[Reconciled]:
    """Return the Applications that the log shows reconciled, the most often first."""
    counts = Counter(
        (each["application"], each.get("dest-server") or each.get("dest-name", ""))
        for each in _entries(log, _DONE)
    )
    causes: dict[str, Counter[tuple[str, str]]] = {}
    for each in _entries(log, _CAUSED):
        group = each.get("api-version", "").rpartition("/")[0]
        kind = kind_name(group, each.get("kind", ""))
        causes.setdefault(each["application"], Counter())[kind, each.get("name", "")] += 1
    return [
        Reconciled(name, shown(server_url(to)), times, *_commonest(causes.get(name, Counter())))
        for (name, to), times in counts.most_common()
    ]


def _commonest(causes: Counter[tuple[str, str]]) -> tuple[str, str]:
    return max(causes, key=causes.__getitem__, default=("", ""))
