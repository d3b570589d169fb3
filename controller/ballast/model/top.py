"""What `ballast top` prints, and what it reads beside the report."""

from collections.abc import Mapping, Sequence
from enum import StrEnum
from typing import Any

from msgspec import Struct

from ballast.model.memory import MibRecord
from ballast.model.policy import Record
from ballast.model.signals import Signals


class Order(StrEnum):
    MEMORY = "memory"
    CPU = "cpu"
    EVENTS = "events"


class Reconciled(Struct, frozen=True):
    """How often a pod's log shows one Application reconciled."""

    application: str
    # Its cluster's URL or name, with no digest and no stand-in.
    destination: str
    times: int
    # The object whose changes most often set it off, if the log names one.
    kind: str
    name: str


class Evidence(Struct, frozen=True):
    """What the findings need and the report lacks. It is read only if they do."""

    # The data of argocd-cm, or None if it could not be read.
    settings: Mapping[str, str] | None = None
    # By shard, for the pods whose logs could be read.
    logs: Mapping[int, Sequence[Reconciled]] = {}
    # The URL at which pods reach their own cluster, or "" if it could not be read.
    local_address: str = ""


class TopCluster(MibRecord, frozen=True):
    name: str
    server: str
    # The shards that run it: one, or several if it is shared, or none.
    shards: tuple[int, ...]
    memory_mib: int | None
    # Its estimated part of those pods' CPU, in cores.
    cpu: float | None
    signals: Signals


class TopPod(MibRecord, frozen=True):
    shard: int
    pod: str
    health: str
    clusters: int
    memory_mib: int | None
    cpu: float | None
    queued: float | None
    # The time that its rates are means over.
    seconds: int | None
    signals: Signals


class Burden(StrEnum):
    """The reason of a finding."""

    NOISY_KIND = "NoisyKind"
    RECONCILE_LOOP = "ReconcileLoop"
    UNREACHABLE = "Unreachable"
    SLOW_RECONCILES = "SlowReconciles"
    BACKLOG = "Backlog"
    STOPPED = "Stopped"


class TopFinding(Record, frozen=True):
    """One thing that weighs on a pod and need not."""

    reason: Burden
    shards: tuple[int, ...]
    clusters: tuple[str, ...]
    message: str
    evidence: tuple[str, ...]
    # What mending it is likely to save: in words, and as estimated cores.
    gain: str
    cores: float
    remedy: str


class Top(Record, frozen=True):
    api_version: str
    kind: str
    namespace: str
    # Where the figures are from: Report or Pods.
    source: str
    pods: tuple[TopPod, ...]
    clusters: tuple[TopCluster, ...]
    findings: tuple[TopFinding, ...]
    # Values for the argo-cd chart that mend some of the findings, and what is lost by each.
    helm_values: dict[str, Any] | None
    losses: tuple[str, ...]
