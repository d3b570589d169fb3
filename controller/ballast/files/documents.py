"""JSON or YAML to plain values, within limits. No message quotes a value: it may be a secret."""

import json
import re
from typing import Any

from ballast.discovery.nesting import shallow
from ballast.discovery.wire import cluster_name
from ballast.files.values import MAX_DEPTH, MAX_VALUES, SMALLER, TOO_DEEP, TOO_MANY, number_or_text
from ballast.model.errors import BadInput
from ballast.model.words import quoted

# One emoji makes Python hold the whole text at four bytes a character.
MAX_BYTES = 128 * 2**20
_NOT_SPACE = re.compile(r"\S")
# What pasting leaves in a file. A parser trips over these later, and blames something else.
_DEBRIS = {
    r"^```": "a Markdown fence. Remove it",
    r"^[ \t]*/[/*]": "JSON has no comments. Remove this one, or start it with #",
    r"^ *\xa0|:\xa0": "a no-break space. Type an ordinary one",
}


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
    from ballast.files.yaml_events import yaml_documents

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
