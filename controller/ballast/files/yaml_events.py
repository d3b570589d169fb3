"""Builds values from PyYAML's events.

Its loader would keep the last of two equal keys, read `010` as 8 and `no` as false, and has no
limit on nesting or aliases. Here only null, true, false and plain whole numbers are not text.
"""

import re
from collections.abc import Iterator
from typing import Any

import yaml

from ballast.files.values import MAX_DEPTH, MAX_VALUES, TOO_DEEP, TOO_MANY, Lined, number_or_text
from ballast.model.errors import BadInput
from ballast.model.words import quoted

MAX_ALIASED_VALUES = 2_000_000
MAX_ALIASED_CHARACTERS = 32_000_000
# A Fleet's keys are no deeper than this, and a line for every key of a large dump is dear.
_LINED_DEPTH = 3
_WORDS = {"": None, "~": None, "null": None, "Null": None, "NULL": None}
_TRUTHS = {"true": True, "false": False}
_WHOLE = re.compile(r"0|-?[1-9][0-9]*")
_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)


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
