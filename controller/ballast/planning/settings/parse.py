"""One setting's text, as a person typed it, to its value or to the reason why it has none."""

import difflib
import functools
import re
import unicodedata
from collections.abc import Callable, Mapping
from datetime import datetime
from typing import Any

from ballast.model.placement import MAX_SHARDS
from ballast.model.words import quoted

MAX_LOAD = 1_000_000_000
MAX_CHARACTERS = 4096
# Quotes reach a value through a shell, a template or a word processor, and never belong to it.
_QUOTES = "\"'`\u2018\u2019\u201a\u201c\u201d\u201e\u00ab\u00bb"
_RANGE = re.compile(r"\s*[-\u2010-\u2014\u2212]\s*")


class BadSetting(ValueError):
    """Its text is the remedy."""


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


def _moment(text: str) -> float:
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
    "hold-until": _moment,
}


def nearest_key(key: str) -> str:
    if key.lower() == "shard":
        return "pin"
    return difflib.get_close_matches(key.lower(), list(PARSERS), n=1, cutoff=0)[0]


def _bare(text: str) -> str:
    if len(text) > MAX_CHARACTERS:
        raise BadSetting(f"write at most {MAX_CHARACTERS} characters")
    text = text.strip()
    if len(text) > 1 and text[0] in _QUOTES and text[-1] in _QUOTES:
        return text[1:-1].strip()
    return text


def _literal(key: str, text: str) -> Any:
    try:
        return PARSERS[key](text)
    except BadSetting as remedy:
        # It may be invisible, or look just like the right character.
        odd = next((c for c in text if not c.isascii() or c in _QUOTES), None)
        if odd is None:
            raise
        name = f"U+{ord(odd):04X} {unicodedata.name(odd, '')}".strip()
        raise BadSetting(f"it contains {name}; {remedy}") from None


def _missing(name: str, parameters: Mapping[str, str]) -> BadSetting:
    if re.fullmatch(r"[0-9,\s-]*", name):
        return BadSetting("brackets name a parameter, so write the value without them")
    near = difflib.get_close_matches(name.lower(), list(parameters), n=1)
    other = f", or write [{near[0]}]" if near else ""
    return BadSetting(f"add {quoted(name)} to the policy's spec.discovery.parameters{other}")


def parse(key: str, text: str, parameters: Mapping[str, str]) -> Any:
    value = _bare(text)
    if not (value.startswith("[") and value.endswith("]")):
        return _literal(key, value)
    name = value[1:-1].strip()
    if name not in parameters:
        raise _missing(name, parameters)
    try:
        return _literal(key, _bare(parameters[name]))
    except BadSetting as remedy:
        raise BadSetting(f"that parameter is {quoted(parameters[name])}; {remedy}") from None
