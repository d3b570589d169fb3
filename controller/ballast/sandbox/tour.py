"""What `ballast demo` does and says."""

import shlex
import sys
import tempfile
import textwrap
import time
from contextlib import ExitStack, suppress
from pathlib import Path

from rich.console import Console
from rich.status import Status

from ballast.model.errors import BallastError
from ballast.model.names import shard_configmap
from ballast.model.placement import Algorithm
from ballast.sandbox.api import ApiError, in_parallel
from ballast.sandbox.argocd import ArgoCD
from ballast.sandbox.binaries import KUBERNETES_VERSION, at_hand, binary, cache_folder
from ballast.sandbox.control_plane import ControlPlane
from ballast.sandbox.demo_fleet import DemoFleet, Shards
from ballast.sandbox.launcher import Operator

_NAMESPACE = "argocd"
_SHARDS = 3
_PACE = {"maxPerInterval": 2, "intervalSeconds": 1, "cooldownSeconds": 0, "settleSeconds": 1}

_console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)


def tour(keep: bool) -> None:
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="ballast-demo-")))

        _heading(1, "Start a throwaway Kubernetes control plane")
        _fetch_programs()
        with _working("Starting etcd and kube-apiserver"):
            plane = stack.enter_context(ControlPlane(folder))
        _say(
            f"A real kube-apiserver {KUBERNETES_VERSION} is up at {plane.url}. Your own kubeconfig "
            "is not read. No Argo CD runs here: its controller pods are stand-ins."
        )

        _heading(2, "Load a lopsided fleet")
        with _working("Creating cluster Secrets and Applications"):
            argocd = ArgoCD(plane.api, _NAMESPACE)
            argocd.install(_SHARDS)
            fleet = DemoFleet(argocd, _SHARDS)
        found = fleet.under(Algorithm.LEGACY, _SHARDS)
        _say(
            f"{len(fleet.apps)} made-up clusters run {fleet.total} Applications on {_SHARDS} "
            "shards. Argo CD's default algorithm ignores a cluster's size, and in this fleet the "
            "four largest share a shard. Memory is Ballast's estimate here; beside a real Argo CD "
            "it is measured."
        )
        _show(fleet.bars(found, _SHARDS))

        _heading(3, "Run Ballast")
        _say(
            "The real operator records where each cluster already runs, then moves a few, until "
            "no shard has over 110% of its fair share. (It is hurried here. The default pace is "
            "5 moves a minute.)"
        )
        argocd.set_policy(moves=_PACE)
        kubeconfig = plane.kubeconfig(_NAMESPACE)
        operator = stack.enter_context(Operator(_NAMESPACE, kubeconfig, folder / "ballast.log"))
        balanced = _settle(operator, argocd, fleet, found, _SHARDS)
        _show(fleet.moves(found, balanced))
        _show(fleet.bars(balanced, _SHARDS))

        _heading(4, "Add a shard")
        _say(
            f"The controller is scaled to {_SHARDS + 1}. That restarts every pod, which rebuilds "
            f"all {len(fleet.apps)} clusters' caches; spec.scaling.ceiling would avoid it. Then "
            "Ballast fills the new shard."
        )
        argocd.controller.scale(_SHARDS + 1)
        grown = _settle(operator, argocd, fleet, balanced, _SHARDS + 1)
        _show(fleet.moves(balanced, grown))
        _show(fleet.bars(grown, _SHARDS + 1))
        _say(
            "Each move builds one more cache. Under a ceiling those are the only ones, and "
            "Argo CD's own algorithms cannot have one. What they would move in this step:"
        )
        _show(fleet.comparison(balanced, grown, _SHARDS, _SHARDS + 1))

        _heading(5, "Look with kubectl")
        _kubectl(plane, "get", "shardpolicy")
        _kubectl(plane, "get", "configmap", shard_configmap(0), "-o", "jsonpath={.data.summary}")

        if keep:
            _stay(operator, argocd, kubeconfig)
    _console.print("\nDone. Everything is stopped and removed.", style="bold")
    if not keep:
        _console.print("To explore it yourself: `ballast demo --keep`, or `make demo ARGS=--keep`.")
    _console.print("To see what Ballast would do with your own fleet, writing nothing:")
    _console.print("  ballast plan -n argocd --compare")


def _fetch_programs() -> None:
    for program in ("etcd", "kube-apiserver", "kubectl"):
        if not at_hand(program):
            with _working(f"Fetching {program} from conda-forge"):
                binary(program)
            _console.print(f"    Fetched {program} into {cache_folder()}, for later runs too.")


def _settle(
    operator: Operator, argocd: ArgoCD, fleet: DemoFleet, before: Shards, shards: int
) -> Shards:
    """Wait until the operator has nothing left to do, confirming each move as Argo CD would."""

    def settled() -> Shards | None:
        status, now = argocd.status(), fleet.recorded()
        moved = [name for name in now if now[name] != before[name]]
        progress.update(f"{len(now)} of {len(before)} clusters recorded, {len(moved)} moved")
        if status.get("unconfirmedMoves"):
            in_parallel(lambda name: argocd.mark_reconciled(name, count=1), moved)
        busy = status.get("pendingMoves") or status.get("unconfirmedMoves")
        in_use = len(now) == len(before) and len(set(now.values())) == shards
        if busy or not in_use or not argocd.holds("Balanced") or argocd.published() != now:
            time.sleep(0.3)
            return None
        return now

    with _working("Waiting for the operator") as progress:
        return operator.wait_until(settled, "a balanced fleet", 120)


def _stay(operator: Operator, argocd: ArgoCD, kubeconfig: Path) -> None:
    folders = shlex.quote(f"{binary('kubectl').parent}:{Path(sys.executable).parent}")
    with suppress(KeyboardInterrupt):
        _console.print("\nStill running, until Ctrl-C. In another terminal:", style="bold")
        _show(
            f"export KUBECONFIG={shlex.quote(str(kubeconfig))}\n"
            f'export PATH={folders}:"$PATH"\n'
            "ballast status\n"
            "ballast explain tokyo\n"
            "ballast drain 1 --wait\n"
            f"curl {operator.url}/metrics\n"
            f"tail -f {shlex.quote(str(operator.log_file))}"
        )
        while operator.running:
            # Play Argo CD's part. Whoever explores may have changed or deleted anything.
            with suppress(ApiError):
                argocd.controller.roll()
            for name in argocd.secrets():
                with suppress(ApiError):
                    argocd.mark_reconciled(name, count=1)
            time.sleep(3)
        raise BallastError(f"The operator exited: {operator.log()[-1000:]}")


def _kubectl(plane: ControlPlane, *args: str) -> None:
    done = plane.run("kubectl", *args, namespace=_NAMESPACE)
    if done.returncode:
        raise BallastError(f"kubectl failed: {done.stderr}")
    _show(f"$ {shlex.join(['kubectl', *args])}\n{done.stdout}")


def _heading(step: int, title: str) -> None:
    _console.print(f"\n{step}/5 {title}", style="bold")


def _say(text: str) -> None:
    _show(textwrap.fill(text, 76, break_on_hyphens=False))


def _show(block: str) -> None:
    _console.print("\n" + textwrap.indent(block.rstrip(), "    "))


def _working(what: str) -> Status:
    """A spinner, on a terminal only."""
    return _console.status(what)
