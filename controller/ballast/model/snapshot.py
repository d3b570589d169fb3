"""The snapshot, which is everything that one decision is made from."""

from array import array
from collections.abc import Iterable, Mapping, Sequence

from msgspec import Struct

from ballast.model.capacity import GoSettings
from ballast.model.objects import (
    App,
    ArgoResource,
    ClusterSecret,
    Pod,
    Policy,
    Ref,
    Tally,
    Workload,
)
from ballast.model.placement import Algorithm
from ballast.model.policy import PolicySpec
from ballast.model.problems import Problem
from ballast.model.settings import Override
from ballast.model.signals import Activity, Signals
from ballast.model.state import State

# No refused write is ever put off for longer than this.
LONGEST_RETRY_SECONDS = 600


class ByKind(Struct, frozen=True, gc=False):
    """A number for each kind of one cluster. With thousands of clusters, dicts are too large."""

    kinds: tuple[str, ...] = ()
    numbers: Sequence[float] = ()

    @classmethod
    def of(cls, kinds: tuple[str, ...], numbers: Iterable[float]) -> "ByKind":
        return cls(kinds, array("d", list(numbers)))

    def items(self) -> Iterable[tuple[str, float]]:
        return zip(self.kinds, self.numbers, strict=True)

    def ordered_as(self, kinds: tuple[str, ...]) -> Sequence[float]:
        """Return the numbers of these kinds, with 0 for any that is missing here."""
        if kinds == self.kinds:
            return self.numbers
        known = dict(self.items())
        return [known.get(kind, 0) for kind in kinds]


class Sample(Struct, frozen=True):
    """What one page of a controller pod's metrics says. Clusters go by their server URL."""

    # The objects in each cluster's cache, and the seconds ever spent reconciling it.
    objects: Mapping[str, float] = {}
    reconcile_totals: Mapping[str, float] = {}
    # The clusters whose Applications the pod takes for its own.
    claimed: frozenset[str] = frozenset()
    # The clusters that it holds a filled cache of, and those that it cannot connect to.
    cached: frozenset[str] = frozenset()
    unreachable: frozenset[str] = frozenset()
    # The kinds that it watches in each cluster, and each cache's age in seconds.
    kinds: Mapping[str, float] = {}
    cache_ages: Mapping[str, float] = {}
    # What the process would hold with its present live heap under Go's default settings. That is
    # the unit of every size in the memory model.
    memory_mib: float | None = None
    resident_mib: float | None = None
    # The most that it has held since it started, and the settings that it runs with.
    peak_mib: float | None = None
    go: GoSettings = GoSettings()
    # The Applications that it runs, and the syncs that it has finished since it started.
    applications: int = 0
    syncs: int = 0
    # The Applications that wait for a refresh or a sync.
    queued: float | None = None
    # These three count from the pod's start: each cluster's reconciliations, its watch events by
    # kind, and the seconds of CPU.
    reconcile_counts: Mapping[str, float] = {}
    events: Mapping[str, ByKind] = {}
    cpu_seconds: float | None = None


class Usage(Struct, frozen=True):
    """The memory that a pod comes back to between bursts."""

    # The lowest of the recent readings, or None until there are enough.
    mib: float | None
    # The readings span more time than a burst of syncs takes.
    outlasts_a_burst: bool
    # The time of the container's first reading, and the recent ones with their times.
    since: float
    readings: tuple[tuple[float, float], ...]
    # The most syncs that it has finished between two close scrapes, and when that was.
    most_syncs: int = 0
    most_syncs_at: float = 0


class Scrape(Struct, frozen=True):
    """The last good sample of a pod, and the failures since."""

    sample: Sample = Sample()
    at: float = 0
    failures: int = 0
    error: str = ""
    # Averages for the clusters that this pod claims. They follow a cluster through a move.
    objects: Mapping[str, float] = {}
    reconcile_seconds: Mapping[str, float] = {}
    # None if the page does not tell of memory.
    usage: Usage | None = None
    # The pod's rates in its last period, and those of its clusters by server.
    activity: Activity | None = None
    signals: Mapping[str, Signals] = {}
    # What the Smoother has gathered for the next period. No decision reads it.
    period: object = None


class Cluster(Struct, frozen=True):
    """One server URL, with every Secret that names it. The implicit local cluster has no Secret."""

    server: str
    name: str
    secrets: tuple[ClusterSecret, ...]
    tally: Tally = Tally()
    # The Applications that Argo CD's consistent hashing counts: those addressed by exact URL.
    apps_by_url: int = 0

    @property
    def ref(self) -> Ref:
        return self.secrets[0].ref if self.secrets else Ref("Cluster", self.name)


class ControllerPod(Struct, frozen=True):
    """A pod of the application controller, and the shard that it runs, if that is known."""

    pod: Pod
    shard: int | None
    # The shard count in its spec, or None if the pod read that from elsewhere when it started.
    count: int | None
    # It was made from an earlier template than the workload's.
    outdated: bool = False
    # The factor for its weight, from its Node's label. None until it has a Node.
    multiplier: float | None = 1


class Controller(Struct, frozen=True):
    """Argo CD's application controller."""

    workload: Workload
    # The shard count that a pod started now would believe. None if it comes from a Secret.
    count: int | None
    pods: tuple[ControllerPod, ...] = ()
    # Argo CD's dynamic cluster distribution is on, so the pods choose their own shards.
    dynamic: bool = False
    # The count is a literal in the pod template, so changing it rolls the pods.
    literal: bool = True
    # False where nothing tells which pod runs which shard.
    mapped: bool = True
    # Every pod takes itself for the same shard.
    one_identity: bool = False
    resource: ArgoResource | None = None
    # When a shard's pod was last evicted for memory, if this process saw that.
    evictions: Mapping[int, float] = {}
    # How many syncs a pod runs at once, if that is set.
    processors: int | None = None


class ArgoSettings(Struct, frozen=True):
    """The settings of Argo CD that bear on sharding, as its running pods have them."""

    algorithm: Algorithm = Algorithm.LEGACY
    app_namespaces: tuple[str, ...] = ()
    local_enabled: bool = True
    reconcile_seconds: float = 180
    jitter_seconds: float = 60
    # False where the pods may run with another algorithm or period, so that the above is a guess.
    algorithm_known: bool = True
    period_known: bool = True
    # This version obeys the annotation skip-reconcile on a cluster's Secret.
    skips_clusters: bool = True
    # Though the local cluster is disabled, shard 0 still runs its Applications.
    local_lingers: bool = False
    # A pod's metrics name the server of an Application that goes by its cluster's name.
    shows_named_servers: bool = True
    # ApplicationSets leave the annotation that names an Application's shard alone.
    preserves_owners: bool = False
    # The label by which Argo CD knows its resources, if argocd-cm names one.
    tracking_label: str = ""
    # The variable, ConfigMap and key of each setting that is set but not passed to the controller.
    unread: tuple[tuple[str, str, str], ...] = ()
    # The problem of the settings whose ConfigMap was edited after the pods started, if any.
    outdated: Problem | None = None

    @property
    def stall_seconds(self) -> float:
        """How long a cluster may go unreconciled, or 0 if Argo CD has no known period.

        That is three periods, since a healthy handover can take two.
        """
        timed = self.period_known and self.reconcile_seconds > 0
        return 3 * self.reconcile_seconds + self.jitter_seconds if timed else 0

    def would_show(self, cluster: Cluster) -> bool:
        """Return whether the metrics of a pod that runs this cluster would say so."""
        return bool(cluster.tally.witnesses and (self.shows_named_servers or cluster.apps_by_url))


class Refusal(Struct, frozen=True):
    """A write that the API server turned down, and when to try it again."""

    message: str
    retry_at: float
    # False after a timeout or a 5xx, when the write may have happened all the same.
    definite: bool = True
    attempts: int = 1

    def due(self, now: float) -> float:
        """Return when to try again. A time too far off is from a clock that was ahead."""
        return now if self.retry_at > now + LONGEST_RETRY_SECONDS + 1 else self.retry_at


class Snapshot(Struct, frozen=True):
    """The fleet, the controller, the policy and the stored state at one moment."""

    namespace: str
    policy: Policy | None = None
    clusters: tuple[Cluster, ...] = ()
    # Clusters that are no load, but that Argo CD's algorithms count: those that it is told to
    # skip, and a local cluster without Applications.
    unlisted: tuple[Cluster, ...] = ()
    argo: ArgoSettings = ArgoSettings()
    controller: Controller | None = None
    # None until Ballast has first run.
    state: State | None = None
    overrides: tuple[Override, ...] = ()
    problems: tuple[Problem, ...] = ()
    # Why nothing may be written at all.
    halt: Problem | None = None
    # The pods' metrics, by pod name.
    scrapes: Mapping[str, Scrape] = {}
    # What became of this process's last writes of data.shard, by server. `written` has the time
    # of each intent that went through, since another writer can undo one before a watch shows it.
    refusals: Mapping[str, Refusal] = {}
    written: Mapping[str, float] = {}
    # The same two for its last patch of the shard count.
    resize_refusal: Refusal | None = None
    resized_at: float | None = None
    # The refused moves of shared Applications, by namespace/name.
    application_refusals: Mapping[str, Refusal] = {}
    # Ballast lacks the right to patch Applications, so this refusal holds for all of them.
    applications_forbidden: Refusal | None = None
    # Application counts by server and destination namespace. Only the CLI fills this in.
    target_namespaces: Mapping[str, Mapping[str, int]] = {}
    # The pods have not been asked which clusters they run since the fleet last changed.
    claims_pending: bool = False
    # Some pod is about to be scraped for the first time.
    pods_unasked: bool = False
    # The pods were scraped only once, all together, so two claims on a cluster count at once.
    simultaneous: bool = False
    # The CRD is outdated or is being checked, so the policy may have more than `spec` shows.
    crd_in_doubt: bool = False
    # The admission policy is installed.
    admission: bool = False
    # The shards that spec.split names for each server.
    wanted_members: Mapping[str, tuple[int, ...]] = {}
    # For each server in `splits`, its Applications by namespace/name.
    shared: Mapping[str, Mapping[str, App]] = {}
    # The same for each cluster whose handover is unconfirmed, or has left an error behind.
    handed_over: Mapping[str, Mapping[str, App]] = {}
    # The serial number of the last entry that ballast-history has.
    history_serial: int = 0
    # The kinds that any Application manages.
    managed_kinds: frozenset[str] = frozenset()
    # For each URL with the digest of a credential, the `server` of its cluster. No key is shown.
    stand_ins: Mapping[str, str] = {}

    @property
    def spec(self) -> PolicySpec:
        """The policy's spec, or the defaults if there is no policy."""
        return self.policy.spec if self.policy else PolicySpec()

    @property
    def pods(self) -> tuple[ControllerPod, ...]:
        return self.controller.pods if self.controller else ()

    @property
    def ready_shards(self) -> set[int]:
        return {each.shard for each in self.pods if each.pod.ready and each.shard is not None}

    @property
    def splits(self) -> dict[str, tuple[int, ...]]:
        """The shards that share each shared cluster, home first, by server.

        What the pods' sidecars run outranks what the policy asks for. Where the pods differ, the
        lowest shard wins, since a StatefulSet rolls that one last.
        """
        pods = sorted(self.pods, key=lambda member: -(member.shard or 0))
        sidecars = filter(None, (member.pod.container.sidecar for member in pods))
        running = {each.server: each.shards for sidecar in sidecars for each in sidecar.sharings}
        return {**self.wanted_members, **running}
