"""The fleets of the drills, as manifests.

Each cluster is one namespace of the throwaway Kubernetes, under a URL of its own. Argo CD builds a
separate cache and schema for each, as it would for a cluster elsewhere.
"""

import json
from typing import NamedTuple

from ballast.model.names import SECRET_TYPE_LABEL

NAMESPACE = "argocd"
# Everything that the drills make outside that namespace has this label, and is removed by it.
LABEL = "ballast-drill"
SHARDS = 3
NOISY_KIND = "Reading.sensors.example.org"
_OBJECTS, _OBJECT_BYTES, _CRD_FIELDS = 5, 1500, 1200


class Fleet(NamedTuple):
    # Each cluster's number of Applications, by its name.
    clusters: dict[str, int]
    large_crds: int = 0

    def __str__(self):
        apps, crds = len(self.applications), self.large_crds
        return f"{len(self.clusters)} clusters, {apps} Applications, {crds} large CRDs"

    @property
    def applications(self):
        """Each Application's cluster, by the Application's name."""
        return {f"{name}-{n}": name for name, apps in self.clusters.items() for n in range(apps)}


FLEETS = {
    "hubs": Fleet({"hub0": 16, "hub1": 16} | {f"edge{n}": 1 for n in range(16)}),
    "crds": Fleet({f"team{n}": 4 for n in range(9)}, large_crds=12),
}


def _object(api_version, kind, name, namespace=None, labels=None, **fields):
    metadata = {"name": name, "labels": {LABEL: "true", **(labels or {})}}
    metadata |= {"namespace": namespace} if namespace else {}
    return {"apiVersion": api_version, "kind": kind, "metadata": metadata, **fields}


def crds(fleet):
    """Each has a schema of about 350 KB, which is the size of the larger ones in common use."""
    for number in range(fleet.large_crds):
        fields = {
            f"field{n}": {"type": "string", "description": f"Setting {n} of kind {number}. " * 10}
            for n in range(_CRD_FIELDS)
        }
        spec = {"type": "object", "properties": fields}
        yield _crd(f"Thing{number}.drills.example.com", spec)


def _crd(name, spec):
    kind, _, group = name.partition(".")
    plural = f"{kind.lower()}s"
    schema = {"openAPIV3Schema": {"type": "object", "properties": {"spec": spec}}}
    return _object(
        "apiextensions.k8s.io/v1",
        "CustomResourceDefinition",
        f"{plural}.{group}",
        spec={
            "group": group,
            "scope": "Namespaced",
            "names": {"kind": kind, "plural": plural},
            "versions": [{"name": "v1", "served": True, "storage": True, "schema": schema}],
        },
    )


def noise(cluster):
    """The CRD of a kind that no Application manages, and then 100 objects of about 4 KB."""
    yield _crd(NOISY_KIND, {"type": "object", "additionalProperties": {"type": "string"}})
    kind, _, group = NOISY_KIND.partition(".")
    spec = {f"sensor{n}": "x" * 20 for n in range(80)}
    for number in range(100):
        yield _object(f"{group}/v1", kind, f"reading-{number}", cluster, spec=spec)


def dead_weight(cluster):
    """ConfigMaps that take a controller over a GiB to list. JSON spells "<" in six bytes."""
    for number in range(250):
        yield _object("v1", "ConfigMap", f"weight-{number}", cluster, data={"text": "<" * 480_000})


def git_server(image):
    """A Git daemon, from Argo CD's own image, which has git."""
    labels = {"app": "git"}
    serve = "git init -qb main /tmp/fleet && exec git daemon --export-all --base-path=/tmp"
    container = {"name": "git", "image": image, "command": ["sh", "-c", serve]}
    container["readinessProbe"] = {"tcpSocket": {"port": 9418}, "periodSeconds": 2}
    pod = {"containers": [container], "terminationGracePeriodSeconds": 0}
    yield _object("v1", "Pod", "git", NAMESPACE, labels, spec=pod)
    service = {"selector": labels, "ports": [{"port": 9418}]}
    yield _object("v1", "Service", "git", NAMESPACE, spec=service)


def deployer(fleet):
    """The account that Argo CD deploys with, and the namespaces that it deploys to."""
    rbac = "rbac.authorization.k8s.io"
    yield _object("v1", "ServiceAccount", "deployer", NAMESPACE)
    for name in fleet.clusters:
        yield _object("v1", "Namespace", name)
    yield _object(
        f"{rbac}/v1",
        "ClusterRoleBinding",
        "ballast-drill-deployer",
        roleRef={"apiGroup": rbac, "kind": "ClusterRole", "name": "cluster-admin"},
        subjects=[{"kind": "ServiceAccount", "name": "deployer", "namespace": NAMESPACE}],
    )


def _server(cluster):
    return f"https://kubernetes.default.svc?cluster={cluster}"


def secrets(fleet, token, authority):
    config = json.dumps({"bearerToken": token, "tlsClientConfig": {"caData": authority}})
    for name in fleet.clusters:
        data = {"name": name, "server": _server(name), "namespaces": name, "config": config}
        labels = {SECRET_TYPE_LABEL: "cluster"}
        yield _object("v1", "Secret", name, NAMESPACE, labels, stringData=data)


def applications(fleet):
    api = "argoproj.io/v1alpha1"
    anywhere = {"sourceRepos": ["*"], "destinations": [{"server": "*", "namespace": "*"}]}
    yield _object(api, "AppProject", "drill", NAMESPACE, spec=anywhere)
    for name, cluster in fleet.applications.items():
        spec = {
            "project": "drill",
            "destination": {"server": _server(cluster), "namespace": cluster},
            "source": {"repoURL": "git://git/fleet", "path": name, "targetRevision": "main"},
            "syncPolicy": {"automated": {"selfHeal": True}},
        }
        yield _object(api, "Application", name, NAMESPACE, spec=spec)


def files(fleet, release):
    """The repository's files by path. Every object differs from one release to the next."""
    data = {"release": str(release), "text": "x" * _OBJECT_BYTES}
    return {
        f"{app}/{n}.json": json.dumps(_object("v1", "ConfigMap", f"{app}-{n}", data=data))
        for app in fleet.applications
        for n in range(_OBJECTS)
    }
