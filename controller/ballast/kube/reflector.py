"""Keeps the inventory's records of one kind in step with the API server, by list and watch.

A reflector lists its kind in pages, and watches from the version of the first page. Each object is
trimmed to a small record at once, so no whole object is kept. A watch that ends or fails is resumed
from the last version seen. If the server no longer has that version, or refuses a request, the
reflector lists again. `listed` and `error` say whether the records can be trusted meanwhile.

Three things bring records, and an older one must never replace a newer:

- The list. It skips any object for which something newer has come since the list began.
- The watch, whose events come in the order of their resourceVersions.
- The answers to Ballast's own writes, through `assume`. The watch then skips that object's events
  until it has caught up with the answer.
"""

import asyncio
import contextlib
import random
from bisect import bisect_left, bisect_right
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator
from functools import partial
from itertools import chain, compress
from typing import Any, TypeVar

import msgspec
from msgspec import Raw, Struct, field

from ballast.discovery.inventory import APPLICATION, NODE, Flaw, Inventory, Kind
from ballast.discovery.wire import Identity, Named, shallow
from ballast.kube.api import GATHER_BYTES, Api, ApiError, Status, chunks, lines, resource_path
from ballast.kube.tasks import in_thread

T = TypeVar("T")

# Applications come in such numbers that it pays to let their bytes gather between two reads: for
# this long in a list, and in a watch. No other kind pauses. The loop's debounce is longer than the
# watch's pause, so that a change of another kind does not overtake an Application's.
PAGE_PAUSE_SECONDS = 0.02
EVENT_PAUSE_SECONDS = 0.04

_METADATA_ONLY = "application/json;as=PartialObjectMetadata{};g=meta.k8s.io;v=v1"


class Source(Struct, frozen=True):
    """The objects of one kind that are read: in a namespace or, with None, in all of them."""

    kind: Kind
    namespace: str | None
    selector: str = ""

    @property
    def path(self) -> str:
        return resource_path(self.kind.api_version, self.kind.plural, self.namespace)

    def query(self, **more: str) -> dict[str, str]:
        """Return the label selector and `more` as a request's query, without empty values."""
        return {key: text for key, text in {"labelSelector": self.selector, **more}.items() if text}

    def headers(self, suffix: str) -> dict[str, str]:
        """Return the headers that ask for Nodes' metadata only. `suffix` is "List" for a list."""
        return {"Accept": _METADATA_ONLY.format(suffix)} if self.kind is NODE else {}

    def pause(self, seconds: float) -> float:
        """Return the pause between two reads: `seconds` for Applications, and otherwise none."""
        return seconds if self.kind is APPLICATION else 0


# Lists

PAGE_SIZE = 500
# A page is asked for by its number of objects, and each of those can have megabytes. A page that
# outgrows this limit is asked for again, with fewer objects.
MAX_PAGE_BYTES = 32 * 2**20
_SHRINK_BY = 8
_PAGE_DEADLINE_SECONDS = 70


class _ListMetadata(Struct, rename="camel"):
    resource_version: str = ""
    token: str = field(default="", name="continue")


class _List(Struct):
    metadata: _ListMetadata
    items: list[Raw] | None = None


_decode_list = msgspec.json.Decoder(_List).decode


class Page(_List):
    """One page of a list, whose items are not decoded yet."""

    # Something in it was nested too deeply, and is left out.
    cut: bool = False
    # How many objects to ask for next, judged by the size of these.
    next_limit: int = PAGE_SIZE

    def read(self, kind: Kind) -> Iterator[tuple[Identity, Any, Flaw | None]]:
        """Yield what `Kind.read` gives for each item."""
        return (kind.read(raw, self.cut) for raw in self.items or ())


async def pages(read: Callable[[str, int], Awaitable[Page]]) -> AsyncIterator[Page]:
    """Yield each page of a list. `read` fetches one, given a continue token and a limit.

    A page is emptied before the next is read, so that only one is in memory at a time.
    """
    page = await read("", PAGE_SIZE)
    while True:
        yield page
        page.items = None
        if not page.metadata.token:
            return
        page = await read(page.metadata.token, page.next_limit)


async def read_page(api: Api, source: Source, token: str, limit: int) -> Page:
    """Return a page of at most `limit` objects. The first page has the empty token."""
    try:
        body = await _page_body(api, source, token, limit)
    except ApiError as error:
        # An expired token comes with one that goes on from the same key in newer data.
        if error.code == 410 and error.status.metadata.token not in ("", token):
            return await read_page(api, source, error.status.metadata.token, limit)
        raise
    if body is None:
        return await read_page(api, source, token, max(1, limit // _SHRINK_BY))
    try:
        listed, cut = _decode_list(body), False
    except RecursionError:
        listed, cut = _decode_list(await in_thread(lambda: shallow(body))), True
    fitting = limit * (MAX_PAGE_BYTES // 2) // len(body)
    return Page(listed.metadata, listed.items, cut, max(1, min(PAGE_SIZE, fitting)))


async def _page_body(api: Api, source: Source, token: str, limit: int) -> bytearray | None:
    """Return a page's JSON, or None if it is too large and a smaller one can be asked for."""
    query = source.query(limit=str(limit), **{"continue": token})
    headers = source.headers("List")
    body = bytearray()
    async with (
        api.open("GET", source.path, query, None, headers, _PAGE_DEADLINE_SECONDS) as response,
        contextlib.aclosing(chunks(response, source.pause(PAGE_PAUSE_SECONDS))) as parts,
    ):
        async for part in parts:
            body += part
            if len(body) > MAX_PAGE_BYTES and limit > 1:
                return None
    return body


# The reflector

# The server ends each watch after this long, so one that lasts much longer has hung.
_WATCH_SECONDS = 30
# A resumed watch first replays what was missed, and nothing marks the end of that. It is taken to
# be over when no events have come in bulk for a moment, or else after the longer time.
_CATCH_UP_SECONDS = 0.5
_MAX_CATCH_UP_SECONDS = 15
_FIRST_BACKOFF_SECONDS = 0.25
_MAX_BACKOFF_SECONDS = 8
_UNREADABLE = Status(message="the API server's answer could not be read")


class _Event(Struct, gc=False):
    type: str
    object: Raw


_decode_event = msgspec.json.Decoder(_Event).decode


class _Unseen:
    """The keys that a list has yet to bring. For 100,000 of them, a set would take 5 MB more."""

    def __init__(self, keys: Iterable[str]) -> None:
        self._keys = sorted(keys)
        self._unseen = bytearray([True]) * len(self._keys)

    def discard(self, key: str) -> None:
        for at in range(bisect_left(self._keys, key), bisect_right(self._keys, key)):
            self._unseen[at] = False

    def __iter__(self) -> Iterator[str]:
        return compress(self._keys, self._unseen)


class Reflector:
    """Keeps the inventory's records of one source current.

    `on_record` is called with the kind and the old and new record when the watch changes one. A
    list does not call it. `on_health` is called when `listed` or `error` changes, and when an
    object becomes unreadable or readable.
    """

    def __init__(
        self,
        api: Api,
        source: Source,
        inventory: Inventory,
        on_record: Callable[[Kind, Any, Any], None],
        on_health: Callable[[], None],
    ) -> None:
        self._api = api
        self.source = source
        self._inventory = inventory
        self._store = inventory.stores[source.kind]
        self._flaws = inventory.flaws[source.kind]
        self._on_record = on_record
        self._on_health = on_health
        # The last list has finished, and the watch has not had to start afresh since.
        self.listed = False
        # The present failure of each activity, which is "list" or "watch".
        self._errors: dict[str, ApiError] = {}
        # The resourceVersion that the watch has reached.
        self._version = ""
        # Each object's resourceVersion, for the preconditions of writes. Applications have none
        # here, since they are many.
        self.versions: dict[str, str] = {}
        # The versions that Ballast's own writes returned, until the watch has caught up with them.
        self._ahead: dict[str, int] = {}
        # During a list, the keys for which the watch or a write has brought something newer.
        self._overtaken: set[str] | None = None

    @property
    def error(self) -> ApiError | None:
        """Why the list or the watch is failing, if one is."""
        return next(iter(self._errors.values()), None)

    def assume(self, raw: bytes) -> None:
        """Take in the answer to Ballast's own write, so that the next decision cannot miss it."""
        identity, record, flaw = self.source.kind.read(raw)
        key = self.source.kind.key(identity)
        version = int(identity.resource_version)
        if version > max(int(self.versions.get(key, 0)), int(self._version or 0)):
            self._ahead[key] = version
            self._put(key, identity.resource_version, record, flaw, quietly=True)
            if self._overtaken is not None:
                self._overtaken.add(key)

    async def run(self) -> None:
        """List and watch until cancelled, and start over when the watch cannot be resumed."""
        loop = asyncio.get_running_loop()
        delay = 0.0
        while True:
            started = loop.time()
            error = ApiError(_UNREADABLE)
            try:
                async with asyncio.TaskGroup() as tasks:
                    await self._list(tasks)
            except* ApiError as failures:
                error = next(each for each in failures.exceptions if isinstance(each, ApiError))
            except* msgspec.DecodeError:
                pass
            self.listed = False
            # A refused watch stays on record through the next list, which may well succeed.
            activity = "watch" if self._overtaken is None and error.code != 410 else "list"
            self._note(activity, error)
            self._on_health()
            lasted = loop.time() - started > _MAX_BACKOFF_SECONDS
            delay = 0.1 if lasted else min(_MAX_BACKOFF_SECONDS / 2, delay * 2 or 0.1)
            await asyncio.sleep(delay)

    async def _list(self, tasks: asyncio.TaskGroup) -> None:
        """List all objects, and start the watch in `tasks`.

        Records are replaced in place, so a relist needs no second copy of the fleet. The watch
        starts with the first page. By the end of a long list its version would be too old to watch
        from, and pages that are read after an expired token need the watch to be consistent.
        """
        kind = self.source.kind
        self._overtaken = overtaken = set[str]()
        self._ahead.clear()
        self._version = ""
        unseen = None
        read = partial(self._retry, "list", partial(read_page, self._api, self.source))
        async for page in pages(read):
            if unseen is None:
                self._version = page.metadata.resource_version
                # The list already holds any write of Ballast's from before it, and what followed.
                self._ahead = {k: at for k, at in self._ahead.items() if at > int(self._version)}
                overtaken.intersection_update(self._ahead)
                unseen = _Unseen(chain(self._store, self._flaws))
                tasks.create_task(self._keep_watching())
            for identity, record, flaw in page.read(kind):
                unseen.discard(key := kind.key(identity))
                if key not in overtaken:
                    self._put(key, identity.resource_version, record, flaw)
        for key in unseen or ():
            if key not in overtaken:
                self._put(key, None, None)
        self._overtaken = None
        self.listed = True
        self._errors.pop("list", None)
        self._on_health()

    async def _keep_watching(self) -> None:
        while True:
            await self._retry("watch", self._watch)

    async def _watch(self) -> None:
        """Take in events until the server ends the watch. Once caught up, clear the last error."""
        query = self.source.query(
            watch="true",
            allowWatchBookmarks="true",
            resourceVersion=self._version,
            timeoutSeconds=str(_WATCH_SECONDS),
        )
        headers = self.source.headers("")
        loop = asyncio.get_running_loop()
        async with self._api.open(
            "GET", self.source.path, query, headers=headers, patience=_WATCH_SECONDS + 10
        ) as response:
            opened = loop.time()
            recovery = loop.call_later(_CATCH_UP_SECONDS, self._note, "watch", None)
            try:
                async for batch in lines(chunks(response, self.source.pause(EVENT_PAUSE_SECONDS))):
                    for line in batch:
                        self._take_event(line)
                    backlog = self._errors and sum(map(len, batch)) >= GATHER_BYTES // 2
                    if backlog and loop.time() < opened + _MAX_CATCH_UP_SECONDS:
                        recovery.cancel()
                        recovery = loop.call_later(_CATCH_UP_SECONDS, self._note, "watch", None)
            finally:
                recovery.cancel()
        if loop.time() < opened + _CATCH_UP_SECONDS:
            raise ApiError(Status(message="the watch was closed at once"))

    def _take_event(self, line: bytes) -> None:
        """Apply one event of the watch, or raise the error that it holds."""
        try:
            event, cut = _decode_event(line), False
        except RecursionError:
            event, cut = _decode_event(shallow(line)), True
        if event.type == "ERROR":
            raise ApiError(msgspec.json.decode(event.object, type=Status))
        if event.type == "BOOKMARK":
            bookmark = msgspec.json.decode(event.object, type=Named)
            self._version = bookmark.metadata.resource_version
            return
        identity, record, flaw = self.source.kind.read(event.object, cut)
        key = self.source.kind.key(identity)
        self._version = identity.resource_version
        if self._overtaken is not None:
            self._overtaken.add(key)
        if key in self._ahead:
            if int(self._version) < self._ahead[key]:
                return
            del self._ahead[key]
        if event.type == "DELETED":
            self._put(key, None, None)
        else:
            self._put(key, self._version, record, flaw)

    def _put(
        self,
        key: str,
        version: str | None,
        record: Any,
        flaw: Flaw | None = None,
        quietly: bool = False,
    ) -> None:
        """Store a record, and tell of it if it has changed. With no version, the object is gone."""
        if version is None:
            self.versions.pop(key, None)
        elif self.source.kind is not APPLICATION:
            self.versions[key] = version
        tells = self.listed and not quietly
        before = self._store.get(key) if tells else None
        if flaw or key in self._flaws:
            if flaw != self._flaws.get(key):
                self._on_health()
            self._inventory.put(self.source.kind, key, record, flaw)
        else:
            # This does the same for a sound object, at less cost for each event.
            self._store.put(key, record)
        if tells and (after := self._store.get(key)) != before:
            self._on_record(self.source.kind, before, after)

    async def _retry(self, activity: str, attempt: Callable[..., Awaitable[T]], *args: object) -> T:
        """Return `attempt(*args)`, once it works. Raise only a failure that calls for a relist."""
        delay = _FIRST_BACKOFF_SECONDS
        while True:
            try:
                return await attempt(*args)
            except ApiError as error:
                # A version that is too large is one that the server has yet to reach, if ever.
                if not error.transient or "Too large resource version" in error.status.message:
                    raise
                if activity not in self._errors:
                    delay = _FIRST_BACKOFF_SECONDS
                self._note(activity, error)
                await asyncio.sleep(max(error.retry_after, delay * random.uniform(0.5, 1)))
                delay = min(_MAX_BACKOFF_SECONDS, delay * 2)

    def _note(self, activity: str, error: ApiError | None) -> None:
        """Set or clear an activity's error, and tell of it if the status code has changed."""
        before = self._errors.pop(activity, None)
        if error:
            self._errors[activity] = error
        if (before and before.code) != (error and error.code):
            self._on_health()
