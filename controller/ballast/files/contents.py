"""Tells a Fleet file from kubectl's output, and both from what the argocd CLI prints."""

from base64 import b64encode
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

from ballast.files.documents import SMALLER, decoded, parse_text
from ballast.files.fleet import fleet_from
from ballast.files.listings import Listing, cluster_list, cluster_stats
from ballast.model.fleet import Fleet
from ballast.model.messages import BadInput, quoted, some
from ballast.model.names import API_VERSION, CUT_SHORT

MAX_OBJECTS = 500_000
_ARGO_KINDS = ("Secret", "Application", "StatefulSet", "Deployment", "ShardPolicy")
_SPELT = {kind.lower(): kind for kind in (*_ARGO_KINDS, "AppProject", "ConfigMap", "Pod")}
_EXPECTED = (
    f"Expected a Fleet (apiVersion: {API_VERSION}, kind: Fleet), or the output of "
    "`kubectl get secrets,applications.argoproj.io,appprojects,statefulsets,configmaps -o yaml`, "
    "`argocd cluster list -o json` or `argocd admin cluster stats`"
)


def read(data: bytes) -> Fleet | Listing | list[dict[str, Any]]:
    """The Fleet or the listing in a file, or else its Kubernetes objects."""
    text = decoded(data)
    if listing := cluster_stats(text):
        return listing
    documents = parse_text(text)
    del text
    return cluster_list(documents) or _fleet_or_objects(documents)


def _fleet_or_objects(documents: list[Any]) -> Fleet | list[dict[str, Any]]:
    objects = list(islice(_flattened(documents), MAX_OBJECTS + 1))
    if len(objects) > MAX_OBJECTS:
        raise BadInput(f"holds more than {MAX_OBJECTS:,} objects, which is the limit. {SMALLER}")
    fleets = [each for each in objects if _is_fleet(each)]
    argo = [each for each in objects if each.get("kind") in _ARGO_KINDS]
    if len(fleets) > 1:
        raise BadInput(f"holds {len(fleets)} Fleets. Keep one, or merge their clusters")
    if fleets and argo:
        raise BadInput(f"holds both a Fleet and a {argo[0]['kind']}. Keep the Fleet or the rest")
    if fleets:
        return fleet_from(fleets[0])
    for kind in (str(each["kind"]) for each in objects):
        if (meant := _SPELT.get(kind.strip().lower(), kind)) != kind:
            raise BadInput(f"holds an object of kind {quoted(kind)}. Write {meant}")
    if not argo:
        kinds = some({quoted(str(each["kind"])) for each in objects})
        raise BadInput(f"{f'holds only kind {kinds}' if kinds else 'is empty'}. {_EXPECTED}")
    return [_as_stored(each) if each["kind"] == "Secret" else _unquoted(each) for each in objects]


def _is_fleet(document: dict[str, Any]) -> bool:
    """With a mistake in `kind` it is still read as a Fleet, so that the mistake is named."""
    kind = document.get("kind")
    return kind == "Fleet" or (kind != "Plan" and {"shards", "clusters"} <= document.keys())


def _flattened(documents: Iterable[Any], kind: str = "") -> Iterator[dict[str, Any]]:
    for document in documents:
        if isinstance(document, list):
            yield from _flattened(document, kind)
        elif not isinstance(document, dict):
            raise BadInput(f"holds plain text where an object should be. {_EXPECTED}")
        elif (own := str(document.get("kind"))).endswith("List") and "items" in document:
            # In a typed list, such as a SecretList, the items need not name their kind.
            yield from _flattened([document["items"] or []], own.removesuffix("List"))
            if isinstance(metadata := document.get("metadata"), dict) and metadata.get("continue"):
                yield {"kind": CUT_SHORT}
        elif kind and "kind" not in document:
            yield {**document, "kind": kind}
        elif "kind" in document or _is_fleet(document):
            yield document
        elif document:
            raise BadInput(f"holds an object without a kind. {_EXPECTED}")


def _unquoted(workload: dict[str, Any]) -> dict[str, Any]:
    """`replicas: "3"` is the one number that planning needs from an object."""
    match workload:
        case {"spec": {"replicas": str(count)} as spec} if count.isdecimal() and len(count) < 10:
            return {**workload, "spec": {**spec, "replicas": int(count)}}
    return workload


def _as_stored(secret: dict[str, Any]) -> dict[str, Any]:
    """Fold stringData into data, as the API server would."""
    data, written = secret.get("data") or {}, secret.get("stringData") or {}
    if not isinstance(data, dict) or not isinstance(written, dict):
        raise BadInput("a Secret's data and stringData must be mappings of keys to text")
    data = dict(data)
    for key, value in written.items():
        if isinstance(value, dict | list):
            raise BadInput(f"a Secret's stringData.{key[:60]} must be text. Put | before it")
        text = "" if value is None else value if isinstance(value, str) else str(value).lower()
        data[key] = b64encode(text.encode(errors="replace")).decode()
    return {key: value for key, value in secret.items() if key != "stringData"} | {"data": data}
