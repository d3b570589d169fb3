"""Cuts the API server's answers into objects as they arrive, so that none is held whole."""

import re
from collections.abc import Callable
from typing import Protocol

import msgspec
from msgspec import Raw, Struct

from ballast.discovery.wire import at_any_depth

Edit = Callable[[bytes], bytes]
# Many times what etcd stores of one object.
MAX_OBJECT_BYTES = 32 * 2**20
_ITEMS = re.compile(rb'"items":\s*\[\s*(?:(\{\s*"\w+":)|\])')


class Framer(Protocol):
    """Both methods return what can be sent on, and raise msgspec.DecodeError to end the stream."""

    def feed(self, chunk: bytes) -> bytes: ...
    def finish(self) -> bytes: ...


def _check_size(pending: bytearray) -> None:
    if len(pending) > MAX_OBJECT_BYTES:
        raise msgspec.DecodeError("an object is too large")


class Whole:
    def __init__(self, edit: Edit) -> None:
        self._edit, self._pending = edit, bytearray()

    def feed(self, chunk: bytes) -> bytes:
        self._pending += chunk
        _check_size(self._pending)
        return b""

    def finish(self) -> bytes:
        return self._edit(bytes(self._pending))


class Lines:
    """A watch."""

    def __init__(self, edit: Edit) -> None:
        self._edit, self._pending = edit, bytearray()

    def feed(self, chunk: bytes) -> bytes:
        self._pending += chunk
        if b"\n" not in chunk:
            _check_size(self._pending)
            return b""
        *lines, self._pending = self._pending.split(b"\n")
        return b"".join([self._edit(bytes(line)) + b"\n" for line in lines if line])

    def finish(self) -> bytes:
        if self._pending:
            raise msgspec.DecodeError("the last event is cut short")
        return b""


def _depth(text: bytes | bytearray) -> int:
    """Of text that starts and ends outside a string."""
    if b"\\" in text:
        text = text.replace(b"\\\\", b"").replace(b'\\"', b"")
    outside = b"".join(text.split(b'"')[::2])
    return outside.count(b"{") - outside.count(b"}")


class _List(Struct):
    items: list[Raw] | None


class Items:
    """A list. The API server starts every item with the same key, which no string can hold.

    Were one to start otherwise, it would stay joined to the one before, and fail to decode.
    """

    def __init__(self, edit: Edit) -> None:
        self._edit, self._pending = edit, bytearray()
        self._between: re.Pattern[bytes] | None = None
        # How far the present item has been read, and how deep that is.
        self._read = self._open = 0

    def feed(self, chunk: bytes) -> bytes:
        pending, ready = self._pending, []
        pending += chunk
        if self._between is None and (head := _ITEMS.search(pending)) and head[1]:
            self._between = re.compile(rb"\}\s*(,\s*)(?=%b)" % re.escape(bytes(head[1])))
            ready.append(bytes(pending[: head.start(1)]))
            del pending[: head.start(1)]
        while self._between and (gap := self._between.search(pending, self._read)):
            end, following = gap.span(1)
            self._open += _depth(pending[self._read : end])
            self._read = end
            if not self._open:
                ready += [self._edit(bytes(pending[:end])), b","]
                del pending[:following]
                self._read = 0
        _check_size(pending)
        return b"".join(ready)

    def finish(self) -> bytes:
        rest = bytes(self._pending)
        if self._between is None:
            if at_any_depth(msgspec.json.Decoder(_List).decode, rest).items:
                raise msgspec.DecodeError("the list's items cannot be found")
            return rest
        # After the last item there are only the list's kind and metadata, which hold no array.
        last, _, tail = rest.rpartition(b"]")
        if msgspec.json.decode(b'{"items":[]' + tail, type=_List).items:
            raise msgspec.DecodeError("the list has its items twice")
        return self._edit(last) + b"]" + tail
