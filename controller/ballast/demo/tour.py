"""The five steps of `ballast demo`, and the text that goes with them.

The demo starts a control plane, loads a lopsided fleet, lets the real operator balance it, adds a
shard, and shows the result with kubectl. No Argo CD runs, so the demo does what the operator would
wait for Argo CD to do: it keeps the controller's Pods, and reconciles after each move.
"""

import shlex
import sys
import tempfile
import textwrap
import time
from collections import Counter
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from pathlib import Path

from rich.console import Console

from ballast.decide.argocd import assign
from ballast.demo.api import RequestFailed, in_parallel
from ballast.demo.argocd import ArgoCD, StandInController, server_of, shard_policy, stateful_set
from ballast.demo.binaries import KUBERNETES_VERSION, binary, cache_folder, find_binary
from ballast.demo.control_plane import ControlPlane
from ballast.demo.processes import BALLAST, LOOPBACK, Process, environment, free_port
from ballast.model.memory import Costs
from ballast.model.messages import BallastError
from ballast.model.names import LOCAL_SERVER, shard_configmap
from ballast.model.placement import Algorithm, Registration
from ballast.views.text import bar, table

# The shard of each cluster, by the cluster's name.
_Placement = Mapping[str, int]

_CLUSTER_NAMES = """
    amsterdam bogota cairo chicago dallas dublin frankfurt jakarta lagos lima london madrid
    milan montreal mumbai nairobi osaka oslo paris santiago seoul sydney tokyo warsaw
"""
# How many Applications each cluster has.
_LARGE = (90, 72, 60, 48)
_SMALL = (36, 30, 28, 25, 24, 22, 20, 18, 17, 16, 15, 14, 12, 11, 10, 9, 8, 6, 5, 4)

_NAMESPACE = "argocd"
_SHARDS = 3
# The policy's `spec.moves`, much faster than the default.
_PACE = {"maxPerInterval": 2, "intervalSeconds": 1, "cooldownSeconds": 0, "settleSeconds": 1}

_console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)


class _Fleet:
    """Creates the made-up clusters and Applications, and describes placements of them as text."""

    def __init__(self, argocd: ArgoCD, shards: int) -> None:
        self._argocd = argocd
        names = _CLUSTER_NAMES.split()
        self._uids = {name: argocd.add_cluster(name)["metadata"]["uid"] for name in names}
        self.apps = dict.fromkeys(names, 0)
        # Argo CD's default algorithm hashes the Secrets' UIDs, which are random. So that every
        # run is lopsided, the large clusters are chosen now, from those on the fullest shard.
        placed = self.placed_by(Algorithm.LEGACY, shards)
        crowded = Counter(placed.values()).most_common(1)[0][0]
        large = [name for name in names if placed[name] == crowded][: len(_LARGE)]
        small = [name for name in names if name not in large]
        self.apps = dict(zip(large + small, _LARGE + _SMALL, strict=True))
        self.total = sum(self.apps.values())
        for name, count in self.apps.items():
            argocd.add_apps(name, count)

    def placed_by(self, algorithm: Algorithm, shards: int) -> _Placement:
        """Return the shard that one of Argo CD's own algorithms gives each cluster."""
        known = [Registration(server_of(n), uid, self.apps[n]) for n, uid in self._uids.items()]
        placed = assign(algorithm, [Registration(LOCAL_SERVER, "", 0), *known], shards)
        return {name: placed[server_of(name)] for name in self.apps}

    def recorded(self) -> _Placement:
        """Return the shard of each cluster whose Secret names one."""
        return {name: n for name, n in self._argocd.shards().items() if isinstance(n, int)}

    def bars(self, placed: _Placement, shards: int) -> str:
        """Return a bar chart of each shard's Applications, with its clusters and memory."""
        loads = self._loads(placed)
        clusters = Counter(placed.values())
        memory = self._memory(placed, shards)
        # Every chart is scaled to the whole fleet, so that the charts can be compared.
        return "\n".join(
            f"shard {n}  {bar(loads[n], self.total, 20)} {loads[n]:4} apps {clusters[n]:3} clusters"
            f"  {loads[n] * shards / self.total:4.0%} of fair  {memory[n]:4} MiB"
            for n in range(shards)
        )

    def moves(self, before: _Placement, after: _Placement) -> str:
        """Return a table of the clusters whose shard changed."""
        rows = [
            (name, self.apps[name], f"shard {before[name]} -> {after[name]}")
            for name in self._moved(before, after)
        ]
        return table(("MOVED", "APPS", ""), rows, right=["APPS"])

    def comparison(self, before: _Placement, after: _Placement, old: int, new: int) -> str:
        """Return a table of what going from `old` to `new` shards costs under each algorithm."""
        runs = {"Ballast": (before, after)}
        for each in Algorithm:
            runs[f"Argo CD {each}"] = (self.placed_by(each, old), self.placed_by(each, new))
        rows = []
        for title, (start, end) in runs.items():
            moved = self._moved(start, end)
            peak = max(self._loads(end).values()) * new / self.total
            apps = sum(self.apps[name] for name in moved)
            mib = max(self._memory(end, new))
            rows.append((title, len(moved), apps, f"{peak:.0%} of fair", mib))
        header = ("", "MOVES", "APPS MOVED", "BUSIEST SHARD", "MOST MiB")
        return table(header, rows, right=header[1:])

    def _moved(self, before: _Placement, after: _Placement) -> list[str]:
        return [name for name in self.apps if before[name] != after[name]]

    def _memory(self, placed: _Placement, shards: int) -> list[int]:
        """Return each pod's memory in MiB, as the operator estimates it when it cannot measure."""
        costs = Costs()
        pods = [costs.of_empty_pod(self.total)] * shards
        for name, shard in placed.items():
            pods[shard] += round(costs.of_cluster(self.apps[name]))
        return pods

    def _loads(self, placed: _Placement) -> Counter[int]:
        """Return the number of Applications on each shard."""
        return Counter(shard for name, shard in placed.items() for _ in range(self.apps[name]))


def tour(keep: bool) -> None:
    """Run the demo and clean up. With `keep`, stay up after the last step until interrupted."""
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="ballast-demo-")))

        _heading(1, "Start a throwaway Kubernetes control plane")
        _fetch_programs()
        with _console.status("Starting etcd and kube-apiserver"):
            plane = stack.enter_context(ControlPlane(folder))
        _say(
            f"A real kube-apiserver {KUBERNETES_VERSION} is up at {plane.url}. Your own kubeconfig "
            "is not read. No Argo CD runs here: its controller pods are stand-ins."
        )

        _heading(2, "Load a lopsided fleet")
        with _console.status("Creating cluster Secrets and Applications"):
            argocd = ArgoCD(plane.api, _NAMESPACE)
            controller = StandInController(argocd, stateful_set(_SHARDS, free_port()))
            controller.start_all(seconds_ago=3600)
            fleet = _Fleet(argocd, _SHARDS)
        found = fleet.placed_by(Algorithm.LEGACY, _SHARDS)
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
        argocd.create("shardpolicies", shard_policy(moves=_PACE))
        kubeconfig = plane.kubeconfig(_NAMESPACE)
        address = f"{LOOPBACK}:{free_port()}"
        operator = stack.enter_context(_start_operator(kubeconfig, address, folder))
        balanced = _wait_for_balance(operator, argocd, fleet, found, _SHARDS)
        _show(fleet.moves(found, balanced))
        _show(fleet.bars(balanced, _SHARDS))

        _heading(4, "Add a shard")
        _say(
            f"The controller is scaled to {_SHARDS + 1}. That restarts every pod, which rebuilds "
            f"all {len(fleet.apps)} clusters' caches; spec.scaling.ceiling would avoid it. Then "
            "Ballast fills the new shard."
        )
        controller.scale(_SHARDS + 1)
        grown = _wait_for_balance(operator, argocd, fleet, balanced, _SHARDS + 1)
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
            _stay_up(operator, address, argocd, controller, kubeconfig)
    _console.print("\nDone. Everything is stopped and removed.", style="bold")
    if not keep:
        _console.print("To explore it yourself: `ballast demo --keep`, or `make demo ARGS=--keep`.")
    _console.print("To see what Ballast would do with your own fleet, writing nothing:")
    _console.print("  ballast plan -n argocd --compare")


def _fetch_programs() -> None:
    """Fetch the programs that are not on this machine yet, and say so."""
    for program in ("etcd", "kube-apiserver", "kubectl"):
        if not find_binary(program):
            with _console.status(f"Fetching {program} from conda-forge"):
                binary(program)
            _console.print(f"    Fetched {program} into {cache_folder()}, for later runs too.")


def _start_operator(kubeconfig: Path, address: str, folder: Path) -> Process:
    command = [*BALLAST, "run", "-n", _NAMESPACE, "--kubeconfig", kubeconfig, "--listen", address]
    return Process(command, folder / "ballast.log", environment(kubeconfig), cwd=folder)


def _wait_for_balance(
    operator: Process, argocd: ArgoCD, fleet: _Fleet, before: _Placement, shards: int
) -> _Placement:
    """Wait until the operator has balanced the fleet over `shards`, and return the placement.

    Meanwhile, reconcile an Application of each moved cluster, as its new shard would.
    """

    def balanced() -> _Placement | None:
        status = argocd.status()
        now = fleet.recorded()
        moved = [name for name in now if now[name] != before[name]]
        progress.update(f"{len(now)} of {len(before)} clusters recorded, {len(moved)} moved")
        if status.get("unconfirmedMoves"):
            in_parallel(argocd.reconcile_one_app, moved)
        busy = status.get("pendingMoves") or status.get("unconfirmedMoves")
        all_placed = len(now) == len(before) and len(set(now.values())) == shards
        if busy or not all_placed or not argocd.holds("Balanced") or argocd.published() != now:
            time.sleep(0.3)
            return None
        return now

    with _console.status("Waiting for the operator") as progress:
        return operator.wait_until(balanced, "a balanced fleet", 120)


def _stay_up(
    operator: Process, address: str, argocd: ArgoCD, controller: StandInController, kubeconfig: Path
) -> None:
    """Print commands to try, then stand in for Argo CD until Ctrl-C."""
    folders = shlex.quote(f"{binary('kubectl').parent}:{Path(sys.executable).parent}")
    with suppress(KeyboardInterrupt):
        _console.print("\nStill running, until Ctrl-C. In another terminal:", style="bold")
        _show(
            f"export KUBECONFIG={shlex.quote(str(kubeconfig))}\n"
            f'export PATH={folders}:"$PATH"\n'
            "ballast status\n"
            "ballast explain tokyo\n"
            "ballast drain 1 --wait\n"
            f"curl http://{address}/metrics\n"
            f"tail -f {shlex.quote(str(operator.log_file))}"
        )
        while operator.running:
            # Any request may fail, since the user may have changed or deleted any object.
            with suppress(RequestFailed):
                controller.roll()
            for name in argocd.secrets():
                with suppress(RequestFailed):
                    argocd.reconcile_one_app(name)
            time.sleep(3)
        raise BallastError(f"The operator exited: {operator.log()[-1000:]}")


def _kubectl(plane: ControlPlane, *args: str) -> None:
    """Run kubectl, and print the command and its output."""
    done = plane.run("kubectl", *args, namespace=_NAMESPACE)
    if done.returncode:
        raise BallastError(f"kubectl failed: {done.stderr}")
    _show(f"$ {shlex.join(['kubectl', *args])}\n{done.stdout}")


def _heading(step: int, title: str) -> None:
    _console.print(f"\n{step}/5 {title}", style="bold")


def _say(text: str) -> None:
    """Print a wrapped paragraph."""
    _show(textwrap.fill(text, 76, break_on_hyphens=False))


def _show(block: str) -> None:
    """Print an indented block, keeping its line breaks."""
    _console.print("\n" + textwrap.indent(block.rstrip(), "    "))
