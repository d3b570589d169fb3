"""Settings, by the keys that users write."""

from typing import Any

from msgspec.structs import replace

from ballast.model.settings import Settings, ShardRanges, compact
from ballast.model.words import timestamp


def with_value(settings: Settings, key: str, value: Any, source: str) -> Settings:
    sources = {**settings.sources, key: source}
    value = compact(value) if key == "allowed-shards" else value
    return replace(settings, sources=sources, **{key.replace("-", "_"): value})


def without(settings: Settings, key: str) -> Settings:
    sources = {each: source for each, source in settings.sources.items() if each != key}
    return replace(settings, sources=sources, **{key.replace("-", "_"): None})


def values_of(settings: Settings) -> dict[str, str]:
    """Each setting that is set, as a user would write it."""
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
