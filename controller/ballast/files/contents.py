"""Tells what a file holds: a Fleet, a listing from the argocd CLI, or kubectl's output."""

from base64 import b64encode
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

from ballast.files.documents import SNAPSHOT_HINT, decoded, parse_text
from ballast.files.fleet import fleet_from
from ballast.files.listings import Listing, cluster_list, cluster_stats
from ballast.model.fleet import Fleet
from ballast.model.messages import BadInput, quoted, some
from ballast.model.names import API_VERSION, CUT_SHORT

MAX_OBJECTS = 500_000
# A file of Kubernetes objects must have at least one of these.
_ARGO_KINDS = ("Secret", "Application", "StatefulSet", "Deployment", "ShardPolicy")
_KIND_BY_LOWERCASE = {
    kind.lower(): kind for kind in (*_ARGO_KINDS, "AppProject", "ConfigMap", "Pod")
}
_EXPECTED = (
    f"Expected a Fleet (apiVersion: {API_VERSION}, kind: Fleet), or the output of "
    "`kubectl get secrets,applications.argoproj.io,appprojects,statefulsets,configmaps -o yaml`, "
    "`argocd cluster list -o json` or `argocd admin cluster stats`"
)


def read(data: bytes) -> Fleet | Listing | list[dict[str, Any]]:
    """Return the Fleet or the listing in a file, or else its Kubernetes objects."""
    text = decoded(data)
    if listing := cluster_stats(text):
        return listing
    documents = parse_text(text)
    del text  # A large file's text is not kept while its objects are copied.
    return cluster_list(documents) or _fleet_or_objects(documents)


def _fleet_or_objects(documents: list[Any]) -> Fleet | list[dict[str, Any]]:
    """Return the one Fleet among the documents, or their objects as an API server gives them."""
    objects = list(islice(_flattened(documents), MAX_OBJECTS + 1))
    if len(objects) > MAX_OBJECTS:
        raise BadInput(
            f"holds more than {MAX_OBJECTS:,} objects, which is the limit. {SNAPSHOT_HINT}"
        )
    fleets = [each for each in objects if _is_fleet(each)]
    argo = [each for each in objects if each.get("kind") in _ARGO_KINDS]
    if len(fleets) > 1:
        raise BadInput(f"holds {len(fleets)} Fleets. Keep one, or merge their clusters")
    if fleets and argo:
        raise BadInput(f"holds both a Fleet and a {argo[0]['kind']}. Keep the Fleet or the rest")
    if fleets:
        return fleet_from(fleets[0])
    for kind in (str(each["kind"]) for each in objects):
        if (meant := _KIND_BY_LOWERCASE.get(kind.strip().lower(), kind)) != kind:
            raise BadInput(f"holds an object of kind {quoted(kind)}. Write {meant}")
    if not argo:
        kinds = some({quoted(str(each["kind"])) for each in objects})
        found = f"holds only kind {kinds}" if kinds else "is empty"
        raise BadInput(f"{found}. {_EXPECTED}")
    return [
        _with_string_data_folded(each) if each["kind"] == "Secret" else _with_numeric_replicas(each)
        for each in objects
    ]


def _is_fleet(document: dict[str, Any]) -> bool:
    """Return whether the document is meant as a Fleet.

    One with a mistake in `kind` counts too, so that the error can name that mistake.
    """
    kind = document.get("kind")
    return kind == "Fleet" or (kind != "Plan" and {"shards", "clusters"} <= document.keys())


def _flattened(documents: Iterable[Any], kind: str = "") -> Iterator[dict[str, Any]]:
    """Yield the objects in the documents, with every list unpacked.

    `kind` is for objects that name none. A list that has further pages is followed by an object of
    the kind CUT_SHORT.
    """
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


def _with_numeric_replicas(workload: dict[str, Any]) -> dict[str, Any]:
    """Return the object with `replicas: "3"` as a number.

    That is the only number that planning needs from an object.
    """
    match workload:
        case {"spec": {"replicas": str(count)} as spec} if count.isdecimal() and len(count) < 10:
            return {**workload, "spec": {**spec, "replicas": int(count)}}
    return workload


def _with_string_data_folded(secret: dict[str, Any]) -> dict[str, Any]:
    """Return the Secret with stringData folded into data, as the API server would store it."""
    data, written = secret.get("data") or {}, secret.get("stringData") or {}
    if not isinstance(data, dict) or not isinstance(written, dict):
        raise BadInput("a Secret's data and stringData must be mappings of keys to text")
    data = dict(data)
    for key, value in written.items():
        if isinstance(value, dict | list):
            raise BadInput(f"a Secret's stringData.{key[:60]} must be text. Put | before it")
        text = "" if value is None else str(value)
        if not isinstance(value, str):
            text = text.lower()  # Python spells true as True.
        data[key] = b64encode(text.encode(errors="replace")).decode()
    return {key: value for key, value in secret.items() if key != "stringData"} | {"data": data}
