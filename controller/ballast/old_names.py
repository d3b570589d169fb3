"""Keeps the Python names of earlier releases working (docs/internals/development.md)."""

import functools
import importlib
import pkgutil
import sys
from collections.abc import Callable, Sequence
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder
from operator import attrgetter
from types import ModuleType
from typing import Any

# Each old module, and the one that it is now. Both are under `ballast`.
MOVED = {
    "discovery.metrics_page": "scrape.metrics_page",
    "discovery.stored": "storage.formats",
    "kube.crd_check": "reconciler.crd_check",
    "kube.publisher": "reconciler.publisher",
    "kube.scraper": "scrape.scraper",
    "kube.stored": "storage.access",
    "planning.fallback": "planning.argocd.owners",
    "planning.fleet_terms": "planning.whatif.fleet_terms",
    "planning.health": "planning.decide.shards.health",
    "planning.histories": "planning.whatif.histories",
    "planning.live_fleet": "planning.whatif.live_fleet",
    "planning.owner_settings": "planning.settings.resolve",
    "planning.ownership": "planning.decide.clusters.ownership",
    "planning.preview": "planning.whatif.preview",
    "planning.release": "planning.whatif.release",
    "planning.reporting": "planning.decide.report",
    "planning.resize_safety": "planning.decide.scaling.preconditions",
    "planning.ring": "planning.placement.ring",
    "planning.rivals": "planning.decide.clusters.other_writers",
    "planning.setting_values": "planning.settings.parse",
    "planning.shares": "planning.placement.shares",
    "planning.simulation": "planning.whatif.simulate",
    "planning.sizing": "planning.decide.scaling.recommend",
    "planning.smoothing": "scrape.smoothing",
    "planning.splitting": "planning.whatif.split",
    "planning.strategies": "planning.whatif.plan",
    "planning.topology": "planning.decide.shards.topology",
    "reconciler.alarm": "reconciler.wakeup",
    "serve.board": "serve.latest",
}
# By today's module: each old name, attribute or `callable(keyword)`, and what it is called now.
# A name that has gone to another module is given as `module:name`.
RENAMED = {
    "discovery.controller": {"argo_settings": "old_calls:argo_settings"},
    "discovery.inventory": {"Kind(decode)": "trim"},
    "discovery.routing": {"route_applications": "old_calls:route_applications"},
    "files.documents": {"Lined": "files.values:Lined"},
    "kube.api": {"ApiError.passing": "transient"},
    "model.cluster_record": {
        "Change.PIN": "RECORD",
        "ClusterRecord.busy_since": "syncing_since",
        "ClusterRecord.rival": "other_writer",
        "Handover.flight": "left_failing_shard",
        "Intent.flight": "leaves_failing_shard",
    },
    "model.decision": {"Decision.attention": "watched"},
    "model.health": {"Sign": "PodSymptom"},
    "model.report": {"Hold": "Restriction"},
    "model.state": {
        "Memory": "ClusterRecord",
        "ShardMemory": "ShardRecord",
        "ShardRecord.sign": "symptom",
        "State.beliefs": "pod_counts",
        "State.next_pin_at": "next_record_at",
        "State.wish": "pending_resize",
        "Wish": "PendingResize",
    },
    "planning.argocd.owners": {"Fallback": "old_calls:Fallback"},
    "planning.decide.clusters.ownership": {"is_ours(memory)": "record"},
    "planning.decide.shards.health": {"Shard.memory": "record"},
    "planning.placement.shares": {"carries": "_carries", "divide": "old_calls:divide"},
    "planning.settings.resolve": {"values_of": "planning.settings.values:values_of"},
    "planning.whatif.preview": {"Previewed.hold": "restriction"},
    "reconciler.loop": {"Reconciler(board)": "latest"},
    "reconciler.wakeup": {"Alarm": "Wakeup"},
    "sandbox.demo_fleet": {"DemoFleet.pinned": "recorded"},
    "serve.dns": {"Responder(board)": "latest"},
    "serve.http": {"serve_http(board)": "latest"},
    "serve.latest": {"Board": "LatestReport"},
    "serve.metrics": {"Metrics(board)": "latest"},
    "views.overview": {"shard_summary": "old_calls:shard_summary"},
    "views.plan": {"shards_table(giants)": "oversized"},
}


@functools.cache
def _todays_keyword(called: Any, given: str) -> str:
    """A renamed attribute is a renamed keyword of its class too, and of every subclass."""
    for each in getattr(called, "__mro__", [called]):
        names = RENAMED.get(each.__module__.removeprefix("ballast."), {})
        owner = each.__qualname__.removesuffix(".__init__")
        if name := names.get(f"{owner}({given})") or names.get(f"{owner}.{given}"):
            return name
    return given


def todays_keywords(called: Any, keywords: dict[str, Any]) -> dict[str, Any]:
    today = {}
    for given, value in keywords.items():
        name = _todays_keyword(called, given)
        if name in today:
            raise TypeError(f"{name!r} is given under both its old name and its new one")
        today[name] = value
    return today


def _taking_old_keywords(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def call(*args: Any, **keywords: Any) -> Any:
        return function(*args, **(keywords and todays_keywords(function, keywords)))

    return call


def _from_elsewhere(module: str, places: dict[str, str], name: str) -> Any:
    """On first use, since that other module may itself import this one."""
    if name not in places:
        raise AttributeError(f"module {module!r} has no attribute {name!r}")
    return pkgutil.resolve_name(f"ballast.{places[name]}")


def _restore(module: ModuleType, old: str, new: str) -> None:
    called, is_keyword, _ = old.partition("(")
    if not is_keyword:
        path, _, name = old.rpartition(".")
        owner = attrgetter(path)(module) if path else module
        setattr(owner, name, getattr(owner, new))
        getattr(owner, "__all__", []).append(name)
    elif not isinstance(target := getattr(module, called), type):
        setattr(module, called, _taking_old_keywords(target))
    # A record has no __init__, and its metaclass translates.
    elif init := vars(target).get("__init__"):
        target.__init__ = _taking_old_keywords(init)  # type: ignore[misc]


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
        places = {old: new for old, new in self._names.items() if ":" in new}
        vars(module)["__getattr__"] = functools.partial(_from_elsewhere, module.__name__, places)
        for old in self._names.keys() - places.keys():
            _restore(module, old, self._names[old])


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
