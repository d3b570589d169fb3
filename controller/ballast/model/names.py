"""The names that Ballast and Argo CD use in the cluster."""

import re

GROUP = "ballast.dev"
VERSION = "v1alpha1"
API_VERSION = f"{GROUP}/{VERSION}"
PREFIX = f"{GROUP}/"
FIELD_MANAGER = "ballast"
LEASE = "ballast"

SHARD_LABEL = f"{PREFIX}shard"
RETRY = f"{PREFIX}retry"
MANAGED_BY = {"app.kubernetes.io/managed-by": "ballast"}
STATE_CONFIGMAP = "ballast-state"
REPORT_CONFIGMAP = "ballast-report"
# The chart creates it with the admission policy, which Ballast has no right to look at.
ADMISSION_CONFIGMAP = "ballast-admission"
OVERRIDES_CONFIGMAP = "ballast-overrides"

SECRET_TYPE_LABEL = "argocd.argoproj.io/secret-type"
SKIP_RECONCILE = "argocd.argoproj.io/skip-reconcile"
FALSE_PIN = "argocd.argoproj.io/shard"
REFRESH = "argocd.argoproj.io/refresh"
REPLICAS_VARIABLE = "ARGOCD_CONTROLLER_REPLICAS"
DYNAMIC_VARIABLE = "ARGOCD_ENABLE_DYNAMIC_CLUSTER_DISTRIBUTION"
SHARD_VARIABLE = "ARGOCD_CONTROLLER_SHARD"
NAME_VARIABLE = "ARGOCD_APPLICATION_CONTROLLER_NAME"
LOCAL_SERVER = "https://kubernetes.default.svc"
LOCAL_NAME = "in-cluster"
# With this, Sealed Secrets keeps the keys that it did not write.
SEALED_PATCH = "sealedsecrets.bitnami.com/patch"

# The kind of an object that stands where a list in a file stops early.
CUT_SHORT = "ListContinues"

NAMESPACE_PATTERN = re.compile(r"[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?")


def shard_configmap(shard: int) -> str:
    return f"ballast-shard-{shard}"
