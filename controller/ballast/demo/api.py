"""A small synchronous client for the demo's API server: paths in, dictionaries out."""

import json
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import urlencode

import urllib3

from ballast.model.messages import BallastError

Json = dict[str, Any]
_T = TypeVar("_T")

_PLURALS_BY_GROUP = {
    "api/v1": "configmaps events namespaces nodes pods secrets serviceaccounts services",
    "apis/apps/v1": "controllerrevisions deployments replicasets statefulsets",
    "apis/apiextensions.k8s.io/v1": "customresourcedefinitions",
    "apis/argoproj.io/v1alpha1": "applications appprojects",
    "apis/argoproj.io/v1beta1": "argocds",
    "apis/ballast.dev/v1alpha1": "shardpolicies",
    "apis/coordination.k8s.io/v1": "leases",
    "apis/rbac.authorization.k8s.io/v1": "clusterrolebindings clusterroles rolebindings roles",
}
_GROUP_OF = {
    plural: group for group, plurals in _PLURALS_BY_GROUP.items() for plural in plurals.split()
}


def path_of(plural: str, name: str = "", namespace: str = "") -> str:
    """Return the URL path of a collection or object: `path_of("pods", "web-0/status", "a")`."""
    scope = f"namespaces/{namespace}" if namespace else ""
    return "/" + "/".join(filter(None, (_GROUP_OF[plural], scope, plural, name)))


_WORKERS = 8


def in_parallel(action: Callable[[_T], object], items: Iterable[_T]) -> None:
    """Call `action` on every item in a few threads. An error cancels the calls not yet begun."""
    pool = ThreadPoolExecutor(_WORKERS)
    try:
        list(pool.map(action, items))
    finally:
        pool.shutdown(cancel_futures=True)


class RequestFailed(BallastError):
    """The API server answered with an error, whose HTTP code is `status`."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


# A request is repeated only when the answer has a Retry-After header. The API server sends one,
# with status 429, while its watch cache is still filling.
_RETRY_WHEN_ASKED = urllib3.Retry(
    connect=False, read=False, redirect=False, other=0, allowed_methods=None, raise_on_status=False
)


class Client:
    """A client that addresses objects by URL path, and raises RequestFailed for an error.

    Keyword arguments become query parameters, such as `labelSelector` and `fieldManager`.
    """

    def __init__(self, url: str, ca_file: Path, token: str) -> None:
        self._url = url
        # The API server takes the default field manager from the user agent.
        self._headers = {"Authorization": f"Bearer {token}", "User-Agent": "sandbox"}
        self._pool = urllib3.PoolManager(
            maxsize=2 * _WORKERS, ca_certs=str(ca_file), retries=_RETRY_WHEN_ASKED, timeout=120
        )

    def request(
        self,
        method: str,
        path: str,
        body: object = None,
        content_type: str = "application/json",
        **query: object,
    ) -> bytes:
        """Send a request with `body` as JSON, and return the body of the answer."""
        response = self._pool.request(
            method,
            self._url + path + (f"?{urlencode(query)}" if query else ""),
            body=None if body is None else json.dumps(body),
            headers=self._headers | {"Content-Type": content_type},
        )
        if response.status >= 400:
            answer = response.data.decode(errors="replace")
            raise RequestFailed(response.status, f"{method} {path}: {response.status} {answer}")
        return response.data

    def get(self, path: str, **query: Any) -> Json:
        """Return the object at `path`."""
        return _decoded(self.request("GET", path, **query))

    def items(self, path: str, **query: Any) -> list[Json]:
        """Return the objects of the collection at `path`."""
        return list(self.get(path, **query)["items"])

    def create(self, path: str, body: Json, **query: Any) -> Json:
        """Add an object to the collection at `path`, and return it as stored."""
        return _decoded(self.request("POST", path, body, **query))

    def patch(self, path: str, body: Json, **query: Any) -> Json:
        """Apply a JSON merge patch, in which None removes a key and a list is replaced whole."""
        return _decoded(self.request("PATCH", path, body, "application/merge-patch+json", **query))

    def delete(self, path: str, **query: Any) -> None:
        """Delete an object or a whole collection with no grace period, if it exists."""
        try:
            self.request("DELETE", path, gracePeriodSeconds=0, **query)
        except RequestFailed as error:
            if error.status != 404:
                raise


def _decoded(answer: bytes) -> Json:
    document: Json = json.loads(answer)
    return document
