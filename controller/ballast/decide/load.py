"""A cluster's load: the policy's blend of its signals, unless its owner gave a number."""

from collections.abc import Iterator, Mapping, Sequence

from msgspec import Struct

from ballast.decide.clusters import AssessedCluster, Clusters
from ballast.decide.inputs import Inputs
from ballast.model.decision import Findings, merged, problem
from ballast.model.messages import some
from ballast.model.objects import Ref
from ballast.model.policy import LoadBlend
from ballast.model.problems import Cause, Problem
from ballast.model.report import Signals

# The signals that can be missing, each with its name in spec.load.
MEASURED = {
    "resources": "resources",
    "cached_objects": "cachedObjects",
    "reconcile_seconds": "reconcileSeconds",
}


class Loads(Struct, frozen=True):
    by_server: Mapping[str, int]
    # Of the loads that are blended.
    parts: Mapping[str, dict[str, float]]
    # False if a signal that is needed has no data at all.
    measured: bool
    findings: Findings


def _per_application(clusters: Clusters, signal: str) -> float | None:
    """The fleet's mean, which stands in for a cluster that has never been measured."""
    known = [each.signals for each in clusters if getattr(each.signals, signal) is not None]
    apps = sum(each.applications for each in known)
    return sum(getattr(each, signal) for each in known) / apps if apps else None


def _parts(signals: Signals, blend: LoadBlend, means: Mapping[str, float]) -> dict[str, float]:
    apps = signals.applications
    parts = {"applications": blend.applications * apps, "perCluster": blend.per_cluster}
    for name, mean in means.items():
        factor, value = getattr(blend, name), getattr(signals, name)
        if value is None:
            parts[f"{MEASURED[name]} (estimated)"] = factor * mean * apps
        else:
            parts[MEASURED[name]] = factor * value
    return parts


def unreachable(errors: Mapping[str, str], needed: str) -> Problem:
    """By pod name. It is advice, since estimates and Argo CD's settings stand in."""
    pod, error = min(errors.items())
    message = (
        f"the metrics of {some(errors.keys())} cannot be read ({error}), so their memory is "
        f"estimated, and which clusters they run is not checked. See to it that {needed}."
    )
    return Problem(Cause.METRICS_UNREACHABLE, Ref("Pod", pod), message, advice=True)


def _explain_gaps(inputs: Inputs, missing: Sequence[str]) -> Iterator[Findings]:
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
            f"there is no data yet for {' and '.join(MEASURED[name] for name in missing)} in "
            "spec.load, so Applications are counted and nothing is rebalanced. If this lasts, "
            "check that Argo CD reconciles them, or take that signal out of the blend."
        )
        # Every new blend starts this way.
        yield problem(Cause.NO_LOAD_DATA, inputs.policy, message, advice=not failing)


def _given_or_counted(each: AssessedCluster) -> int:
    return (each.signals.applications or 1) if each.settings.load is None else each.settings.load


def weigh_clusters(inputs: Inputs, clusters: Clusters) -> Loads:
    blend = inputs.spec.load
    found = {name: _per_application(clusters, name) for name in MEASURED if getattr(blend, name)}
    means = {name: mean for name, mean in found.items() if mean is not None}
    needed = any(each.signals.applications and each.settings.load is None for each in clusters)
    missing = [name for name in found if name not in means] if needed else []
    plain = missing or (blend.applications == 1 and not blend.per_cluster and not found)
    loads, blended = {s: _given_or_counted(e) for s, e in clusters.by_server.items()}, {}
    for server, each in () if plain else clusters.by_server.items():
        if each.settings.load is None:
            parts = _parts(each.signals, blend, means)
            blended[server] = {label: round(part, 1) for label, part in parts.items() if part}
            loads[server] = max(1, round(sum(parts.values())))
    return Loads(loads, blended, not missing, merged(_explain_gaps(inputs, missing)))
