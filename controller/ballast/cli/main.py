"""The entry points: they assemble the commands, and turn an error into a message and a code."""

import importlib
import os
import shlex
import sys
from collections.abc import Callable, Iterable
from functools import partial, wraps
from inspect import Signature, iscoroutinefunction, signature
from typing import Annotated, Any

from typer import Exit, Option, Typer

from ballast import __version__
from ballast.cli.options import tell
from ballast.model.messages import BallastError
from ballast.model.names import Access

# The module of this package in which each command is a function of the same name.
_COMMANDS = {
    "doctor": "whatif",
    "plan": "whatif",
    "top": "top",
    "snapshot": "whatif",
    "simulate": "whatif",
    "split": "whatif",
    "status": "status",
    "explain": "status",
    "history": "changes",
    "approve": "changes",
    "drain": "drain",
    "override": "override",
    "release": "release",
    "crd": "run",
    "run": "run",
    "sidecar": "run",
    "demo": "run",
}
_CONNECTION_FLAGS = ("-n", "--namespace", "--context", "--kubeconfig")


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"ballast {__version__}")
        raise Exit


_VERSION = Option("--version", callback=_print_version, is_eager=True, help="Print the version.")


def _root(version: Annotated[bool, _VERSION] = False) -> None:
    """Spread Argo CD's clusters evenly over its shards, and move few."""


def _access(
    kubeconfig: Annotated[str | None, Option(help="The kubeconfig file.", metavar="FILE")] = None,
    context: Annotated[str | None, Option(help="The kubeconfig context.", metavar="NAME")] = None,
    namespace: Annotated[
        str | None,
        Option(
            "--namespace", "-n", help="Argo CD's namespace. Default: the context's.", metavar="NAME"
        ),
    ] = None,
) -> Access:
    return Access(kubeconfig, context, namespace)


def _with_connection_flags(command: Callable[..., Any]) -> Callable[..., Any]:
    """Give kubectl's three flags to a command whose first parameter is `access` or `api`.

    The first gets the flags' values. The second is for a coroutine, and gets a connection.
    """
    own, flags = dict(signature(command).parameters), signature(_access).parameters
    if not (own.pop("access", None) or own.pop("api", None)):
        return command

    @wraps(command)
    def run(**given: Any) -> None:
        access = _access(*map(given.pop, flags))
        if iscoroutinefunction(command):
            from ballast.cli.live import with_api

            with_api(access, partial(command, **given))
        else:
            command(access, **given)

    # Typer reads a command's flags from its signature.
    run.__signature__ = Signature([*own.values(), *flags.values()])  # type: ignore[attr-defined]
    return run


def application(commands: Iterable[str] = _COMMANDS) -> Typer:
    """Return the typer application, importing only the modules of the given commands."""
    app = Typer(
        no_args_is_help=True,
        # Rich tracebacks can print local variables, which may hold a Secret.
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    app.callback()(_root)
    for name in commands:
        module = importlib.import_module(f"ballast.cli.{_COMMANDS[name]}")
        app.command()(_with_connection_flags(getattr(module, name)))
    return app


def _command_first(args: list[str]) -> list[str]:
    """Move the command ahead of connection flags, so `-n argocd status` works as in kubectl."""
    at = 0
    while at < len(args) and args[at].startswith(_CONNECTION_FLAGS):
        at += 2 if args[at] in _CONNECTION_FLAGS else 1
    if at < len(args) and args[at] in _COMMANDS:
        return [args[at], *args[:at], *args[at + 1 :]]
    return args


def main() -> None:
    """Run `ballast`, which is also installed as the plugin `kubectl-ballast`."""
    args = _command_first(sys.argv[1:])
    # Loading only the command that is asked for keeps start-up short.
    asked = tuple(name for name in args[:1] if name in _COMMANDS)
    try:
        application(asked or _COMMANDS)(args)
    except BallastError as error:
        tell(f"error: {error}")
        sys.exit(error.exit_code)


def complete_for_kubectl() -> None:
    """Run `kubectl_complete-ballast`, which completes the plugin's arguments.

    kubectl passes the words typed so far, and expects one choice a line. Typer's completion for
    bash prints just that.
    """
    *before, unfinished = sys.argv[1:] or [""]
    words = ["ballast", *_command_first(before), unfinished]
    os.environ.update(
        _BALLAST_COMPLETE="complete_bash",
        COMP_WORDS=shlex.join(words),
        COMP_CWORD=str(len(words) - 1),
    )
    application()([], prog_name="ballast")
