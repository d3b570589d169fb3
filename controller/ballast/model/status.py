"""The ShardPolicy's status. The CRD and its reference page are rendered from these types.

`Admission` is what the admission policy reads, to give a new Secret its shard inside the API
server. Its expressions cannot decode base64, so whatever they compare with a Secret's data is
encoded here.
"""

from typing import Annotated

from ballast.model.memory import MemoryForecast, ShardMemory
from ballast.model.policy import Record, doc


class Offer(Record, frozen=True):
    """One shard, as the admission policy sees it."""

    shard: Annotated[int, doc("The shard's number.")]
    value: Annotated[str, doc("That number in base64.")]
    usable: Annotated[bool, doc("It runs, and is not being emptied.")]
    has_room: Annotated[bool, doc("It takes new clusters.")]
    servers: Annotated[tuple[str, ...], doc("In base64: those that it has, or had last.")]


class Switch(Record, frozen=True, omit_defaults=True):
    """An entry of the policy that switches the management of some clusters on or off."""

    enabled: Annotated[bool, doc("The clusters that it selects are managed.")]
    name: Annotated[str | None, doc("A Secret's name.")] = None
    encoded_name: Annotated[str | None, doc("The same in base64, for a cluster's name.")] = None
    match_labels: Annotated[dict[str, str] | None, doc("A Secret's labels.")] = None


class Admission(Record, frozen=True):
    shards: Annotated[tuple[Offer, ...], doc("Each shard.")]
    switches: Annotated[
        tuple[Switch, ...], doc("The entries of spec.discovery.clusters that set enabled.")
    ]
    opted_out: Annotated[tuple[str, ...], doc("In base64: the servers that are switched off.")]
    ceiling: Annotated[bool, doc("A Secret without a shard may get no pod.")] = False


class ConditionStatus(Record, frozen=True):
    type: Annotated[str, doc("Ready, Balanced, Degraded or Resizing.")]
    status: Annotated[str, doc("True or False.")]
    reason: Annotated[str, doc("The cause, as one word.")]
    message: Annotated[str, doc("The cause and any remedy.")]
    last_transition_time: Annotated[str, doc("When the status last changed.")]
    observed_generation: Annotated[int, doc("The generation of the spec that this is about.")]


class ShardStatus(Record, frozen=True):
    shard: Annotated[int, doc("The shard's number.")]
    health: Annotated[str, doc("passing, warning or critical.")]
    weight: Annotated[int, doc("The effective weight.")]
    load: Annotated[int, doc("The load that it has now.")]
    bound: Annotated[int, doc("The most load that it should have.")]
    clusters: Annotated[int, doc("The clusters that it has now.")]
    draining: Annotated[bool, doc("It is being emptied.")]
    safe_to_remove: Annotated[
        bool, doc("It and every higher shard are empty, with all handovers confirmed.")
    ]
    memory: Annotated[ShardMemory | None, doc("Its pod's memory.")] = None


class PartStatus(Record, frozen=True):
    name: Annotated[str, doc("The shared cluster.")]
    shard: Annotated[int, doc("One of its members.")]
    applications: Annotated[int, doc("What that member has now.")]
    target_applications: Annotated[int, doc("What it is to have.")]


class PlanStatus(Record, frozen=True):
    moves: Annotated[int, doc("The clusters that are still to move.")]
    applications: Annotated[int, doc("Their Applications.")]
    provisional: Annotated[
        bool, doc("It may still change or go: figures are missing, or its gain has not lasted.")
    ]
    id: Annotated[str | None, doc("What `ballast approve` takes. A provisional plan has none.")] = (
        None
    )
    shards: Annotated[int | None, doc("The shard count that a resize goes to.")] = None
    ends_at: Annotated[
        str | None, doc("About when it will be over. Absent while it waits for a person.")
    ] = None


class WindowStatus(Record, frozen=True):
    open: Annotated[bool, doc("A plan may run now.")]
    opens_at: Annotated[str | None, doc("When the next window opens.")] = None
    closes_at: Annotated[str | None, doc("When the open window ends.")] = None


class PolicyStatus(Record, frozen=True):
    observed_generation: Annotated[int | None, doc("The generation last acted on.")] = None
    conditions: Annotated[tuple[ConditionStatus, ...], doc("The state at a glance.")] = ()
    workload: Annotated[str | None, doc("Where the shard count was found.")] = None
    shards: Annotated[int | None, doc("The shards that every running pod knows.")] = None
    recommended_shards: Annotated[int | None, doc("The shards that this load needs.")] = None
    clusters: Annotated[int | None, doc("Clusters in the fleet.")] = None
    applications: Annotated[int | None, doc("Applications that count as load.")] = None
    peak_load_percent: Annotated[
        int | None, doc("The busiest shard's load, as a percentage of an even split.")
    ] = None
    pending_moves: Annotated[int | None, doc("Clusters that are not at their target.")] = None
    unconfirmed_moves: Annotated[int | None, doc("Moves that no new owner has confirmed.")] = None
    hand_set_pins: Annotated[int | None, doc("Clusters whose data.shard someone else set.")] = None
    stalled_clusters: Annotated[int | None, doc("Clusters that nobody reconciles.")] = None
    shard_loads: Annotated[tuple[ShardStatus, ...], doc("Each shard.")] = ()
    waiting: Annotated[tuple[str, ...], doc("What waits, and why.")] = ()
    problems: Annotated[tuple[str, ...], doc("The first problems, each with its remedy.")] = ()
    mode: Annotated[str | None, doc("Apply, Observe, or Suspended while spec.suspend is on.")] = (
        None
    )
    recommendation_basis: Annotated[str | None, doc("What recommendedShards follows from.")] = None
    memory: Annotated[
        MemoryForecast | None,
        doc("The pods' memory after the plan. With memory off it has no figures."),
    ] = None
    selector: Annotated[str | None, doc("Selects the controller's pods, for an HPA.")] = None
    admission: Annotated[
        Admission | None, doc("For the admission policy, while it is installed.")
    ] = None
    parts: Annotated[tuple[PartStatus, ...], doc("Each member's part of each shared cluster.")] = ()
    plan: Annotated[PlanStatus | None, doc("The plan. Absent while nothing is to move.")] = None
    window: Annotated[WindowStatus | None, doc("Absent unless spec.rebalance has windows.")] = None
