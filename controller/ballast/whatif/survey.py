"""The operator's assessment of a snapshot, for commands that must answer where it would halt."""

from msgspec import Struct
from msgspec.structs import replace

from ballast.decide.assessment import Assessment, assess, find_halt
from ballast.decide.clusters import Cache
from ballast.decide.inputs import Halt, inputs_of
from ballast.decide.topology import assumed_topology, read_topology
from ballast.model.messages import BadInput, some
from ballast.model.names import SKIP_RECONCILE
from ballast.model.objects import Policy, Ref
from ballast.model.policy import Mode, PolicySpec
from ballast.model.problems import Cause, Problem
from ballast.model.snapshot import Snapshot


class Survey(Struct, frozen=True):
    """An assessment, with what would halt the operator and what a user should be warned of."""

    assessment: Assessment
    # Why the operator would write nothing. With none, the assessment is exactly the operator's.
    halt: Problem | None
    # The problems that bear on a plan. Those of handovers and stalls do not, and any file that is
    # a few minutes old would have them.
    problems: tuple[Problem, ...]


def as_if_installed(snapshot: Snapshot) -> Snapshot:
    """Return the snapshot with its policy or, before an install, with one that only observes."""
    stand_in = Policy(Ref("Namespace", snapshot.namespace), 0, 0, PolicySpec(mode=Mode.OBSERVE))
    return replace(snapshot, policy=snapshot.policy or stand_in)


def survey(snapshot: Snapshot, now: float, assumed_shards: int | None = None) -> Survey:
    """Assess the snapshot as the operator does, but go on past anything that would halt it.

    Without a ShardPolicy the defaults hold. `assumed_shards` counts only where the shard count
    cannot be discovered. If it is needed and missing, this raises BadInput.
    """
    inputs, halt = inputs_of(snapshot, now), find_halt(snapshot)
    problems = [*snapshot.problems, *filter(None, [snapshot.halt])]
    try:
        if halt and halt.reason is Cause.AMBIGUOUS_WORKLOAD:
            raise Halt(halt.reason, halt.about, halt.message)
        topology = read_topology(inputs)
    except Halt as no_count:
        halt = halt or no_count.problem
        if snapshot.controller:
            problems.insert(0, no_count.problem)
        count = _count_to_assume(snapshot, no_count.problem, assumed_shards)
        inputs = inputs_of(replace(snapshot, controller=None), now)
        topology = assumed_topology(inputs, count)

    found = assess(inputs, topology, Cache())
    for stage in (topology, found.shards, found.clusters, found.shared, found.loads, found.kills):
        problems += stage.findings.problems
    if skipped := [each.name for each in snapshot.unlisted if each.server and each.secrets]:
        message = f"Argo CD skips {some(skipped)}, by the annotation {SKIP_RECONCILE}."
        problems.append(Problem(Cause.SKIPPED, inputs.policy, message, advice=True))
    return Survey(found, halt, tuple(dict.fromkeys(problems)))


def _count_to_assume(snapshot: Snapshot, cause: Problem, given: int | None) -> int:
    """Return the shard count to plan with where `cause` keeps the real one from being used."""
    if cause.reason is Cause.SHARDING_NOT_IN_EFFECT:
        return 1
    if given is not None:
        return given
    if snapshot.controller:
        raise BadInput(f"{cause} To plan all the same, give --shards.")
    raise BadInput(
        "the shard count is unknown: no running application controller was found in "
        f"namespace {snapshot.namespace}. Name Argo CD's with -n, or give --shards."
    )
