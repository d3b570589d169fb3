"""What the admission policy reads from the ShardPolicy's status.

Its expressions cannot decode base64, so whatever they compare with a Secret's data is encoded.
"""

from typing import Annotated

from ballast.model.policy import Record, doc


class Offer(Record, frozen=True):
    shard: Annotated[int, doc("The shard's number.")]
    value: Annotated[str, doc("That number in base64.")]
    usable: Annotated[bool, doc("It runs, and is not being emptied.")]
    has_room: Annotated[bool, doc("It takes new clusters.")]
    servers: Annotated[tuple[str, ...], doc("In base64: those that it has, or had last.")]


class Switch(Record, frozen=True, omit_defaults=True):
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
