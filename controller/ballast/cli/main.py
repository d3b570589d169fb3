"""Assembles the commands."""

import importlib
import os
import shlex
import sys
from collections.abc import Iterable
from typing import Annotated

import typer

from ballast import __version__
from ballast.cli.options import tell
from ballast.model.messages import BallastError

# Each command is a function of the same name, in this module of the package.
COMMANDS = {
    "doctor": "whatif",
    "plan": "whatif",
    "snapshot": "whatif",
    "simulate": "whatif",
    "split": "whatif",
    "status": "status",
    "explain": "status",
    "drain": "drain",
    "override": "override",
    "release": "release",
    "crd": "run",
    "run": "run",
    "sidecar": "run",
    "demo": "run",
}
CONNECTION_FLAGS = ("-n", "--namespace", "--context", "--kubeconfig")


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"ballast {__version__}")
        raise typer.Exit


def _root(
    version: Annotated[
        bool,
        typer.Option(
            "--version", callback=_print_version, is_eager=True, help="Print the version."
        ),
    ] = False,
) -> None:
    """Spread Argo CD's clusters evenly over its shards, and move few."""


def application(commands: Iterable[str] = COMMANDS) -> typer.Typer:
    app = typer.Typer(
        no_args_is_help=True,
        # Rich tracebacks can print local variables, which may hold a Secret.
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    app.callback()(_root)
    for name in commands:
        app.command()(getattr(importlib.import_module(f"ballast.cli.{COMMANDS[name]}"), name))
    return app


def _command_first(args: list[str]) -> list[str]:
    """As kubectl does, take `-n argocd status` for `status -n argocd`."""
    at = 0
    while at < len(args) and args[at].startswith(CONNECTION_FLAGS):
        at += 2 if args[at] in CONNECTION_FLAGS else 1
    if at < len(args) and args[at] in COMMANDS:
        return [args[at], *args[:at], *args[at + 1 :]]
    return args


def main() -> None:
    args = _command_first(sys.argv[1:])
    # Loading only the command that is asked for keeps start-up short.
    asked = tuple(name for name in args[:1] if name in COMMANDS)
    try:
        application(asked or COMMANDS)(args)
    except BallastError as error:
        tell(f"error: {error}")
        sys.exit(error.exit_code)


def complete_for_kubectl() -> None:
    """kubectl_complete-ballast: kubectl passes the words so far, and wants one choice a line."""
    *before, unfinished = sys.argv[1:] or [""]
    words = ["ballast", *_command_first(before), unfinished]
    os.environ.update(
        _BALLAST_COMPLETE="complete_bash",
        COMP_WORDS=shlex.join(words),
        COMP_CWORD=str(len(words) - 1),
    )
    application()([], prog_name="ballast")
