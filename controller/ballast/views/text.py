"""Plain text that is safe to print: users' names never act as markup or terminal escapes."""

import textwrap
from collections.abc import Collection, Iterable, Sequence

from rich.cells import cell_len

WIDTH = 100


def printable(text: str) -> str:
    """The text on one line, with control and invisible characters spelt out."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def wrapped(text: str, lead: str = "") -> str:
    """Later lines are indented as far as the lead. No name or flag is cut."""
    return textwrap.fill(
        printable(text),
        WIDTH,
        initial_indent=lead,
        subsequent_indent=" " * len(lead),
        break_long_words=False,
        break_on_hyphens=False,
    )


def _aligned(cells: Sequence[object], to_right: bool) -> list[str]:
    texts = list(map(printable, map(str, cells)))
    # Each printable ASCII character takes one cell, and measuring others is slow.
    widths = list(map(len if "".join(texts).isascii() else cell_len, texts))
    pad, widest = str.rjust if to_right else str.ljust, max(widths)
    return [pad(text, len(text) + widest - own) for text, own in zip(texts, widths, strict=True)]


def table(
    header: Sequence[str], rows: Iterable[Sequence[object]], right: Collection[str] = ()
) -> str:
    """Aligned columns in kubectl's style; those named in `right` are right-aligned."""
    columns = (_aligned(cells, cells[0] in right) for cells in zip(header, *rows, strict=True))
    return "\n".join(["  ".join(line).rstrip() for line in zip(*columns, strict=True)])


def bar(value: float, full: float, width: int = 24) -> str:
    filled = min(width, round(width * value / full)) if full else 0
    return "█" * filled + "░" * (width - filled)


def clipped(text: str, limit: int) -> str:
    return text if len(text) <= limit else text[: limit - 3] + "..."
