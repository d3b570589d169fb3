"""Requests to the API server, each with a deadline.

The Kubernetes client supplies only TLS and credentials. Answers are returned as bytes, so that
callers decode just the fields that they need. A request that fails raises `ApiError`, whether it
was refused or never answered.
"""

import asyncio
import contextlib
import ssl
import sys
import time
from collections.abc import AsyncGenerator, AsyncIterator, Iterator, Mapping
from email.utils import parsedate_to_datetime
from functools import partial
from socket import SO_RCVLOWAT, SOL_SOCKET
from typing import TYPE_CHECKING, Self
from urllib.parse import quote, urlencode

import aiohttp
import msgspec
from yarl import URL

from ballast import __version__
from ballast.discovery.inventory import Kind
from ballast.model.messages import BadInput, BallastError
from ballast.model.names import FIELD_MANAGER, Access

if TYPE_CHECKING:
    from kubernetes.aio.client.rest import RESTClientObject

DEADLINE_SECONDS = 10
JSON = "application/json"
_MERGE_PATCH = "application/merge-patch+json"
JSON_PATCH = "application/json-patch+json"
_DROPPED = "it was dropped after another request failed"


class _StatusMetadata(msgspec.Struct):
    # When a paged list has expired, its 410 carries a token here that lets the list go on.
    token: str = msgspec.field(default="", name="continue")


class Status(msgspec.Struct):
    """The Kubernetes object in which the API server describes a failure."""

    code: int = 0
    reason: str = ""
    message: str = ""
    metadata: _StatusMetadata = msgspec.field(default_factory=_StatusMetadata)


class ApiError(BallastError):
    """A request failed. `code` is the HTTP status, or 0 if there was no answer."""

    def __init__(self, status: Status, retry_after: float = 0) -> None:
        prefix = f"{status.code} {status.reason}".strip() if status.code else "no answer"
        super().__init__(f"{prefix}: {status.message}" if status.message else prefix)
        self.status = status
        self.code = status.code
        self.retry_after = retry_after

    @property
    def transient(self) -> bool:
        """Whether the failure says nothing about the request, and may be gone in a moment."""
        return self.code in (0, 401, 408, 429) or self.code >= 500

    @property
    def refusal(self) -> bool:
        """Whether the request would fail again, even if made from a fresh read of the object."""
        return self.code >= 400 and not self.transient and self.code not in (404, 409, 410)


def resource_path(api_version: str, plural: str, namespace: str | None, name: str = "") -> str:
    """Return the URL path of an object or, without a name, of its collection."""
    root = f"/apis/{api_version}" if "/" in api_version else f"/api/{api_version}"
    scope = f"/namespaces/{quote(namespace, safe='')}" if namespace else ""
    return f"{root}{scope}/{plural}" + (f"/{quote(name, safe='')}" if name else "")


@contextlib.contextmanager
def _failures_as_api_errors(host: str) -> Iterator[None]:
    """Turn a timeout or a failed connection into an `ApiError` with the code 0."""
    try:
        yield
    except TimeoutError:
        raise ApiError(Status(message=f"{host} did not answer in time")) from None
    except aiohttp.ClientHttpProxyError as error:
        cause = f"the proxy answered {error.status}"
        raise ApiError(Status(message=f"the connection to {host} failed ({cause})")) from None
    except (aiohttp.ClientError, OSError) as error:
        # An HTTP parser's error can quote the response, so only its type is shown.
        plain = isinstance(error, OSError | aiohttp.ClientConnectionError)
        detail = error if plain else type(error).__name__
        raise ApiError(Status(message=f"the connection to {host} failed ({detail})")) from None


async def _error_in(response: aiohttp.ClientResponse) -> ApiError | None:
    """Return the error that a response stands for, or None if the request succeeded."""
    if response.status < 300:
        if response.content_type != "text/html":
            return None
        # HTML comes from something on the way, such as a proxy's login page.
        return ApiError(Status(message="what came back was not from a Kubernetes API server"))
    try:
        status = msgspec.json.decode(await response.read(), type=Status)
    except msgspec.DecodeError:
        status = Status()
    status.code = response.status
    status.reason = status.reason or response.reason or ""
    wait = response.headers.get("Retry-After", "")
    return ApiError(status, min(60, int(wait)) if wait.isdecimal() else 0)


class Api:
    """A connection to the API server, for use in `async with`.

    `namespace` is Argo CD's, and is known once the connection has been entered.
    """

    def __init__(self, access: Access) -> None:
        self._access = access
        self._rest: RESTClientObject | None = None
        self._connecting = asyncio.Lock()
        self._open_responses: set[aiohttp.ClientResponse] = set()
        self._host = "the API server"
        self.namespace = ""
        self._last_date = ""

    def last_answered_at(self) -> float:
        """Return the time of the last answer by the API server's clock, or else the local time.

        Compare stored times with this one, since a laptop's clock may be far off.
        """
        try:
            return parsedate_to_datetime(self._last_date).timestamp()
        except ValueError:
            return time.time()

    async def __aenter__(self) -> Self:
        await self._client()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.reset()

    async def _client(self) -> "RESTClientObject":
        """Return the HTTP client, loading the credentials at first and again after a reset."""
        # The Kubernetes client takes longer to load than all else that `ballast --help` needs.
        from kubernetes.aio.client.rest import RESTClientObject

        from ballast.kube import config

        async with self._connecting:
            if self._rest is None:
                configuration, namespace = await config.load(self._access)
                self.namespace = self.namespace or namespace
                self._authorization = partial(config.authorization, configuration)
                self._host = configuration.host
                if configuration.proxy:
                    self._host += f" through the proxy {URL(configuration.proxy).origin()}"
                try:
                    self._rest = RESTClientObject(configuration)
                except OSError:
                    raise BadInput(
                        "cannot load the kubeconfig's certificates. Check that kubectl works."
                    ) from None
                # Like kubectl, trust a CA that is itself signed by another.
                self._rest.ssl_context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
            return self._rest

    async def reset(self) -> None:
        """Drop every connection, watches too. The next request reads the credentials again."""
        rest, self._rest = self._rest, None
        # Closing only the session would leave the readers of these responses waiting.
        for response in list(self._open_responses):
            response.close()
        if rest:
            await rest.close()

    @contextlib.contextmanager
    def _unless_reset(self, rest: "RESTClientObject") -> Iterator[None]:
        """Turn any failure into a connection error if a reset has closed `rest` meanwhile.

        aiohttp fails in several ways when its session closes under a request, even by an assertion.
        """
        try:
            yield
        except Exception:
            if rest is self._rest:
                raise
            raise aiohttp.ClientConnectionError(_DROPPED) from None

    def path(self, kind: Kind, name: str = "", namespace: str | None = None) -> str:
        """Return the URL path of an object or a collection, by default in Argo CD's namespace."""
        return resource_path(kind.api_version, kind.plural, namespace or self.namespace, name)

    @contextlib.asynccontextmanager
    async def open(
        self,
        method: str,
        path: str,
        query: Mapping[str, str] | None = None,
        body: object = None,
        headers: Mapping[str, str] | None = None,
        deadline: float = DEADLINE_SECONDS,
        patience: float | None = None,
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """Send a request, and yield a successful response whose body is still to be read.

        The answer must begin within `deadline` seconds, and end within `patience` seconds, which is
        by default the same. A 401 resets the connection, so that the credentials are read again.
        """
        if method in ("POST", "PUT", "PATCH"):
            query = {**(query or {}), "fieldManager": FIELD_MANAGER}
        target = f"{path}?{urlencode(query)}" if query else path
        sent = {"Accept": JSON, "User-Agent": f"ballast/{__version__}", **(headers or {})}
        with _failures_as_api_errors(self._host):
            # The deadline also covers fetching credentials. Otherwise a write could be sent after
            # the Lease has lapsed.
            async with asyncio.timeout(deadline):
                try:
                    rest = await self._client()
                    sent |= await self._authorization()
                except BadInput as error:
                    raise ApiError(Status(401, "Unauthorized", str(error))) from None
                with self._unless_reset(rest):
                    answer = await rest.request(
                        method,
                        rest.configuration.host + target,
                        headers=sent,
                        body=body,
                        _request_timeout=aiohttp.ClientTimeout(total=patience or deadline),
                    )
            async with answer.response as response:
                if rest is not self._rest:
                    raise aiohttp.ClientConnectionError(_DROPPED)
                self._open_responses.add(response)
                self._last_date = response.headers.get("Date", "")
                try:
                    if failure := await _error_in(response):
                        if failure.code == 401 and rest is self._rest:
                            await self.reset()
                        raise failure
                    yield response
                finally:
                    self._open_responses.discard(response)

    async def get(self, path: str, deadline: float = DEADLINE_SECONDS) -> bytes:
        """Return the body of the answer to a GET."""
        async with self.open("GET", path, deadline=deadline) as response:
            return await response.read()

    async def find(self, path: str, deadline: float = DEADLINE_SECONDS) -> bytes | None:
        """Return the body of the answer to a GET, or None for a 404."""
        try:
            return await self.get(path, deadline)
        except ApiError as error:
            if error.code == 404:
                return None
            raise

    async def send(
        self,
        method: str,
        path: str,
        body: object,
        content_type: str | None = None,
        deadline: float = DEADLINE_SECONDS,
    ) -> bytes:
        """Make a write, and return the body of its answer. A PATCH is by default a merge patch."""
        headers = {"Content-Type": content_type or (_MERGE_PATCH if method == "PATCH" else JSON)}
        async with self.open(method, path, None, body, headers, deadline) as response:
            return await response.read()


# While `chunks` pauses, this much may gather in the socket before the event loop is woken.
GATHER_BYTES = 256 * 1024


def _set_low_water_mark(transport: asyncio.Transport | None, size: int) -> None:
    """Have the kernel report the socket as readable only once `size` bytes are waiting."""
    # Only Linux is known to report waiting bytes at once when the mark is lowered again.
    if sys.platform == "linux" and transport and not transport.is_closing():
        with contextlib.suppress(OSError):
            transport.get_extra_info("socket").setsockopt(SOL_SOCKET, SO_RCVLOWAT, size)


async def chunks(response: aiohttp.ClientResponse, pause: float) -> AsyncGenerator[bytes, None]:
    """Yield a response's body as it arrives, pausing for `pause` seconds after each chunk.

    The pause turns a busy stream into few large chunks, which cost less than many small ones.
    The first chunk after a silence is not delayed.
    """
    async for chunk in response.content.iter_any():
        yield chunk
        if pause and response.connection:
            transport = response.connection.transport
            _set_low_water_mark(transport, GATHER_BYTES)
            try:
                await asyncio.sleep(pause)
            finally:
                _set_low_water_mark(transport, 1)


async def lines(parts: AsyncIterator[bytes]) -> AsyncIterator[list[bytes]]:
    """Yield the lines that each part of a stream completes. An unfinished last line is dropped."""
    rest = b""
    async for part in parts:
        *whole, rest = (rest + part).split(b"\n")
        yield whole
