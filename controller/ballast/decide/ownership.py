"""Works out who set a cluster's shard, and so whether Ballast may choose it and what it must write.

Argo CD obeys `data.shard` in a cluster's Secret, whoever wrote it. People and other tools write
that key too, and Ballast must neither overrule a person nor leave a cluster without an owner. So
each value is either *ours* or *foreign* (`is_ours`). A valid foreign value is somebody's choice,
and counts as a pin. Ballast's own values it keeps valid, restores and moves. Several Secrets can
name one server, and Argo CD may go by any of them, so all of them are made to agree.

`resolve_ownership` takes the first of these cases that applies:

| The cluster's Secrets            | Ballast                                       | Writes  |
|----------------------------------|-----------------------------------------------|---------|
| do not exist, or are immutable   | leaves it alone, and counts its load          |         |
| opt out, with no value of ours   | leaves it alone, and counts its load          |         |
| opt out, with a value of ours    | removes that, once Argo CD will find an owner | RELEASE |
| have a foreign value             | keeps it as a pin or, if asked to, adopts it  | ALIGN   |
| have a valid value of ours       | may move it                                   | ALIGN   |
| would lose any value at once     | leaves it alone, and counts its load          |         |
| have lost our value              | puts it back, unless that has become a fight  | RESTORE |
| are new, and no pod has started  | chooses its first shard                       | PLACE   |
| give it no valid owner           | gives it one, ahead of the budget             | REPAIR  |
| have no value                    | writes down where it runs, and may move it    | RECORD  |

ALIGN is written only where a server's Secrets differ. There are three exceptions to the table.
Under a ceiling, a cluster that opts out keeps our value. An adopted value that only undoes our last
move is restored. And a new cluster is placed again if admission gave it a shard that its settings
rule out.

After that, `restrict` applies what can keep in place even a cluster that Ballast may write: a pin
or a hold.
"""

from collections.abc import Collection, Iterable

from msgspec import Struct
from msgspec.structs import replace

from ballast.decide import other_writers
from ballast.decide.argocd import Certainty, Owner, Owners, written_shard
from ballast.decide.inputs import ClusterFacts, FleetFacts
from ballast.model.decision import NOTHING, Findings, cluster_problem, merged, problem, wake_at
from ballast.model.messages import counted, quoted, some
from ballast.model.names import FALSE_PIN, FIELD_MANAGER, LOCAL_SERVER, PREFIX
from ballast.model.objects import ClusterSecret, Ref
from ballast.model.policy import Mode, PolicySpec
from ballast.model.problems import Cause
from ballast.model.report import Restriction
from ballast.model.settings import Settings
from ballast.model.snapshot import Cluster
from ballast.model.state import Change, ClusterRecord, Health

# By this time after a Secret is made, a pod is taken to have started on its Applications.
ARRIVAL_SECONDS = 60
_NO_OWNER_REMEDIES = {
    Restriction.NO_SECRET: "Give it a cluster Secret.",
    Restriction.IMMUTABLE: "Recreate its Secret without immutable: true.",
    Restriction.UNMANAGED: "Set a valid data.shard, or label it ballast.dev/enabled=true.",
}


class Ownership(Struct, frozen=True):
    """What follows for one cluster from who set its shard, and its record after that."""

    record: ClusterRecord
    # The shard that planning starts from, or None if the cluster must be given one.
    baseline: int | None
    # Why Ballast may not choose the cluster's shard, if it may not.
    restriction: Restriction | None
    # What must be written even if the plan leaves the cluster on its baseline.
    required_write: Change | None
    findings: Findings
    # The baseline is a guess at where Argo CD puts it.
    guessed: bool = False

    def restricted(self, restriction: Restriction, first: Findings) -> "Ownership":
        """Return this with the findings `first`, and the restriction unless it has one."""
        restriction = self.restriction or restriction
        return replace(self, restriction=restriction, findings=first + self.findings)


def is_ours(secret: ClusterSecret, record: ClusterRecord, adopting: bool = False) -> bool:
    """Return whether Ballast wrote the Secret's shard.

    There are two kinds of evidence, since either can be lost. The stored record survives a restore
    of the Secret from a backup, which drops its field managers. The field manager survives the loss
    of the state. A value that another tool's manifest declares is never ours, unless the policy is
    `adopting` such values or the manifest's was invalid.
    """
    if secret.shard is None or (
        secret.shard_declared and not (adopting or record.overrules_manifest)
    ):
        return False
    intent = record.intent
    return (
        secret.shard == record.shard
        # When a manifest's stringData changes the value, the old field manager stays on it.
        or (FIELD_MANAGER in secret.shard_managers and not secret.shard_declared)
        or (intent is not None and intent.change is not Change.ALIGN and secret.shard == intent.to)
    )


def has_our_shard(cluster: Cluster, record: ClusterRecord) -> bool:
    """Return whether Ballast has given the cluster a shard, by the record or by a Secret."""
    return record.shard is not None or any(is_ours(secret, record) for secret in cluster.secrets)


def is_enabled(settings: Settings, spec: PolicySpec) -> bool:
    """Return whether Ballast is to manage a cluster with these settings."""
    return not spec.discovery.opt_in if settings.enabled is None else settings.enabled


def resolve_ownership(
    facts: ClusterFacts,
    record: ClusterRecord,
    settings: Settings,
    fleet: FleetFacts,
    now: float,
    defaults: Owners | None,
) -> Ownership:
    """Return the cluster's baseline, restriction and required write, by the table above.

    `defaults` tells which owner Argo CD would choose if the Secrets named none. It is None while
    the pods disagree.
    """
    secrets, spec = facts.cluster.secrets, fleet.spec
    if spec.mode is Mode.OBSERVE and all(secret.shard_text is None for secret in secrets):
        # `ballast release` has removed the values, and they must not be restored later.
        record = record.disowned()
    ours, foreign = _written_shards(facts.cluster, record, fleet)
    usable = {shard for shard in ours if 0 <= shard < fleet.count}
    enabled = is_enabled(settings, spec)

    if not secrets:
        owned = _leave_alone(facts, record, Restriction.NO_SECRET)
    elif any(secret.immutable for secret in secrets):
        owned = _leave_alone(facts, record, Restriction.IMMUTABLE)
    elif not enabled and (foreign or not (ours or (fleet.ceiling and record.shard is not None))):
        owned = _leave_alone(facts, record.disowned(), Restriction.UNMANAGED)
    elif not enabled and usable:
        afterwards = defaults.by_default(facts.cluster) if defaults else None
        owned = _opt_out(facts, record, usable, afterwards, fleet, now)
    elif foreign and (not spec.adopt_existing or min(foreign) >= fleet.count):
        owned = _keep_hand_set(facts, record.disowned(), foreign, settings.pin, fleet.count, now)
    elif foreign:
        owned = _adopt(facts, record, min(foreign), fleet.count, now)
    elif usable and _is_misplaced(settings, usable) and _is_arriving(facts, record, fleet, now):
        owned = Ownership(record, None, None, Change.PLACE, NOTHING)
    elif usable:
        owned = _keep_ours(facts, record, usable, now)
    elif other_writers.is_undone_at_once(facts):
        owned = _leave_alone(facts, record.disowned(), Restriction.WILL_BE_UNDONE)
    else:
        owned = _without_valid_value(facts, record, fleet, now)
        if any(secret.shard_declared for secret in secrets):
            owned = replace(owned, record=replace(owned.record, overrules_manifest=True))
    if record.arriving and (owned.required_write is not Change.PLACE or not spec.writes):
        # The cluster already runs somewhere, so it is no longer placed as a new one.
        return replace(owned, record=replace(owned.record, arriving=False))
    return owned


def _is_arriving(facts: ClusterFacts, record: ClusterRecord, fleet: FleetFacts, now: float) -> bool:
    """Return whether the cluster is new, and no pod has started on it.

    A cluster that has no stored record starts as `arriving`, except at Ballast's very first start.
    Argo CD takes up a new Application at once, and an older one only when it is next due. To take
    the cluster from a pod that has started would fail those Applications, and any running sync.
    """
    tally, shard = facts.cluster.tally, facts.owner.shard
    fresh = tally.witnesses and not tally.reconciled_at
    seen_at = max(tally.reconciled_at, now - ARRIVAL_SECONDS) if tally.apps else 0
    since = any(0 < each.created_at < seen_at for each in facts.cluster.secrets)
    has_pod = facts.owner.guessed if shard is None else fleet.shards[shard].usable
    return record.arriving and not (has_pod and (fresh or since or tally.busy))


def _is_misplaced(settings: Settings, values: set[int]) -> bool:
    """Return whether a cluster's settings rule out the shards that its Secrets name.

    The admission policy, which gives a Secret a shard as it is created, knows nothing of pins and
    allowed shards.
    """
    wanted = settings.allowed_shards if settings.pin is None else (settings.pin,)
    return bool(wanted and values.isdisjoint(wanted))


def _written_shards(
    cluster: Cluster, record: ClusterRecord, fleet: FleetFacts
) -> tuple[set[int], set[int]]:
    """Return the shards that Ballast wrote on the cluster's Secrets, and the valid foreign ones."""
    ours, foreign = set(), set()
    for secret in cluster.secrets:
        if secret.shard is not None and is_ours(secret, record, fleet.spec.adopt_existing):
            ours.add(secret.shard)
        elif secret.shard is not None and 0 <= secret.shard < fleet.desired:
            foreign.add(secret.shard)
    intent = record.intent
    if intent and intent.change is Change.MOVE and intent.to in ours:
        # The old value that a half-written move has yet to overwrite is no new pin.
        foreign -= {intent.source}
    return ours, foreign


def _explain_fallback(facts: ClusterFacts) -> Findings:
    """Return a problem if a Secret names a missing shard, which Argo CD takes for shard 0."""
    named = written_shard(facts.cluster)
    if not named or facts.owner != Owner(0, Certainty.CERTAIN):
        return NOTHING
    message = (
        f"there is no shard {named}, so Argo CD runs {facts.cluster.name} on shard 0. Set a valid "
        "data.shard."
    )
    return cluster_problem(Cause.NO_SUCH_SHARD, facts.cluster, message)


def _leave_alone(
    facts: ClusterFacts, record: ClusterRecord, why: Restriction, findings: Findings = NOTHING
) -> Ownership:
    """Leave the cluster where Argo CD runs it, write nothing, and tell if that is nowhere."""
    if facts.owner.shard is None and not facts.owner.guessed:
        remedy = _NO_OWNER_REMEDIES.get(why, "Set a valid data.shard.")
        message = f"no pod owns {facts.cluster.name}, and Ballast may not give it one. {remedy}"
        findings += cluster_problem(Cause.NO_OWNER, facts.cluster, message)
    findings += _explain_fallback(facts)
    return Ownership(record, facts.owner.shard, why, None, findings, facts.owner.guessed)


def _keep_on(
    facts: ClusterFacts, record: ClusterRecord, shard: int, change: Change, now: float
) -> Ownership:
    """Make every Secret of the cluster say `shard`, unless another tool fights that."""
    cluster = facts.cluster
    differing = [secret for secret in cluster.secrets if secret.shard != shard]
    if not differing:
        if record.contested_until:
            record = replace(record, contested_until=0, restores=())
        return Ownership(record, shard, None, None, NOTHING)
    record = other_writers.note_contest(facts, record, differing[0].other_writer, now)
    if not other_writers.is_contested(facts, record, now):
        return Ownership(record, shard, None, change, NOTHING)
    findings = other_writers.explain_contest(cluster, record)
    if facts.owner.shard is None:
        findings += wake_at(record.contested_until)
    return _leave_alone(facts, record, Restriction.CONTESTED, findings)


def _keep_hand_set(
    facts: ClusterFacts,
    record: ClusterRecord,
    values: set[int],
    pin: int | None,
    count: int,
    now: float,
) -> Ownership:
    """Treat the foreign `values` as a pin, or report them if they conflict."""
    cluster, findings = facts.cluster, NOTHING
    if len(values) > 1:
        listed = some([f"{s.name} has {s.shard}" for s in cluster.secrets if s.shard in values])
        message = f"the Secrets of its server have conflicting pins ({listed}). Make them agree."
        findings = cluster_problem(Cause.CONFLICTING_PINS, cluster, message)
        return _leave_alone(facts, record, Restriction.CONFLICT, findings)
    (shard,) = values
    if pin not in (None, shard) and facts.home is None:
        message = f"its hand-set data.shard {shard} wins over ballast.dev/pin. Remove one of them."
        findings = cluster_problem(Cause.CONFLICTING_PINS, cluster, message)
    if shard >= count:
        # The shard's pod is still being rolled out, so the value will be valid in a moment.
        return Ownership(record, None, Restriction.HAND_SET, None, findings)
    settled = _keep_on(facts, record, shard, Change.ALIGN, now)
    return settled.restricted(Restriction.HAND_SET, findings)


def _adopt(
    facts: ClusterFacts, record: ClusterRecord, value: int, count: int, now: float
) -> Ownership:
    """Take a foreign value as the starting point of a cluster that Ballast may move."""
    written, handover = record.shard, record.handover
    if written is not None and written < count and handover and value == handover.source:
        # Another tool has put back the value from before Ballast's move.
        return _keep_on(facts, record, written, Change.RESTORE, now)
    return _keep_on(facts, record.disowned(), value, Change.ALIGN, now)


def _keep_ours(
    facts: ClusterFacts, record: ClusterRecord, values: set[int], now: float
) -> Ownership:
    """Keep the cluster on the shard that Ballast wrote, which is one of `values`."""
    intent = record.intent
    if intent and intent.value in values and intent.change is not Change.ALIGN:
        # Only some of the cluster's Secrets were written, so that write is finished first.
        return Ownership(record, intent.to, None, intent.change, NOTHING)
    shard = record.shard if record.shard is not None and record.shard in values else min(values)
    return _keep_on(facts, replace(record, shard=shard), shard, Change.ALIGN, now)


def _without_valid_value(
    facts: ClusterFacts, record: ClusterRecord, fleet: FleetFacts, now: float
) -> Ownership:
    """Restore, place, repair or record a managed cluster whose Secrets name no usable shard."""
    cluster, owner = facts.cluster, facts.owner
    if record.shard is not None and record.shard < fleet.count:
        if fleet.shards[record.shard].health is not Health.CRITICAL:
            return _keep_on(facts, record, record.shard, Change.RESTORE, now)
        record = record.disowned()
    if _is_arriving(facts, record, fleet, now):
        return Ownership(record, None, None, Change.PLACE, NOTHING)
    orphaned = owner.shard is None and not owner.guessed
    if orphaned or any(secret.shard is not None for secret in cluster.secrets):
        message = f"no pod owns {cluster.name}, and Ballast gives it one only in Apply mode."
        lost = cluster_problem(Cause.NO_OWNER, cluster, message) if orphaned else NOTHING
        findings = NOTHING if fleet.spec.writes else lost + _explain_fallback(facts)
        return Ownership(record, None, None, Change.REPAIR, findings)
    return Ownership(record, owner.shard, None, Change.RECORD, NOTHING, owner.guessed)


def _why_not_released(afterwards: Owner | None, fleet: FleetFacts) -> str:
    """Return why removing Ballast's value would be unsafe, or "" if it is safe.

    `afterwards` is the owner that Argo CD would then choose. The text ends a sentence that begins
    with "Argo CD".
    """
    if fleet.ceiling:
        return (
            "may put it on a pod that does not exist, because of the ceiling. Set its data.shard "
            "by hand, or remove spec.scaling.ceiling"
        )
    certain = afterwards is not None and not afterwards.guessed
    if afterwards is None or afterwards.shard is None or not (certain or fleet.whole):
        return (
            "would not give it exactly one owner. Let the rollout finish, and make the replica "
            "count and the variable agree"
        )
    for number in [afterwards.shard] if certain else range(fleet.count):
        shard, would = fleet.shards[number], "would" if certain else "may"
        if shard.draining or shard.health is Health.CRITICAL:
            why = "is drained" if shard.draining else "is critical"
            return (
                f"{would} put it on shard {number}, which {why}. Wait for that to end, opt it "
                "in again, or set its data.shard by hand"
            )
    return ""


def _opt_out(
    facts: ClusterFacts,
    record: ClusterRecord,
    usable: set[int],
    afterwards: Owner | None,
    fleet: FleetFacts,
    now: float,
) -> Ownership:
    """Release the cluster. Until that is safe, Ballast's value stays and is kept valid."""
    cause, restriction = _why_not_released(afterwards, fleet), Restriction.UNMANAGED
    if facts.home is not None:
        cause = "could put it on another shard than its home. First undo the split"
    if afterwards and not cause:
        shard, guessed = afterwards.shard, afterwards.guessed
        return Ownership(record, shard, restriction, Change.RELEASE, NOTHING, guessed)
    message = f"it has opted out, but keeps its shard while Argo CD {cause}."
    withheld = cluster_problem(Cause.RELEASE_WITHHELD, facts.cluster, message)
    return _keep_ours(facts, record, usable, now).restricted(restriction, withheld)


def restrict(owned: Ownership, settings: Settings, fleet: FleetFacts, now: float) -> Ownership:
    """Add a pin or else a hold, unless the cluster already has a restriction."""
    if owned.restriction:
        return owned
    if settings.pin is not None and settings.pin < fleet.count:
        return owned.restricted(Restriction.PINNED, NOTHING)
    if owned.baseline is None:
        return owned
    if settings.hold_until and now < settings.hold_until:
        return owned.restricted(Restriction.HELD, wake_at(settings.hold_until))
    return owned


def _local_advice(owner: Owner) -> str:
    shard = "its present shard" if owner.guessed else f'shard: "{owner.shard or 0}"'
    return (
        "the local cluster has no Secret, so it cannot be moved. To make it movable, create a "
        f"cluster Secret for {LOCAL_SERVER} with {shard}, which keeps it where it is. `ballast "
        "doctor` prints the command. First check that no ApplicationSet's cluster selector would "
        "start to match it."
    )


def explain_immovable(
    policy: Ref, restricted: Iterable[tuple[Cluster, Restriction, Owner]]
) -> Findings:
    """Return advice on the clusters that Ballast cannot move, and on how to change that."""
    pins, findings = [], []
    for cluster, restriction, owner in restricted:
        if restriction is Restriction.HAND_SET:
            pins.append(cluster.name)
        elif restriction is Restriction.NO_SECRET:
            message = _local_advice(owner)
            findings.append(cluster_problem(Cause.LOCAL_CLUSTER, cluster, message, advice=True))
        elif restriction is Restriction.IMMUTABLE:
            message = "it is immutable, so it cannot be moved. Recreate it without immutable: true."
            findings.append(cluster_problem(Cause.IMMUTABLE_SECRET, cluster, message, advice=True))
    if pins:
        message = (
            f"Ballast keeps {counted(len(pins), 'hand-set pin')} ({some(pins)}). To have them "
            "moved, set the policy's spec.adoptExisting to true, or remove their data.shard "
            "with `kubectl patch --field-manager=ballast`."
        )
        findings.insert(0, problem(Cause.HAND_SET_PINS, policy, message, advice=True))
    return merged(findings)


def explain_false_pins(cluster: Cluster) -> Findings:
    """Return a problem for each value or mark that looks like a pin, and that Argo CD ignores."""
    findings, remedy = NOTHING, f"To pin it, set the annotation {PREFIX}pin."
    for secret in cluster.secrets:
        if secret.shard is None and secret.shard_text:
            message = (
                f"data.shard is {quoted(secret.shard_text, 32)}, which pins nothing: Argo CD takes "
                f"only a bare number, without even a line break. {remedy}"
            )
            findings += cluster_problem(Cause.FALSE_PIN, cluster, message)
        if secret.false_pin:
            message = (
                f"{FALSE_PIN} pins nothing, since Argo CD does not read it. Remove it. {remedy}"
            )
            findings += cluster_problem(Cause.FALSE_PIN, cluster, message)
    return findings


def explain_guesses(policy: Ref, guessed: Collection[str]) -> Findings:
    """Return advice on the named clusters, whose present shard is only a guess."""
    if not guessed:
        return NOTHING
    message = (
        f"where {some(guessed)} {'runs' if len(guessed) == 1 else 'run'} is unknown: without "
        "data.shard that depends on what Ballast cannot see, and no pod's metrics have told it. "
        "Any shard that is shown is a guess, and writing one counts as a move."
    )
    return problem(Cause.OWNER_UNKNOWN, policy, message, advice=True)
