"""The flags that the commands share, and how the commands print results and messages."""

import io
import re
import sys
from collections.abc import Callable
from enum import StrEnum
from typing import Annotated

import msgspec
from typer import Option

from ballast.model.messages import BadInput, quoted
from ballast.views.text import printable

_SECONDS_PER_UNIT = {"s": 1, "m": 60, "h": 3600, "d": 86400}


class OutputFormat(StrEnum):
    TABLE = "table"
    JSON = "json"
    YAML = "yaml"


Output = Annotated[OutputFormat, Option("--output", "-o", help="The output format.")]


def seconds_of(text: str, flag: str, most_days: int) -> float:
    """Return the seconds in the value of a flag, such as 90m or 1h30m."""
    part = r"([0-9]{1,9}(?:\.[0-9]{1,2})?) ?([smhd]) ?"
    compact = text.strip().lower()
    # The whole text must match: a lenient parser reads "1,5h" as five hours.
    parts = re.findall(part, compact) if re.fullmatch(f"(?:{part})+", compact) else []
    seconds = sum(float(number) * _SECONDS_PER_UNIT[unit] for number, unit in parts)
    if not 1 <= seconds <= most_days * _SECONDS_PER_UNIT["d"]:
        limits = f"from 1s to {most_days}d"
        raise BadInput(f"{flag} {quoted(text)}: write a time {limits}, such as 90m or 1h30m.")
    return seconds


def _yaml(document: object) -> str:
    import yaml

    class Dumper(getattr(yaml, "CSafeDumper", yaml.SafeDumper)):  # type: ignore[misc]
        def text(self, value: str) -> object:
            # Only between double quotes do the escapes that `printable` writes read back as the
            # characters that they stand for.
            style = None if value.isprintable() else '"'
            return self.represent_scalar("tag:yaml.org,2002:str", value, style)

    Dumper.add_representer(str, Dumper.text)
    text: str = yaml.dump(document, Dumper=Dumper, allow_unicode=True, sort_keys=False)
    return text.removesuffix("\n")


def show(output: OutputFormat, document: object, as_table: Callable[[], str]) -> None:
    """Print a result to standard output, with nothing in it that a terminal would act on.

    JSON and YAML show `document`. For a table, `as_table` gives the text.
    """
    if output is OutputFormat.TABLE:
        text = as_table()
    elif output is OutputFormat.JSON:
        import json

        text = json.dumps(msgspec.to_builtins(document), indent=2)
    else:
        text = _yaml(msgspec.to_builtins(document))
    if isinstance(sys.stdout, io.TextIOWrapper):
        # Like kubectl, print UTF-8 whatever the locale. A Fleet that is saved must read back.
        sys.stdout.reconfigure(encoding="utf-8")
    print("\n".join(map(printable, text.split("\n"))))


def tell(message: str) -> None:
    """Print a message to standard error."""
    print(printable(message), file=sys.stderr)
