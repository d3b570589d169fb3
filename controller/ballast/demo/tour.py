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
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from statistics import mode

from msgspec.structs import replace
from rich.console import Console

from ballast.demo import argocd
from ballast.demo.api import Client, RequestFailed, in_parallel, path_of
from ballast.demo.binaries import KUBERNETES_VERSION, binary, cache_folder, find_binary
from ballast.demo.control_plane import ControlPlane
from ballast.demo.processes import BALLAST, LOOPBACK, Process, free_port
from ballast.discovery.workloads import PROGRAM
from ballast.model.fleet import Fleet, FleetCluster, Strategy, Summary, Unlisted, new_fleet
from ballast.model.messages import BallastError
from ballast.model.names import SECRET_TYPE_LABEL, shard_configmap
from ballast.model.report import Balanced
from ballast.model.stored import REPORT
from ballast.views.text import bar, table
from ballast.whatif.plan import carried_out, compare, make_plan

_CLUSTER_NAMES = """
    amsterdam bogota cairo chicago dallas dublin frankfurt jakarta lagos lima london madrid
    milan montreal mumbai nairobi osaka oslo paris santiago seoul sydney tokyo warsaw
"""
# How many Applications each cluster has.
_LARGE = (90, 72, 60, 48)
_SMALL = (36, 30, 28, 25, 24, 22, 20, 18, 17, 16, 15, 14, 12, 11, 10, 9, 8, 6, 5, 4)

_APPS = sum(_LARGE + _SMALL)
_NAMESPACE = "argocd"
_SHARDS = 3
# The policy's `spec.moves`, much faster than the default.
_PACE = {"maxPerInterval": 2, "intervalSeconds": 1, "cooldownSeconds": 0, "settleSeconds": 1}
# The Secrets' UIDs are random. In a rare fleet the operator leaves a slight excess, which
# only large moves would mend.
_AT_REST = (Balanced.WITHIN_BOUND, Balanced.BOUND_OUT_OF_REACH, Balanced.BOUNDS_CONFLICT)

_console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)


def _path(plural: str, name: str = "") -> str:
    return path_of(plural, name, _NAMESPACE)


def _load_fleet(api: Client) -> Fleet:
    """Create the made-up clusters and their Applications. Return them as Argo CD places them."""
    clusters = []
    for name in _CLUSTER_NAMES.split():
        metadata = {"name": name, "labels": {SECRET_TYPE_LABEL: "cluster"}}
        data = {"name": name, "server": argocd.server_of(name), "config": "{}"}
        uid = api.create(_path("secrets"), {"metadata": metadata, "stringData": data})["metadata"][
            "uid"
        ]
        clusters.append(FleetCluster(name=name, server=argocd.server_of(name), apps=0, uid=uid))
    # Argo CD's algorithms also count the local cluster.
    fleet = replace(new_fleet(_SHARDS, tuple(clusters)), unlisted=(Unlisted(""),))
    # Its default algorithm hashes the Secrets' UIDs, which are random. So that every run is
    # lopsided, the largest sizes go to the clusters of the fullest shard.
    fleet = carried_out(fleet, make_plan(fleet, Strategy.LEGACY))
    crowded = mode(each.shard for each in fleet.clusters)
    large = [each for each in fleet.clusters if each.shard == crowded][: len(_LARGE)]
    ordered = zip(
        large + [c for c in fleet.clusters if c not in large], _LARGE + _SMALL, strict=True
    )
    sized = tuple(replace(each, apps=apps) for each, apps in ordered)
    apps = (
        argocd.application(f"{c.name}-{n}", {"server": c.server})
        for c in sized
        for n in range(c.apps)
    )
    in_parallel(partial(api.create, _path("applications")), apps)
    return replace(fleet, clusters=sized)


def _show_shards(fleet: Fleet) -> None:
    """Print a bar chart of each shard's Applications, with its clusters and estimated memory."""
    # Every chart is scaled to the whole fleet, so that the charts can be compared.
    lines = (
        f"shard {row.shard}  {bar(apps, _APPS, 20)} {apps:4} apps {row.before.clusters:3} clusters"
        f"  {apps * fleet.shards / _APPS:4.0%} of fair  {row.memory.mib:4} MiB"
        for row in make_plan(fleet, Strategy.BALLAST).shards
        for apps in [row.before.apps]
        if row.memory
    )
    _show("\n".join(lines))


def _show_moves(before: Fleet, after: Fleet) -> Summary:
    """Print the clusters whose shard has changed, and the shards. Return what that comes to."""
    pairs = zip(before.clusters, after.clusters, strict=True)
    rows = [(a.name, a.apps, f"shard {a.shard} -> {b.shard}") for a, b in pairs if a != b]
    _show(table(("MOVED", "APPS", ""), rows, right=["APPS"]))
    _show_shards(after)
    summary = make_plan(after, Strategy.BALLAST).summary
    return replace(summary, moved_clusters=len(rows), moved_apps=sum(row[1] for row in rows))


def _comparison(before: Fleet, ours: Summary) -> str:
    """Return a table of what one more shard has cost, and would under Argo CD's algorithms."""
    runs = {f"Argo CD {c.strategy.algorithm}": c.one_more_shard for c in compare(before)[1:]}
    rows = (
        (title, run.moved_clusters, run.moved_apps, f"{run.peak_percent}% of fair", run.busiest_mib)
        for title, run in {"Ballast": ours, **runs}.items()
        if run
    )
    header = ("", "MOVES", "APPS MOVED", "BUSIEST SHARD", "MOST MiB")
    return table(header, rows, right=header[1:])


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
            api = plane.api
            api.create(path_of("namespaces"), {"metadata": {"name": _NAMESPACE}})
            api.create(_path("statefulsets"), argocd.stateful_set(_SHARDS, port := free_port()))
            argocd.roll(api, _NAMESPACE, seconds_ago=3600)
            found = _load_fleet(api)
        _say(
            f"{len(found.clusters)} made-up clusters run {_APPS} Applications on {_SHARDS} "
            "shards. Argo CD's default algorithm ignores a cluster's size, and in this fleet the "
            "four largest share a shard. Memory is Ballast's estimate here; beside a real Argo CD "
            "it is measured."
        )
        _show_shards(found)

        _heading(3, "Run Ballast")
        _say(
            "The real operator records where each cluster already runs, then moves a few, until "
            "no shard has over 110% of its fair share. (It is hurried here. The default pace is "
            "5 moves a minute.)"
        )
        api.create(_path("shardpolicies"), argocd.shard_policy(moves=_PACE))
        kubeconfig = plane.kubeconfig(_NAMESPACE)
        address = f"{LOOPBACK}:{free_port()}"
        command = [*BALLAST, "run", "--kubeconfig", kubeconfig, "--listen", address]
        operator = stack.enter_context(Process(command, folder / "ballast.log", cwd=folder))
        balanced = _wait_for_balance(operator, api, found)
        _show_moves(found, balanced)

        _heading(4, "Add a shard")
        _say(
            f"The controller is scaled to {_SHARDS + 1}. That restarts every pod, which rebuilds "
            f"all {len(found.clusters)} clusters' caches; spec.scaling.ceiling would avoid it. "
            "Then Ballast fills the new shard."
        )
        api.patch(_path("statefulsets", PROGRAM), argocd.stateful_set(_SHARDS + 1, port))
        argocd.roll(api, _NAMESPACE)
        grown = _wait_for_balance(operator, api, replace(balanced, shards=_SHARDS + 1))
        summary = _show_moves(balanced, grown)
        _say(
            "Each move builds one more cache. Under a ceiling those are the only ones, and "
            "Argo CD's own algorithms cannot have one. What they would move in this step:"
        )
        _show(_comparison(balanced, summary))

        _heading(5, "Look with kubectl")
        _kubectl(plane, "get", "shardpolicy")
        _kubectl(plane, "get", "configmap", shard_configmap(0), "-o", "jsonpath={.data.summary}")

        if keep:
            _stay_up(operator, address, api, found, kubeconfig)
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


def _reconcile(api: Client, cluster: str) -> None:
    """Mark an Application of the cluster as reconciled now, as its shard would after a move."""
    api.patch(_path("applications", f"{cluster}-0"), argocd.reconciled_patch())


def _wait_for_balance(operator: Process, api: Client, fleet: Fleet) -> Fleet:
    """Wait until the operator has balanced the fleet over its shards, and return it as placed."""

    def placed() -> dict[str, int | None]:
        time.sleep(0.2)
        if not api.get(_path("shardpolicies", argocd.POLICY)).get("status", {}).get("shards"):
            return {}
        report = REPORT.decode(api.get(_path("configmaps", REPORT.configmap))["binaryData"])
        in_parallel(partial(_reconcile, api), (c.name for c in report.clusters if c.unconfirmed))
        # The operator publishes the status last, so kubectl then shows all of this too.
        rows = api.get(_path("shardpolicies", argocd.POLICY))["status"]["shardLoads"]
        shown = [row["load"] for row in rows] == [shard.load for shard in report.shards]
        at_rest = any(each.reason in _AT_REST for each in report.conditions)
        done = at_rest and all(c.explicit and not c.unconfirmed for c in report.clusters)
        shards = {each.name: each.applied for each in report.clusters}
        return shards if shown and done and len(set(shards.values())) == fleet.shards else {}

    with _console.status("Waiting for the operator"):
        shards = operator.wait_until(placed, "a balanced fleet", 120)
    return replace(fleet, clusters=tuple(replace(c, shard=shards[c.name]) for c in fleet.clusters))


def _stay_up(operator: Process, address: str, api: Client, fleet: Fleet, kubeconfig: Path) -> None:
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
                argocd.roll(api, _NAMESPACE)
            for each in fleet.clusters:
                with suppress(RequestFailed):
                    _reconcile(api, each.name)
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
