"""Every request by which the operator changes something, apart from its Lease.

Each touches as little as it can. Most name the resourceVersion that their object was last seen
with, so that the API server answers 409 if someone has changed it since. Those that carry out a
decision also check the answer, since a mutating webhook can accept a value and store another.
Where a method returns bytes, they are the object as it is now stored.
"""

import base64
import re
import time
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

import msgspec

from ballast.discovery import inventory as kinds
from ballast.discovery.wire import at_any_depth
from ballast.kube.api import JSON_PATCH, Api, ApiError, Status, resource_path
from ballast.model import names
from ballast.model.decision import Notice, Scale
from ballast.model.messages import timestamp
from ballast.model.objects import App, Container, Ref
from ballast.model.sharing import OWNER, ApplicationMove

# Sends a method, a path, a body and its content type, and returns the answer's body.
_Send = Callable[[str, str, object, str | None], Awaitable[bytes]]
# Finds, in a refusal's message, the webhook or policy that it came from.
ADMISSION = re.compile(r"(admission webhook|ValidatingAdmissionPolicy) [\"'][\w.-]+[\"']")
_API_VERSIONS = {kind.name: kind.api_version for kind in (kinds.POLICY, kinds.SECRET)}


class _List(msgspec.Struct):
    items: list[msgspec.Raw]


class NotAllowed(ApiError):
    """The request was never sent: the Lease is not held, or the view is not whole."""

    def __init__(self, why: str) -> None:
        super().__init__(Status(message=why))


class Undone(ApiError):
    """The API server said yes, and its answer shows another value than the one that was sent."""

    def __init__(self, what: str) -> None:
        super().__init__(Status(422))
        self.args = (f"it was accepted, but a mutating webhook or policy overwrote {what}",)


class Writer:
    """Builds the requests. The operator gives a `send` that first checks the Lease."""

    def __init__(self, api: Api, send: _Send | None = None) -> None:
        self._api = api
        self._send = send or api.send

    async def shard(self, secret: str, version: str, shard: int | None) -> bytes:
        """Set a Secret's data.shard, or remove it with None. Nothing else in it is touched."""
        value = None if shard is None else base64.b64encode(str(shard).encode()).decode()
        patch = {"metadata": {"resourceVersion": version}, "data": {"shard": value}}
        try:
            raw = await self._send("PATCH", self._api.path(kinds.SECRET, secret), patch, None)
        except ApiError as error:
            if not error.code:
                raise
            # An admission message can quote the Secret, so only its sender is kept.
            sender = ADMISSION.search(error.status.message)
            status = Status(error.code, error.status.reason, f"by {sender[0]}" if sender else "")
            raise ApiError(status, error.retry_after) from None
        stored = kinds.SECRET.read(raw)[1]
        if stored and stored.shard != shard:
            raise Undone("data.shard")
        return raw

    async def configmap(
        self,
        name: str,
        version: str | None,
        content: Mapping[str, Any],
        labels: Mapping[str, str] | None = None,
        owner: Ref | None = None,
    ) -> bytes:
        """Replace a ConfigMap or, with no version, create it. `owner` is the ShardPolicy."""
        metadata: dict[str, Any] = {"name": name, "labels": {**names.MANAGED_BY, **(labels or {})}}
        if owner:
            reference = {"kind": owner.kind, "name": owner.name, "uid": owner.uid}
            metadata["ownerReferences"] = [{"apiVersion": names.API_VERSION, **reference}]
        if version:
            metadata["resourceVersion"] = version
        path = self._api.path(kinds.CONFIGMAP, name if version else "")
        body = {"metadata": metadata, **content}
        raw = await self._send("PUT" if version else "POST", path, body, None)
        stored = at_any_depth(msgspec.json.decode, raw)
        if not all(sent.items() <= stored.get(part, {}).items() for part, sent in content.items()):
            raise Undone("its data")
        return raw

    async def delete_configmap(self, name: str, version: str) -> None:
        body = {"preconditions": {"resourceVersion": version}}
        await self._send("DELETE", self._api.path(kinds.CONFIGMAP, name), body, None)

    async def status(self, policy: str, version: str, status: object) -> bytes:
        """Merge `status` into a ShardPolicy's status."""
        patch = {"metadata": {"resourceVersion": version}, "status": status}
        path = f"{self._api.path(kinds.POLICY, policy)}/status"
        return await self._send("PATCH", path, patch, None)

    async def nudge(self, application: str) -> None:
        """Ask Argo CD to refresh an Application, which is given as namespace/name.

        A refresh that is already pending was asked for before the new pod took over, so that pod
        has not seen it. Any change wakes the pod, so the annotation NUDGED is set instead.
        """
        version, app = await self.read_afresh(kinds.APPLICATION, application)
        mark = {names.NUDGED: timestamp(time.time())} if app.traits.refreshing else {}
        await self._annotate(application, version, app, mark)

    async def move_application(self, move: ApplicationMove) -> bytes:
        """Hand an Application to another member, unless it has changed hands or is busy.

        If it has, a 409 is raised, as it is when a sync begins between the read and the patch. If
        the old pod tries to begin one later, its sidecar answers 404 for the Application.
        """
        version, app = await self.read_afresh(kinds.APPLICATION, move.application)
        if app.traits.owner != move.before or (app.traits.busy and not move.forced):
            raise ApiError(Status(409, "Conflict", "it has changed"))
        answer = await self._annotate(move.application, version, app, {OWNER: move.after})
        stored: App | None = kinds.APPLICATION.read(answer)[1]
        if stored and stored.traits.owner != move.after:
            raise Undone(OWNER)
        return answer

    async def read_afresh(self, kind: kinds.Kind, key: str) -> tuple[str, Any]:
        """Return the version and the record of [namespace/]name. Raise a 404 if there is none."""
        namespace, _, name = key.rpartition("/")
        # A list of one takes no right beyond those of the watch.
        path = f"{self._api.path(kind, '', namespace)}?fieldSelector=metadata.name%3D{name}"
        listed = at_any_depth(msgspec.json.Decoder(_List).decode, await self._api.get(path))
        for identity, record, _flaw in map(kind.read, listed.items):
            if record:
                return identity.resource_version, record
        raise ApiError(Status(404, "NotFound"))

    async def _annotate(
        self, application: str, version: str, app: App, annotations: Mapping[str, str | None]
    ) -> bytes:
        """Set the annotations, and ask for a refresh. A pending one stays, as it may be `hard`."""
        namespace, _, name = application.partition("/")
        refresh = {} if app.traits.refreshing else {names.REFRESH: "normal"}
        change = {"resourceVersion": version, "annotations": {**annotations, **refresh}}
        path = self._api.path(kinds.APPLICATION, name, namespace)
        return await self._send("PATCH", path, {"metadata": change}, None)

    async def scale(self, scale: Scale, version: str) -> bytes:
        """Set the shard count: in the ArgoCD resource if there is one, or else in the workload."""
        if (resource := scale.controller.resource) is None:
            return await self._scale_statefulset(scale, version)
        spec = {"controller": {"sharding": {"enabled": True, "replicas": scale.shards}}}
        patch = {"metadata": {"resourceVersion": version}, "spec": spec}
        path = self._api.path(kinds.ARGO_RESOURCE, resource.ref.name)
        raw = await self._send("PATCH", path, patch, None)
        if kinds.ARGO_RESOURCE.decode(raw)[1].shards != scale.shards:
            raise Undone("spec.controller.sharding")
        return raw

    async def _scale_statefulset(self, scale: Scale, version: str) -> bytes:
        """Set the replicas and the shard count's variable at once, so that no pod sees only one."""
        workload = scale.controller.workload
        operations: list[Mapping[str, object]] = [
            {"op": "replace", "path": "/metadata/resourceVersion", "value": version},
            {"op": "replace", "path": "/spec/replicas", "value": scale.shards},
        ]
        # At a ceiling the template stays as it is, so that no pod restarts.
        sets_variable = scale.controller.count != scale.variable
        if sets_variable:
            operations.append(_set_count(workload.container, scale.variable))
        path = self._api.path(kinds.STATEFULSET, workload.ref.name)
        raw = await self._send("PATCH", path, operations, JSON_PATCH)
        stored = kinds.STATEFULSET.decode(raw)[1]
        variable = stored.container.env.get(names.REPLICAS_VARIABLE)
        took_replicas = stored.replicas == scale.shards != workload.replicas
        took_variable = sets_variable and variable and variable.value == str(scale.variable)
        # If only one of the two took, the workload did change, and its mismatch is reported.
        if not (took_replicas or took_variable):
            raise Undone("the shard count")
        return raw

    async def event(self, notice: Notice, about: Ref, at: float, name: str) -> None:
        """Post an Event about a ShardPolicy or a Secret."""
        namespace = self._api.namespace
        body = {
            "metadata": {"name": name},
            "involvedObject": {
                "apiVersion": _API_VERSIONS[about.kind],
                "kind": about.kind,
                "namespace": namespace,
                "name": about.name,
                "uid": about.uid,
            },
            "type": "Warning" if notice.warning else "Normal",
            "reason": notice.reason,
            "message": notice.message[:1024],
            "source": {"component": names.FIELD_MANAGER},
            "firstTimestamp": timestamp(at),
            "lastTimestamp": timestamp(at),
            "count": 1,
        }
        await self._send("POST", resource_path("v1", "events", namespace), body, None)


def _set_count(container: Container, count: int) -> Mapping[str, object]:
    """Return the JSON Patch operation that sets the shard count in a container's environment."""
    env = f"/spec/template/spec/containers/{container.position}/env"
    entry = {"name": names.REPLICAS_VARIABLE, "value": str(count)}
    if variable := container.env.get(names.REPLICAS_VARIABLE):
        return {"op": "replace", "path": f"{env}/{variable.position}", "value": entry}
    if container.has_env:
        return {"op": "add", "path": f"{env}/-", "value": entry}
    return {"op": "add", "path": env, "value": [entry]}
