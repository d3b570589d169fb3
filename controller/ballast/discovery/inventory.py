"""The trimmed records of every kind that Ballast reads, and the snapshot made from them."""

import functools
import heapq
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Generic, Protocol, TypeVar

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from ballast.discovery import applications, workloads
from ballast.discovery.argo_settings import read_settings
from ballast.discovery.configmaps import ABSENT, ConfigMap, decode_configmap
from ballast.discovery.controller import (
    choose_workload,
    contradictions,
    find_controller,
    node_multipliers,
    pods_of,
)
from ballast.discovery.routing import Router
from ballast.discovery.secrets import decode_secret
from ballast.discovery.wire import (
    CUT,
    MAX_DEPTH,
    Identity,
    Metadata,
    Named,
    Wire,
    at_any_depth,
    seconds,
    server_url,
    shallow,
)
from ballast.model import names
from ballast.model.objects import (
    App,
    ArgoResource,
    ClusterSecret,
    Pod,
    Policy,
    Ref,
    Route,
    Workload,
)
from ballast.model.policy import PolicySpec
from ballast.model.problems import Cause, Problem
from ballast.model.snapshot import ArgoSettings, Snapshot
from ballast.model.status import PolicyStatus

T = TypeVar("T")

# Of each kind. Anyone who may create an Application can make more.
MAX_NAMED_FLAWS = 20


_decode_name = msgspec.json.Decoder(Named).decode


ARGO = "argoproj.io/v1alpha1"


class _Policy(Wire):
    metadata: Metadata
    spec: Any = None
    status: Any = None


def decode_policy(raw: bytes) -> tuple[Identity, Policy]:
    wire = msgspec.json.decode(raw, type=_Policy)
    metadata = wire.metadata
    try:
        spec, defect = msgspec.convert(wire.spec or {}, PolicySpec, strict=False), ""
    except msgspec.ValidationError as error:
        spec, defect = PolicySpec(), f"its spec is invalid ({error}). Correct that field."
    try:
        status = msgspec.convert(wire.status or {}, PolicyStatus)
    except msgspec.ValidationError:
        status = PolicyStatus()
    ref = Ref("ShardPolicy", metadata.name, metadata.uid)
    created_at = seconds(metadata.creation_timestamp)
    return metadata, Policy(ref, metadata.generation, created_at, spec, defect, status)


def in_force(policies: Iterable[Policy]) -> tuple[Policy | None, list[Problem]]:
    """The oldest counts. Within one second, the one that Ballast has already acted on does."""

    def seniority(policy: Policy) -> tuple[float, bool, str]:
        return policy.created_at, policy.status.shards is None, policy.ref.name

    ranked = sorted(policies, key=seniority)
    problems = [
        Problem(
            Cause.DUPLICATE_POLICY,
            each.ref,
            f"it is ignored, since the older {ranked[0].ref} is in force. Delete one of the two.",
        )
        for each in ranked[1:]
    ]
    return (ranked[0] if ranked else None), problems


class Flaw(Struct, frozen=True):
    """What is wrong with an object's form."""

    message: str
    # All that Ballast needs of it was read all the same.
    harmless: bool = False


_TOO_DEEP = Flaw(
    f"it is nested more than {MAX_DEPTH} levels deep. Ballast has no use for that part and skips "
    "it, but other tools may fail on it.",
    harmless=True,
)


class Kind(Struct, frozen=True):
    name: str
    api_version: str
    plural: str
    trim: Callable[[bytes], tuple[Identity, Any]]

    def decode(self, raw: bytes) -> tuple[Identity, Any]:
        return at_any_depth(self.trim, raw)

    def read(self, raw: bytes, cut: bool = False) -> tuple[Identity, Any, Flaw | None]:
        """Fails only where not even a name can be read. `cut`: it is part of a `shallow` answer."""
        try:
            identity, record = self.trim(raw)
        except Exception as error:
            if isinstance(error, RecursionError) and not cut:
                return self.read(shallow(raw), cut=True)
            # Only these are known to quote nothing of the object.
            cause = error if isinstance(error, msgspec.ValidationError) else type(error).__name__
            flaw = Flaw(f"it cannot be read ({cause}). Correct it, or delete it.")
            return at_any_depth(_decode_name, raw).metadata, None, flaw
        return identity, record, _TOO_DEEP if cut and CUT in bytes(raw) else None

    def key(self, identity: Identity) -> str:
        """Applications alone can come from several namespaces."""
        return f"{identity.namespace}/{identity.name}" if self is APPLICATION else identity.name


def _workload(name: str) -> Kind:
    decode = functools.partial(workloads.decode_workload, name)
    return Kind(name, "apps/v1", f"{name.lower()}s", decode)


POLICY = Kind("ShardPolicy", names.API_VERSION, "shardpolicies", decode_policy)
SECRET = Kind("Secret", "v1", "secrets", decode_secret)
CONFIGMAP = Kind("ConfigMap", "v1", "configmaps", decode_configmap)
POD = Kind("Pod", "v1", "pods", workloads.decode_pod)
NODE = Kind("Node", "v1", "nodes", workloads.decode_node)
STATEFULSET = _workload("StatefulSet")
DEPLOYMENT = _workload("Deployment")
APPLICATION = Kind("Application", ARGO, "applications", applications.decode_application)
PROJECT = Kind("AppProject", ARGO, "appprojects", applications.decode_project)
ARGO_RESOURCE = Kind("ArgoCD", "argoproj.io/v1beta1", "argocds", workloads.decode_argo_resource)


class Store(Protocol):
    def __iter__(self) -> Iterator[str]: ...
    def get(self, key: str, /) -> Any: ...
    def put(self, key: str, record: Any, /) -> None: ...


class Records(dict[str, T], Generic[T]):
    def put(self, key: str, record: T | None) -> None:
        if record is None:
            self.pop(key, None)
        else:
            self[key] = record


class Inventory:
    def __init__(self, namespace: str, clock: Callable[[], float] = lambda: math.inf) -> None:
        self.namespace = namespace
        self.policies = Records[Policy]()
        self.secrets = Records[ClusterSecret]()
        self.configmaps = Records[ConfigMap]()
        self.pods = Records[Pod]()
        self.nodes = Records[Mapping[str, str]]()
        self.statefulsets = Records[Workload]()
        self.deployments = Records[Workload]()
        self.apps = applications.AppIndex(namespace, clock)
        self.projects = Records[tuple[str, ...]]()
        self.argo_resources = Records[ArgoResource]()
        self.stores: dict[Kind, Store] = {
            POLICY: self.policies,
            SECRET: self.secrets,
            CONFIGMAP: self.configmaps,
            POD: self.pods,
            NODE: self.nodes,
            STATEFULSET: self.statefulsets,
            DEPLOYMENT: self.deployments,
            APPLICATION: self.apps,
            PROJECT: self.projects,
            ARGO_RESOURCE: self.argo_resources,
        }
        self.flaws = {kind: Records[Flaw]() for kind in self.stores}
        self.start_routing_afresh()

    def start_routing_afresh(self) -> None:
        self._route_by(ArgoSettings())

    def _route_by(self, argo: ArgoSettings) -> None:
        self._router = Router(self.namespace, self.projects, argo)
        self.apps.retell()

    def put(self, kind: Kind, key: str, record: Any, flaw: Flaw | None = None) -> None:
        """An object that cannot be read is not an absent one, so its last record stays."""
        self.flaws[kind].put(key, flaw)
        if flaw is None or flaw.harmless:
            self.stores[kind].put(key, record)
        elif kind is CONFIGMAP:
            self.configmaps.put(key, ConfigMap(defect=flaw.message))

    def _flaw_problems(self) -> Iterator[Problem]:
        for kind, flaws in self.flaws.items():
            first = heapq.nsmallest(MAX_NAMED_FLAWS, flaws.items(), lambda f: (f[1].harmless, f[0]))
            for key, flaw in first:
                about = Ref(kind.name, key)
                yield Problem(Cause.UNREADABLE_OBJECT, about, flaw.message, flaw.harmless)

    def _blind_spot(self, workload: Workload | None) -> Problem | None:
        """An unreadable object without which any plan would be a guess."""
        for kind in (POLICY, SECRET, STATEFULSET, DEPLOYMENT, POD):
            for key, flaw in sorted(self.flaws[kind].items()):
                ours = workload is None or key.startswith(workload.ref.name)
                if not flaw.harmless and (ours or kind in (POLICY, SECRET)):
                    return Problem(Cause.UNREADABLE_OBJECT, Ref(kind.name, key), flaw.message)
        return None

    @property
    def server_of(self) -> Mapping[Route, str]:
        """As of the last snapshot."""
        return self._router.server_of

    def workload(self) -> tuple[Workload | None, Problem | None]:
        return choose_workload([*self.statefulsets.values(), *self.deployments.values()])

    def argo(self) -> ArgoSettings:
        return self._settings()[0]

    def _settings(self) -> tuple[ArgoSettings, list[Problem]]:
        workload, _ = self.workload()
        if workload is None:
            return read_settings(None, (), self.configmaps)
        pods = pods_of(workload, self.pods.values())
        argo, problems = read_settings(workload, pods, self.configmaps)
        return argo, [*contradictions(workload, self.configmaps), *problems]

    def spec(self) -> PolicySpec:
        policy, _ = in_force(self.policies.values())
        return policy.spec if policy else PolicySpec()

    def snapshot(self) -> Snapshot:
        policy, problems = in_force(self.policies.values())
        spec, (argo, argo_problems) = self.spec(), self._settings()
        workload, halt = self.workload()
        if (self._router.projects, self._router.argo) != (self.projects, argo):
            self._route_by(argo)
        routed = self._router.route(self.secrets, self.apps.news())

        used = {pod.node for pod in self.pods.values()}
        multipliers, node_problems = node_multipliers(
            {name: labels for name, labels in self.nodes.items() if name in used},
            spec.weights.node_label,
        )
        stored = self.configmaps.get(names.STATE_CONFIGMAP, ABSENT)
        overrides = self.configmaps.get(names.OVERRIDES_CONFIGMAP, ABSENT)
        if overrides.defect and spec.discovery.allow_overrides:
            # It may hold a pin or a hold that someone counts on.
            about = Ref("ConfigMap", names.OVERRIDES_CONFIGMAP)
            halt = Problem(Cause.UNREADABLE_OVERRIDES, about, overrides.defect)
        if stored.defect:
            about = Ref("ConfigMap", names.STATE_CONFIGMAP)
            halt = Problem(Cause.UNREADABLE_STATE, about, stored.defect)
        if policy and policy.defect:
            halt = Problem(Cause.INVALID_POLICY, policy.ref, policy.defect)
        halt = self._blind_spot(workload) or halt
        flaws = [each for each in self._flaw_problems() if each != halt]
        snapshot = Snapshot(
            namespace=self.namespace,
            policy=policy,
            clusters=routed.clusters,
            unlisted=routed.unlisted,
            argo=argo,
            controller=None
            if workload is None
            else find_controller(
                workload, self.pods.values(), self.configmaps, multipliers, self.argo_resources
            ),
            state=stored.state,
            overrides=overrides.overrides,
            problems=(*problems, *argo_problems, *flaws, *routed.problems, *node_problems),
            halt=halt,
            admission=names.ADMISSION_CONFIGMAP in self.configmaps,
            wished_splits={server_url(each.server): each.shards for each in spec.split},
        )
        return replace(
            snapshot, shared={server: self._apps_of(server) for server in snapshot.splits}
        )

    def _apps_of(self, server: str) -> dict[str, App]:
        routes = self._router.routes_to(server)
        return {key: app for route in routes for key, app in self.apps.keyed_on(route).items()}

    def detailed_snapshot(self) -> Snapshot:
        """With each cluster's destination namespaces, which the operator has no use for."""
        snapshot = self.snapshot()
        counts: dict[str, Counter[str]] = {}
        for route, server in self.server_of.items():
            apps = self.apps.on(route)
            counts.setdefault(server, Counter()).update(app.target_namespace for app in apps)
        return replace(snapshot, target_namespaces=counts)
