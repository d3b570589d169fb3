"""Kubernetes objects as kubectl prints them, and the snapshot that they give."""

from ballast.discovery.offline import snapshot_of
from ballast.model.names import SECRET_TYPE_LABEL
from tests.support import manifests
from tests.support.manifests import InstallShape


def secret(secret_name, annotations=None, **data):
    values = manifests.encoded(manifests.cluster_data(secret_name) | data)
    metadata = {"name": secret_name, "labels": {SECRET_TYPE_LABEL: "cluster"}}
    return {
        "kind": "Secret",
        "metadata": metadata | {"annotations": annotations},
        "data": {key: value for key, value in values.items() if value is not None},
    }


def app(app_name, home="argocd", annotations=None, **destination):
    document = manifests.application(app_name, destination)
    document["metadata"] |= {"namespace": home, "annotations": annotations}
    return document


def configmap(name, data):
    return {"kind": "ConfigMap", "metadata": {"name": name}, "data": data}


def workload(shape="plain", shards=3, env=None, args=()):
    return manifests.workload(InstallShape(shape), shards, 8082, env or {}, args)


def read(*objects):
    return snapshot_of(objects, "argocd")
