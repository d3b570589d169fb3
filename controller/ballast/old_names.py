"""Keeps the Python names of earlier releases working (docs/internals/development.md)."""

import importlib
import sys
from collections.abc import Sequence
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder
from operator import attrgetter
from types import ModuleType

# Each old module, and the one that it is now. Both are under `ballast`.
MOVED = {
    "discovery.metrics_page": "scrape.metrics_page",
    "discovery.stored": "storage.formats",
    "kube.crd_check": "reconciler.crd_check",
    "kube.publisher": "reconciler.publisher",
    "kube.scraper": "scrape.scraper",
    "kube.stored": "storage.access",
    "planning.fleet_terms": "planning.whatif.fleet_terms",
    "planning.health": "planning.decide.shards.health",
    "planning.histories": "planning.whatif.histories",
    "planning.live_fleet": "planning.whatif.live_fleet",
    "planning.preview": "planning.whatif.preview",
    "planning.release": "planning.whatif.release",
    "planning.ring": "planning.placement.ring",
    "planning.setting_values": "planning.settings.parse",
    "planning.simulation": "planning.whatif.simulate",
    "planning.sizing": "planning.decide.scaling.recommend",
    "planning.smoothing": "scrape.smoothing",
    "planning.splitting": "planning.whatif.split",
    "planning.strategies": "planning.whatif.plan",
    "reconciler.alarm": "reconciler.wakeup",
    "serve.board": "serve.latest",
}
# By today's module: each old name or attribute, and what it is called now.
RENAMED = {
    "kube.api": {"ApiError.passing": "transient"},
    "model.decision": {"Decision.attention": "watched"},
    "model.health": {"Sign": "PodSymptom"},
    "model.report": {"Hold": "Restriction"},
    "model.state": {
        "Change.PIN": "RECORD",
        "ClusterRecord.busy_since": "syncing_since",
        "ClusterRecord.rival": "other_writer",
        "Handover.flight": "left_failing_shard",
        "Intent.flight": "leaves_failing_shard",
        "Memory": "ClusterRecord",
        "ShardMemory": "ShardRecord",
        "ShardRecord.sign": "symptom",
        "State.beliefs": "pod_counts",
        "State.next_pin_at": "next_record_at",
        "State.wish": "pending_resize",
        "Wish": "PendingResize",
    },
    "reconciler.wakeup": {"Alarm": "Wakeup"},
    "sandbox.demo_fleet": {"DemoFleet.pinned": "recorded"},
    "serve.latest": {"Board": "LatestReport"},
}


class _Moved(Loader):
    def __init__(self, today: str) -> None:
        self._today = today

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = importlib.import_module(f"ballast.{self._today}")


class _Renamed(Loader):
    def __init__(self, loader: Loader, names: dict[str, str]) -> None:
        self._loader, self._names = loader, names

    def __getattr__(self, name: str) -> object:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        self._loader.exec_module(module)
        for old, new in self._names.items():
            path, _, name = old.rpartition(".")
            owner = attrgetter(path)(module) if path else module
            setattr(owner, name, getattr(owner, new))


class OldNames(MetaPathFinder):
    """Acts only when one of these modules is imported, so that start-up loads nothing more."""

    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        package, _, name = fullname.partition(".")
        if package != "ballast":
            return None
        if name in MOVED:
            return ModuleSpec(fullname, _Moved(MOVED[name]))
        spec = PathFinder.find_spec(fullname, path) if name in RENAMED else None
        if spec and spec.loader:
            spec.loader = _Renamed(spec.loader, RENAMED[name])
        return spec
