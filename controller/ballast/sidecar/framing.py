"""Cuts the API server's answers into objects as they arrive, so that each can be edited.

A list or a watch can be far larger than the sidecar's memory, so neither is ever held whole.

`Lines` frames a watch, and `Items` a list. Call a framer's `feed` with each chunk of the body, and
then its `finish`. Both return what can be sent on, and raise msgspec.DecodeError to end the stream.
"""

import re
from collections.abc import Callable

import msgspec
from msgspec import Raw, Struct

from ballast.discovery.wire import at_any_depth

# Takes one object or event as JSON, and returns what is to be sent in its place.
_Edit = Callable[[bytes], bytes]
# This is many times the largest object that etcd stores.
MAX_OBJECT_BYTES = 32 * 2**20
# The start of a list's items. The group has the first item, if any, up to its first key.
_FIRST_ITEM = re.compile(rb'"items":\s*\[\s*(?:(\{\s*"\w+":)|\])')


def check_size(pending: bytearray) -> None:
    """Raise msgspec.DecodeError if these bytes of one object are already too many."""
    if len(pending) > MAX_OBJECT_BYTES:
        raise msgspec.DecodeError("an object is too large")


class Lines:
    """Frames a watch, which has one event on each line."""

    def __init__(self, edit: _Edit) -> None:
        self._edit = edit
        self._pending = bytearray()

    def feed(self, chunk: bytes) -> bytes:
        self._pending += chunk
        if b"\n" not in chunk:
            check_size(self._pending)
            return b""
        *lines, self._pending = self._pending.split(b"\n")
        return b"".join([self._edit(bytes(line)) + b"\n" for line in lines if line])

    def finish(self) -> bytes:
        if self._pending:
            raise msgspec.DecodeError("the last event is cut short")
        return b""


def _net_depth(text: bytes | bytearray) -> int:
    """Return how many more braces the JSON opens than it closes, outside its strings.

    The text must start and end outside a string.
    """
    if b"\\" in text:
        text = text.replace(b"\\\\", b"").replace(b'\\"', b"")
    outside = b"".join(text.split(b'"')[::2])
    return outside.count(b"{") - outside.count(b"}")


class _ListBody(Struct):
    items: list[Raw] | None


class Items:
    """Frames a list, one item at a time, without parsing all of its JSON.

    The API server starts every item with the same key, and that text cannot occur inside a string,
    where its quotes would be escaped. So an item ends where that key follows and all braces are
    closed. An item that started otherwise would stay joined to the one before, and fail to decode.
    """

    def __init__(self, edit: _Edit) -> None:
        self._edit = edit
        self._pending = bytearray()
        # Matches what may be the gap between two items. It is None until the first item is seen.
        self._separator: re.Pattern[bytes] | None = None
        # How far the present item has been read, and how many braces are open at that point.
        self._read = self._depth = 0

    def feed(self, chunk: bytes) -> bytes:
        ready = []
        pending = self._pending
        pending += chunk
        if self._separator is None and (head := _FIRST_ITEM.search(pending)) and head[1]:
            self._separator = re.compile(rb"\}\s*(,\s*)(?=%b)" % re.escape(bytes(head[1])))
            ready.append(bytes(pending[: head.start(1)]))
            del pending[: head.start(1)]
        while self._separator and (gap := self._separator.search(pending, self._read)):
            end, following = gap.span(1)
            self._depth += _net_depth(pending[self._read : end])
            self._read = end
            if not self._depth:
                ready += [self._edit(bytes(pending[:end])), b","]
                del pending[:following]
                self._read = 0
        check_size(pending)
        return b"".join(ready)

    def finish(self) -> bytes:
        rest = bytes(self._pending)
        if self._separator is None:
            if at_any_depth(msgspec.json.Decoder(_ListBody).decode, rest).items:
                raise msgspec.DecodeError("the list's items cannot be found")
            return rest
        # After the last item there are only the list's kind and metadata, which hold no array.
        last, _, tail = rest.rpartition(b"]")
        if msgspec.json.decode(b'{"items":[]' + tail, type=_ListBody).items:
            raise msgspec.DecodeError("the list has its items twice")
        return self._edit(last) + b"]" + tail
