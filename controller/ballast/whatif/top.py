"""`ballast top`: what each pod's load is made of, and the few things that would lighten it most.

The rows are the report's own figures. Only a cluster's part of its pod's CPU is worked out here,
since Argo CD does not measure that. A finding needs a rate that held in every interval between two
scrapes, so that a burst is none. argo_values.py has the settings that mend a finding.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from operator import attrgetter

from ballast.model.messages import counted, some
from ballast.model.names import API_VERSION, SKIP_RECONCILE, masked
from ballast.model.report import Report
from ballast.model.signals import Signals
from ballast.model.top import Burden, Evidence, Order, Top, TopCluster, TopFinding, TopPod
from ballast.whatif.argo_values import ArgoValues, why_not_excluded

_MOST_FINDINGS = 5
# What Argo CD 3.5.1 spends on each, in seconds of CPU. They only divide a pod's measured CPU.
_CPU_OF_AN_EVENT = 0.0005
_CPU_OF_A_RECONCILE = 0.01
_CPU_OF_AN_IDLE_POD = 0.005
# A kind is noisy from this many events a second, if they are also most of its cluster's.
_NOISY_EVENTS = 10
# Each of these rates of reconciliation is a multiple of what the period asks, and a number a minute
# on top. A cluster is in a loop above the first, and calm up to the second.
_LOOP = (3, 30)
_CALM = (1.1, 20)
# An Application must be in the log this often to be named.
_LOOP_LINES = 10
# So many waiting Applications are a backlog.
_BACKLOG = 10
# A look at a pod that is shorter than this cannot tell whether its queue is about to drain.
_SHORT_SECONDS = 30
# A reconciliation is slow from this many seconds.
_SLOW_SECONDS = 10
_SIZES = {Order.MEMORY: "memory_mib", Order.CPU: "cpu", Order.EVENTS: "signals.events"}


def make_top(report: Report, source: str, order: Order, shard: int | None, seen: Evidence) -> Top:
    """Return the rows and the findings, of the whole fleet or of one shard."""
    pods = [pod for pod in _pods(report) if shard in (None, pod.shard)]
    clusters = [row for row in _clusters(report) if shard is None or shard in row.shards]
    size = attrgetter(_SIZES[order])
    clusters.sort(key=lambda row: (-(size(row) or 0), -row.signals.applications, row.name))
    values = ArgoValues(seen.settings, seen.local_address)
    by_cpu = sorted(clusters, key=lambda row: -(row.cpu or 0))
    findings = [
        *_noisy_kinds(report, by_cpu, values),
        *_loops(report, by_cpu, seen, values),
        *_unreachable(by_cpu),
        *_stuck_queues(report, pods),
    ]
    findings.sort(key=lambda each: (each.reason is not Burden.STOPPED, -each.cores))
    return Top(
        api_version=API_VERSION,
        kind="Top",
        namespace=report.namespace,
        source=source,
        pods=tuple(pods),
        clusters=tuple(clusters),
        findings=tuple(findings),
        helm_values=values.for_helm(),
        losses=tuple(values.losses),
    )


# Rows


def _pods(report: Report) -> Iterator[TopPod]:
    for each in report.shards:
        memory = each.memory.mib if each.memory else None
        head = each.shard, each.pod, each.health, each.clusters, memory
        if busy := each.activity:
            yield TopPod(*head, busy.cpu, busy.queued, busy.seconds, busy.signals)
        else:
            yield TopPod(*head, None, None, None, Signals(each.apps))


def _cost_of_events(rate: float | None) -> float:
    return _CPU_OF_AN_EVENT * (rate or 0)


def _cost(signals: Signals) -> float:
    """Return the cores that these rates would take on the machine that the constants are from."""
    return _cost_of_events(signals.events) + _CPU_OF_A_RECONCILE * (signals.reconciles or 0) / 60


def _clusters(report: Report) -> Iterator[TopCluster]:
    scale = {
        each.shard: busy.cpu / (_CPU_OF_AN_IDLE_POD + _cost(busy.signals))
        for each in report.shards
        if (busy := each.activity) and busy.cpu is not None
    }
    for each in report.clusters:
        shards = tuple(row.applied for row in each.by_member() if row.applied is not None)
        cpu = None
        if each.signals.events is not None and shards and shards[0] in scale:
            cpu = round(scale[shards[0]] * _cost(each.signals), 4)
        yield TopCluster(each.name, each.server, shards, each.memory_mib, cpu, each.signals)


# Findings


def _asked_for(report: Report, row: TopCluster) -> float:
    """Return the most reconciliations a minute that Argo CD's period asks of the cluster."""
    return 60 * row.signals.applications / report.period_seconds if report.period_seconds else 0


def _is_over(report: Report, row: TopCluster, rate: float | None, by: tuple[float, int]) -> bool:
    return (rate or 0) > by[0] * _asked_for(report, row) + by[1]


def _part_of_cpu(row: TopCluster, cost: float) -> float:
    """Return the cores of the cluster's estimate that go to a part of its work with this cost."""
    return (row.cpu or 0) * cost / (_cost(row.signals) or 1)


def _gain(report: Report, rows: Sequence[TopCluster], cores: float) -> str:
    """Say what part of their pods' CPU the cores are."""
    shards, _ = _where(rows)
    used = sum(s.activity.cpu or 0 for s in report.shards if s.activity and s.shard in shards)
    where = f"shard {some([str(shard) for shard in shards])}"
    return f"about {min(1, cores / used):.0%} of the CPU of {where} (an estimate)" if used else ""


def _where(rows: Sequence[TopCluster]) -> tuple[tuple[int, ...], tuple[str, ...]]:
    """Return the shards and the names of these clusters."""
    shards = sorted({shard for row in rows for shard in row.shards})
    return tuple(shards), tuple(row.name for row in rows)


def _noisy_kinds(
    report: Report, clusters: Sequence[TopCluster], values: ArgoValues
) -> Iterator[TopFinding]:
    """Yield each kind that makes most of some clusters' events, and that no Application manages."""
    by_kind = defaultdict(list)
    for row in clusters:
        lasting = row.signals.least_events or 0
        for kind, rate in row.signals.busiest_kinds.items():
            if min(rate, lasting) >= _NOISY_EVENTS and 2 * rate > (row.signals.events or 0):
                by_kind[kind].append(row)
    # Argo CD's own work makes the events of its Applications, in the cluster that it runs in.
    needed = {*report.managed_kinds, "Application.argoproj.io"}
    unmanaged = [kind for kind in by_kind if kind not in needed]
    unknown = {each.server for each in report.clusters if each.kinds_unknown}
    for kind in unmanaged[:_MOST_FINDINGS]:
        rows = by_kind[kind]
        rates = [row.signals.busiest_kinds[kind] for row in rows]
        cores = sum(map(_part_of_cpu, rows, map(_cost_of_events, rates)))
        # A change of an object in a resource tree has its Application reconciled.
        restless = [r.name for r in rows if _is_over(report, r, r.signals.reconciles, _CALM)]
        unlisted = [row.name for row in rows if row.server in unknown]
        if cause := why_not_excluded(kind, report.managed_kinds, restless, unlisted):
            remedy = f"Slow down what writes these objects. The kind must stay watched: {cause}."
        else:
            remedy = values.exclude(kind, [row.server for row in rows])
        yield TopFinding(
            Burden.NOISY_KIND,
            *_where(rows),
            message=f"{kind} makes most of the events of {some([row.name for row in rows])}, and "
            "no Application manages it.",
            evidence=tuple(
                f"{row.name}: {rate:,.0f} of {row.signals.events:,.0f} events a second"
                for row, rate in zip(rows[:_MOST_FINDINGS], rates, strict=False)
            ),
            gain=_gain(report, rows, cores),
            cores=round(cores, 4),
            remedy=remedy,
        )


def _loops(
    report: Report, clusters: Sequence[TopCluster], seen: Evidence, values: ArgoValues
) -> Iterator[TopFinding]:
    """Yield each cluster that is reconciled far more often than its period asks."""
    looping = [r for r in clusters if _is_over(report, r, r.signals.least_reconciles, _LOOP)]
    for row in looping[:_MOST_FINDINGS]:
        logged = [each for shard in row.shards for each in seen.logs.get(shard, ())]
        own = [each for each in logged if each.destination in (masked(row.server), row.name)]
        culprits = [each for each in own if each.times >= _LOOP_LINES][:3]
        if own and not culprits:
            # Many Applications were reconciled a few times each, as in a release.
            continue
        rate, asked = row.signals.reconciles or 0, _asked_for(report, row)
        evidence = [f"{rate:,.0f} reconciliations a minute, where its period asks for {asked:,.1f}"]
        evidence += [
            f"{each.application}: {each.times:,} times in the latest of the pod's log"
            + (f", for changes of {each.kind} {each.name}" if each.kind else "")
            for each in culprits
        ]
        if not culprits:
            who = f"Some Application of {row.name}"
            remedy = (
                "The pod's log names it at the level info, in the lines 'Reconciliation "
                "completed'. With the right to get pods/log, top reads them."
            )
        else:
            who = f"Application {some([each.application for each in culprits])} of {row.name}"
            remedy = "Find what keeps changing it, refreshing it or undoing its syncs."
            if kind := culprits[0].kind:
                remedy = values.ignore_updates(kind, culprits[0].name, row.name)
        cores = _part_of_cpu(row, _CPU_OF_A_RECONCILE * max(0, rate - asked) / 60)
        yield TopFinding(
            Burden.RECONCILE_LOOP,
            *_where([row]),
            message=f"{who} is reconciled without end.",
            evidence=tuple(evidence),
            gain=_gain(report, [row], cores),
            cores=round(cores, 4),
            remedy=remedy,
        )


def _unreachable(clusters: Sequence[TopCluster]) -> Iterator[TopFinding]:
    """Yield one finding for all the clusters that their pods cannot connect to."""
    if rows := [row for row in clusters if row.signals.reachable is False]:
        seconds = sum(row.signals.reconcile_seconds or 0 for row in rows)
        apps = counted(sum(row.signals.applications for row in rows), "Application")
        yield TopFinding(
            Burden.UNREACHABLE,
            *_where(rows),
            message=f"{some([row.name for row in rows])} cannot be reached.",
            evidence=(f"the pod's last attempt to connect failed, for {apps}",),
            gain=f"{seconds:,.1f} s a minute of the workers' time" if seconds else "",
            cores=round(sum(row.cpu or 0 for row in rows), 4),
            remedy="An Application's conditions have the error. Mend the network or the "
            "credentials, or remove the cluster. From Argo CD 3.4, the annotation "
            f"{SKIP_RECONCILE}=true on its Secret rests it meanwhile.",
        )


def _stuck_queues(report: Report, pods: Sequence[TopPod]) -> Iterator[TopFinding]:
    """Yield each pod that has stopped working, works slowly, or never drains its queue."""
    out_of_reach = {each.applied for each in report.clusters if each.signals.reachable is False}
    for pod in pods:
        shard = report.shards[pod.shard]
        least = (shard.activity and shard.activity.least_queued) or 0
        # In a short look, a queue that is now at its lowest may be about to drain.
        draining = (pod.seconds or 0) < _SHORT_SECONDS and pod.queued == least
        spent, done = pod.signals.reconcile_seconds or 0, pod.signals.reconciles
        busy = f"{spent / 60:,.1f} workers were busy reconciling"
        if shard.stopped or (least >= _BACKLOG and done == 0):
            reason, message = Burden.STOPPED, "is ready, and has stopped working"
            idle = f"it finished none of {least:,.0f} Applications in {pod.seconds} s"
            evidence = [shard.detail or idle]
            gain = f"its {counted(shard.apps, 'Application')} would be reconciled again"
            remedy = "If its clusters, Redis and the repo-server can be reached, delete the pod."
        elif done and spent >= max(60, _SLOW_SECONDS * done) and pod.shard not in out_of_reach:
            reason, message = Burden.SLOW_RECONCILES, "takes long over each Application"
            evidence = [f"{spent / done:,.0f} s for a reconciliation", busy]
            gain = "those workers would be free"
            remedy = "Unless the pod lacks CPU, they wait for Redis, the repo-server or a cluster."
        elif least >= _BACKLOG and not draining:
            reason, message = Burden.BACKLOG, "never drains its queue"
            evidence = [f"at least {least:,.0f} were queued throughout {pod.seconds} s", busy]
            gain = "changes would reach its Applications without that wait"
            remedy = (
                "Mend the other findings first. Then, if the pod has CPU to spare, raise "
                "controller.status.processors. If it has none, add a shard."
            )
        else:
            continue
        message = f"The pod of shard {pod.shard} {message}."
        yield TopFinding(reason, (pod.shard,), (), message, tuple(evidence), gain, 0, remedy)
