"""A small synchronous client for the sandbox's API server: paths in, dictionaries out."""

import json
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import urlencode

import urllib3

from ballast.model.messages import BallastError

Json = dict[str, Any]
T = TypeVar("T")
_WORKERS = 8
# A watch cache that is still filling answers 429, with Retry-After.
_WHEN_ASKED = urllib3.Retry(
    connect=False, read=False, redirect=False, other=0, allowed_methods=None, raise_on_status=False
)

GROUPS = {
    "api/v1": "configmaps events namespaces nodes pods secrets serviceaccounts services",
    "apis/apps/v1": "controllerrevisions deployments replicasets statefulsets",
    "apis/apiextensions.k8s.io/v1": "customresourcedefinitions",
    "apis/argoproj.io/v1alpha1": "applications appprojects",
    "apis/argoproj.io/v1beta1": "argocds",
    "apis/ballast.dev/v1alpha1": "shardpolicies",
    "apis/coordination.k8s.io/v1": "leases",
    "apis/rbac.authorization.k8s.io/v1": "clusterrolebindings clusterroles rolebindings roles",
}
_GROUP_OF = {plural: group for group, plurals in GROUPS.items() for plural in plurals.split()}


def path_of(plural: str, name: str = "", namespace: str = "") -> str:
    """The URL path of a collection or object: path_of("pods", "web-0/status", "default")."""
    scope = f"namespaces/{namespace}" if namespace else ""
    return "/" + "/".join(filter(None, (_GROUP_OF[plural], scope, plural, name)))


def in_parallel(action: Callable[[T], object], items: Iterable[T]) -> None:
    pool = ThreadPoolExecutor(_WORKERS)
    try:
        list(pool.map(action, items))
    finally:
        pool.shutdown(cancel_futures=True)


class RequestFailed(BallastError):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class Client:
    """Keyword arguments become query parameters: labelSelector=, fieldManager=, dryRun=."""

    def __init__(self, url: str, ca_file: Path, token: str) -> None:
        self._url = url
        # The API server takes the default field manager from the user agent.
        self._headers = {"Authorization": f"Bearer {token}", "User-Agent": "sandbox"}
        self._pool = urllib3.PoolManager(
            maxsize=2 * _WORKERS, ca_certs=str(ca_file), retries=_WHEN_ASKED, timeout=120
        )

    def request(
        self,
        method: str,
        path: str,
        body: object = None,
        content_type: str = "application/json",
        **query: object,
    ) -> bytes:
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
        return _decoded(self.request("GET", path, **query))

    def find(self, path: str) -> Json | None:
        """Like get, but None where there is no such object."""
        try:
            return self.get(path)
        except RequestFailed as error:
            if error.status != 404:
                raise
            return None

    def items(self, path: str, **query: Any) -> list[Json]:
        return list(self.get(path, **query)["items"])

    def create(self, path: str, body: Json, **query: Any) -> Json:
        return _decoded(self.request("POST", path, body, **query))

    def replace(self, path: str, body: Json, **query: Any) -> Json:
        return _decoded(self.request("PUT", path, body, **query))

    def patch(self, path: str, body: Json, **query: Any) -> Json:
        """A JSON merge patch: None removes a key, and a list is replaced whole."""
        return _decoded(self.request("PATCH", path, body, "application/merge-patch+json", **query))

    def delete(self, path: str, **query: Any) -> None:
        """Delete an object or a whole collection at once, if it is there."""
        try:
            self.request("DELETE", path, gracePeriodSeconds=0, **query)
        except RequestFailed as error:
            if error.status != 404:
                raise


def _decoded(answer: bytes) -> Json:
    document: Json = json.loads(answer)
    return document


class Namespace:
    """Objects by plural and name: `get("configmaps", "ballast-state")`.

    Keyword arguments become query parameters, such as labelSelector= and fieldManager=.
    """

    def __init__(self, api: Client, namespace: str) -> None:
        self.api = api
        self.namespace = namespace

    def path(self, plural: str, name: str = "") -> str:
        return path_of(plural, name, self.namespace)

    def get(self, plural: str, name: str) -> Json:
        return self.api.get(self.path(plural, name))

    def find(self, plural: str, name: str) -> Json | None:
        return self.api.find(self.path(plural, name))

    def items(self, plural: str, **query: Any) -> list[Json]:
        return self.api.items(self.path(plural), **query)

    def create(self, plural: str, body: Json, **query: Any) -> Json:
        return self.api.create(self.path(plural), body, **query)

    def patch(self, plural: str, name: str, body: Json, **query: Any) -> Json:
        """A JSON merge patch: None removes a key, and a list is replaced whole."""
        return self.api.patch(self.path(plural, name), body, **query)

    def upsert(self, plural: str, body: Json) -> Json:
        """Create the object, or merge `body` into the one that is there."""
        name = body["metadata"]["name"]
        if self.find(plural, name):
            return self.patch(plural, name, body)
        return self.create(plural, body)

    def delete(self, plural: str, name: str = "", **query: Any) -> None:
        """Delete one object if it is there; without a name, all of that kind."""
        self.api.delete(self.path(plural, name), **query)
