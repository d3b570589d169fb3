"""Fleets for the real Argo CD. Each cluster is one namespace of an API server."""

import tempfile
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

from ballast.demo.api import in_parallel, path_of
from tests.support.api import Namespace
from tests.support.argocd import ArgoCD
from tests.support.control_plane import ControlPlane
from tests.support.real_argocd import RealArgoCD

SHARDS, CRDS, FIELDS = 3, 150, 300
OBJECTS_PER_APP, OBJECT_BYTES = 10, 1500
REFRESH = "argocd.argoproj.io/refresh"


class Kind(NamedTuple):
    """So many clusters that are alike."""

    count: int
    apps: int
    unmanaged_objects: int = 0
    many_crds: bool = False


SHAPES = {
    "hubs-and-edges": [Kind(2, apps=40), Kind(28, apps=1)],
    "many-crds": [Kind(4, apps=2, many_crds=True), Kind(11, apps=8)],
    "tiered": [Kind(1, apps=45, unmanaged_objects=10_000), Kind(4, apps=18), Kind(13, apps=3)],
}


def _crd(number):
    fields = {
        f"field{n}": {"type": "string", "description": f"Setting {n} of kind {number}. " * 8}
        for n in range(FIELDS)
    }
    schema = {"type": "object", "properties": {"spec": {"type": "object", "properties": fields}}}
    version = {"name": "v1", "served": True, "storage": True}
    group = f"g{number // 10}.example.com"
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"thing{number}s.{group}"},
        "spec": {
            "group": group,
            "scope": "Namespaced",
            "names": {"kind": f"Thing{number}", "plural": f"thing{number}s"},
            "versions": [version | {"schema": {"openAPIV3Schema": schema}}],
        },
    }


def _manifest(name):
    data = {"text": (name * OBJECT_BYTES)[:OBJECT_BYTES]}
    return {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": name}, "data": data}


def fill(plane, name, kind, objects_per_app=OBJECTS_PER_APP):
    """As a sync would have left the cluster. Returns each Application's manifests."""
    apps = [f"{name}-{number}" for number in range(kind.apps)]
    folders = {app: [_manifest(f"{app}-{n}") for n in range(objects_per_app)] for app in apps}
    objects = [{"metadata": {"name": f"other-{n}"}} for n in range(kind.unmanaged_objects)]
    for app, manifests in folders.items():
        for each in manifests:
            tracked = f"{app}:/ConfigMap:{name}/{each['metadata']['name']}"
            annotations = {"annotations": {"argocd.argoproj.io/tracking-id": tracked}}
            objects.append(each | {"metadata": each["metadata"] | annotations})
    in_parallel(lambda each: Namespace(plane.api, name).create("configmaps", each), objects)
    return folders


@contextmanager
def running(shape, **settings):
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        plane = rich = stack.enter_context(ControlPlane(folder / "plane"))
        if any(kind.many_crds for kind in SHAPES[shape]):
            crds = [_crd(number) for number in range(CRDS)]
            rich = stack.enter_context(ControlPlane(folder / "rich", crds=crds))
        argocd = ArgoCD(plane.api, "argocd")
        real = stack.enter_context(RealArgoCD(plane, argocd, folder, lambda _: None))
        folders = {}
        for number, kind in enumerate(k for k in SHAPES[shape] for _ in range(k.count)):
            name, home = f"c{number}", rich if kind.many_crds else plane
            home.api.create(path_of("namespaces"), {"metadata": {"name": name}})
            folders |= fill(home, name, kind)
            real.add_cluster(name, kind.apps, plane=home, namespace=name, own_folders=True)
        real.commit(folders)
        real.start(SHARDS, **settings)
        yield real


def refresh_all(real):
    """Returns once every Application has been compared again."""
    argocd, request = real.argocd, {"metadata": {"annotations": {REFRESH: "normal"}}}
    names = [app["metadata"]["name"] for app in argocd.items("applications")]
    in_parallel(lambda name: argocd.patch("applications", name, request), names)

    def done():
        time.sleep(1)
        apps = argocd.items("applications")
        return not any(REFRESH in app["metadata"].get("annotations", {}) for app in apps)

    real.controllers[0].wait_until(done, "a full refresh", 600)
