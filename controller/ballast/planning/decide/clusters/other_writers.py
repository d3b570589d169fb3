"""When another tool keeps undoing data.shard: backing off, and what to tell its user."""

import re

from ballast.model.cluster_record import MAX_RESTORES, ClusterRecord
from ballast.model.findings import Findings, cluster_problem
from ballast.model.names import RETRY
from ballast.model.problems import Cause
from ballast.model.snapshot import Cluster
from ballast.model.words import timestamp
from ballast.planning.decide.clusters.facts import ClusterFacts

RESTORE_WINDOW_SECONDS = 600
BACK_OFF_SECONDS = 1800
# While no pod owns the cluster, a long wait would be an outage.
OWNERLESS_BACK_OFF_SECONDS = 15

# The first entry with a pattern that is found in the field manager's name applies.
REMEDIES = (
    (
        ("external-secrets", "externalsecret"),
        "Set spec.target.creationPolicy to Merge in the ExternalSecret, or the chart's value "
        "admission.enabled.",
    ),
    (
        ("sealed",),
        'Annotate the live Secret with sealedsecrets.bitnami.com/patch: "true".',
    ),
    (
        ("terraform", "hashicorp", "tofu"),
        "Add the shard to lifecycle.ignore_changes in the Terraform resource.",
    ),
    (
        ("crossplane",),
        "Remove shard from the Crossplane resource, and LateInitialize from its "
        "managementPolicies.",
    ),
    (
        ("^argocd-server",),
        "A client of Argo CD's API rewrites it. For Terraform's argocd_cluster, add shard to "
        "lifecycle.ignore_changes; for Crossplane, remove shard and LateInitialize; for "
        "`argocd cluster add --upsert`, use `argocd cluster set`.",
    ),
    (
        ("^argocd-(application-)?controller", "^kustomize-controller", "^helm", "^kubectl"),
        "Remove the shard key from the manifest in Git or Helm's values, and do not sync it "
        "with Replace or force.",
    ),
)


def remedy(manager: str) -> str:
    for marks, advice in REMEDIES:
        if any(re.search(mark, manager.lower()) for mark in marks):
            return advice
    return "Make that tool leave data.shard alone, or label the Secret ballast.dev/enabled=false."


def note_contest(
    facts: ClusterFacts, record: ClusterRecord, writer: str, now: float
) -> ClusterRecord:
    """For a cluster whose shard must be put back. After too many restores it backs off."""
    uids = ",".join(each.uid[:8] + each.retry for each in facts.cluster.secrets)
    uids += "+" * facts.admission
    if uids != record.restored_on:
        # A Secret that is new, made again, marked for a retry or now held starts afresh.
        return record.on_new_secrets(uids)
    recent = [at for at in record.restores if now < at + RESTORE_WINDOW_SECONDS]
    if now >= record.contested_until and len(recent) >= MAX_RESTORES:
        wait = OWNERLESS_BACK_OFF_SECONDS if facts.owner.shard is None else BACK_OFF_SECONDS
        return record.contested(now + wait, writer)
    return record


def explain_contest(cluster: Cluster, record: ClusterRecord) -> Findings:
    writer = record.other_writer
    who = f"the field manager {writer}" if writer else "an unknown writer"
    return cluster_problem(
        Cause.CONTESTED,
        cluster,
        f"{who} keeps undoing data.shard, so Ballast backs off until "
        f"{timestamp(record.contested_until)}. {remedy(writer)} To end the wait: "
        f"kubectl annotate --overwrite secret {cluster.ref.name} {RETRY}=$(date +%s)",
    )
