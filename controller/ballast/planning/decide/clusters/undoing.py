"""Foresees, from a Secret's metadata, that its writer will undo data.shard."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from enum import Enum

from ballast.model.findings import Findings
from ballast.model.names import FIELD_MANAGER
from ballast.model.objects import ClusterSecret
from ballast.model.policy import PolicySpec
from ballast.model.problems import Cause, Problem
from ballast.model.report import Restriction
from ballast.model.snapshot import Cluster
from ballast.model.words import some
from ballast.planning.decide.clusters.other_writers import remedy


class Undoer(Enum):
    """What it does to the Secrets in braces, and a name that its remedy is found by."""

    EXTERNAL_SECRETS = "External Secrets owns {}, and removes data.shard at once", "externalsecret"
    SEALED_SECRETS = "Sealed Secrets owns {}, and removes data.shard at the next unseal", "sealed"
    MANIFEST = "a manifest sets data.shard of {}, so each apply undoes a move", "kubectl"
    # Whether these are told to keep the key does not show on the Secret.
    ORPHANING = (
        "External Secrets writes {}, and with creationPolicy Orphan removes data.shard",
        "externalsecret",
    )
    TERRAFORM = "Terraform writes {}, and removes data.shard unless it ignores it", "terraform"
    CONTROLLER = "another controller owns {}, and may remove data.shard", ""

    @property
    def certain(self) -> bool:
        return self in (Undoer.EXTERNAL_SECRETS, Undoer.SEALED_SECRETS, Undoer.MANIFEST)


Undone = tuple[Undoer, ClusterSecret]
_BY_KIND = {"ExternalSecret": Undoer.EXTERNAL_SECRETS, "SealedSecret": Undoer.SEALED_SECRETS}
_BY_MANAGER = {"external-?secret": Undoer.ORPHANING, "terraform|hashicorp|tofu": Undoer.TERRAFORM}


def _undoer(secret: ClusterSecret, adopting: bool, held: bool) -> Undoer | None:
    if secret.shard_declared and adopting:
        return Undoer.MANIFEST
    if held:
        return None
    if secret.made_from and secret.made_from.kind in _BY_KIND:
        return _BY_KIND[secret.made_from.kind]
    if FIELD_MANAGER in secret.shard_managers:
        # A mere suspicion ends once Ballast's value is there.
        return None
    writer = secret.other_writer.lower()
    known = (undoer for mark, undoer in _BY_MANAGER.items() if re.search(mark, writer))
    return next(known, Undoer.CONTROLLER if secret.made_from else None)


def foresee(
    cluster: Cluster, restriction: Restriction | None, spec: PolicySpec, held: bool
) -> tuple[Undone, ...]:
    """`held`: admission keeps a shard that an update drops."""
    if restriction and (restriction.unwritable or restriction.hand_set):
        return ()
    found = ((_undoer(each, spec.adopt_existing, held), each) for each in cluster.secrets)
    return tuple((undoer, secret) for undoer, secret in found if undoer)


def by_undoer(undone: Iterable[Undone]) -> dict[Undoer, list[ClusterSecret]]:
    secrets = defaultdict(list)
    for undoer, secret in undone:
        secrets[undoer].append(secret)
    return secrets


def explain_undoing(undone: Iterable[Undone], writing: bool) -> Iterator[Findings]:
    """While Ballast writes, it is advice: a real fight then shows as Contested."""
    for undoer, secrets in by_undoer(undone).items():
        effect, tool = undoer.value
        message = f"{effect.format(some([each.name for each in secrets]))}. {remedy(tool)}"
        problem = Problem(
            Cause.WILL_BE_UNDONE, secrets[0].ref, message, writing or not undoer.certain
        )
        yield Findings((problem,))
