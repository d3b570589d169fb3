"""The errors that end a command, and the small pieces that Ballast's sentences are made of."""

from collections.abc import Collection, Iterable
from datetime import UTC, datetime


class BallastError(Exception):
    """A failure whose message is meant for the user. It names the object and the remedy."""

    exit_code = 1


class BadInput(BallastError):
    """A mistake in a command's flags or in its input."""

    exit_code = 2


def counted(number: int, noun: str) -> str:
    """Return the number with its noun, such as "1 shard" or "1,200 shards"."""
    return f"{number:,} {noun}" + ("" if number == 1 else "s")


def some(names: Collection[str], limit: int = 3) -> str:
    """Return the first few names in order, such as "a, b, c and 4 more"."""
    shown = sorted(names)[:limit]
    return ", ".join(shown) + (f" and {len(names) - limit:,} more" if len(names) > limit else "")


def quoted(value: str, limit: int = 60) -> str:
    """Return a user's text in quotes, cut short and with any control character escaped."""
    return repr(value if len(value) <= limit else value[:limit] + "...")


def timestamp(seconds: float) -> str:
    """Return a time in UTC, as Kubernetes writes it."""
    return datetime.fromtimestamp(seconds, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def dotted(version: Iterable[int]) -> str:
    """Return a version such as "3.5.1"."""
    return ".".join(map(str, version))
