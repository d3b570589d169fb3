"""Applications with the fields and the bulk that Argo CD's controller gives them."""

import hashlib
import uuid

from ballast.demo.argocd import ago, server_of
from ballast.model.names import SECRET_TYPE_LABEL

KINDS = ("ConfigMap", "Service", "Deployment", "ServiceAccount", "Role", "RoleBinding", "Ingress")
# A cluster's Applications are spread over this many AppProjects.
PROJECTS = 4
# The number of managed resources that makes an Application about 10 KB, and about 2 KB.
FULL, SMALL = 21, 1


def name_of(number):
    return f"service-{number:06}"


def application(number, cluster, namespace, resources):
    name, now = name_of(number), ago()
    revision = hashlib.sha1(name.encode()).hexdigest()
    source = {"repoURL": "https://git.invalid/apps.git", "path": name, "targetRevision": "main"}
    destination = {"server": server_of(cluster), "namespace": f"team-{number % 200}"}
    managed = [
        {"version": "v1", "kind": KINDS[n % len(KINDS)], "name": f"{name}-{n}"}
        | {"namespace": destination["namespace"], "status": "Synced"}
        for n in range(resources)
    ]
    results = [
        each
        | {"group": "", "hookPhase": "Running", "syncPhase": "Sync"}
        | {"message": f"{each['kind'].lower()}/{each['name']} configured"}
        for each in managed
    ]
    history = [
        {"id": n, "revision": revision, "source": source, "deployedAt": now, "deployStartedAt": now}
        for n in range(1 + resources // 3)
    ]
    return {
        "apiVersion": "argoproj.io/v1alpha1",
        "kind": "Application",
        "metadata": {
            "name": name,
            "namespace": namespace,
            "uid": str(uuid.uuid5(uuid.NAMESPACE_DNS, f"{namespace}/{name}")),
            "creationTimestamp": now,
            "generation": 1,
            "labels": {"app.kubernetes.io/name": name},
        },
        "spec": {
            "project": f"project-{number % PROJECTS}",
            "source": source,
            "destination": destination,
            "syncPolicy": {"automated": {"prune": True, "selfHeal": True}},
        },
        "status": {
            "reconciledAt": now,
            "health": {"status": "Healthy", "lastTransitionTime": now},
            "sync": {
                "status": "Synced",
                "revision": revision,
                "comparedTo": {"source": source, "destination": destination},
            },
            "resources": [each | {"health": {"status": "Healthy"}} for each in managed],
            "history": history,
            "operationState": {
                "phase": "Succeeded",
                "message": "successfully synced (all tasks run)",
                "startedAt": now,
                "finishedAt": now,
                "operation": {"sync": {"revision": revision}, "initiatedBy": {"automated": True}},
                "syncResult": {"revision": revision, "source": source, "resources": results},
            },
        },
    }


def entries():
    """Half name a cluster and half select by label. None of them changes a placement."""
    enabled = {"settings": {"enabled": "true"}}
    by_name = [enabled | {"name": f"cluster-{n}"} for n in range(500)]
    selectors = ({SECRET_TYPE_LABEL: "cluster", "team": f"team-{n}"} for n in range(500))
    return by_name + [enabled | {"matchLabels": labels} for labels in selectors]
