"""The settings of Argo CD that `ballast top` proposes, as values for the argo-cd chart.

Each key of argocd-cm holds one YAML document, and a value in the chart replaces it whole. So a
proposal starts from the entries that are in force, and there is none if those cannot be read.
"""

import re
from collections.abc import Collection, Mapping
from typing import Any

import yaml

from ballast.model.messages import some
from ballast.model.names import LOCAL_SERVER, STAND_IN

_EXCLUSIONS = "resource.exclusions"
_IGNORED = "resource.customizations.ignoreResourceUpdates."
# Kubernetes' own kinds that no health check reads, and that Argo CD 3 itself excludes by default.
_DISPENSABLE = ("Endpoints", "EndpointSlice.discovery.k8s.io")
# The domains whose kinds are commonly made for a managed object of another domain.
_OFTEN_CHILDREN = ("argoproj.io", "cert-manager.io", "crossplane.io", "upbound.io", "knative.dev")
_WITHOUT_STATUS = ("ConfigMap", "Secret")


def _domain(kind: str) -> str:
    """Return the last two labels of a kind's API group, or "" if the kind is Kubernetes' own."""
    labels = kind.split(".")[1:]
    return "" if len(labels) < 2 or labels[-2:] == ["k8s", "io"] else ".".join(labels[-2:])


def why_not_excluded(
    kind: str, managed: Collection[str], restless: Collection[str], unlisted: Collection[str]
) -> str:
    """Return why Argo CD may need an unmanaged kind, or "" if nothing speaks for that.

    The resource trees cannot be read, so any sign that the kind is in one counts. `restless` are
    the clusters whose reconciliations follow its changes, and `unlisted` those of which not every
    Application has listed its resources.
    """
    if unlisted:
        return f"an Application of {some(unlisted)} is new or has an error, and may manage it"
    if kind in _DISPENSABLE:
        return ""
    if not _domain(kind):
        return "it is one of Kubernetes' own kinds, which health or a resource tree may need"
    if relatives := [each for each in managed if _domain(each) == _domain(kind)]:
        return f"it may be a child of {some(relatives)} in a resource tree"
    if _domain(kind) in _OFTEN_CHILDREN:
        return f"the kinds of {_domain(kind)} are often in a resource tree"
    return f"its changes may be what has {some(restless)} reconciled so often" if restless else ""


def _as_glob(server: str) -> str:
    """Return the pattern of a cluster's URL. Only a masked credential matches other text."""
    return "*".join(re.sub(r"[][?*{}\\]", r"\\\g<0>", each) for each in STAND_IN.split(server))


class ArgoValues:
    """Gathers proposals on top of the `settings` of argocd-cm. Each method returns a remedy.

    `local_address` is the URL at which pods reach their own cluster, or "" if that is unknown.
    """

    def __init__(self, settings: Mapping[str, str] | None, local_address: str = "") -> None:
        self._settings = settings
        self._local_address = local_address
        self._changed: dict[str, Any] = {}
        # What is lost by each proposal.
        self.losses: list[str] = []

    def for_helm(self) -> dict[str, Any] | None:
        """Return the chart's values, or None if nothing is proposed."""
        texts = {
            key: each if isinstance(each, str) else yaml.safe_dump(each, sort_keys=False)
            for key, each in self._changed.items()
        }
        return {"configs": {"cm": texts}} if texts else None

    def _read(self, key: str, empty: Any) -> Any:
        """Return a key's document with any proposals so far, or None if it cannot be read."""
        if self._settings is None or key in self._changed:
            return self._changed.get(key)
        try:
            document = yaml.safe_load(self._settings.get(key, "")) or empty
        except (yaml.YAMLError, RecursionError):
            return None
        return document if isinstance(document, type(empty)) else None

    def exclude(self, kind: str, servers: Collection[str]) -> str:
        """Propose that Argo CD no longer watches the kind in these clusters."""
        if (entries := self._read(_EXCLUSIONS, [])) is None:
            return (
                f"Add it to {_EXCLUSIONS}. No values are printed, since its entries cannot be "
                "read, or hold a credential."
            )
        if LOCAL_SERVER in servers:
            # Argo CD's watches go by the address that they connect to, and its syncs by the URL.
            if not self._local_address:
                return (
                    f"Add it to {_EXCLUSIONS}. No values are printed, since they need the address "
                    "of the Service default/kubernetes, which cannot be read."
                )
            servers = [*servers, self._local_address]
        name, _, group = kind.partition(".")
        entry = {"apiGroups": [group], "kinds": [name], "clusters": sorted(map(_as_glob, servers))}
        if entry in entries:
            return "It is now excluded, so this finding will go within minutes."
        self._changed[_EXCLUSIONS] = [*entries, entry]
        self.losses.append(
            f"Argo CD can no longer show, sync or prune any {kind} in those clusters."
        )
        return "Exclude it there, with the values below."

    def ignore_updates(self, kind: str, name: str, cluster: str) -> str:
        """Propose that a change of the kind's status no longer has an Application reconciled."""
        plain, _, group = kind.partition(".")
        key = _IGNORED + "_".join(filter(None, (group, plain)))
        own, of_all = self._read(key, {}), self._read(f"{_IGNORED}all", {})
        find = f"Watch {kind} {name} in {cluster}, to see which field changes"
        by_hand = (
            f"{find}. If Git sets that field, stop what changes it. If not, you can add it "
            f"to {key}, which hides its changes in every {kind} until the next refresh."
        )
        guess = f"{find}. The values below guess that it is the status."
        if key in self._changed:
            return guess
        lists = all(
            each is not None and isinstance(each.get("jsonPointers", []), list)
            for each in (own, of_all)
        )
        if not lists or kind in _WITHOUT_STATUS:
            return by_hand
        pointers = own.get("jsonPointers") or []
        enabled = (self._settings or {}).get("resource.ignoreResourceUpdatesEnabled") != "false"
        if enabled and "/status" in (*pointers, *(of_all.get("jsonPointers") or ())):
            return f"{by_hand} Its status is ignored already."
        if not enabled:
            self.losses.append("Every other ignoreResourceUpdates rule comes into force too.")
        self._changed["resource.ignoreResourceUpdatesEnabled"] = "true"
        self._changed[key] = own | {"jsonPointers": list(dict.fromkeys([*pointers, "/status"]))}
        self.losses.append(
            f"A new status of a {kind} shows only at the next refresh, unless its health changes."
        )
        return guess
