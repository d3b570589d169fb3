"""What the JSON and the YAML reader share."""

from typing import Any

MAX_DEPTH = 100
TOO_DEEP = f"nested more than {MAX_DEPTH} levels deep, which is the limit"
MAX_VALUES = 4_000_000
SMALLER = "`ballast snapshot`, run on the live cluster, writes a small file for a large fleet"
TOO_MANY = f"holds more than {MAX_VALUES:,} values, which is the limit. {SMALLER}"


class Lined(dict[str, Any]):
    """A mapping that knows the line of each of its keys."""

    __slots__ = ("lines",)
    lines: dict[str, int]


def number_or_text(digits: str) -> int | str:
    """Python refuses to convert thousands of digits, and no field of ours needs twenty."""
    return int(digits) if len(digits) <= 20 else digits
