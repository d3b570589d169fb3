"""Lists one kind, in pages of a bounded size."""

import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from typing import Any

import msgspec
from msgspec import Raw, Struct, field

from ballast.discovery.inventory import APPLICATION, NODE, Flaw, Kind
from ballast.discovery.nesting import shallow
from ballast.discovery.wire import Identity
from ballast.kube.api import Api, ApiError, resource_path
from ballast.kube.streams import chunks
from ballast.kube.threads import in_thread

PAGE_SIZE = 500
PAGE_SECONDS = 70
# A page is asked for by its number of objects, and each of those can have megabytes.
MAX_PAGE_BYTES = 32 * 2**20
SHRINK_BY = 8
# Between two reads of a page.
PAGE_PAUSE_SECONDS = 0.02
_METADATA_ONLY = "application/json;as=PartialObjectMetadata{};g=meta.k8s.io;v=v1"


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
