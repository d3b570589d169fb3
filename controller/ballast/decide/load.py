"""The stage that finds each cluster's load, which is what it costs a shard in work.

The load is a weighted sum of the cluster's signals, with the weights of spec.load, unless the
cluster has a load setting. By default only Applications count. A signal that was never measured for
one cluster is estimated from the others. If it was measured for none, Applications are counted in
place of the blend, and nothing is rebalanced.
"""

from collections.abc import Iterator, Mapping, Sequence

from msgspec import Struct
from msgspec.structs import replace

from ballast.decide.argocd import heard
from ballast.decide.clusters import Clusters
from ballast.decide.inputs import Inputs
from ballast.model.decision import Findings, merged, problem
from ballast.model.messages import some
from ballast.model.objects import Ref
from ballast.model.policy import LoadBlend
from ballast.model.problems import Cause, Problem
from ballast.model.signals import Signals

# The signals that can be missing, each with its name in spec.load.
_SPEC_NAMES = {
    "resources": "resources",
    "cached_objects": "cachedObjects",
    "reconcile_seconds": "reconcileSeconds",
}
_NO_DATA = Signals()


class Loads(Struct, frozen=True):
    """Each cluster's load, and how it came about."""

    by_server: Mapping[str, int]
    # By server, for the loads that are blended: the terms of the sum, by their labels.
    parts: Mapping[str, dict[str, float]]
    # By server: all that is known of what it costs, whether or not that counts as load.
    signals: Mapping[str, Signals]
    # False if a signal that is needed has no data at all.
    measured: bool
    findings: Findings


def weigh_clusters(inputs: Inputs, clusters: Clusters) -> Loads:
    """Return each cluster's load, with a problem for any data that is missing."""
    blend = inputs.spec.load
    wanted = [name for name in _SPEC_NAMES if getattr(blend, name)]
    means = {n: mean for n in wanted if (mean := _per_application(clusters, n)) is not None}
    needed = any(each.signals.applications and each.settings.load is None for each in clusters)
    missing = [name for name in wanted if name not in means] if needed else []
    only_counts = missing or (blend.applications == 1 and not blend.per_cluster and not wanted)
    loads, blended = {}, {}
    for server, each in clusters.by_server.items():
        if each.settings.load is not None:
            loads[server] = each.settings.load
        elif only_counts:
            loads[server] = each.signals.applications or 1
        else:
            parts = _parts(each.signals, blend, means)
            blended[server] = {label: round(part, 1) for label, part in parts.items() if part}
            loads[server] = max(1, round(sum(parts.values())))
    findings = merged(_explain_gaps(inputs, missing))
    return Loads(loads, blended, _all_signals(inputs, clusters), not missing, findings)


def _all_signals(inputs: Inputs, clusters: Clusters) -> dict[str, Signals]:
    """Return each cluster's signals, with what its pod's latest rates add to them.

    The averages that a blend goes by come first, so that people see what the load is made of. For
    a shared cluster, the reconciliations of all its members are added up.
    """
    signals = {server: each.signals for server, each in clusters.by_server.items()}
    for scrape in heard(inputs.snapshot).values():
        sample = scrape.sample
        for server in sample.claimed & signals.keys():
            own, so_far = clusters.by_server[server].signals, signals[server]
            seen = scrape.signals.get(server, _NO_DATA)
            if so_far.events is not None:
                seen = _with_reconciles_of(so_far, seen) if seen.events is not None else so_far
            cached = server in sample.cached
            objects = seen.cached_objects or (sample.objects.get(server) if cached else None)
            signals[server] = replace(
                seen,
                applications=own.applications,
                resources=own.resources,
                cached_objects=own.cached_objects or objects,
                reconcile_seconds=own.reconcile_seconds or seen.reconcile_seconds,
                reachable=False if server in sample.unreachable else cached or None,
            )
    return signals


def _with_reconciles_of(one: Signals, other: Signals) -> Signals:
    names = ("reconcile_seconds", "reconciles", "least_reconciles")
    return replace(other, **{n: round(getattr(one, n) + getattr(other, n), 2) for n in names})


def _per_application(clusters: Clusters, signal: str) -> float | None:
    """Return a signal's mean per Application where it is known, or None if that is nowhere."""
    known = [each.signals for each in clusters if getattr(each.signals, signal) is not None]
    apps = sum(each.applications for each in known)
    return sum(getattr(each, signal) for each in known) / apps if apps else None


def _parts(signals: Signals, blend: LoadBlend, means: Mapping[str, float]) -> dict[str, float]:
    """Return the terms of a cluster's load. `means` stand in for the signals that it lacks."""
    apps = signals.applications
    parts = {"applications": blend.applications * apps, "perCluster": blend.per_cluster}
    for name, mean in means.items():
        factor, value = getattr(blend, name), getattr(signals, name)
        if value is None:
            parts[f"{_SPEC_NAMES[name]} (estimated)"] = factor * mean * apps
        else:
            parts[_SPEC_NAMES[name]] = factor * value
    return parts


def unreachable(errors: Mapping[str, str], needed: str) -> Problem:
    """Return one problem for all the pods whose metrics cannot be read, given their errors by name.

    It is advice, since estimates and Argo CD's settings stand in. `needed` words the remedy.
    """
    pod, error = min(errors.items())
    message = (
        f"the metrics of {some(errors.keys())} cannot be read ({error}), so their memory is "
        f"estimated, and which clusters they run is not checked. See to it that {needed}."
    )
    return Problem(Cause.METRICS_UNREACHABLE, Ref("Pod", pod), message, advice=True)


def _explain_gaps(inputs: Inputs, missing: Sequence[str]) -> Iterator[Findings]:
    """Yield the problems of pods that cannot be scraped, and of signals that have no data."""
    threshold = inputs.spec.health.probe.failure_threshold
    failing = {name: s for name, s in inputs.snapshot.scrapes.items() if s.failures >= threshold}
    for name in sorted(failing) if inputs.spec.load.scraped else ():
        message = (
            f"its metrics cannot be read ({failing[name].error}), so its clusters keep their last "
            "known load. Check that Ballast can reach its metrics port."
        )
        yield problem(Cause.SCRAPE_FAILING, Ref("Pod", name), message)
    if failing and not inputs.spec.load.scraped:
        errors = {name: each.error for name, each in failing.items()}
        yield Findings((unreachable(errors, "Ballast can reach the pods' metrics port"),))
    if missing:
        message = (
            f"there is no data yet for {' and '.join(_SPEC_NAMES[name] for name in missing)} in "
            "spec.load, so Applications are counted and nothing is rebalanced. If this lasts, "
            "check that Argo CD reconciles them, or take that signal out of the blend."
        )
        # Every new blend starts without data, so this is a fault only if scrapes fail.
        yield problem(Cause.NO_LOAD_DATA, inputs.policy, message, advice=not failing)
