"""Requests to the API server: raw bytes in and out, and a deadline on every one."""

import asyncio
import contextlib
import sys
import time
from collections.abc import AsyncGenerator, AsyncIterator, Iterator, Mapping
from email.utils import parsedate_to_datetime
from socket import SO_RCVLOWAT, SOL_SOCKET
from typing import Self
from urllib.parse import quote, urlencode

import aiohttp
import msgspec
from kubernetes.aio.client.rest import RESTClientObject
from kubernetes.aio.config import ConfigException
from yarl import URL

from ballast import __version__
from ballast.discovery.inventory import Kind
from ballast.kube import config
from ballast.model.messages import BadInput, BallastError
from ballast.model.names import FIELD_MANAGER

DEADLINE_SECONDS = 10
JSON = "application/json"
MERGE_PATCH = "application/merge-patch+json"
JSON_PATCH = "application/json-patch+json"
_DROPPED = "it was dropped after another request failed"

GATHER_BYTES = 256 * 1024


class _StatusMetadata(msgspec.Struct):
    token: str = msgspec.field(default="", name="continue")


class Status(msgspec.Struct):
    code: int = 0
    reason: str = ""
    message: str = ""
    metadata: _StatusMetadata = msgspec.field(default_factory=_StatusMetadata)


class ApiError(BallastError):
    """`code` is the HTTP status, or 0 where there was no answer."""

    def __init__(self, status: Status, retry_after: float = 0) -> None:
        prefix = f"{status.code} {status.reason}".strip() if status.code else "no answer"
        super().__init__(f"{prefix}: {status.message}" if status.message else prefix)
        self.status, self.code, self.retry_after = status, status.code, retry_after

    @property
    def transient(self) -> bool:
        """It says nothing about the request, and may well be gone in a moment."""
        return self.code in (0, 401, 408, 429) or self.code >= 500

    @property
    def refusal(self) -> bool:
        """The same request will get the same answer, even from a fresh view."""
        return self.code >= 400 and not self.transient and self.code not in (404, 409, 410)


def resource_path(api_version: str, plural: str, namespace: str | None, name: str = "") -> str:
    root = f"/apis/{api_version}" if "/" in api_version else f"/api/{api_version}"
    scope = f"/namespaces/{quote(namespace, safe='')}" if namespace else ""
    return f"{root}{scope}/{plural}" + (f"/{quote(name, safe='')}" if name else "")


@contextlib.contextmanager
def _unanswered(host: str) -> Iterator[None]:
    try:
        yield
    except TimeoutError:
        raise ApiError(Status(message=f"{host} did not answer in time")) from None
    except aiohttp.ClientHttpProxyError as error:
        cause = f"the proxy answered {error.status}"
        raise ApiError(Status(message=f"the connection to {host} failed ({cause})")) from None
    except (aiohttp.ClientError, OSError) as error:
        # A parser's error can quote the response.
        plain = isinstance(error, OSError | aiohttp.ClientConnectionError)
        detail = error if plain else type(error).__name__
        raise ApiError(Status(message=f"the connection to {host} failed ({detail})")) from None


async def _refusal(response: aiohttp.ClientResponse) -> ApiError | None:
    if response.status < 300:
        if response.content_type != "text/html":
            return None
        # Such as the login page of a proxy on the way.
        return ApiError(Status(message="what came back was not from a Kubernetes API server"))
    try:
        status = msgspec.json.decode(await response.read(), type=Status)
    except msgspec.DecodeError:
        status = Status()
    status.code, status.reason = response.status, status.reason or response.reason or ""
    wait = response.headers.get("Retry-After", "")
    return ApiError(status, min(60, int(wait)) if wait.isdecimal() else 0)


async def authorization(rest: RESTClientObject) -> dict[str, str]:
    try:
        settings = await rest.configuration.auth_settings()
    except (ConfigException, OSError):
        raise BadInput("the service account's token cannot be read") from None
    return {each["key"]: each["value"].strip() for each in settings.values() if each["value"]}


class Api:
    def __init__(self, access: config.Access) -> None:
        self._access = access
        self._rest: RESTClientObject | None = None
        self._connecting = asyncio.Lock()
        self._reading: set[aiohttp.ClientResponse] = set()
        self._host = "the API server"
        self.namespace = ""
        self._last_date = ""

    def last_answered_at(self) -> float:
        """By the API server's clock, which a laptop's may be far from."""
        try:
            return parsedate_to_datetime(self._last_date).timestamp()
        except ValueError:
            return time.time()

    async def __aenter__(self) -> Self:
        await self.transport()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.reset()

    async def transport(self) -> RESTClientObject:
        async with self._connecting:
            if self._rest is None:
                configuration, namespace = await config.load(self._access)
                self.namespace, self._host = self.namespace or namespace, configuration.host
                if configuration.proxy:
                    self._host += f" through the proxy {URL(configuration.proxy).origin()}"
                try:
                    self._rest = RESTClientObject(configuration)
                except OSError:
                    raise BadInput(
                        "cannot load the kubeconfig's certificates. Check that kubectl works."
                    ) from None
            return self._rest

    async def reset(self) -> None:
        """Drop every connection, watches too. The next request reads the credentials again."""
        rest, self._rest = self._rest, None
        # Closing the session alone would leave their readers waiting.
        for response in list(self._reading):
            response.close()
        if rest:
            await rest.close()

    @contextlib.contextmanager
    def _unless_reset(self, rest: RESTClientObject) -> Iterator[None]:
        """aiohttp fails in several ways, an assertion too, if its session closes under it."""
        try:
            yield
        except Exception:
            if rest is self._rest:
                raise
            raise aiohttp.ClientConnectionError(_DROPPED) from None

    def path(self, kind: Kind, name: str = "", namespace: str | None = None) -> str:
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
        """`deadline` is for the start of the answer, and `patience` for the whole of it."""
        if method in ("POST", "PUT", "PATCH"):
            query = {**(query or {}), "fieldManager": FIELD_MANAGER}
        target = f"{path}?{urlencode(query)}" if query else path
        sent = {"Accept": JSON, "User-Agent": f"ballast/{__version__}", **(headers or {})}
        with _unanswered(self._host):
            # Fetching credentials counts too, or a write could leave after the Lease has lapsed.
            async with asyncio.timeout(deadline):
                try:
                    rest = await self.transport()
                    sent |= await authorization(rest)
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
                self._reading.add(response)
                self._last_date = response.headers.get("Date", "")
                try:
                    if refusal := await _refusal(response):
                        if refusal.code == 401 and rest is self._rest:
                            await self.reset()
                        raise refusal
                    yield response
                finally:
                    self._reading.discard(response)

    async def get(self, path: str, deadline: float = DEADLINE_SECONDS) -> bytes:
        async with self.open("GET", path, deadline=deadline) as response:
            return await response.read()

    async def find(self, path: str, deadline: float = DEADLINE_SECONDS) -> bytes | None:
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
        headers = {"Content-Type": content_type or (MERGE_PATCH if method == "PATCH" else JSON)}
        async with self.open(method, path, None, body, headers, deadline) as response:
            return await response.read()


def _wake_at(transport: asyncio.Transport | None, size: int) -> None:
    """Have the kernel keep quiet until this many bytes are waiting."""
    # Linux is known to look again at once when the mark is lowered.
    if sys.platform == "linux" and transport and not transport.is_closing():
        with contextlib.suppress(OSError):
            transport.get_extra_info("socket").setsockopt(SOL_SOCKET, SO_RCVLOWAT, size)


async def chunks(response: aiohttp.ClientResponse, pause: float) -> AsyncGenerator[bytes, None]:
    """After each, lets more gather for `pause` seconds. The first after a silence comes at once."""
    async for chunk in response.content.iter_any():
        yield chunk
        if pause and response.connection:
            transport = response.connection.transport
            _wake_at(transport, GATHER_BYTES)
            try:
                await asyncio.sleep(pause)
            finally:
                _wake_at(transport, 1)


async def lines(parts: AsyncIterator[bytes]) -> AsyncIterator[list[bytes]]:
    rest = b""
    async for part in parts:
        *whole, rest = (rest + part).split(b"\n")
        yield whole
