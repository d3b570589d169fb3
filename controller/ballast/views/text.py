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


def table(
    header: Sequence[str], rows: Iterable[Sequence[object]], right: Collection[str] = ()
) -> str:
    """Aligned columns in kubectl's style; those named in `right` are right-aligned."""
    lines = [[printable(str(cell)) for cell in row] for row in (header, *rows)]
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]

    def pad(cell: str, title: str, width: int) -> str:
        gap = " " * (width - cell_len(cell))
        return gap + cell if title in right else cell + gap

    return "\n".join("  ".join(map(pad, line, header, widths)).rstrip() for line in lines)


def bar(value: float, full: float, width: int = 24) -> str:
    filled = min(width, round(width * value / full)) if full else 0
    return "█" * filled + "░" * (width - filled)


def clipped(text: str, limit: int) -> str:
    return text if len(text) <= limit else text[: limit - 3] + "..."
