"""Makes a snapshot from objects as kubectl prints them, with the operator's own decoders."""

from collections.abc import Iterable, Iterator
from difflib import get_close_matches
from typing import Any

import msgspec
from msgspec.structs import replace

from ballast.discovery.argo_settings import GENERAL, PARAMETERS
from ballast.discovery.configmaps import ConfigMap
from ballast.discovery.inventory import APPLICATION, NODE, POLICY, SECRET, Inventory
from ballast.discovery.routing import namespace_matches
from ballast.discovery.wire import Metadata, Wire
from ballast.model.messages import BadInput, counted, some
from ballast.model.names import CUT_SHORT, SECRET_TYPE_LABEL
from ballast.model.objects import Policy, Ref
from ballast.model.problems import Cause, Problem
from ballast.model.snapshot import Snapshot


class _Head(Wire):
    """The fields that tell what an object is, before it is decoded as its kind."""

    kind: str = ""
    api_version: str = ""
    metadata: Metadata = msgspec.field(default_factory=Metadata)

    @property
    def is_cluster(self) -> bool:
        return (self.metadata.labels or {}).get(SECRET_TYPE_LABEL) == "cluster"


def _head(number: int, document: dict[str, Any]) -> _Head:
    try:
        return msgspec.convert(document, _Head)
    except msgspec.ValidationError as error:
        raise BadInput(f"object {number}: {error}") from error


def _argo_namespace(heads: list[_Head]) -> str:
    """Return the namespace of the cluster Secrets or, if there are none, of the Applications."""
    secrets = [head for head in heads if head.kind == SECRET.name and head.is_cluster]
    apps = [head for head in heads if head.kind == APPLICATION.name]
    found = {head.metadata.namespace for head in secrets or apps} - {""}
    if len(found) > 1:
        raise BadInput(
            f"the objects are in several namespaces ({some(found)}). Name Argo CD's with -n."
        )
    return found.pop() if found else "argocd"


def _misspelt(written: Any, read: Any, path: str) -> Iterator[str]:
    """Yield a message for each key that is in `written`, and that decoding left out of `read`."""
    if isinstance(written, list) and isinstance(read, list | tuple):
        for position, pair in enumerate(zip(written, read, strict=True)):
            yield from _misspelt(*pair, f"{path}[{position}]")
    elif isinstance(written, dict) and isinstance(read, dict):
        for key, value in written.items():
            if key in read:
                yield from _misspelt(value, read[key], f"{path}.{key}")
            else:
                (near,) = get_close_matches(key, list(read), n=1, cutoff=0)
                yield f"{path}.{key[:60]} is an unknown key. Did you mean {near}?"


def _check_policy(policy: Policy, written: Any) -> None:
    """Raise BadInput for a defect or an unknown key, since no API server has checked the file."""
    unknown = _misspelt(written, msgspec.to_builtins(policy.spec), "spec")
    if cause := policy.defect or next(unknown, ""):
        raise BadInput(f"{policy.ref}: {cause}")


def _gaps(inventory: Inventory, heads: list[_Head]) -> Iterator[Problem]:
    """Yield a problem for each sign that the file does not hold the whole fleet."""
    home, patterns, about = inventory.namespace, inventory.argo().app_namespaces, Ref("The", "file")
    if any(head.kind == CUT_SHORT for head in heads):
        message = "it is one page of a longer list. Get it again without a limit."
        yield Problem(Cause.INCOMPLETE_FILE, about, message)
    away = {
        route: tally.apps
        for route, tally in inventory.apps.tallies().items()
        if route.namespace != home and not namespace_matches(route.namespace, patterns)
    }
    told = inventory.configmaps.get(PARAMETERS)
    if away and not patterns and (told is None or told.defect):
        message = (
            f"it has {counted(sum(away.values()), 'Application')} in "
            f"{some({route.namespace for route in away})} that do not count, since nothing in it "
            "says that Argo CD reads those namespaces. If it does, add the controller's workload "
            f"and ConfigMap {PARAMETERS} to the file."
        )
        yield Problem(Cause.INCOMPLETE_FILE, about, message)
    if patterns and all(route.namespace == home for route in inventory.apps.tallies()):
        message = (
            f"Argo CD also takes Applications from {some(patterns)}, and it has none of those. If "
            "there are any, get them with `kubectl get applications.argoproj.io -A`."
        )
        yield Problem(Cause.INCOMPLETE_FILE, about, message, advice=True)
    if not inventory.apps.tallies() and any(head.kind == APPLICATION.name for head in heads):
        message = (
            "none of its Applications is one that Argo CD reconciles. Where another project has "
            "that kind too, ask kubectl for applications.argoproj.io."
        )
        yield Problem(Cause.INCOMPLETE_FILE, about, message)


def snapshot_of(objects: Iterable[dict[str, Any]], namespace: str | None) -> Snapshot:
    """Return the snapshot of these objects, or raise BadInput for one that cannot be decoded.

    Without a `namespace`, Argo CD's is taken from the objects.
    """
    documents = list(objects)
    heads = [_head(number, each) for number, each in enumerate(documents, start=1)]
    inventory = Inventory(namespace or _argo_namespace(heads))
    kinds = {kind.name: kind for kind in inventory.stores}
    for head, document in zip(heads, documents, strict=True):
        kind, home = kinds.get(head.kind), head.metadata.namespace or inventory.namespace
        if kind is None or (kind is SECRET and not head.is_cluster):
            continue
        if home != inventory.namespace and kind not in (APPLICATION, NODE):
            continue
        # Other projects have kinds of the same name, such as app.k8s.io's Application.
        group = head.api_version.rpartition("/")[0]
        if head.api_version and group != kind.api_version.rpartition("/")[0]:
            continue
        homed = {**document, "metadata": {**document.get("metadata", {}), "namespace": home}}
        try:
            identity, record = kind.decode(msgspec.json.encode(homed))
        except (msgspec.ValidationError, TypeError) as error:
            quote = ". Quote numbers there" if "annotations[" in str(error) else ""
            raise BadInput(f"{kind.name} {head.metadata.name}: {error}{quote}") from error
        except RecursionError:
            raise BadInput(f"{kind.name} {head.metadata.name}: is nested too deeply") from None
        except UnicodeEncodeError:
            cause = "holds half of a Unicode surrogate pair"
            raise BadInput(f"{kind.name} {head.metadata.name}: {cause}") from None
        if kind is POLICY:
            _check_policy(record, document.get("spec"))
        inventory.stores[kind].put(kind.key(identity), record)
    if not inventory.configmaps:
        # A key that the file lacks may well be set in the cluster.
        for name in (GENERAL, PARAMETERS):
            inventory.configmaps.put(name, ConfigMap(defect="Add the ConfigMaps to the file"))
    snapshot = inventory.detailed_snapshot()
    if snapshot.controller and not snapshot.pods:
        # A file without Pods says nothing of health, so its shards must not all look unready.
        snapshot = replace(snapshot, controller=replace(snapshot.controller, mapped=False))
    return replace(snapshot, problems=(*_gaps(inventory, heads), *snapshot.problems))
