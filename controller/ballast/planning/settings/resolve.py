"""A cluster's settings: default, then the policy's entries, then annotations, then overrides."""

from collections.abc import Iterator, Mapping, Sequence

from msgspec import Struct

from ballast.model.findings import (
    NOTHING,
    Findings,
    cluster_problem,
    merged,
    notice,
    problem,
    wake_at,
)
from ballast.model.names import PREFIX
from ballast.model.objects import Ref
from ballast.model.policy import Discovery, PolicySpec
from ballast.model.problems import Cause
from ballast.model.settings import Override, Settings
from ballast.model.snapshot import Cluster
from ballast.model.words import quoted, some, timestamp
from ballast.planning.settings.entries import Entries, names_of
from ballast.planning.settings.parse import PARSERS, BadSetting, nearest_key, parse
from ballast.planning.settings.values import values_of, with_value, without

DEFAULTS = Settings()
MAX_OVERRIDE_DAYS = 30
# So that one Secret cannot fill a shard's ConfigMap, or the namespace's Events.
MAX_COMPLAINTS = 6


class Declared(Struct, frozen=True):
    """What the policy and the Secrets say."""

    # The values that can be read, those as they were typed, and what is wrong with the rest.
    settings: Settings
    typed: Mapping[str, str]
    faults: Mapping[str, str]
    findings: Findings


class Accepted(Struct, frozen=True):
    settings: Settings
    # To be stored, and to fall back on after a bad edit.
    last_good: Settings | None
    findings: Findings


def _written(cluster: Cluster, entries: Entries) -> Iterator[tuple[str, str, str, bool]]:
    """Key, text, source and whether the owner wrote it, weakest first."""
    for position, entry in entries.selecting(cluster):
        for key, text in entry.settings.items():
            yield key.removeprefix(PREFIX), text, f"spec.discovery.clusters[{position}]", False
    for secret in cluster.secrets:
        for place, marks in (("label", secret.labels), ("annotation", secret.annotations)):
            for key, text in marks.items():
                if key.startswith(PREFIX):
                    yield key.removeprefix(PREFIX), text, f"{place} on Secret {secret.name}", True


def read_declared(cluster: Cluster, entries: Entries, parameters: Mapping[str, str]) -> Declared:
    settings, unknown, findings = DEFAULTS, [], NOTHING
    by_owner: dict[str, object] = {}
    faults: dict[str, str] = {}
    typed = {}
    for key, text, source, owned in _written(cluster, entries):
        if key not in PARSERS:
            unknown.append((key, source))
            continue
        try:
            value = parse(key, text, parameters)
            typed[key] = text
            if owned and by_owner.setdefault(key, value) != value:
                raise BadSetting(f"the {settings.sources[key]} differs, so make them agree")
            settings = with_value(settings, key, value, source)
        except BadSetting as remedy:
            faults.setdefault(key, f"{PREFIX}{key} is {quoted(text)} ({source}): {remedy}")
    for key, source in sorted(unknown)[:MAX_COMPLAINTS]:
        hint = f"Did you mean {PREFIX}{nearest_key(key)}?"
        message = f"{quoted(PREFIX + key)} ({source}) is no setting. {hint}"
        findings += cluster_problem(Cause.UNKNOWN_SETTING, cluster, message)
    return Declared(settings, typed, faults, findings)


def _cited(settings: Settings, typed: Mapping[str, str], key: str) -> str:
    return f"{PREFIX}{key} is {quoted(typed[key])} ({settings.sources[key]})"


def _out_of_range(settings: Settings, typed: Mapping[str, str], shards: int) -> dict[str, str]:
    lowest = {"pin": settings.pin, "allowed-shards": min(settings.allowed_shards or (0,))}
    return {
        key: f"{_cited(settings, typed, key)}: name a shard from 0 to {shards - 1}"
        for key, shard in lowest.items()
        if shard is not None and shard >= shards
    }


def _pin_is_allowed(settings: Settings) -> bool:
    return not settings.allowed_shards or settings.pin in (None, *settings.allowed_shards)


def _faults(declared: Declared, before: Settings, shards: int) -> dict[str, str]:
    settings, faults = declared.settings, dict(declared.faults)
    # A value that was good until its shard went away does not block other changes.
    values, accepted = values_of(settings), values_of(before)
    for key, fault in _out_of_range(settings, declared.typed, shards).items():
        if values[key] != accepted.get(key):
            faults.setdefault(key, fault)
    if not faults and not _pin_is_allowed(settings):
        allowed = quoted(values["allowed-shards"])
        pin = _cited(settings, declared.typed, "pin")
        faults["pin"] = f"{pin}: name one of the allowed-shards, {allowed}"
    return faults


def accept(
    cluster: Cluster, declared: Declared, last_good: Settings | None, managed: bool, shards: int
) -> Accepted:
    """`managed` is whether Ballast has given the cluster a shard so far."""
    before, settings, findings = last_good or DEFAULTS, declared.settings, declared.findings
    if not declared.faults and settings == before:
        return Accepted(before, last_good, findings)
    faults = _faults(declared, before, shards)
    for _, fault in sorted(faults.items()):
        message = f"{fault}. The last good settings stay in force."
        findings += cluster_problem(Cause.INVALID_SETTING, cluster, message)
    if "enabled" in faults:
        if before.enabled is None:
            # A mistyped switch neither takes a cluster over nor lets one go.
            source = "left as it was, for want of a good value"
            before = with_value(before, "enabled", managed, source)
        return Accepted(before, last_good, findings)
    if faults and "enabled" in settings.sources:
        # Opting in or out must not depend on the other settings being right.
        settings = with_value(before, "enabled", settings.enabled, settings.sources["enabled"])
    elif faults:
        settings = without(before, "enabled")
    if (values := values_of(settings)) != values_of(before):
        shown = ", ".join(f"{key}={value}" for key, value in values.items())
        message = f"Settings of {cluster.name} accepted: {shown or 'the defaults'}"
        findings += notice("SettingsAccepted", message, cluster.ref)
    return Accepted(settings, settings if settings.sources else None, findings)


def is_too_long(override: Override, now: float) -> bool:
    """Only an edit by hand gives such an expiry. The extra day is for clocks that differ."""
    return override.expires_at > now + (MAX_OVERRIDE_DAYS + 1) * 24 * 3600


def _overridden(settings: Settings, override: Override, policy: Discovery, now: float) -> Settings:
    if override.key not in PARSERS:
        raise BadSetting(f"name a setting, such as {nearest_key(override.key)}")
    if is_too_long(override, now):
        raise BadSetting(f"let it expire within {MAX_OVERRIDE_DAYS} days")
    value = parse(override.key, override.value, policy.parameters)
    source = f"override until {timestamp(override.expires_at)}"
    source += f" ({override.reason})" if override.reason else ""
    settings = with_value(settings, override.key, value, source)
    if override.key == "allowed-shards" and not _pin_is_allowed(settings):
        # The planner obeys a pin above all, which would undo the stronger source.
        return without(settings, "pin")
    return settings


def apply_overrides(
    cluster: Cluster,
    settings: Settings,
    overrides: Sequence[Override],
    policy: Discovery,
    now: float,
) -> tuple[Settings, Findings]:
    findings = NOTHING
    # An overriding pin comes last, so that it holds whatever the allowed shards are.
    for override in sorted(overrides, key=lambda each: each.key == "pin"):
        if now >= override.expires_at:
            continue
        findings += wake_at(override.expires_at)
        if not policy.allow_overrides:
            message = "its override is ignored. Set spec.discovery.allowOverrides in the policy."
            return settings, findings + cluster_problem(Cause.OVERRIDE_IGNORED, cluster, message)
        try:
            settings = _overridden(settings, override, policy, now)
        except BadSetting as remedy:
            written = quoted(f"{override.key}={override.value}")
            message = f"the override {written} is ignored: {remedy}."
            findings += cluster_problem(Cause.INVALID_SETTING, cluster, message)
    return settings, findings


def check_shards_exist(cluster: Cluster, settings: Settings, shards: int) -> Findings:
    if settings.pin is None and not settings.allowed_shards:
        return NOTHING
    return merged(
        cluster_problem(
            Cause.INVALID_SETTING, cluster, f"{fault}. It has no effect while that shard is gone."
        )
        for fault in _out_of_range(settings, values_of(settings), shards).values()
    )


def check_unused(
    policy: Ref, spec: PolicySpec, clusters: Sequence[Cluster], shards: int
) -> Findings:
    """Advice only, since a policy may be written ahead of its clusters and shards."""
    unused = [f"shard {each.shard}" for each in spec.shard_settings if each.shard >= shards]
    named = {entry.name for entry in spec.discovery.clusters if entry.name}
    if named and (named := named.difference([cluster.name for cluster in clusters])):
        unused += [f"cluster {quoted(n)}" for n in named.difference(*map(names_of, clusters))]
    if not unused:
        return NOTHING
    message = f"it has settings for what does not exist: {some(unused)}. Check for a typo."
    return problem(Cause.UNUSED_SETTINGS, policy, message, advice=True)
