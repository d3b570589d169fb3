"""Keeps one kind's trimmed records in step with the API server, and knows when they are whole."""

import asyncio
import contextlib
import random
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from typing import Any, TypeVar

import msgspec
from msgspec import Raw, Struct, field

from ballast.discovery.inventory import APPLICATION, NODE, Flaw, Inventory, Kind
from ballast.discovery.wire import Identity, shallow
from ballast.kube.api import GATHER_BYTES, Api, ApiError, Status, chunks, lines, resource_path
from ballast.kube.tasks import in_thread

PAGE_SIZE = 500
PAGE_SECONDS = 70
# A page is asked for by its number of objects, and each of those can have megabytes.
MAX_PAGE_BYTES = 32 * 2**20
SHRINK_BY = 8
# Between two reads of a page.
PAGE_PAUSE_SECONDS = 0.02
_METADATA_ONLY = "application/json;as=PartialObjectMetadata{};g=meta.k8s.io;v=v1"

T = TypeVar("T")

# The server ends each watch after this long, so one that lasts much longer has hung.
WATCH_SECONDS = 30
# A resumed watch first replays what was missed, and nothing marks the end of that.
# It is taken to be over when events have stopped arriving in bulk.
CATCH_UP_SECONDS = 0.5
MAX_CATCH_UP_SECONDS = 15
MAX_BACKOFF_SECONDS = 8
# Between two reads of a watch. The loop waits longer than that before it decides, so a change of
# another kind does not overtake an Application's.
EVENT_PAUSE_SECONDS = 0.04
_UNREADABLE = Status(message="the API server's answer could not be read")


class Source(Struct, frozen=True):
    kind: Kind
    # None: all namespaces.
    namespace: str | None
    selector: str = ""

    @property
    def path(self) -> str:
        return resource_path(self.kind.api_version, self.kind.plural, self.namespace)

    def query(self, **more: str) -> dict[str, str]:
        return {key: text for key, text in {"labelSelector": self.selector, **more}.items() if text}

    def headers(self, suffix: str) -> dict[str, str]:
        return {"Accept": _METADATA_ONLY.format(suffix)} if self.kind is NODE else {}

    def pause(self, seconds: float) -> float:
        """Only Applications are read in batches: they are many, and no placement waits for one."""
        return seconds if self.kind is APPLICATION else 0


class _ListMetadata(Struct, rename="camel"):
    resource_version: str = ""
    token: str = field(default="", name="continue")


class _List(Struct):
    metadata: _ListMetadata
    items: list[Raw] | None = None


class Page(Struct):
    metadata: _ListMetadata
    items: list[Raw] | None = None
    # Something in it was nested too deeply, and is left out.
    cut: bool = False
    # How many objects to ask for next, by the size of these.
    next_limit: int = PAGE_SIZE

    def read(self, kind: Kind) -> Iterator[tuple[Identity, Any, Flaw | None]]:
        return (kind.read(raw, self.cut) for raw in self.items or ())


_decode_list = msgspec.json.Decoder(_List).decode


async def _body(api: Api, source: Source, token: str, limit: int) -> bytearray | None:
    """None if it is too large."""
    query, body = source.query(limit=str(limit), **{"continue": token}), bytearray()
    async with (
        api.open(
            "GET", source.path, query, headers=source.headers("List"), deadline=PAGE_SECONDS
        ) as response,
        contextlib.aclosing(chunks(response, source.pause(PAGE_PAUSE_SECONDS))) as parts,
    ):
        async for part in parts:
            body += part
            if len(body) > MAX_PAGE_BYTES and limit > 1:
                return None
    return body


async def read_page(api: Api, source: Source, token: str, limit: int = PAGE_SIZE) -> Page:
    try:
        body = await _body(api, source, token, limit)
    except ApiError as error:
        # An expired token comes with one that goes on from the same key in newer data.
        if error.code == 410 and error.status.metadata.token not in ("", token):
            return await read_page(api, source, error.status.metadata.token, limit)
        raise
    if body is None:
        return await read_page(api, source, token, max(1, limit // SHRINK_BY))
    try:
        listed, cut = _decode_list(body), False
    except RecursionError:
        listed, cut = _decode_list(await in_thread(lambda: shallow(body))), True
    fitting = limit * (MAX_PAGE_BYTES // 2) // len(body)
    return Page(listed.metadata, listed.items, cut, max(1, min(PAGE_SIZE, fitting)))


async def pages(read: Callable[[str, int], Awaitable[Page]]) -> AsyncIterator[Page]:
    """`read` takes a continue token and a limit. Each page is emptied before the next is read."""
    token, limit = "", PAGE_SIZE
    while True:
        page = await read(token, limit)
        yield page
        token, limit, page.items = page.metadata.token, page.next_limit, None
        if not token:
            return


class _Event(Struct, gc=False):
    type: str
    object: Raw


class _Bookmark(Struct):
    metadata: Identity


_decode_event = msgspec.json.Decoder(_Event).decode


class Reflector:
    def __init__(
        self,
        api: Api,
        source: Source,
        inventory: Inventory,
        on_record: Callable[[Kind, Any, Any], None],
        on_standing: Callable[[], None],
    ) -> None:
        self._api, self.source, self._inventory = api, source, inventory
        self._store, self._flaws = inventory.stores[source.kind], inventory.flaws[source.kind]
        self._on_record, self._on_standing = on_record, on_standing
        self.listed = False
        self._errors: dict[str, ApiError] = {}
        self._version = ""
        # For preconditions. Applications are many and are written without one.
        self.versions: dict[str, str] = {}
        # Versions that our own writes returned, until the watch has caught up with them.
        self._ahead: dict[str, int] = {}
        # During a list: keys that the watch has already brought something newer for.
        self._overtaken: set[str] | None = None

    @property
    def error(self) -> ApiError | None:
        return next(iter(self._errors.values()), None)

    def _note(self, activity: str, error: ApiError | None) -> None:
        before = self._errors.pop(activity, None)
        if error:
            self._errors[activity] = error
        if (before and before.code) != (error and error.code):
            self._on_standing()

    def _put(
        self,
        key: str,
        version: str | None,
        record: Any,
        flaw: Flaw | None = None,
        quietly: bool = False,
    ) -> None:
        if version is None:
            self.versions.pop(key, None)
        elif self.source.kind is not APPLICATION:
            self.versions[key] = version
        tells = self.listed and not quietly
        before = self._store.get(key) if tells else None
        if flaw or key in self._flaws:
            if flaw != self._flaws.get(key):
                self._on_standing()
            self._inventory.put(self.source.kind, key, record, flaw)
        else:
            self._store.put(key, record)
        if tells and (after := self._store.get(key)) != before:
            self._on_record(self.source.kind, before, after)

    def assume(self, raw: bytes) -> None:
        """Take in the answer to our own write, so that the next decision cannot miss it."""
        identity, record, flaw = self.source.kind.read(raw)
        key, version = self.source.kind.key(identity), int(identity.resource_version)
        if version > max(int(self.versions.get(key, 0)), int(self._version or 0)):
            self._ahead[key] = version
            self._put(key, identity.resource_version, record, flaw, quietly=True)
            if self._overtaken is not None:
                self._overtaken.add(key)

    def _take(self, line: bytes) -> None:
        try:
            event, cut = _decode_event(line), False
        except RecursionError:
            event, cut = _decode_event(shallow(line)), True
        if event.type == "ERROR":
            raise ApiError(msgspec.json.decode(event.object, type=Status))
        if event.type == "BOOKMARK":
            self._version = msgspec.json.decode(
                event.object, type=_Bookmark
            ).metadata.resource_version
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

    async def _watch(self) -> None:
        query = self.source.query(
            watch="true",
            allowWatchBookmarks="true",
            resourceVersion=self._version,
            timeoutSeconds=str(WATCH_SECONDS),
        )
        headers, loop = self.source.headers(""), asyncio.get_running_loop()
        async with self._api.open(
            "GET", self.source.path, query, headers=headers, patience=WATCH_SECONDS + 10
        ) as response:
            opened = loop.time()
            recovery = loop.call_later(CATCH_UP_SECONDS, self._note, "watch", None)
            try:
                async for batch in lines(chunks(response, self.source.pause(EVENT_PAUSE_SECONDS))):
                    for line in batch:
                        self._take(line)
                    backlog = self._errors and sum(map(len, batch)) >= GATHER_BYTES // 2
                    if backlog and loop.time() < opened + MAX_CATCH_UP_SECONDS:
                        recovery.cancel()
                        recovery = loop.call_later(CATCH_UP_SECONDS, self._note, "watch", None)
            finally:
                recovery.cancel()
        if loop.time() < opened + CATCH_UP_SECONDS:
            raise ApiError(Status(message="the watch was closed at once"))

    async def _persist(self, activity: str, attempt: Callable[[], Awaitable[T]]) -> T:
        """Try until it works, or fails in a way that calls for a fresh list."""
        delay = 0.25
        while True:
            try:
                return await attempt()
            except ApiError as error:
                if not error.transient or "Too large resource version" in error.status.message:
                    raise
                if activity not in self._errors:
                    delay = 0.25
                self._note(activity, error)
                await asyncio.sleep(max(error.retry_after, delay * random.uniform(0.5, 1)))
                delay = min(MAX_BACKOFF_SECONDS, delay * 2)

    async def _follow(self) -> None:
        while True:
            await self._persist("watch", self._watch)

    async def _page(self, token: str, limit: int) -> Page:
        return await self._persist("list", lambda: read_page(self._api, self.source, token, limit))

    def _start_from(self, version: str, overtaken: set[str]) -> None:
        self._version = version
        # The list already holds any write of ours from before it, and whatever followed that.
        self._ahead = {key: at for key, at in self._ahead.items() if at > int(version)}
        overtaken.intersection_update(self._ahead)

    async def _list(self, tasks: asyncio.TaskGroup) -> None:
        """Records are replaced in place, so a relist needs no second copy of the fleet.

        The watch starts with the first page. By the end of a long list its version would be too
        old to watch from, and pages read after an expired token need the watch to be consistent.
        """
        self._overtaken = overtaken = set[str]()
        self._ahead.clear()
        self._version = ""
        kind, unseen = self.source.kind, None
        async for page in pages(self._page):
            if unseen is None:
                self._start_from(page.metadata.resource_version, overtaken)
                unseen = {*self._store, *self._flaws}
                tasks.create_task(self._follow())
            for identity, record, flaw in page.read(kind):
                unseen.discard(key := kind.key(identity))
                if key not in overtaken:
                    self._put(key, identity.resource_version, record, flaw)
        for key in (unseen or set()) - overtaken:
            self._put(key, None, None)
        self._overtaken, self.listed = None, True
        self._errors.pop("list", None)
        self._on_standing()

    async def run(self) -> None:
        delay, loop = 0.0, asyncio.get_running_loop()
        while True:
            started, error = loop.time(), ApiError(_UNREADABLE)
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
            self._on_standing()
            lasted = loop.time() - started > MAX_BACKOFF_SECONDS
            delay = 0.1 if lasted else min(MAX_BACKOFF_SECONDS / 2, delay * 2 or 0.1)
            await asyncio.sleep(delay)
