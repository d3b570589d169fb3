"""The ShardPolicy's spec. The CRD and its reference page are rendered from these types."""

from enum import StrEnum
from typing import Annotated, Any

from msgspec import Meta, Struct

from ballast.model.placement import MAX_SHARDS

YEAR = 365 * 24 * 3600
_DNS_LABEL = "[a-z0-9]([a-z0-9-]*[a-z0-9])?"
_LABEL_NAME = "[A-Za-z0-9]([A-Za-z0-9._-]{0,61}[A-Za-z0-9])?"
_LABEL_KEY = f"^({_DNS_LABEL}([.]{_DNS_LABEL})*/)?{_LABEL_NAME}$"

LabelKey = Annotated[str, Meta(pattern=_LABEL_KEY, max_length=317)]
ShardCount = Annotated[int, Meta(ge=1, le=MAX_SHARDS)]
Ceiling = Annotated[int, Meta(ge=2, le=MAX_SHARDS)]


def doc(description: str, **limits: Any) -> Meta:
    """Return a field's description and limits, for the CRD."""
    return Meta(description=description, **limits)


def _seconds(description: str, least: int = 0) -> Meta:
    return doc(description, ge=least, le=YEAR)


def _factor(description: str) -> Meta:
    return doc(description, ge=0, le=1_000_000)


class Record(Struct, frozen=True, rename="camel"):
    """Base of everything that is stored or published: immutable, with Kubernetes-style keys."""


class Mode(StrEnum):
    APPLY = "Apply"
    OBSERVE = "Observe"


class ScalingMode(StrEnum):
    RECOMMEND = "Recommend"
    AUTO = "Auto"


class Moves(Record, frozen=True):
    max_per_interval: Annotated[
        int,
        doc(
            "Most moves in any one interval. Repairs and first placements are not counted, "
            "so 0 allows only those.",
            ge=0,
            le=10_000,
        ),
    ] = 5
    interval_seconds: Annotated[int, _seconds("Length of the budget's sliding window.", 1)] = 60
    cooldown_seconds: Annotated[int, _seconds("Time before the same cluster may move again.")] = 600
    settle_seconds: Annotated[
        int,
        _seconds(
            "Wait before rebalancing, after a new count, a shard's return or a departure. "
            "0 also lifts the wait for an imbalance to last."
        ),
    ] = 60
    sync_wait_seconds: Annotated[
        int, _seconds("Longest that a resize, or a move that is due, waits for running syncs.")
    ] = 600
    rollout_wait_seconds: Annotated[
        int, _seconds("A controller rollout with no progress for this long counts as stuck.", 1)
    ] = 900
    confirm_seconds: Annotated[
        int, _seconds("A handover that is still unconfirmed after this long is overdue.", 1)
    ] = 600
    nudge: Annotated[
        bool,
        doc("When a cluster changes pods, refresh its Applications, so that the new pod starts."),
    ] = True
    pins_per_second: Annotated[
        int,
        doc(
            "Most clusters whose present shard is recorded in their Secrets each second.",
            ge=1,
            le=1000,
        ),
    ] = 10


class Approval(StrEnum):
    AUTOMATIC = "Automatic"
    MANUAL = "Manual"


class WindowKind(StrEnum):
    ALLOW = "allow"
    DENY = "deny"


class Window(Record, frozen=True):
    schedule: Annotated[
        str,
        doc(
            "When it begins, as cron's minute, hour, day, month and weekday.",
            pattern=r"^ *([^ ]+ +){4}[^ ]+ *$",
            max_length=200,
        ),
    ]
    duration: Annotated[
        str,
        doc(
            "How long it lasts, such as 1h30m.", pattern=r"^([0-9]{1,4}([.][0-9]{1,3})?[hms]){1,3}$"
        ),
    ]
    time_zone: Annotated[str, doc("The schedule's, such as Europe/Berlin.", max_length=64)] = "UTC"
    kind: Annotated[WindowKind, doc("A deny window overrules any allow window.")] = WindowKind.ALLOW


class Rebalance(Record, frozen=True):
    approval: Annotated[Approval, doc("With Manual, only an approved plan runs.")] = (
        Approval.AUTOMATIC
    )
    approved: Annotated[str, doc("The ID of the plan that may run.", max_length=64)] | None = None
    windows: Annotated[
        tuple[Window, ...], doc("When a plan may run. Without any, at any time.", max_length=20)
    ] = ()

    @property
    def gated(self) -> bool:
        """Whether a plan may have to wait for an approval or a window."""
        return self.approval is Approval.MANUAL or bool(self.windows)


class Probe(Record, frozen=True):
    enabled: Annotated[
        bool, doc("Read each controller pod's metrics. A failing probe gives warning at most.")
    ] = False
    path: Annotated[
        str, doc("The path of the pod's metrics.", pattern=r"^/[A-Za-z0-9._/-]*$", max_length=200)
    ] = "/metrics"
    interval_seconds: Annotated[int, _seconds("Time between two scrapes of a pod.", 1)] = 30
    timeout_seconds: Annotated[int, doc("Deadline for one scrape.", ge=1, le=300)] = 10
    failure_threshold: Annotated[
        int, doc("Failed scrapes in a row that make a shard warning.", ge=1, le=100)
    ] = 3


class HealthPolicy(Record, frozen=True):
    grace_seconds: Annotated[
        int, _seconds("How long a shard's pod may be unready before the shard turns critical.")
    ] = 300
    dwell_seconds: Annotated[int, _seconds("How long a shard is warning before it sheds.")] = 300
    crash_memory_seconds: Annotated[
        int, _seconds("How long a crash or an out-of-memory kill keeps a shard warning.")
    ] = 600
    probe: Annotated[Probe, doc("The active probe, and the scrape that measures load.")] = Probe()


PASSING = doc("Weight of a passing shard.", ge=1, le=65535)
WARNING = doc("Weight of a warning shard. 0 takes nothing and keeps what it has.", ge=0, le=65535)


class Weights(Record, frozen=True):
    passing: Annotated[int, PASSING] = 10
    warning: Annotated[int, WARNING] = 5
    node_label: Annotated[
        LabelKey | None,
        doc("A Node label whose number multiplies the weight of the shard on that Node."),
    ] = None


class ShardWeights(Record, frozen=True):
    passing: Annotated[int, PASSING] | None = None
    warning: Annotated[int, WARNING] | None = None


class ShardSetting(Record, frozen=True):
    shard: Annotated[int, doc("The shard's number.", ge=0, le=MAX_SHARDS - 1)]
    drain: Annotated[bool, doc("Empty this shard, and give it nothing.")] = False
    weights: Annotated[
        ShardWeights | None, doc("This shard's weights. What is left out follows spec.weights.")
    ] = None


class ClusterEntry(Record, frozen=True):
    settings: Annotated[
        dict[str, str],
        doc("Keys and values as in the ballast.dev/ annotations, without the prefix."),
    ]
    name: Annotated[str, doc("The name of a cluster, or of its Secret.", min_length=1)] | None = (
        None
    )
    match_labels: Annotated[
        dict[str, str] | None, doc("Labels that the cluster's Secret must all have.")
    ] = None


class Discovery(Record, frozen=True):
    opt_in: Annotated[bool, doc("Manage only clusters with ballast.dev/enabled=true.")] = False
    parameters: Annotated[
        dict[str, str], doc("Values that replace a cluster setting written as [name].")
    ] = {}
    clusters: Annotated[
        tuple[ClusterEntry, ...],
        doc("Settings for clusters by name or label. Later entries win.", max_length=1000),
    ] = ()
    allow_overrides: Annotated[bool, doc("Obey the overrides that `ballast override` sets.")] = (
        False
    )


class LoadBlend(Record, frozen=True):
    applications: Annotated[float, _factor("Load for each Application.")] = 1
    per_cluster: Annotated[float, _factor("Base load of every cluster.")] = 0
    resources: Annotated[float, _factor("Load for each resource that Applications manage.")] = 0
    cached_objects: Annotated[float, _factor("Load for each object in the controller's cache.")] = 0
    reconcile_seconds: Annotated[
        float, _factor("Load for each second a minute that is spent reconciling.")
    ] = 0
    smoothing_seconds: Annotated[int, _seconds("Half-life of the scraped signals.")] = 600

    @property
    def scraped(self) -> bool:
        """Whether any signal of the blend comes from the pods' metrics."""
        return bool(self.cached_objects or self.reconcile_seconds)


class MemoryPolicy(Record, frozen=True):
    enabled: Annotated[
        bool, doc("Measure the pods' memory and bound it. With false, the load alone is balanced.")
    ] = True
    limit_percent: Annotated[
        int, doc("A pod's capacity, as a percentage of its container's memory limit.", ge=1, le=100)
    ] = 80


class SplitEntry(Record, frozen=True):
    server: Annotated[str, doc("The cluster's server URL.", min_length=1, max_length=2000)]
    shards: Annotated[
        tuple[Annotated[int, Meta(ge=0, le=MAX_SHARDS - 1)], ...],
        doc("The shards that share it. The first is its home.", min_length=2, max_length=32),
    ]


class Scaling(Record, frozen=True):
    mode: Annotated[
        ScalingMode, doc("Recommend only publishes a shard count. Auto resizes the controller.")
    ] = ScalingMode.RECOMMEND
    min_shards: Annotated[
        ShardCount | None,
        doc("Fewest shards. Without it, Auto keeps at least the count that a person last set."),
    ] = None
    max_shards: Annotated[ShardCount, doc("Most shards.")] = 100
    target_load_per_shard: Annotated[
        int, doc("The load that one shard should carry.", ge=1, le=1_000_000_000)
    ] = 1000
    up_stabilization_seconds: Annotated[
        int, _seconds("How long more shards must be needed before Auto adds them.")
    ] = 300
    down_stabilization_seconds: Annotated[
        int, _seconds("How long fewer shards must suffice before Auto removes any.")
    ] = 3600
    ceiling: Annotated[
        Ceiling | None,
        doc("ARGOCD_CONTROLLER_REPLICAS stays at this, and only the replica count changes."),
    ] = None
    shards: Annotated[
        ShardCount | None,
        doc("With mode Auto: this many, not the recommendation. `kubectl scale` sets it."),
    ] = None

    @property
    def most(self) -> int:
        """The most shards that the limits and the ceiling allow."""
        return min(self.max_shards, self.ceiling or MAX_SHARDS)


class PolicySpec(Record, frozen=True):
    mode: Annotated[Mode, doc("Apply sets data.shard. Observe publishes and writes no Secret.")] = (
        Mode.APPLY
    )
    suspend: Annotated[bool, doc("Write no Secret, repairs included, and resize nothing.")] = False
    shards: Annotated[
        ShardCount | None, doc("The shard count, only where it cannot be discovered.")
    ] = None
    max_load_percent: Annotated[
        int,
        doc("The most that a shard should carry, where its fair share is 100.", ge=100, le=1000),
    ] = 110
    adopt_existing: Annotated[
        bool, doc("Treat hand-set data.shard values as a starting point, not as pins.")
    ] = False
    moves: Annotated[Moves, doc("The pace of moves.")] = Moves()
    rebalance: Annotated[
        Rebalance,
        doc("Gates for the moves that only balance, and for resizes to a recommendation."),
    ] = Rebalance()
    health: Annotated[HealthPolicy, doc("When a shard is warning or critical.")] = HealthPolicy()
    weights: Annotated[Weights, doc("What a shard can take, by its health.")] = Weights()
    shard_settings: Annotated[
        tuple[ShardSetting, ...], doc("Settings for single shards.", max_length=MAX_SHARDS)
    ] = ()
    discovery: Annotated[Discovery, doc("Which clusters are managed, and their settings.")] = (
        Discovery()
    )
    load: Annotated[LoadBlend, doc("A cluster's load is the sum of these parts, at least 1.")] = (
        LoadBlend()
    )
    scaling: Annotated[Scaling, doc("How many shards there should be.")] = Scaling()
    memory: Annotated[MemoryPolicy, doc("Memory as a second load, and the pods' capacity.")] = (
        MemoryPolicy()
    )

    split: Annotated[
        tuple[SplitEntry, ...],
        doc("Experimental: clusters whose Applications several shards share.", max_length=20),
    ] = ()

    @property
    def writes(self) -> bool:
        """Whether Ballast may change Secrets, Applications and the controller."""
        return self.mode is Mode.APPLY and not self.suspend

    @property
    def scrapes(self) -> bool:
        """Whether the probe or the load needs the pods' metrics. Memory reads them too."""
        return self.health.probe.enabled or self.load.scraped
