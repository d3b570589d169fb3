"""JSON that is nested deeper than a decoder can follow. Even skipping a value recurses."""

import re
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")

# The API server allows 10,000. No field that Ballast reads is deeper than ten.
MAX_DEPTH = 200
# White space to a decoder, and something that no JSON string can hold.
CUT = b"\t"
_TOKEN = re.compile(rb'([\[{])|([\]}])|"[^"\\]*(?:\\.[^"\\]*)*"')
_OPENS, _CLOSES = 1, 2


def shallow(raw: bytes | bytearray) -> bytes:
    """The same document, with CUT for the content of whatever lies below MAX_DEPTH."""
    kept, view, start, depth = bytearray(), memoryview(raw), 0, 0
    for token in _TOKEN.finditer(view):
        if token.lastindex == _OPENS:
            depth += 1
            if depth == MAX_DEPTH:
                kept += view[start : token.end()]
                kept += CUT
        elif token.lastindex == _CLOSES:
            if depth == MAX_DEPTH:
                start = token.start()
            depth -= 1
    if depth < MAX_DEPTH:
        kept += view[start:]
    return bytes(kept)


def at_any_depth(decode: Callable[[bytes], T], raw: bytes) -> T:
    try:
        return decode(raw)
    except RecursionError:
        return decode(shallow(raw))
