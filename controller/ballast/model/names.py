"""The names that Ballast and Argo CD use in the cluster, and how a user's name finds a cluster."""

import re
from collections.abc import Sequence
from difflib import get_close_matches
from typing import NamedTuple, Protocol, TypeVar

from ballast.model.messages import BadInput, quoted, some

GROUP = "ballast.dev"
VERSION = "v1alpha1"
API_VERSION = f"{GROUP}/{VERSION}"
PREFIX = f"{GROUP}/"
FIELD_MANAGER = "ballast"
LEASE = "ballast"

SHARD_LABEL = f"{PREFIX}shard"
RETRY = f"{PREFIX}retry"
# On an Application: when Ballast woke the new pod for a refresh that was already pending.
NUDGED = f"{PREFIX}nudged"
# On a StatefulSet's pod: the revision of the template that it was made from.
REVISION_LABEL = "controller-revision-hash"
MANAGED_BY = {"app.kubernetes.io/managed-by": "ballast"}
STATE_CONFIGMAP = "ballast-state"
REPORT_CONFIGMAP = "ballast-report"
HISTORY_CONFIGMAP = "ballast-history"
# The chart creates it with the admission policy, which Ballast has no right to look at.
ADMISSION_CONFIGMAP = "ballast-admission"
OVERRIDES_CONFIGMAP = "ballast-overrides"

SECRET_TYPE_LABEL = "argocd.argoproj.io/secret-type"
SKIP_RECONCILE = "argocd.argoproj.io/skip-reconcile"
FALSE_PIN = "argocd.argoproj.io/shard"
REFRESH = "argocd.argoproj.io/refresh"
REPLICAS_VARIABLE = "ARGOCD_CONTROLLER_REPLICAS"
DYNAMIC_VARIABLE = "ARGOCD_ENABLE_DYNAMIC_CLUSTER_DISTRIBUTION"
DYNAMIC_FLAG = "dynamic-cluster-distribution-enabled"
SHARD_VARIABLE = "ARGOCD_CONTROLLER_SHARD"
NAME_VARIABLE = "ARGOCD_APPLICATION_CONTROLLER_NAME"
LOCAL_SERVER = "https://kubernetes.default.svc"
LOCAL_NAME = "in-cluster"
# With this, Sealed Secrets keeps the keys that it did not write.
SEALED_PATCH = "sealedsecrets.bitnami.com/patch"

# The kind of an object that stands where a list in a file stops early.
CUT_SHORT = "ListContinues"

NAMESPACE_PATTERN = re.compile(r"[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?")
# What a cluster's URL or name has in the place of a credential.
STAND_IN = re.compile(r"redacted-[0-9a-f]{4,12}")


def masked(text: str) -> str:
    """Return a URL or a name with all its stand-ins, and any digests, made alike."""
    return STAND_IN.sub("redacted", text)


def kind_name(group: str, kind: str) -> str:
    """Return a kind's name as kubectl takes it, such as Pod or Job.batch."""
    return f"{kind}.{group}" if group else kind


def shard_configmap(shard: int) -> str:
    return f"ballast-shard-{shard}"


class Access(NamedTuple):
    """The flags --kubeconfig, --context and --namespace. None is kubectl's default."""

    kubeconfig: str | None = None
    context: str | None = None
    namespace: str | None = None


class NamedCluster(Protocol):
    @property
    def name(self) -> str: ...
    @property
    def server(self) -> str: ...


T = TypeVar("T", bound=NamedCluster)


def named(clusters: Sequence[T], wanted: str) -> list[T]:
    """Return the clusters with this server URL, else this name, else a Secret of this name."""
    return (
        [each for each in clusters if each.server == wanted.rstrip("/")]
        or [each for each in clusters if each.name == wanted]
        or [each for each in clusters if wanted in getattr(each, "secrets", ())]
    )


def the_one_named(clusters: Sequence[T], wanted: str, listing: str) -> T:
    """Return the one cluster that the user means, or raise BadInput. `listing` lists them all."""
    found = named(clusters, wanted)
    if len(found) > 1:
        servers = some([each.server for each in found])
        raise BadInput(f"{len(found)} clusters are named {quoted(wanted)}. Use a server: {servers}")
    if not found:
        near = get_close_matches(wanted, [each.name for each in clusters], n=1)
        hint = f"Did you mean {quoted(near[0])}?" if near else f"`{listing}` lists them."
        raise BadInput(f"there is no cluster {quoted(wanted)}. {hint}")
    return found[0]
