"""Plain text for a terminal: tables, bars and wrapped lines.

Names of clusters and Secrets are chosen by users, so nothing here lets one act as markup or as a
terminal escape.
"""

import textwrap
from collections.abc import Collection, Iterable, Sequence

from rich.cells import cell_len

WIDTH = 100


def printable(text: str) -> str:
    """Return the text on one line, with control and invisible characters spelt out."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def wrapped(text: str, lead: str = "") -> str:
    """Return the text wrapped at spaces only, so that no name or flag is cut in two.

    The first line begins with `lead`, and later lines are indented as far.
    """
    return textwrap.fill(
        printable(text),
        WIDTH,
        initial_indent=lead,
        subsequent_indent=" " * len(lead),
        break_long_words=False,
        break_on_hyphens=False,
    )


def _aligned(cells: Sequence[object], to_right: bool) -> list[str]:
    """Return one column's cells as printable text, all padded to the same width on screen."""
    texts = list(map(printable, map(str, cells)))
    # Each printable ASCII character takes one terminal cell, and measuring others is slow.
    widths = list(map(len if "".join(texts).isascii() else cell_len, texts))
    widest = max(widths)
    pad = str.rjust if to_right else str.ljust
    return [pad(text, len(text) + widest - own) for text, own in zip(texts, widths, strict=True)]


def table(
    header: Sequence[str], rows: Iterable[Sequence[object]], right: Collection[str] = ()
) -> str:
    """Return a table in kubectl's style. Columns that `right` names are right-aligned."""
    columns = (_aligned(cells, cells[0] in right) for cells in zip(header, *rows, strict=True))
    return "\n".join(["  ".join(line).rstrip() for line in zip(*columns, strict=True)])


def figure(value: float | None, digits: int = 0) -> str:
    """Return a number as a table's cell, which is a dash if there is no number."""
    return "-" if value is None else f"{value:,.{digits}f}"


def bar(value: float, full: float, width: int = 24) -> str:
    """Return a bar of `width` characters, which is filled when `value` reaches `full`."""
    filled = min(width, round(width * value / full)) if full else 0
    return "█" * filled + "░" * (width - filled)


def clipped(text: str, limit: int) -> str:
    """Return at most `limit` characters of the text, ending in dots if any were cut."""
    return text if len(text) <= limit else text[: limit - 3] + "..."


def more(total: int, shown: int, rest: str) -> str:
    """Return a further line for the rows that were left out of a table, or "" if none were."""
    return f"\n... and {total - shown:,} {rest}" if total > shown else ""


def paragraphs(*parts: str) -> str:
    """Return the parts that are not empty, with a blank line between them."""
    return "\n\n".join(filter(None, parts))


def bulleted(title: str, items: Iterable[str]) -> str:
    """Return a title above a list of wrapped items, or "" if there are no items."""
    lines = [wrapped(each, "- ") for each in items]
    return "\n".join([title, *lines]) if lines else ""
