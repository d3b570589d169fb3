"""Kubernetes objects, trimmed to what Ballast reads. None of these can hold a credential."""

from collections.abc import Mapping

from msgspec import Struct

from ballast.model.capacity import GoSettings
from ballast.model.policy import PolicySpec
from ballast.model.sharing import Sidecar
from ballast.model.status import PolicyStatus


class Ref(Struct, frozen=True):
    """Names one object, for a message or an Event."""

    kind: str
    name: str
    uid: str = ""

    def __str__(self) -> str:
        return f"{self.kind} {self.name}"


class ClusterSecret(Struct, frozen=True):
    """One of Argo CD's cluster Secrets. `cluster_name` is its data.name."""

    name: str
    uid: str
    server: str = ""
    cluster_name: str = ""
    # data.shard as it is written, and as the number that Argo CD reads from that, if any.
    shard_text: str | None = None
    shard: int | None = None
    # The field managers that own data.shard, and the last one other than Ballast to write data.
    shard_managers: tuple[str, ...] = ()
    other_writer: str = ""
    immutable: bool = False
    # It has the annotation skip-reconcile.
    skipped: bool = False
    labels: Mapping[str, str] = {}
    # Only the annotations that start with ballast.dev/.
    annotations: Mapping[str, str] = {}
    # Why this Secret is no valid cluster, and the remedy.
    defect: str = ""
    # Argo CD's algorithms count it in spite of the defect.
    ranked: bool = False
    created_at: float = 0
    # Another tool's manifest sets data.shard, so that tool will keep writing it.
    shard_declared: bool = False
    # It has a label or an annotation that looks like a pin, and that Argo CD does not read.
    false_pin: bool = False
    # The annotation ballast.dev/retry. A change of it ends the back-off of a contested cluster.
    retry: str = ""
    # The resource that a controller makes it from, unless that controller keeps others' keys.
    made_from: Ref | None = None

    @property
    def ref(self) -> Ref:
        return Ref("Secret", self.name, self.uid)


class Route(Struct, frozen=True, cache_hash=True, gc=False):
    """All that decides which cluster an Application counts for."""

    namespace: str
    project: str
    server: str
    cluster_name: str


class Traits(Struct, frozen=True, gc=False):
    """What an Application has in common with many others, so that they can share one record."""

    comparison_failed: bool = False
    # A sync or a deletion is running.
    busy: bool = False
    # It has an error of its own, so its status tells nothing of the pod that runs it.
    own_error: bool = False
    # A pod that had lost its cluster, or had yet to see it, has left an error on it.
    disowned: bool = False
    # The annotation that says which member of a shared cluster runs it.
    owner: str | None = None
    # It has been asked to refresh, and no pod has done so yet.
    refreshing: bool = False
    # An ApplicationSet owns it.
    generated: bool = False
    # The kinds that it manages, with those of its hooks.
    kinds: frozenset[str] = frozenset()
    # When someone other than Ballast was last seen to change `owner`.
    overruled_at: float = 0


class App(Struct, frozen=True, gc=False):
    """An Application. A fleet may have 100,000 of them, so every field counts."""

    route: Route
    target_namespace: str = ""
    created_at: float = 0
    reconciled_at: float = 0
    # How many resources it manages.
    resources: int = 0
    traits: Traits = Traits()


class Tally(Struct, frozen=True):
    """A set of Applications, summed."""

    apps: int = 0
    busy: int = 0
    resources: int = 0
    # The times of the newest reconciliation, of the newest one without a ComparisonError, and of
    # the oldest creation.
    reconciled_at: float = 0
    compared_at: float = 0
    created_at: float = 0
    # A few of them as namespace/name, cheapest to refresh first.
    examples: tuple[str, ...] = ()
    # How many have an error of their own, and which have an error that a former owner left.
    own_errors: int = 0
    disowned: tuple[str, ...] = ()
    # How many have an error, or have yet to be reconciled, and so may not list their resources.
    uncompared: int = 0

    @property
    def witnesses(self) -> int:
        """How many of the Applications could show by their status that a pod works on them."""
        return self.apps - self.own_errors


class Variable(Struct, frozen=True):
    """An environment variable. With neither a value nor a ConfigMap, Ballast cannot read it."""

    value: str | None = None
    configmap: str | None = None
    key: str = ""
    position: int = 0
    # The earlier entry of this name, which holds where an optional key is missing.
    earlier: "Variable | None" = None


class Container(Struct, frozen=True):
    """The application controller's container, with only the settings that concern sharding."""

    name: str = ""
    position: int = 0
    flags: Mapping[str, str] = {}
    env: Mapping[str, Variable] = {}
    # ConfigMaps that are read whole, each with its prefix. None stands for a Secret.
    env_from: tuple[tuple[str | None, str], ...] = ()
    has_env: bool = False
    metrics_port: int = 8082
    # Argo CD's version, where the image's tag tells it.
    version: tuple[int, int, int] | None = None
    # A script starts the controller, with flags and variables that Ballast cannot see.
    scripted: bool = False
    # In a Pod, this is the limit in force, which a resize in place may have yet to raise.
    memory_limit_mib: int | None = None
    memory_request_mib: int | None = None
    # As far as `env` has them as literals. A running pod's metrics may know better.
    go: GoSettings = GoSettings()
    sidecar: Sidecar | None = None


class Workload(Struct, frozen=True):
    """A StatefulSet or a Deployment that may be the application controller."""

    ref: Ref
    generation: int
    replicas: int
    selector: Mapping[str, str]
    container: Container
    # A rollout is under way.
    rolling: bool = False
    # A change of the template restarts the pods, which OnDelete or a partition would prevent.
    rolls_itself: bool = True
    # It makes no pod while an earlier one is unready, as a StatefulSet does by default.
    in_order: bool = True
    update_revision: str = ""
    # The name of the ArgoCD resource, under argocd-operator.
    owner: str | None = None
    # The field manager of a tool that applies it from a manifest, such as helm.
    installer: str = ""


class Pod(Struct, frozen=True):
    name: str
    uid: str
    labels: Mapping[str, str]
    container: Container
    node: str = ""
    addresses: tuple[str, ...] = ()
    ready: bool = False
    # Since when it has not been ready.
    unready_at: float | None = None
    created_at: float = 0
    started_at: float = 0
    # When a container beside the controller's was last started again, or 0 if none was.
    sidecar_restarted_at: float = 0
    crashed_at: float | None = None
    crash: str = ""
    # That crash was a kill for memory, as far as can be told.
    killed: bool = False
    # How long the container had run before it.
    run_seconds: float = 0
    restarts: int = 0
    # Its last crash came within half an hour of another.
    crashes_often: bool = False
    # The kubelet has ended it because its Node ran out of memory. Such a pod never runs again.
    evicted: bool = False


class ArgoResource(Struct, frozen=True):
    """argocd-operator's ArgoCD resource."""

    ref: Ref
    generation: int
    shards: int
    # Why its shard count cannot be set from outside.
    obstacle: str = ""


class Policy(Struct, frozen=True):
    """A ShardPolicy."""

    ref: Ref
    generation: int
    created_at: float
    spec: PolicySpec
    # Why its spec cannot be read. `spec` then holds the defaults, and nothing is written.
    defect: str = ""
    status: PolicyStatus = PolicyStatus()
