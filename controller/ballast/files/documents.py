"""Parses JSON or YAML into dicts, lists and scalars.

The file may be a huge or damaged dump of Secrets. So its size, depth and aliases are limited, a
repeated key is an error, and no message quotes a value.
"""

import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import yaml

from ballast.discovery.credentials import shown
from ballast.discovery.wire import shallow
from ballast.model.messages import BadInput, quoted

# The limit is low because one emoji makes Python hold the whole text at four bytes a character.
MAX_BYTES = 128 * 2**20
MAX_VALUES = 4_000_000
_MAX_DEPTH = 100

SNAPSHOT_HINT = "`ballast snapshot`, run on the live cluster, writes a small file for a large fleet"
_TOO_MANY = f"holds more than {MAX_VALUES:,} values, which is the limit. {SNAPSHOT_HINT}"
_TOO_DEEP = f"nested more than {_MAX_DEPTH} levels deep, which is the limit"

# What pasting leaves in a file. A parser trips over these later, and blames something else.
_PASTING_MISTAKES = {
    r"^```": "a Markdown fence. Remove it",
    r"^[ \t]*/[/*]": "JSON has no comments. Remove this one, or start it with #",
    r"^ *\xa0|:\xa0": "a no-break space. Type an ordinary one",
}


class Lined(dict[str, Any]):
    """A mapping that knows the line of each of its keys."""

    __slots__ = ("lines",)
    lines: dict[str, int]


def decoded(data: bytes) -> str:
    """Return a file's text, from UTF-8, UTF-16 or UTF-32. Refuse a file that is too large."""
    if len(data) > MAX_BYTES:
        raise BadInput(f"larger than {MAX_BYTES // 2**20} MiB, which is the limit. {SNAPSHOT_HINT}")
    # Values are counted by their punctuation before any is built, since one of three bytes can
    # take hundreds of bytes in memory.
    lines = data.count(b"\n")
    separators = sum(map(data.count, b",[{"))
    if max(lines, separators) > MAX_VALUES:
        raise BadInput(_TOO_MANY)
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise BadInput(f"line {line}: not valid UTF-8. Save the file as UTF-8") from None


def parse_text(text: str) -> list[Any]:
    """Return the JSON or YAML documents in a file's text, without the empty ones."""
    json_error = None
    if re.match(r"\s*[{\[]", text):
        try:
            return _json_documents(text)
        except json.JSONDecodeError as error:
            # The text may still be YAML, whose flow style starts the same way.
            json_error = BadInput(f"line {error.lineno}, column {error.colno}: {error.msg}")
    try:
        return _yaml_documents(text)
    except BadInput as error:
        raise _pasting_mistake(text) or json_error or error from None


def _pasting_mistake(text: str) -> BadInput | None:
    """Return a better error for text that failed to parse, if pasting has damaged it."""
    for pattern, cause in _PASTING_MISTAKES.items():
        if found := re.search(pattern, text, re.MULTILINE):
            line = text.count("\n", 0, found.start()) + 1
            return BadInput(f"line {line}: {cause}")
    return None


def _number_or_text(digits: str) -> int | str:
    """Return the integer, or the text itself if it is longer than any field needs.

    Python refuses to convert thousands of digits.
    """
    return int(digits) if len(digits) <= 20 else digits


# JSON

_NOT_SPACE = re.compile(r"\S")


def _json_documents(text: str) -> list[Any]:
    """Parse one JSON document, or several in a row as jq prints them."""
    decoder = json.JSONDecoder(object_pairs_hook=_without_repeats, parse_int=_number_or_text)
    documents = []
    at = 0
    while start := _NOT_SPACE.search(text, at):
        try:
            document, at = decoder.raw_decode(text, start.start())
        except RecursionError:
            raise _too_deep_error(_shallow_documents(text[start.start() :])) from None
        documents.append(document)
        if len(documents) > MAX_VALUES:
            raise BadInput(_TOO_MANY)
    if _too_deep(documents):
        raise _too_deep_error(documents)
    return [document for document in documents if document is not None]


def _shallow_documents(text: str) -> list[Any]:
    """Parse the upper levels of a document that is too deep for the JSON decoder."""
    try:
        return [json.JSONDecoder().raw_decode(shallow(text.encode()).decode())[0]]
    except ValueError:
        return []


def _too_deep_error(documents: list[Any]) -> BadInput:
    """Return an error that names the Kubernetes object at fault, so that it can be left out."""
    for document in documents:
        items = document.get("items") if isinstance(document, dict) else None
        for each in items if isinstance(items, list) else [document]:
            match each:
                # The two extra lists stand for the levels of a List and its items.
                case {"kind": str(kind), "metadata": {"name": str(name)}} if _too_deep([[[each]]]):
                    return BadInput(f"{quoted(kind)} {quoted(name)} is {_TOO_DEEP}")
    return BadInput(_TOO_DEEP)


def _too_deep(level: list[Any]) -> bool:
    """Return whether any of the values in `level` is nested past the limit."""
    for _ in range(_MAX_DEPTH):
        level = [
            child
            for parent in level
            if isinstance(parent, dict | list)
            for child in (parent.values() if isinstance(parent, dict) else parent)
            if isinstance(child, dict | list)
        ]
    return bool(level)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Return a JSON object as a dict, and refuse a key that it has twice."""
    mapping = dict(pairs)
    if len(mapping) < len(pairs):
        seen = set()
        for key, _ in pairs:
            if key in seen:
                name = mapping.get("name")
                place = quoted(shown(name)) if isinstance(name, str) else "one object"
                raise BadInput(f"the key {quoted(key)} appears twice in {place}. Keep one")
            seen.add(key)
    return mapping


# YAML

# An alias repeats a value without copying it, so a tiny file can stand for a huge document.
_MAX_ALIASED_VALUES = 2_000_000
_MAX_ALIASED_CHARACTERS = 32_000_000
# A Fleet's keys are no deeper than this, and a line for every key of a large dump costs memory.
_LINED_DEPTH = 3
_KEYWORDS = dict.fromkeys(("", "~", "null", "Null", "NULL")) | {"true": True, "false": False}
_WHOLE = re.compile(r"0|-?[1-9][0-9]*")
_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)


def _yaml_documents(text: str) -> list[Any]:
    try:
        return [each for each in _YamlBuilder(text).documents() if each is not None]
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark
        place = f"line {mark.line + 1}, column {mark.column + 1}: " if mark else ""
        tab = mark and text[mark.index : mark.index + 1] == "\t"
        cause = "a tab. Indent YAML with spaces" if tab else error.problem
        raise BadInput(f"{place}not valid YAML: {cause}") from None
    except yaml.YAMLError:
        raise BadInput("holds control characters, so it is neither YAML nor JSON") from None


class _Anchor(NamedTuple):
    """An anchored value, and how much each alias of it adds to the document."""

    value: Any
    values: int
    characters: int
    levels: int


class _YamlBuilder:
    """Builds values from PyYAML's events, and enforces the limits as it goes.

    Unlike PyYAML's own loader, it converts only null, true, false and plain whole numbers. The rest
    stays text, so that names such as `no`, `007` and `1.10` are read as they were typed.
    """

    def __init__(self, text: str) -> None:
        self._events: Iterator[Any] = yaml.parse(text, _LOADER)
        self._anchors: dict[str, _Anchor] = {}
        # The size of the file so far, with every alias expanded. Keys count among the values.
        self._values = self._keys = self._characters = 0
        # The part of that size that comes from aliases.
        self._aliased_values = self._aliased_characters = 0
        # The deepest level reached within the anchored value that is being built.
        self._deepest = 0

    def documents(self) -> Iterator[Any]:
        for event in self._events:
            if isinstance(event, yaml.DocumentStartEvent):
                yield self._value(next(self._events), 1)

    def _value(self, event: Any, depth: int) -> Any:
        """Return the value that starts with `event`, and remember it if it has an anchor."""
        if isinstance(event, yaml.AliasEvent):
            return self._alias(event, depth)
        if event.anchor is None:
            return self._build(event, depth)
        values_before = self._values
        characters_before = self._characters
        deepest_before = self._deepest
        self._deepest = 0
        value = self._build(event, depth)
        self._anchors[event.anchor] = _Anchor(
            value,
            values=self._values - values_before,
            characters=self._characters - characters_before,
            levels=self._deepest - depth,
        )
        self._deepest = max(deepest_before, self._deepest)
        return value

    def _alias(self, event: Any, depth: int) -> Any:
        if (anchor := self._anchors.get(event.anchor)) is None:
            cause = "an alias with no anchor before it. Quote a value that starts with *"
            raise _error_at(event, cause)
        self._values += anchor.values
        self._aliased_values += anchor.values
        self._characters += anchor.characters
        self._aliased_characters += anchor.characters
        if self._aliased_values > _MAX_ALIASED_VALUES:
            limit = f"{_MAX_ALIASED_VALUES:,} values"
            raise _error_at(event, f"aliases expand past the limit of {limit}")
        if self._aliased_characters > _MAX_ALIASED_CHARACTERS:
            limit = f"{_MAX_ALIASED_CHARACTERS:,} characters"
            raise _error_at(event, f"aliases expand past the limit of {limit}")
        self._note_depth(event, depth + anchor.levels)
        return anchor.value

    def _note_depth(self, event: Any, depth: int) -> None:
        if depth > _MAX_DEPTH:
            raise _error_at(event, _TOO_DEEP)
        self._deepest = max(self._deepest, depth)

    def _build(self, event: Any, depth: int) -> Any:
        """Return the scalar, list or mapping that starts with `event`, which is no alias."""
        self._values += 1
        if self._values - self._keys > MAX_VALUES:
            raise BadInput(_TOO_MANY)
        if event.tag not in (None, "!") and not event.tag.startswith("tag:yaml.org,2002:"):
            raise _error_at(event, "a custom tag. Quote a value that starts with !")
        if isinstance(event, yaml.ScalarEvent):
            text = event.value
            self._characters += len(text)
            if not event.implicit[0]:  # The scalar is quoted or tagged.
                return text
            if _WHOLE.fullmatch(text):
                return _number_or_text(text)
            return _KEYWORDS.get(text, text)
        self._note_depth(event, depth)
        if isinstance(event, yaml.SequenceStartEvent):
            return [self._value(child, depth + 1) for child in self._children()]
        return self._mapping(depth)

    def _children(self) -> Iterator[Any]:
        """Yield the first event of each child. The caller consumes the rest of that child."""
        while not isinstance(event := next(self._events), yaml.CollectionEndEvent):
            yield event

    def _mapping(self, depth: int) -> dict[str, Any]:
        own: dict[str, Any] = {}
        lines = {}
        for event in self._children():
            self._keys += 1
            key = self._value(event, depth + 1)
            if isinstance(key, dict | list):
                raise _error_at(event, "a key that is not text. Is this an unrendered template?")
            key = event.value if isinstance(event, yaml.ScalarEvent) else str(key)
            if key in own:
                # A mistyped pair, such as token:abc, is read as one key, and must not be shown.
                named = f"the key {quoted(key)}" if re.fullmatch(r"[\w./-]{1,40}", key) else "a key"
                remedy = "Put --- between documents" if key == "apiVersion" else "Keep one"
                raise _error_at(event, f"{named} appears twice. {remedy}")
            own[key] = self._value(next(self._events), depth + 1)
            lines[key] = event.start_mark.line + 1
        if "<<" in own:
            merged = own.pop("<<")
            sources = merged if isinstance(merged, list) else [merged]
            if not all(isinstance(source, dict) for source in sources):
                raise BadInput(f"line {lines['<<']}: only a mapping can be merged with <<")
            # The mapping's own keys win, and then those of the earlier source.
            own = dict(pair for source in (*reversed(sources), own) for pair in source.items())
        if depth > _LINED_DEPTH:
            return own
        mapping = Lined(own)
        mapping.lines = lines
        return mapping


def _error_at(event: Any, cause: str) -> BadInput:
    return BadInput(f"line {event.start_mark.line + 1}: {cause}")
