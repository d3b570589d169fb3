"""JSON or YAML to plain values, within limits. No message quotes a value: it may be a secret."""

import json
import re
from collections.abc import Iterator
from typing import Any

import yaml

from ballast.discovery.wire import cluster_name, shallow
from ballast.model.messages import BadInput, quoted

MAX_DEPTH = 100
TOO_DEEP = f"nested more than {MAX_DEPTH} levels deep, which is the limit"
MAX_VALUES = 4_000_000
SMALLER = "`ballast snapshot`, run on the live cluster, writes a small file for a large fleet"
TOO_MANY = f"holds more than {MAX_VALUES:,} values, which is the limit. {SMALLER}"

MAX_ALIASED_VALUES = 2_000_000
MAX_ALIASED_CHARACTERS = 32_000_000
# A Fleet's keys are no deeper than this, and a line for every key of a large dump is dear.
_LINED_DEPTH = 3
_WORDS = {"": None, "~": None, "null": None, "Null": None, "NULL": None}
_TRUTHS = {"true": True, "false": False}
_WHOLE = re.compile(r"0|-?[1-9][0-9]*")
_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)

# One emoji makes Python hold the whole text at four bytes a character.
MAX_BYTES = 128 * 2**20
_NOT_SPACE = re.compile(r"\S")
# What pasting leaves in a file. A parser trips over these later, and blames something else.
_DEBRIS = {
    r"^```": "a Markdown fence. Remove it",
    r"^[ \t]*/[/*]": "JSON has no comments. Remove this one, or start it with #",
    r"^ *\xa0|:\xa0": "a no-break space. Type an ordinary one",
}


class Lined(dict[str, Any]):
    """A mapping that knows the line of each of its keys."""

    __slots__ = ("lines",)
    lines: dict[str, int]


def number_or_text(digits: str) -> int | str:
    """Python refuses to convert thousands of digits, and no field of ours needs twenty."""
    return int(digits) if len(digits) <= 20 else digits


def yaml_documents(text: str) -> list[Any]:
    try:
        return [each for each in _Builder(text).documents() if each is not None]
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark
        place = f"line {mark.line + 1}, column {mark.column + 1}: " if mark else ""
        tab = mark and text[mark.index : mark.index + 1] == "\t"
        cause = "a tab. Indent YAML with spaces" if tab else error.problem
        raise BadInput(f"{place}not valid YAML: {cause}") from None
    except yaml.YAMLError:
        raise BadInput("holds control characters, so it is neither YAML nor JSON") from None


class _Builder:
    def __init__(self, text: str) -> None:
        self._events: Iterator[Any] = yaml.parse(text, _LOADER)
        # Each anchor's value, how many values and characters it stands for, and how deep they go.
        self._anchors: dict[str, tuple[Any, int, int, int]] = {}
        self._values = self._keys = self._characters = self._deepest = 0
        self._aliased = self._aliased_characters = 0

    def documents(self) -> Iterator[Any]:
        for event in self._events:
            if isinstance(event, yaml.DocumentStartEvent):
                yield self._value(next(self._events), 1)

    def _value(self, event: Any, depth: int) -> Any:
        if isinstance(event, yaml.AliasEvent):
            return self._alias(event, depth)
        if event.anchor is None:
            return self._fresh(event, depth)
        values, characters = self._values, self._characters
        deepest, self._deepest = self._deepest, 0
        value = self._fresh(event, depth)
        size = self._values - values, self._characters - characters
        self._anchors[event.anchor] = value, *size, self._deepest - depth
        self._deepest = max(deepest, self._deepest)
        return value

    def _alias(self, event: Any, depth: int) -> Any:
        if event.anchor not in self._anchors:
            raise _at(event, "an alias with no anchor before it. Quote a value that starts with *")
        value, size, characters, height = self._anchors[event.anchor]
        self._values += size
        self._aliased += size
        self._characters += characters
        self._aliased_characters += characters
        if self._aliased > MAX_ALIASED_VALUES:
            raise _at(event, f"aliases expand past the limit of {MAX_ALIASED_VALUES:,} values")
        if self._aliased_characters > MAX_ALIASED_CHARACTERS:
            limit = f"{MAX_ALIASED_CHARACTERS:,} characters"
            raise _at(event, f"aliases expand past the limit of {limit}")
        self._reach(event, depth + height)
        return value

    def _reach(self, event: Any, depth: int) -> None:
        if depth > MAX_DEPTH:
            raise _at(event, TOO_DEEP)
        self._deepest = max(self._deepest, depth)

    def _fresh(self, event: Any, depth: int) -> Any:
        self._values += 1
        if self._values - self._keys > MAX_VALUES:
            raise BadInput(TOO_MANY)
        if event.tag not in (None, "!") and not event.tag.startswith("tag:yaml.org,2002:"):
            raise _at(event, "a custom tag. Quote a value that starts with !")
        if isinstance(event, yaml.ScalarEvent):
            text = event.value
            self._characters += len(text)
            if not event.implicit[0]:
                return text
            if _WHOLE.fullmatch(text):
                return number_or_text(text)
            return _WORDS.get(text, _TRUTHS.get(text, text))
        self._reach(event, depth)
        if isinstance(event, yaml.SequenceStartEvent):
            return [self._value(child, depth + 1) for child in self._children()]
        return self._mapping(depth)

    def _children(self) -> Iterator[Any]:
        while not isinstance(event := next(self._events), yaml.CollectionEndEvent):
            yield event

    def _mapping(self, depth: int) -> dict[str, Any]:
        own: dict[str, Any] = {}
        lines = {}
        for event in self._children():
            self._keys += 1
            key = self._value(event, depth + 1)
            if isinstance(key, dict | list):
                raise _at(event, "a key that is not text. Is this an unrendered template?")
            key = event.value if isinstance(event, yaml.ScalarEvent) else str(key)
            if key in own:
                # A mistyped pair, such as token:abc, is read as one key.
                named = f"the key {quoted(key)}" if re.fullmatch(r"[\w./-]{1,40}", key) else "a key"
                remedy = "Put --- between documents" if key == "apiVersion" else "Keep one"
                raise _at(event, f"{named} appears twice. {remedy}")
            own[key] = self._value(next(self._events), depth + 1)
            lines[key] = event.start_mark.line + 1
        if "<<" in own:
            merged = own.pop("<<")
            sources = merged if isinstance(merged, list) else [merged]
            if not all(isinstance(source, dict) for source in sources):
                raise BadInput(f"line {lines['<<']}: only a mapping can be merged with <<")
            own = dict(pair for source in (*reversed(sources), own) for pair in source.items())
        if depth > _LINED_DEPTH:
            return own
        mapping = Lined(own)
        mapping.lines = lines
        return mapping


def _at(event: Any, cause: str) -> BadInput:
    return BadInput(f"line {event.start_mark.line + 1}: {cause}")


def decoded(data: bytes) -> str:
    if len(data) > MAX_BYTES:
        raise BadInput(f"larger than {MAX_BYTES // 2**20} MiB, which is the limit. {SMALLER}")
    # Told from the punctuation, since a value of three bytes can take hundreds once it is built.
    if max(data.count(b"\n"), sum(map(data.count, b",[{"))) > MAX_VALUES:
        raise BadInput(TOO_MANY)
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise BadInput(f"line {line}: not valid UTF-8. Save the file as UTF-8") from None


def parse_text(text: str) -> list[Any]:
    """Return the documents in a file, without the empty ones."""
    json_error = None
    if re.match(r"\s*[{\[]", text):
        try:
            return _json_documents(text)
        except json.JSONDecodeError as error:
            # YAML's flow style starts the same way.
            json_error = BadInput(f"line {error.lineno}, column {error.colno}: {error.msg}")
    # Importing PyYAML takes longer than planning a small fleet.

    try:
        return yaml_documents(text)
    except BadInput as error:
        raise _debris(text) or json_error or error from None


def _debris(text: str) -> BadInput | None:
    for pattern, cause in _DEBRIS.items():
        if found := re.search(pattern, text, re.MULTILINE):
            line = text.count("\n", 0, found.start()) + 1
            return BadInput(f"line {line}: {cause}")
    return None


def _json_documents(text: str) -> list[Any]:
    decoder = json.JSONDecoder(object_pairs_hook=_without_repeats, parse_int=number_or_text)
    documents = []
    at = 0
    while start := _NOT_SPACE.search(text, at):
        try:
            document, at = decoder.raw_decode(text, start.start())
        except RecursionError:
            raise BadInput(f"{_culprit(_cut_short(text[start.start() :]))}{TOO_DEEP}") from None
        documents.append(document)
        if len(documents) > MAX_VALUES:
            raise BadInput(TOO_MANY)
    if _too_deep(documents):
        raise BadInput(f"{_culprit(documents)}{TOO_DEEP}")
    return [document for document in documents if document is not None]


def _cut_short(text: str) -> list[Any]:
    """As much as can be parsed of a document that is too deep."""
    try:
        return [json.JSONDecoder().raw_decode(shallow(text.encode()).decode())[0]]
    except ValueError:
        return []


def _culprit(documents: list[Any]) -> str:
    """The Kubernetes object that is too deep, so that it can be left out."""
    for document in documents:
        items = document.get("items") if isinstance(document, dict) else None
        for each in items if isinstance(items, list) else [document]:
            match each:
                case {"kind": str(kind), "metadata": {"name": str(name)}} if _too_deep([[[each]]]):
                    return f"{quoted(kind)} {quoted(name)} is "
    return ""


def _too_deep(level: list[Any]) -> bool:
    for _ in range(MAX_DEPTH):
        level = [
            child
            for parent in level
            if isinstance(parent, dict | list)
            for child in (parent.values() if isinstance(parent, dict) else parent)
            if isinstance(child, dict | list)
        ]
    return bool(level)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    mapping = dict(pairs)
    if len(mapping) < len(pairs):
        seen = set()
        for key, _ in pairs:
            if key in seen:
                name = mapping.get("name")
                place = quoted(cluster_name(name)) if isinstance(name, str) else "one object"
                raise BadInput(f"the key {quoted(key)} appears twice in {place}. Keep one")
            seen.add(key)
    return mapping
