"""The first half of a decision: what is so, and where each cluster should be.

The assessment is made in stages. Each stage is a function from the frozen results of earlier
stages to its own, so mypy refuses a wrong order. Beside its result a stage returns `Findings`:
the problems that it saw, and the time at which its answer could change.
"""

from msgspec import Struct

from ballast.decide.clusters import Cache, Clusters, assess_clusters
from ballast.decide.handover import Handovers, follow_handovers
from ballast.decide.health import Shards, assess_shards
from ballast.decide.inputs import Inputs
from ballast.decide.kills import Kills, judge_kills
from ballast.decide.lasting import Lasting, judge_lasting
from ballast.decide.load import Loads, weigh_clusters
from ballast.decide.memory import Memory, size_memory
from ballast.decide.review import Review, propose, review_plan
from ballast.decide.sharing import SharedClusters, find_shared
from ballast.decide.suspects import quarantine
from ballast.decide.targets import Targets, explain_targets, pose_question
from ballast.decide.topology import Topology
from ballast.decide.watchdog import Claims, Stalls, check_claims, find_stalls
from ballast.model.decision import Findings, merged
from ballast.model.objects import Ref
from ballast.model.problems import Cause, Problem
from ballast.model.snapshot import Snapshot

# The state and the report must each fit in one ConfigMap.
MAX_CLUSTERS = 10_000


class Assessment(Struct, frozen=True):
    """The result of every stage, in the order in which they run."""

    inputs: Inputs
    # How many shards does every pod know, and is a rollout under way?
    topology: Topology
    # How healthy is each shard, what does it weigh, and is it being drained?
    shards: Shards
    # Who set each cluster's shard, may Ballast move it, and did its last write land?
    clusters: Clusters
    # Which clusters have their Applications shared among several shards?
    shared: SharedClusters
    # What does each cluster cost, in load and in memory?
    loads: Loads
    memory: Memory
    # Why was a pod killed for memory, and what may move for that?
    kills: Kills
    # Has each new owner started work? Is each cluster reconciled, and by exactly one pod?
    handovers: Handovers
    stalls: Stalls
    claims: Claims
    # Where should each cluster be?
    targets: Targets
    # Has the gain of a plan that only balances lasted for long enough?
    lasting: Lasting
    # Which plan is in force, is it approved, and is a window open?
    review: Review
    # Those of all the stages, after the problems that came with the snapshot.
    findings: Findings


def find_halt(snapshot: Snapshot) -> Problem | None:
    """Return what keeps the operator from writing anything, if the snapshot alone shows that."""
    namespace = Ref("Namespace", snapshot.namespace)
    if snapshot.halt:
        return snapshot.halt
    if snapshot.policy is None:
        message = (
            "it has no ShardPolicy, so nothing is assigned. Create one; its spec may be empty."
        )
        return Problem(Cause.NO_POLICY, namespace, message)
    if len(snapshot.clusters) > MAX_CLUSTERS:
        message = f"it has more than {MAX_CLUSTERS:,} clusters, Ballast's limit. Divide the fleet."
        return Problem(Cause.TOO_MANY_CLUSTERS, namespace, message)
    return None


def assess(inputs: Inputs, topology: Topology, cache: Cache) -> Assessment:
    """Run every stage of the assessment, for the shards that `topology` says there are."""
    shards = assess_shards(inputs, topology)
    clusters = quarantine(inputs, shards, assess_clusters(inputs, topology, shards, cache))
    shared = find_shared(inputs, shards, clusters)
    loads = weigh_clusters(inputs, clusters)
    memory = size_memory(inputs, shards, clusters, shared)
    kills = judge_kills(inputs, shards, clusters, memory)
    clusters, memory = kills.clusters, kills.memory
    handovers = follow_handovers(inputs, clusters)
    stalls = find_stalls(inputs, shards, clusters)
    claims = check_claims(inputs, shards, clusters)
    question = pose_question(inputs, shards, kills, shared, loads, memory)
    proposal = propose(inputs, clusters, question)
    targets = proposal.targets
    lasting = judge_lasting(inputs, targets, has_figures=loads.measured and not memory.measuring)
    review = review_plan(inputs, proposal, lasting)

    stages = (topology, shards, clusters, shared, loads, memory, kills, handovers, stalls, claims)
    findings = merged(
        [
            Findings(inputs.snapshot.problems),
            *(stage.findings for stage in stages),
            *explain_targets(shards, clusters, shared, targets),
            lasting.findings,
            review.findings,
        ]
    )
    return Assessment(inputs, *stages, targets, lasting, review, findings)
