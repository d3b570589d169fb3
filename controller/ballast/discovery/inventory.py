"""Holds a small record of every object that Ballast reads, and makes snapshots from the records.

This is where the watches meet the decision. A cluster Secret passes through in three steps:

1. Its reflector (`kube/reflector.py`) hands the JSON to `SECRET.read`, which trims it to a
   ClusterSecret without credentials (`secrets.py`).
2. The reflector puts that record into the Inventory, in place of the last one of that name.
3. When the loop calls `Inventory.snapshot`, the Router (`routing.py`) joins the Secret to its
   Applications as a Cluster. The Snapshot, with all the clusters, goes on to `decide`.

Every other kind takes the first two steps in the same way, with a decoder of its own. The CLI fills
an Inventory from one list of each kind, or from a file (`offline.py`).
"""

import functools
import heapq
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Generic, Protocol, TypeVar

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from ballast.discovery import applications, wire, workloads
from ballast.discovery.argo_settings import read_settings
from ballast.discovery.configmaps import ABSENT, ConfigMap, decode_configmap
from ballast.discovery.controller import (
    choose_workload,
    contradictions,
    find_controller,
    node_multipliers,
    pods_of,
)
from ballast.discovery.credentials import server_url
from ballast.discovery.routing import Router
from ballast.discovery.secrets import decode_secret
from ballast.discovery.wire import Identity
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
from ballast.model.snapshot import ArgoSettings, Controller, Snapshot
from ballast.model.status import PolicyStatus

T = TypeVar("T")


# Kinds, and how to read an object of each


class Flaw(Struct, frozen=True):
    """Why an object could not be decoded, or not in full."""

    message: str
    # True if everything that Ballast needs of the object could still be read.
    harmless: bool = False


_TOO_DEEP = Flaw(
    f"it is nested more than {wire.MAX_DEPTH} levels deep. Ballast has no use for that part and "
    "skips it, but other tools may fail on it.",
    harmless=True,
)


_decode_name = msgspec.json.Decoder(wire.Named).decode


class Kind(Struct, frozen=True):
    """A kind of Kubernetes object that Ballast reads: its place in the API, and its decoder."""

    name: str
    api_version: str
    plural: str
    # Turns an object's JSON into its identity and its record. The record is None for an object
    # that does not concern Ballast.
    trim: Callable[[bytes], tuple[Identity, Any]]

    def decode(self, raw: bytes) -> tuple[Identity, Any]:
        """Return an object's identity and record. Unlike `read`, raise if it is malformed."""
        return wire.at_any_depth(self.trim, raw)

    def read(self, raw: bytes, cut: bool = False) -> tuple[Identity, Any, Flaw | None]:
        """Return an object's identity, its record and any flaw in it.

        A malformed object gives a flaw and no record, so that it cannot stop a watch. This raises
        only if not even its name can be read. `cut` says that `raw` is part of an answer that has
        been through `shallow`.
        """
        try:
            identity, record = self.trim(raw)
        except Exception as error:
            if isinstance(error, RecursionError) and not cut:
                return self.read(wire.shallow(raw), cut=True)
            # Only a ValidationError is known to quote nothing of the object, such as a credential.
            cause = error if isinstance(error, msgspec.ValidationError) else type(error).__name__
            flaw = Flaw(f"it cannot be read ({cause}). Correct it, or delete it.")
            return wire.at_any_depth(_decode_name, raw).metadata, None, flaw
        was_cut = cut and wire.CUT in bytes(raw)
        return identity, record, (_TOO_DEEP if was_cut else None)

    def key(self, identity: Identity) -> str:
        """Return an object's key in its store.

        That is its name, or namespace/name for an Application: only those come from several
        namespaces.
        """
        return f"{identity.namespace}/{identity.name}" if self is APPLICATION else identity.name


class _Policy(wire.Described):
    spec: Any = None
    status: Any = None


def _decode_policy(raw: bytes) -> tuple[Identity, Policy]:
    """Decode a ShardPolicy. A bad spec becomes its `defect`, and a bad status is left out."""
    policy = msgspec.json.decode(raw, type=_Policy)
    metadata = policy.metadata
    try:
        spec = msgspec.convert(policy.spec or {}, PolicySpec, strict=False)
        defect = ""
    except msgspec.ValidationError as error:
        spec = PolicySpec()
        defect = f"its spec is invalid ({error}). Correct that field."
    try:
        status = msgspec.convert(policy.status or {}, PolicyStatus)
    except msgspec.ValidationError:
        status = PolicyStatus()
    ref = Ref("ShardPolicy", metadata.name, metadata.uid)
    created_at = wire.seconds(metadata.creation_timestamp)
    return metadata, Policy(ref, metadata.generation, created_at, spec, defect, status)


def in_force(policies: Iterable[Policy]) -> tuple[Policy | None, list[Problem]]:
    """Return the policy that Ballast obeys, and a problem for each other one.

    The oldest wins. Of those created in the same second, one that Ballast has already acted on
    wins.
    """

    def seniority(policy: Policy) -> tuple[float, bool, str]:
        return policy.created_at, policy.status.shards is None, policy.ref.name

    ranked = sorted(policies, key=seniority)
    if not ranked:
        return None, []
    message = f"it is ignored, since the older {ranked[0].ref} is in force. Delete one of the two."
    return ranked[0], [Problem(Cause.DUPLICATE_POLICY, each.ref, message) for each in ranked[1:]]


def _workload_kind(name: str) -> Kind:
    decode = functools.partial(workloads.decode_workload, name)
    return Kind(name, "apps/v1", f"{name.lower()}s", decode)


_ARGO = "argoproj.io/v1alpha1"

POLICY = Kind("ShardPolicy", names.API_VERSION, "shardpolicies", _decode_policy)
SECRET = Kind("Secret", "v1", "secrets", decode_secret)
CONFIGMAP = Kind("ConfigMap", "v1", "configmaps", decode_configmap)
POD = Kind("Pod", "v1", "pods", workloads.decode_pod)
NODE = Kind("Node", "v1", "nodes", workloads.decode_node)
STATEFULSET = _workload_kind("StatefulSet")
DEPLOYMENT = _workload_kind("Deployment")
APPLICATION = Kind("Application", _ARGO, "applications", applications.decode_application)
PROJECT = Kind("AppProject", _ARGO, "appprojects", applications.decode_project)
ARGO_RESOURCE = Kind("ArgoCD", "argoproj.io/v1beta1", "argocds", workloads.decode_argo_resource)


# The records, and the snapshot that is made from them

# The most flaws that are reported for each kind. Anyone who may create an Application can add more.
MAX_NAMED_FLAWS = 20


class _Store(Protocol):
    """The records of one kind, by key. Putting None removes a record."""

    def __iter__(self) -> Iterator[str]: ...
    def get(self, key: str, /) -> Any: ...
    def put(self, key: str, record: Any, /) -> None: ...


class _Records(dict[str, T], Generic[T]):
    """The store of every kind but Applications, which have an index of their own."""

    def put(self, key: str, record: T | None) -> None:
        if record is None:
            self.pop(key, None)
        else:
            self[key] = record


class _Pods(_Records[Pod]):
    """The pods that may run, and when others were evicted for memory.

    A StatefulSet replaces an evicted pod within moments, and the new one shows nothing of that. So
    the eviction is noted as it passes, and does not depend on a snapshot being taken just then.
    """

    # A Deployment's pods have new names each time, so only this many evictions are kept.
    _MOST_EVICTIONS = 1000

    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        # By the pod's name: its UID and the time.
        self.evictions: dict[str, tuple[str, float]] = {}

    def put(self, key: str, record: Pod | None) -> None:
        if record and record.evicted:
            if self.evictions.get(key, ("", 0))[0] != record.uid:
                self.evictions.pop(key, None)
                self.evictions[key] = record.uid, record.unready_at or self._clock()
            if len(self.evictions) > self._MOST_EVICTIONS:
                del self.evictions[next(iter(self.evictions))]
            record = None
        super().put(key, record)


class Inventory:
    """The latest record of every object that Ballast reads from one Argo CD.

    `clock` gives the current time, against which Applications' timestamps are checked. By default
    none is doubted.
    """

    def __init__(self, namespace: str, clock: Callable[[], float] = lambda: math.inf) -> None:
        self.namespace = namespace
        self.policies = _Records[Policy]()
        self.secrets = _Records[ClusterSecret]()
        self.configmaps = _Records[ConfigMap]()
        self.pods = _Pods(clock)
        # Each Node's labels.
        self.nodes = _Records[Mapping[str, str]]()
        self.statefulsets = _Records[Workload]()
        self.deployments = _Records[Workload]()
        self.apps = applications.AppIndex(namespace, clock)
        # Each AppProject's source namespaces.
        self.projects = _Records[tuple[str, ...]]()
        self.argo_resources = _Records[ArgoResource]()
        self.stores: dict[Kind, _Store] = {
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
        self.flaws = {kind: _Records[Flaw]() for kind in self.stores}
        self.reset_router()

    def put(self, kind: Kind, key: str, record: Any, flaw: Flaw | None = None) -> None:
        """Store what `Kind.read` gave for an object. With no record and no flaw, forget it.

        An object that cannot be read is not an absent one, so its last record stays. A ConfigMap's
        is replaced by one that has only the defect, since its old content may mislead.
        """
        self.flaws[kind].put(key, flaw)
        if flaw is None or flaw.harmless:
            self.stores[kind].put(key, record)
        elif kind is CONFIGMAP:
            self.configmaps.put(key, ConfigMap(defect=flaw.message))

    def snapshot(self) -> Snapshot:
        """Return all that the records say now. Later changes do not alter the result."""
        policy, policy_problems = in_force(self.policies.values())
        spec = self.spec()
        argo, argo_problems = self._settings()
        workload, ambiguity = self.workload()

        if (self._router.projects, self._router.argo) != (self.projects, argo):
            self._new_router(argo)
        routed = self._router.route(self.secrets, self.apps.take_changes())

        controller, node_problems = self._controller(workload, spec)
        halt = self._blocking_flaw(workload) or self._blocking_defect(policy, spec) or ambiguity
        flaws = [each for each in self._flaw_problems() if each != halt]
        history = self.configmaps.get(names.HISTORY_CONFIGMAP, ABSENT)
        if history.defect:
            about = Ref("ConfigMap", names.HISTORY_CONFIGMAP)
            flaws.append(Problem(Cause.UNREADABLE_OBJECT, about, history.defect))
        stand_ins = dict(self._router.stand_ins)
        state = self.configmaps.get(names.STATE_CONFIGMAP, ABSENT).state
        overrides = self.configmaps.get(names.OVERRIDES_CONFIGMAP, ABSENT).overrides
        snapshot = Snapshot(
            namespace=self.namespace,
            policy=policy,
            clusters=routed.clusters,
            unlisted=routed.unlisted,
            argo=argo,
            controller=controller,
            # Earlier releases stored digests where there are now stand-ins.
            state=state and state.renamed(stand_ins),
            overrides=tuple(
                replace(o, server=stand_ins.get(o.server, o.server)) for o in overrides
            ),
            stand_ins=stand_ins,
            history_serial=history.history.serial if history.history else 0,
            managed_kinds=self.apps.managed_kinds(),
            problems=(*policy_problems, *argo_problems, *flaws, *routed.problems, *node_problems),
            halt=halt,
            admission=names.ADMISSION_CONFIGMAP in self.configmaps,
            wanted_members={server_url(each.server): each.shards for each in spec.split},
        )
        # Only a cluster that is shared, or is changing hands, needs its Applications one by one.
        records = snapshot.state.clusters.items() if snapshot.state else ()
        changing = [s for s, each in records if each.handover and not each.handover.confirmed]
        changing += [each.server for each in routed.clusters if each.tally.disowned]
        return replace(
            snapshot,
            shared={server: self.apps_of(server) for server in snapshot.splits},
            handed_over={server: self.apps_of(server) for server in changing},
        )

    def detailed_snapshot(self) -> Snapshot:
        """Return a snapshot that also counts each cluster's Applications by target namespace.

        This visits every Application, and only the CLI needs it.
        """
        snapshot = self.snapshot()
        counts = {
            each.server: Counter(app.target_namespace for app in self.apps_of(each.server).values())
            for each in snapshot.clusters
            if each.tally.apps
        }
        return replace(snapshot, target_namespaces=counts)

    def spec(self) -> PolicySpec:
        """Return the spec of the policy in force, or the defaults if there is no policy."""
        policy, _ = in_force(self.policies.values())
        return policy.spec if policy else PolicySpec()

    def workload(self) -> tuple[Workload | None, Problem | None]:
        """Return the application controller's workload, and a problem if more than one runs."""
        return choose_workload([*self.statefulsets.values(), *self.deployments.values()])

    def argo(self) -> ArgoSettings:
        """Return the settings that Argo CD's controller pods run with."""
        return self._settings()[0]

    def server_of(self, route: Route) -> str:
        """Return the server that a route led to in the last snapshot, or "" if to none."""
        server = self._router.server_of.get(route, "")
        return self._router.stand_ins.get(server, server)

    def reset_router(self) -> None:
        """Discard the Router's results, which a snapshot that failed may have left half updated."""
        self._new_router(ArgoSettings())

    def _new_router(self, argo: ArgoSettings) -> None:
        self._router = Router(self.namespace, self.projects, argo)
        self.apps.mark_all_changed()

    def apps_of(self, server: str) -> dict[str, App]:
        """Return the Applications that led to this server in the last snapshot, by key."""
        routes = self._router.routes_to(server)
        return {key: app for route in routes for key, app in self.apps.on_route(route).items()}

    def _settings(self) -> tuple[ArgoSettings, list[Problem]]:
        workload, _ = self.workload()
        if workload is None:
            return read_settings(None, (), self.configmaps)
        pods = pods_of(workload, self.pods.values())
        argo, problems = read_settings(workload, pods, self.configmaps)
        return argo, [*contradictions(workload, self.configmaps), *problems]

    def _controller(
        self, workload: Workload | None, spec: PolicySpec
    ) -> tuple[Controller | None, list[Problem]]:
        """Return the controller with its pods, and the problems with their Nodes' weight labels."""
        pods = self.pods.values()
        used = {pod.node for pod in pods}
        nodes = {name: labels for name, labels in self.nodes.items() if name in used}
        multipliers, problems = node_multipliers(nodes, spec.weights.node_label)
        if workload is None:
            return None, problems
        evicted = {name: at for name, (_, at) in self.pods.evictions.items()}
        found = find_controller(
            workload, pods, self.configmaps, multipliers, self.argo_resources, evicted
        )
        return found, problems

    def _blocking_flaw(self, workload: Workload | None) -> Problem | None:
        """Return the problem of an unreadable object without which any plan would be a guess."""
        for kind in (POLICY, SECRET, STATEFULSET, DEPLOYMENT, POD):
            for key, flaw in sorted(self.flaws[kind].items()):
                # Of an unreadable workload or Pod, only the name can show whose it is.
                of_controller = workload is None or key.startswith(workload.ref.name)
                if not flaw.harmless and (of_controller or kind in (POLICY, SECRET)):
                    return Problem(Cause.UNREADABLE_OBJECT, Ref(kind.name, key), flaw.message)
        return None

    def _blocking_defect(self, policy: Policy | None, spec: PolicySpec) -> Problem | None:
        """Return the problem of an invalid policy, stored state or set of overrides."""
        if policy and policy.defect:
            return Problem(Cause.INVALID_POLICY, policy.ref, policy.defect)
        if defect := self.configmaps.get(names.STATE_CONFIGMAP, ABSENT).defect:
            return Problem(Cause.UNREADABLE_STATE, Ref("ConfigMap", names.STATE_CONFIGMAP), defect)
        defect = self.configmaps.get(names.OVERRIDES_CONFIGMAP, ABSENT).defect
        if defect and spec.discovery.allow_overrides:
            # The overrides may include a pin or a hold that someone counts on.
            about = Ref("ConfigMap", names.OVERRIDES_CONFIGMAP)
            return Problem(Cause.UNREADABLE_OVERRIDES, about, defect)
        return None

    def _flaw_problems(self) -> Iterator[Problem]:
        """Yield a problem for the first few flaws of each kind, the harmful ones first."""
        for kind, flaws in self.flaws.items():
            ranked = ((flaw.harmless, key, flaw.message) for key, flaw in flaws.items())
            for harmless, key, message in heapq.nsmallest(MAX_NAMED_FLAWS, ranked):
                yield Problem(Cause.UNREADABLE_OBJECT, Ref(kind.name, key), message, harmless)
