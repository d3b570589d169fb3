"""A cluster's settings: default, then the policy's entries, then annotations, then overrides."""

from collections.abc import Iterator, Sequence
from typing import Any

from msgspec.structs import replace

from ballast.model.decision import Notice
from ballast.model.names import PREFIX
from ballast.model.settings import Override, Settings
from ballast.model.snapshot import Cluster
from ballast.model.words import quoted, some, timestamp
from ballast.planning.ownership import is_ours
from ballast.planning.settings.parse import PARSERS, BadSetting, nearest_key, parse
from ballast.planning.turn import Case, Turn

DEFAULTS = Settings()
MAX_OVERRIDE_DAYS = 30
# So that one Secret cannot fill a shard's ConfigMap, or the namespace's Events.
MAX_COMPLAINTS = 6


def _with(settings: Settings, key: str, value: Any, source: str) -> Settings:
    sources = {**settings.sources, key: source}
    return replace(settings, sources=sources, **{key.replace("-", "_"): value})


def _without(settings: Settings, key: str) -> Settings:
    sources = {each: source for each, source in settings.sources.items() if each != key}
    return replace(settings, sources=sources, **{key.replace("-", "_"): None})


def values_of(settings: Settings) -> dict[str, str]:
    """Each setting that is set, as a user would write it."""
    values = {
        "enabled": str(settings.enabled).lower(),
        "load": str(settings.load),
        "pin": str(settings.pin),
        "allowed-shards": ",".join(map(str, settings.allowed_shards or ())),
        "group": str(settings.group),
        "hold-until": timestamp(settings.hold_until or 0),
    }
    return {key: value for key, value in values.items() if key in settings.sources}


def _written(turn: Turn, cluster: Cluster) -> Iterator[tuple[str, str, str, bool]]:
    """Key, text, source and whether the owner wrote it, weakest first."""
    names = {cluster.name, *(secret.name for secret in cluster.secrets)}
    for position, entry in enumerate(turn.spec.discovery.clusters):
        if entry.name is not None:
            selected = entry.name in names
        else:
            wanted = (entry.match_labels or {}).items()
            selected = any(wanted <= secret.labels.items() for secret in cluster.secrets)
        if selected:
            for key, text in entry.settings.items():
                yield key.removeprefix(PREFIX), text, f"spec.discovery.clusters[{position}]", False
    for secret in cluster.secrets:
        for place, entries in (("label", secret.labels), ("annotation", secret.annotations)):
            for key, text in entries.items():
                if key.startswith(PREFIX):
                    yield key.removeprefix(PREFIX), text, f"{place} on Secret {secret.name}", True


def _declared(turn: Turn, case: Case) -> tuple[Settings, dict[str, str], dict[str, str]]:
    """The values that can be read, those as they were typed, and what is wrong with the rest."""
    settings, unknown = DEFAULTS, []
    by_owner: dict[str, object] = {}
    faults: dict[str, str] = {}
    typed = {}
    for key, text, source, owned in _written(turn, case.cluster):
        if key not in PARSERS:
            unknown.append((key, source))
            continue
        try:
            value = parse(key, text, turn.spec.discovery.parameters)
            typed[key] = text
            if owned and by_owner.setdefault(key, value) != value:
                raise BadSetting(f"the {settings.sources[key]} differs, so make them agree")
            settings = _with(settings, key, value, source)
        except BadSetting as remedy:
            faults.setdefault(key, f"{PREFIX}{key} is {quoted(text)} ({source}): {remedy}")
    for key, source in sorted(unknown)[:MAX_COMPLAINTS]:
        message = f"{quoted(PREFIX + key)} ({source}) is no setting."
        turn.flag(case, "UnknownSetting", f"{message} Did you mean {PREFIX}{nearest_key(key)}?")
    return settings, typed, faults


def _cited(settings: Settings, typed: dict[str, str], key: str) -> str:
    return f"{PREFIX}{key} is {quoted(typed[key])} ({settings.sources[key]})"


def _out_of_range(settings: Settings, typed: dict[str, str], shards: int) -> dict[str, str]:
    lowest = {"pin": settings.pin, "allowed-shards": min(settings.allowed_shards or (0,))}
    return {
        key: f"{_cited(settings, typed, key)}: name a shard from 0 to {shards - 1}"
        for key, shard in lowest.items()
        if shard is not None and shard >= shards
    }


def _pin_is_allowed(settings: Settings) -> bool:
    return not settings.allowed_shards or settings.pin in (None, *settings.allowed_shards)


def _accept(turn: Turn, case: Case, settings: Settings) -> None:
    before, values = case.memory.settings or DEFAULTS, values_of(settings)
    case.remember(settings=settings if settings.sources else None)
    if values != values_of(before):
        shown = ", ".join(f"{key}={value}" for key, value in values.items())
        message = f"Settings of {case.cluster.name} accepted: {shown or 'the defaults'}"
        turn.notices.append(Notice("SettingsAccepted", message, case.cluster.ref))


def _last_good(turn: Turn, case: Case, shards: int) -> Settings:
    before = case.memory.settings or DEFAULTS
    settings, typed, faults = _declared(turn, case)
    if not faults and settings == before:
        return before
    # A value that was good until its shard went away does not block other changes.
    values, accepted = values_of(settings), values_of(before)
    for key, fault in _out_of_range(settings, typed, shards).items():
        if values[key] != accepted.get(key):
            faults.setdefault(key, fault)
    if not faults and not _pin_is_allowed(settings):
        allowed = quoted(values["allowed-shards"])
        faults["pin"] = (
            f"{_cited(settings, typed, 'pin')}: name one of the allowed-shards, {allowed}"
        )
    for _, fault in sorted(faults.items()):
        turn.flag(case, "InvalidSetting", f"{fault}. The last good settings stay in force.")

    if "enabled" in faults:
        if before.enabled is not None:
            return before
        # A mistyped switch neither takes a cluster over nor lets one go.
        managed = case.memory.shard is not None or any(
            is_ours(secret, case.memory) for secret in case.cluster.secrets
        )
        return _with(before, "enabled", managed, "left as it was, for want of a good value")
    if faults:
        # Opting in or out must not depend on the other settings being right.
        switch, source = settings.enabled, settings.sources.get("enabled")
        settings = (
            _with(before, "enabled", switch, source) if source else _without(before, "enabled")
        )
    _accept(turn, case, settings)
    return settings


def flag_unused_entries(turn: Turn, shards: int) -> None:
    """Advice only, since a policy may be written ahead of its clusters and shards."""
    unused = [f"shard {s.shard}" for s in turn.spec.shard_settings if s.shard >= shards]
    if named := {entry.name for entry in turn.spec.discovery.clusters if entry.name}:
        for cluster in turn.snapshot.clusters:
            named -= {cluster.name, *(secret.name for secret in cluster.secrets)}
        unused += [f"cluster {quoted(name)}" for name in named]
    if unused:
        message = f"it has settings for what does not exist: {some(unused)}. Check for a typo."
        turn.report("UnusedSettings", turn.policy, message, advice=True)


def is_too_long(override: Override, now: float) -> bool:
    """Only an edit by hand gives such an expiry. The extra day is for clocks that differ."""
    return override.expires_at > now + (MAX_OVERRIDE_DAYS + 1) * 24 * 3600


def _overridden(turn: Turn, settings: Settings, override: Override) -> Settings:
    if override.key not in PARSERS:
        raise BadSetting(f"name a setting, such as {nearest_key(override.key)}")
    if is_too_long(override, turn.now):
        raise BadSetting(f"let it expire within {MAX_OVERRIDE_DAYS} days")
    value = parse(override.key, override.value, turn.spec.discovery.parameters)
    source = f"override until {timestamp(override.expires_at)}"
    source += f" ({override.reason})" if override.reason else ""
    settings = _with(settings, override.key, value, source)
    if override.key == "allowed-shards" and not _pin_is_allowed(settings):
        # The planner obeys a pin above all, which would undo the stronger source.
        return _without(settings, "pin")
    return settings


def resolve_settings(turn: Turn, case: Case, overrides: Sequence[Override], shards: int) -> None:
    settings = _last_good(turn, case, shards)
    # An overriding pin comes last, so that it holds whatever the allowed shards are.
    for override in sorted(overrides, key=lambda each: each.key == "pin"):
        if turn.passed(override.expires_at):
            continue
        if not turn.spec.discovery.allow_overrides:
            message = "its override is ignored. Set spec.discovery.allowOverrides in the policy."
            turn.flag(case, "OverrideIgnored", message)
            break
        try:
            settings = _overridden(turn, settings, override)
        except BadSetting as remedy:
            written = quoted(f"{override.key}={override.value}")
            turn.flag(case, "InvalidSetting", f"the override {written} is ignored: {remedy}.")
    gone = _out_of_range(settings, values_of(settings), shards) if settings.sources else {}
    for fault in gone.values():
        turn.flag(case, "InvalidSetting", f"{fault}. It has no effect while that shard is gone.")
    case.settings = settings
