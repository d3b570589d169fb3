"""The flags that the commands share, and how the commands print results and messages."""

import io
import sys
from collections.abc import Callable
from enum import StrEnum
from typing import Annotated

import msgspec
import typer

from ballast.views.text import printable


class OutputFormat(StrEnum):
    TABLE = "table"
    JSON = "json"
    YAML = "yaml"


Kubeconfig = Annotated[
    str | None, typer.Option("--kubeconfig", help="The kubeconfig file.", metavar="FILE")
]
Context = Annotated[
    str | None, typer.Option("--context", help="The kubeconfig context.", metavar="NAME")
]
Namespace = Annotated[
    str | None,
    typer.Option(
        "--namespace", "-n", help="Argo CD's namespace. Default: the context's.", metavar="NAME"
    ),
]
Output = Annotated[OutputFormat, typer.Option("--output", "-o", help="The output format.")]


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
