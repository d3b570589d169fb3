"""Deals with other tools that write a cluster's Secret, and undo data.shard when they do.

Ballast puts its value back, but each round of that moves the cluster twice. So after a few restores
in a short time it calls the cluster *contested*, and leaves it alone until its writer changes. It
also predicts such a fight from a Secret's metadata, and starts none that it is sure to lose.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from enum import Enum

from msgspec.structs import replace

from ballast.decide.inputs import ClusterFacts
from ballast.model.decision import Findings, cluster_problem
from ballast.model.messages import some
from ballast.model.names import FIELD_MANAGER, RETRY
from ballast.model.objects import ClusterSecret
from ballast.model.policy import PolicySpec
from ballast.model.problems import Cause, Problem
from ballast.model.report import Restriction
from ballast.model.snapshot import Cluster
from ballast.model.state import MAX_RESTORES, ClusterRecord

RESTORE_WINDOW_SECONDS = 600
# While no pod owns a contested cluster, Ballast tries again after this long.
OWNERLESS_BACK_OFF_SECONDS = 15

# The remedy of the first pattern that is found in a field manager's name applies.
_REMEDIES = {
    "external-secrets|externalsecret": (
        "Set the chart's value admission.enabled, or see docs/guides/secret-managers.md for "
        "creationPolicy."
    ),
    "sealed": 'Annotate the live Secret with sealedsecrets.bitnami.com/patch: "true".',
    "terraform|hashicorp|tofu": (
        "Add the shard to lifecycle.ignore_changes in the Terraform resource."
    ),
    "crossplane": (
        "Remove shard from the Crossplane resource, and LateInitialize from its managementPolicies."
    ),
    "^argocd-server": (
        "A client of Argo CD's API rewrites it. For Terraform's argocd_cluster, add shard to "
        "lifecycle.ignore_changes; for Crossplane, remove shard and LateInitialize; for "
        "`argocd cluster add --upsert`, use `argocd cluster set`."
    ),
    "^(argocd-(application-)?controller|kustomize-controller|helm|kubectl)": (
        "Remove the shard key from the manifest in Git or Helm's values, and do not sync it "
        "with Replace or force."
    ),
}


def remedy(manager: str) -> str:
    """Return how to make the tool with this field manager's name leave data.shard alone."""
    for pattern, advice in _REMEDIES.items():
        if re.search(pattern, manager.lower()):
            return advice
    return "Make that tool leave data.shard alone, or label the Secret ballast.dev/enabled=false."


def note_contest(
    facts: ClusterFacts, record: ClusterRecord, writer: str, now: float
) -> ClusterRecord:
    """Return the record of a cluster whose shard must be put back, with any back-off."""
    marks = (s.uid[:8] + s.retry + "^" * bool(s.made_from) for s in facts.cluster.secrets)
    mark = ",".join(marks) + "+" * facts.admission
    if mark != record.restored_on:
        # The count starts afresh if a Secret is made again, loses its owner or is marked for a
        # retry, or if the admission policy is installed. Any of these may have ended the fight.
        return replace(record, contested_until=0, restores=(), restored_on=mark)
    recent = [at for at in record.restores if now < at + RESTORE_WINDOW_SECONDS]
    if now >= record.contested_until and len(recent) >= MAX_RESTORES:
        until = now + OWNERLESS_BACK_OFF_SECONDS
        return replace(record, contested_until=until, restores=(), other_writer=writer)
    return record


def is_contested(facts: ClusterFacts, record: ClusterRecord, now: float) -> bool:
    """Return whether Ballast has given up on the cluster. If no pod owns it, that ends soon."""
    return record.contested_until > (now if facts.owner.shard is None else 0)


def is_undone_at_once(facts: ClusterFacts) -> bool:
    """Return whether a pod runs the cluster, and any shard would be gone again in a moment."""
    undoers = (_undoer(each, False, facts.admission) for each in facts.cluster.secrets)
    return facts.owner.shard is not None and Undoer.EXTERNAL_SECRETS in undoers


def explain_contest(cluster: Cluster, record: ClusterRecord) -> Findings:
    """Return the problem of a contested cluster."""
    writer = record.other_writer
    who = f"the field manager {writer}" if writer else "an unknown writer"
    return cluster_problem(
        Cause.CONTESTED,
        cluster,
        f"{who} keeps undoing data.shard, so Ballast no longer writes it. {remedy(writer)} Then "
        f"run: kubectl annotate --overwrite secret {cluster.ref.name} {RETRY}=$(date +%s)",
    )


class Undoer(Enum):
    """A kind of tool that undoes data.shard.

    Each value is a message, in which {} stands for the Secrets, and a manager's name for `remedy`.
    """

    EXTERNAL_SECRETS = "External Secrets owns {}, and removes data.shard at once", "externalsecret"
    SEALED_SECRETS = "Sealed Secrets owns {}, and removes data.shard at the next unseal", "sealed"
    MANIFEST = "a manifest sets data.shard of {}, so each apply undoes a move", "kubectl"
    # These three may have been told to keep the key, which does not show on the Secret.
    ORPHANING = (
        "External Secrets writes {}, and with creationPolicy Orphan removes data.shard",
        "externalsecret",
    )
    TERRAFORM = "Terraform writes {}, and removes data.shard unless it ignores it", "terraform"
    CONTROLLER = "another controller owns {}, and may remove data.shard", ""

    @property
    def certain(self) -> bool:
        """Whether the Secret alone shows that this tool will undo a write."""
        return self in (Undoer.EXTERNAL_SECRETS, Undoer.SEALED_SECRETS, Undoer.MANIFEST)


Undone = tuple[Undoer, ClusterSecret]
_BY_KIND = {"ExternalSecret": Undoer.EXTERNAL_SECRETS, "SealedSecret": Undoer.SEALED_SECRETS}
_BY_MANAGER = {"external-?secret": Undoer.ORPHANING, "terraform|hashicorp|tofu": Undoer.TERRAFORM}


def _undoer(secret: ClusterSecret, adopting: bool, held: bool) -> Undoer | None:
    """Return the tool that will or may undo a write to this Secret."""
    if secret.shard_declared and adopting:
        return Undoer.MANIFEST
    if held:
        return None
    if secret.made_from and secret.made_from.kind in _BY_KIND:
        return _BY_KIND[secret.made_from.kind]
    if FIELD_MANAGER in secret.shard_managers:
        # Ballast's value has lasted so far, so a mere suspicion is not worth telling.
        return None
    writer = secret.other_writer.lower()
    known = (undoer for mark, undoer in _BY_MANAGER.items() if re.search(mark, writer))
    return next(known, Undoer.CONTROLLER if secret.made_from else None)


def predict_undoing(
    cluster: Cluster, restriction: Restriction | None, spec: PolicySpec, held: bool
) -> tuple[Undone, ...]:
    """Return the cluster's Secrets whose shard another tool will or may undo, each with that tool.

    `held` says that the admission policy puts back any shard that an update drops.
    """
    untouched = restriction and (restriction.unwritable or restriction.hand_set)
    if untouched and restriction is not Restriction.WILL_BE_UNDONE:
        return ()
    found = ((_undoer(each, spec.adopt_existing, held), each) for each in cluster.secrets)
    return tuple((undoer, secret) for undoer, secret in found if undoer)


def by_undoer(undone: Iterable[Undone]) -> dict[Undoer, list[ClusterSecret]]:
    secrets = defaultdict(list)
    for undoer, secret in undone:
        secrets[undoer].append(secret)
    return secrets


def explain_undoing(undone: Iterable[Undone], writing: bool) -> Iterator[Findings]:
    """Yield one problem for each kind of tool.

    While Ballast is `writing`, most are only advice, since a real fight then shows as Contested.
    It starts none with External Secrets.
    """
    for undoer, secrets in by_undoer(undone).items():
        effect, tool = undoer.value
        message = f"{effect.format(some([each.name for each in secrets]))}. {remedy(tool)}"
        advice = not undoer.certain or (writing and undoer is not Undoer.EXTERNAL_SECRETS)
        yield Findings((Problem(Cause.WILL_BE_UNDONE, secrets[0].ref, message, advice),))
