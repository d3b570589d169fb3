"""Works out a cluster's settings, such as its pin or its load, from the text that people wrote.

From weakest to strongest, the sources are the defaults, the policy's `discovery.clusters`, the
Secret's labels and annotations, and the overrides of `ballast override`. A mistake must never move
a cluster, so after a bad edit the last good settings stay in force as a whole.
"""

import difflib
import functools
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from datetime import datetime
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from ballast.model.decision import (
    NOTHING,
    Findings,
    cluster_problem,
    merged,
    notice,
    problem,
    wake_at,
)
from ballast.model.messages import quoted, some, timestamp
from ballast.model.names import PREFIX
from ballast.model.objects import Ref
from ballast.model.placement import MAX_SHARDS
from ballast.model.policy import ClusterEntry, Discovery, PolicySpec
from ballast.model.problems import Cause
from ballast.model.settings import Override, Settings, ShardRanges, compact
from ballast.model.snapshot import Cluster

MAX_LOAD = 1_000_000_000
MAX_CHARACTERS = 4096
# A shell, a template or a word processor may leave these around a value. They are never part of it.
_QUOTES = "\"'`\u2018\u2019\u201a\u201c\u201d\u201e\u00ab\u00bb"
_RANGE = re.compile(r"\s*[-\u2010-\u2014\u2212]\s*")

_Label = tuple[str, str]

DEFAULTS = Settings()
MAX_OVERRIDE_DAYS = 30
# No more unknown keys are reported, so that one Secret cannot flood the report or the Events.
MAX_COMPLAINTS = 6


def with_value(settings: Settings, key: str, value: Any, source: str) -> Settings:
    """Return the settings with one more value, under its key as users write it."""
    sources = {**settings.sources, key: source}
    value = compact(value) if key == "allowed-shards" else value
    return replace(settings, sources=sources, **{key.replace("-", "_"): value})


def _without(settings: Settings, key: str) -> Settings:
    sources = {each: source for each, source in settings.sources.items() if each != key}
    return replace(settings, sources=sources, **{key.replace("-", "_"): None})


def values_of(settings: Settings) -> dict[str, str]:
    """Return each setting that is set, as a user would write it."""
    shards = settings.allowed_shards or ()
    listed = str(shards) if isinstance(shards, ShardRanges) else ",".join(map(str, shards))
    values = {
        "enabled": str(settings.enabled).lower(),
        "load": str(settings.load),
        "pin": str(settings.pin),
        "allowed-shards": listed,
        "group": str(settings.group),
        "hold-until": timestamp(settings.hold_until or 0),
    }
    return {key: value for key, value in values.items() if key in settings.sources}


# From text to values


class BadSetting(ValueError):
    """A value cannot be used. The exception's text says what to write in its place."""


def _switch(text: str) -> bool:
    if text.lower() not in ("true", "false"):
        raise BadSetting("write true or false")
    return text.lower() == "true"


def _load(text: str) -> int:
    # "1.000" and "1,000" are each a thousand to some and one to others.
    if re.fullmatch(r"[0-9]+([,._'\u2019\s][0-9]{2,3})*[,._'\u2019\s][0-9]{3}([,.][0-9]+)?", text):
        raise BadSetting("write the number without thousands separators")
    if re.fullmatch(r"[0-9]+,[0-9]+", text):
        raise BadSetting("write a whole number, without a comma")
    if not re.fullmatch(r"\+?[0-9]{1,10}(\.[0-9]{1,2})?", text) or float(text) > MAX_LOAD:
        raise BadSetting(f"write a number from 0 to {MAX_LOAD}")
    return max(1, round(float(text)))


def _shard(text: str, advice: str = "write one shard's number, such as 2") -> int:
    if not re.fullmatch(r"\+?[0-9]{1,4}", text) or int(text) >= MAX_SHARDS:
        raise BadSetting(advice)
    return int(text)


@functools.lru_cache(maxsize=256)
def _shards(text: str) -> tuple[int, ...]:
    advice = "write shard numbers and rising ranges with commas between them, such as 0,2-4"
    shards: set[int] = set()
    for part in filter(None, map(str.strip, text.split(","))):
        ends = [_shard(end, advice) for end in _RANGE.split(part, maxsplit=1)]
        if ends[0] > ends[-1]:
            raise BadSetting(advice)
        shards.update(range(ends[0], ends[-1] + 1))
    if not shards:
        raise BadSetting(advice)
    return tuple(sorted(shards))


def _group(text: str) -> str:
    name = unicodedata.normalize("NFC", text).lower()
    if not re.fullmatch(r"[\w.-]{1,63}", name):
        raise BadSetting("write a name of up to 63 letters, digits, dots, dashes and underscores")
    return name


def _time(text: str) -> float:
    try:
        moment = datetime.fromisoformat(re.sub(r" ?UTC$", "Z", text.upper()))
        if moment.tzinfo and 1970 < moment.year < 9999:
            return moment.timestamp()
    except ValueError:
        pass
    raise BadSetting("write a date and a time with its zone, such as 2030-01-31T18:00:00Z")


PARSERS: dict[str, Callable[[str], Any]] = {
    "enabled": _switch,
    "load": _load,
    "pin": _shard,
    "allowed-shards": _shards,
    "group": _group,
    "hold-until": _time,
}


def nearest_key(key: str) -> str:
    """Return the setting that a user most likely meant by an unknown key."""
    if key.lower() == "shard":
        return "pin"
    return difflib.get_close_matches(key.lower(), list(PARSERS), n=1, cutoff=0)[0]


def _unquoted(text: str) -> str:
    """Return the text without the spaces and the quotes around it."""
    if len(text) > MAX_CHARACTERS:
        raise BadSetting(f"write at most {MAX_CHARACTERS} characters")
    text = text.strip()
    if len(text) > 1 and text[0] in _QUOTES and text[-1] in _QUOTES:
        return text[1:-1].strip()
    return text


def _parse_literal(key: str, text: str) -> Any:
    try:
        return PARSERS[key](text)
    except BadSetting as remedy:
        # The odd character is named, since it may be invisible or look like the right one.
        odd = next((c for c in text if not c.isascii() or c in _QUOTES), None)
        if odd is None:
            raise
        name = f"U+{ord(odd):04X} {unicodedata.name(odd, '')}".strip()
        raise BadSetting(f"it contains {name}; {remedy}") from None


def _missing_parameter(name: str, parameters: Mapping[str, str]) -> BadSetting:
    if re.fullmatch(r"[0-9,\s-]*", name):
        return BadSetting("brackets name a parameter, so write the value without them")
    near = difflib.get_close_matches(name.lower(), list(parameters), n=1)
    other = f", or write [{near[0]}]" if near else ""
    return BadSetting(f"add {quoted(name)} to the policy's spec.discovery.parameters{other}")


def parse(key: str, text: str, parameters: Mapping[str, str]) -> Any:
    """Return the value of a setting's text, where [name] stands for a parameter of the policy."""
    value = _unquoted(text)
    if not (value.startswith("[") and value.endswith("]")):
        return _parse_literal(key, value)
    name = value[1:-1].strip()
    if name not in parameters:
        raise _missing_parameter(name, parameters)
    try:
        return _parse_literal(key, _unquoted(parameters[name]))
    except BadSetting as remedy:
        raise BadSetting(f"that parameter is {quoted(parameters[name])}; {remedy}") from None


# From the policy and the Secrets to a cluster's settings


def _names_of(cluster: Cluster) -> set[str]:
    """Return the names by which an entry of the policy may select the cluster."""
    return {cluster.name, *(secret.name for secret in cluster.secrets)}


class Entries:
    """The policy's `discovery.clusters`, indexed by name and by label for speed."""

    def __init__(self, entries: Sequence[ClusterEntry]) -> None:
        self._entries = entries
        self._by_name: dict[str, list[int]] = defaultdict(list)
        # Each selector is filed under its rarest label, and the empty one under None.
        self._by_label: dict[_Label | None, list[int]] = defaultdict(list)
        uses = Counter(label for each in entries for label in (each.match_labels or {}).items())
        for position, entry in enumerate(entries):
            if entry.name is not None:
                self._by_name[entry.name].append(position)
            else:
                labels = (entry.match_labels or {}).items()
                self._by_label[min(labels, key=uses.__getitem__, default=None)].append(position)

    def selecting(self, cluster: Cluster) -> Iterator[tuple[int, ClusterEntry]]:
        """Yield the entries that select the cluster, in order, each with its position."""
        if not self._entries:
            return
        found = {at for name in _names_of(cluster) for at in self._by_name.get(name, ())}
        for labels in (secret.labels.items() for secret in cluster.secrets):
            for label in (None, *labels):
                for at in self._by_label.get(label, ()):
                    if (self._entries[at].match_labels or {}).items() <= labels:
                        found.add(at)
        yield from ((at, self._entries[at]) for at in sorted(found))


class Declared(Struct, frozen=True):
    """What the policy and the Secrets say of one cluster, before it is accepted."""

    # The values that could be read.
    settings: Settings
    # The text of each of those values, by key.
    typed: Mapping[str, str]
    # What is wrong with each value that could not be read, by key.
    faults: Mapping[str, str]
    findings: Findings


class Accepted(Struct, frozen=True):
    """The settings that are in force, overrides aside."""

    settings: Settings
    # What is to be stored, to fall back on after a bad edit.
    last_good: Settings | None
    findings: Findings


def _written_values(cluster: Cluster, entries: Entries) -> Iterator[tuple[str, str, str, bool]]:
    """Yield each key, its text, its source and whether that is a Secret, the weakest first."""
    for position, entry in entries.selecting(cluster):
        for key, text in entry.settings.items():
            yield key.removeprefix(PREFIX), text, f"spec.discovery.clusters[{position}]", False
    for secret in cluster.secrets:
        for place, marks in (("label", secret.labels), ("annotation", secret.annotations)):
            for key, text in marks.items():
                if key.startswith(PREFIX):
                    yield key.removeprefix(PREFIX), text, f"{place} on Secret {secret.name}", True


def read_declared(cluster: Cluster, entries: Entries, parameters: Mapping[str, str]) -> Declared:
    """Read every value that the policy's entries and the cluster's Secrets have for it."""
    settings, unknown, findings = DEFAULTS, [], NOTHING
    by_owner: dict[str, object] = {}
    faults: dict[str, str] = {}
    typed = {}
    for key, text, source, owned in _written_values(cluster, entries):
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
    """Return a message, by key, for each setting that names no shard below `shards`."""
    lowest = {"pin": settings.pin, "allowed-shards": min(settings.allowed_shards or (0,))}
    return {
        key: f"{_cited(settings, typed, key)}: name a shard from 0 to {shards - 1}"
        for key, shard in lowest.items()
        if shard is not None and shard >= shards
    }


def _pin_is_allowed(settings: Settings) -> bool:
    return not settings.allowed_shards or settings.pin in (None, *settings.allowed_shards)


def _faults(declared: Declared, before: Settings, shards: int) -> dict[str, str]:
    """Return a message for each setting that keeps the declared ones from being accepted."""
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
    """Return the declared settings if they are valid, and otherwise the last good ones.

    `managed` says whether Ballast has given the cluster a shard so far.
    """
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
        settings = _without(before, "enabled")
    if (values := values_of(settings)) != values_of(before):
        shown = ", ".join(f"{key}={value}" for key, value in values.items())
        message = f"Settings of {cluster.name} accepted: {shown or 'the defaults'}"
        findings += notice("SettingsAccepted", message, cluster.ref)
    return Accepted(settings, settings if settings.sources else None, findings)


# Overrides


def is_too_long(override: Override, now: float) -> bool:
    """Return whether the override lasts longer than `ballast override` allows.

    Only an edit by hand can make one that does. The extra day is for clocks that differ.
    """
    return override.expires_at > now + (MAX_OVERRIDE_DAYS + 1) * 24 * 3600


def _overridden(settings: Settings, override: Override, policy: Discovery, now: float) -> Settings:
    """Return the settings with one override applied, or raise BadSetting."""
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
        return _without(settings, "pin")
    return settings


def apply_overrides(
    cluster: Cluster,
    settings: Settings,
    overrides: Sequence[Override],
    policy: Discovery,
    now: float,
) -> tuple[Settings, Findings]:
    """Return the settings with the overrides that have not expired, and any problems with those."""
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


# Settings for what does not exist


def check_shards_exist(cluster: Cluster, settings: Settings, shards: int) -> Findings:
    """Return a problem for each accepted setting whose shards have since gone."""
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
    """Return advice on the policy's settings for clusters and shards that do not exist.

    That is no fault, since a policy may be written ahead of them.
    """
    unused = [f"shard {each.shard}" for each in spec.shard_settings if each.shard >= shards]
    named = {entry.name for entry in spec.discovery.clusters if entry.name}
    if named and (named := named.difference([cluster.name for cluster in clusters])):
        unused += [f"cluster {quoted(n)}" for n in named.difference(*map(_names_of, clusters))]
    if not unused:
        return NOTHING
    message = f"it has settings for what does not exist: {some(unused)}. Check for a typo."
    return problem(Cause.UNUSED_SETTINGS, policy, message, advice=True)
