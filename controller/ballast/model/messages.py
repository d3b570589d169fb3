"""Small pieces of the sentences that Ballast writes."""

from collections.abc import Collection, Iterable
from datetime import UTC, datetime


class BallastError(Exception):
    exit_code = 1


class BadInput(BallastError):
    exit_code = 2


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}" + ("" if number == 1 else "s")


def some(names: Collection[str], limit: int = 3) -> str:
    shown = sorted(names)[:limit]
    return ", ".join(shown) + (f" and {len(names) - limit:,} more" if len(names) > limit else "")


def quoted(value: str, limit: int = 60) -> str:
    return repr(value if len(value) <= limit else value[:limit] + "...")


def timestamp(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def dotted(version: Iterable[int]) -> str:
    return ".".join(map(str, version))
