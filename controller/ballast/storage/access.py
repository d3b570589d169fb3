"""The CLI's access to what the operator keeps in ConfigMaps."""

from collections.abc import Callable
from typing import TypeVar

import msgspec

from ballast.discovery.inventory import CONFIGMAP
from ballast.discovery.nesting import at_any_depth
from ballast.kube.api import Api, ApiError
from ballast.kube.writes import Writer
from ballast.model.errors import BallastError
from ballast.storage.formats import Format

T = TypeVar("T")
ATTEMPTS = 20


async def read(api: Api, stored: Format[T]) -> tuple[T | None, str | None]:
    """The content and its resourceVersion, or neither."""
    raw = await api.find(api.path(CONFIGMAP, stored.configmap))
    if raw is None:
        return None, None
    document = at_any_depth(msgspec.json.decode, raw)
    try:
        value = stored.decode(document.get("data", {}) | document.get("binaryData", {}))
    except BallastError as error:
        raise BallastError(f"ConfigMap {stored.configmap}: {error}") from None
    return value, document["metadata"]["resourceVersion"]


async def update(api: Api, stored: Format[T], change: Callable[[T | None], T]) -> str:
    """Gives the resourceVersion of the result."""
    for _ in range(ATTEMPTS):
        before, version = await read(api, stored)
        try:
            content = stored.encode(change(before))
            raw = await Writer(api).configmap(stored.configmap, version, content)
        except ApiError as error:
            if error.code != 409:
                raise
        else:
            return CONFIGMAP.decode(raw)[0].resource_version
    raise BallastError(f"ConfigMap {stored.configmap} keeps changing. Try again.")
