"""The trimmed records of every kind that Ballast reads, and the snapshot made from them."""

import functools
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Generic, Protocol, TypeVar

from msgspec import Struct
from msgspec.structs import replace

from ballast.discovery import applications, workloads
from ballast.discovery.configmaps import ConfigMap, decode_configmap
from ballast.discovery.controller import (
    argo_settings,
    choose_workload,
    find_controller,
    node_multipliers,
)
from ballast.discovery.policies import decode_policy, in_force
from ballast.discovery.routing import ClusterMemo, route_applications
from ballast.discovery.secrets import decode_secret
from ballast.discovery.wire import Identity
from ballast.model import names
from ballast.model.objects import ArgoResource, ClusterSecret, Pod, Policy, Ref, Route, Workload
from ballast.model.policy import PolicySpec
from ballast.model.problems import Cause, Problem
from ballast.model.snapshot import ArgoSettings, Snapshot

T = TypeVar("T")


class Kind(Struct, frozen=True):
    name: str
    api_version: str
    plural: str
    decode: Callable[[bytes], tuple[Identity, Any]]

    def key(self, identity: Identity) -> str:
        """Applications alone can come from several namespaces."""
        return f"{identity.namespace}/{identity.name}" if self is APPLICATION else identity.name


def _workload(name: str) -> Kind:
    decode = functools.partial(workloads.decode_workload, name)
    return Kind(name, "apps/v1", f"{name.lower()}s", decode)


ARGO = "argoproj.io/v1alpha1"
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
    def __init__(self, namespace: str) -> None:
        self.namespace = namespace
        self.policies = Records[Policy]()
        self.secrets = Records[ClusterSecret]()
        self.configmaps = Records[ConfigMap]()
        self.pods = Records[Pod]()
        self.nodes = Records[Mapping[str, str]]()
        self.statefulsets = Records[Workload]()
        self.deployments = Records[Workload]()
        self.apps = applications.AppIndex(namespace)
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
        # As of the last snapshot.
        self._clusters = ClusterMemo()
        self.server_of: Mapping[Route, str] = {}

    def workload(self) -> tuple[Workload | None, Problem | None]:
        return choose_workload([*self.statefulsets.values(), *self.deployments.values()])

    def argo(self) -> ArgoSettings:
        return argo_settings(self.workload()[0], self.configmaps)

    def spec(self) -> PolicySpec:
        policy, _ = in_force(self.policies.values())
        return policy.spec if policy else PolicySpec()

    def snapshot(self) -> Snapshot:
        policy, problems = in_force(self.policies.values())
        spec, argo = self.spec(), self.argo()
        workload, halt = self.workload()
        routed = route_applications(
            self.namespace,
            self.secrets.values(),
            self.apps.tallies(),
            self.projects,
            argo,
            self._clusters,
        )
        self.server_of = routed.server_of

        used = {pod.node for pod in self.pods.values()}
        multipliers, node_problems = node_multipliers(
            {name: labels for name, labels in self.nodes.items() if name in used},
            spec.weights.node_label,
        )
        stored = self.configmaps.get(names.STATE_CONFIGMAP, ConfigMap())
        overrides = self.configmaps.get(names.OVERRIDES_CONFIGMAP, ConfigMap())
        if overrides.defect and spec.discovery.allow_overrides:
            # It may hold a pin or a hold that someone counts on.
            about = Ref("ConfigMap", names.OVERRIDES_CONFIGMAP)
            halt = Problem(Cause.UNREADABLE_OVERRIDES, about, overrides.defect)
        if stored.defect:
            about = Ref("ConfigMap", names.STATE_CONFIGMAP)
            halt = Problem(Cause.UNREADABLE_STATE, about, stored.defect)
        if policy and policy.defect:
            halt = Problem(Cause.INVALID_POLICY, policy.ref, policy.defect)
        return Snapshot(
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
            problems=(*problems, *routed.problems, *node_problems),
            halt=halt,
        )

    def detailed_snapshot(self) -> Snapshot:
        """With each cluster's destination namespaces, which the operator has no use for."""
        snapshot = self.snapshot()
        counts: dict[str, Counter[str]] = {}
        for route, server in self.server_of.items():
            apps = self.apps.on(route)
            counts.setdefault(server, Counter()).update(app.target_namespace for app in apps)
        return replace(snapshot, target_namespaces=counts)
