"""Tells the admission policy which shard to give a cluster Secret that has none.

The chart's optional admission policy runs in the API server, so it works even while Ballast is
down. It reads what `offer_shards` puts in the ShardPolicy's status. A server that is listed there
gets its shard back if that is usable, and any other gets one of the shards that have room. The
policy compares values with a Secret's data, so they are given in base64.
"""

import base64
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import chain

from ballast.decide.assessment import Assessment
from ballast.decide.clusters import departed_records
from ballast.decide.settings import BadSetting, parse
from ballast.model.names import PREFIX
from ballast.model.policy import Discovery
from ballast.model.status import Admission, Offer, Switch

# The lists of servers take at most this much, since the ShardPolicy must fit in etcd's 1.5 MiB.
_MAX_SERVER_BYTES = 700_000
# The key of the servers that are switched off, among those of the shards.
_OPTED_OUT = "opted out"


def offer_shards(assessment: Assessment) -> Admission | None:
    """Return what the admission policy needs to know, or None if it is not installed."""
    if not assessment.inputs.snapshot.admission:
        return None
    servers = _servers(assessment)
    with_room = _with_room(assessment)
    return Admission(
        shards=tuple(
            Offer(n, _encoded(n), each.usable, n in with_room, tuple(sorted(servers.get(n, ()))))
            for n, each in enumerate(assessment.shards.each)
        ),
        switches=tuple(_switches(assessment.inputs.spec.discovery)),
        opted_out=tuple(servers.get(_OPTED_OUT, ())),
        ceiling=bool(assessment.topology.ceiling),
    )


def _with_room(assessment: Assessment) -> set[int]:
    """Return the shards that are to take new clusters.

    Such a shard is usable, has the memory for an average cluster, has no lowered intake, and is
    within its bound. If no shard meets all those demands, they are dropped from the last one back
    until some shard does. Stricter demands would put a burst of new clusters on too few shards.
    """
    items, placement = assessment.targets.items, assessment.targets.placement
    load, mib = Counter[int](), Counter[int]()
    for item in items:
        shard = placement.shards[item.key]
        load[shard] += item.load
        mib[shard] += item.memory
    average_mib = mib.total() / max(1, len(items))
    usable = [
        slot
        for slot in assessment.targets.question.slots
        if assessment.shards.each[slot.shard].usable
    ]
    fitting = [slot for slot in usable if average_mib <= slot.room(mib[slot.shard])]
    well = [slot for slot in fitting if slot.intake is None]
    light = [slot for slot in well if load[slot.shard] <= placement.bound[slot.shard] + 1]
    return {slot.shard for slot in light or well or fitting or usable}


def _servers(assessment: Assessment) -> Mapping[int | str | None, list[str]]:
    """Return the encoded servers by the shard that they have or had last, or under _OPTED_OUT.

    If not all fit, those that opt out are kept first, then those with the most Applications, which
    cost most to move, and last those that have left the fleet.
    """
    clusters = assessment.clusters
    largest_first = sorted(clusters, key=lambda each: -each.signals.applications)
    departed = departed_records(assessment.inputs, clusters.absent)
    by_shard = defaultdict[int | str | None, list[str]](list)
    size = 0
    for server, shard in chain(
        ((each.cluster.server, _OPTED_OUT) for each in clusters if each.settings.enabled is False),
        ((c.cluster.server, c.baseline) for c in largest_first if c.settings.enabled is not False),
        ((server, record.last_shard) for server, record in departed.items()),
    ):
        text = _encoded(server)
        # In JSON each also takes two quotes and a comma.
        size += len(text) + 3
        if size > _MAX_SERVER_BYTES:
            break
        by_shard[shard].append(text)
    return by_shard


def _switches(discovery: Discovery) -> Iterator[Switch]:
    """Yield a Switch for each `enabled` setting in spec.discovery.clusters."""
    for entry in discovery.clusters:
        for key, text in entry.settings.items():
            if key.removeprefix(PREFIX) == "enabled":
                # A mistyped value counts as false, so that it takes no cluster over.
                enabled = False
                with suppress(BadSetting):
                    enabled = parse("enabled", text, discovery.parameters)
                encoded_name = entry.name and _encoded(entry.name)
                yield Switch(enabled, entry.name, encoded_name, entry.match_labels)


def _encoded(value: object) -> str:
    return base64.b64encode(str(value).encode()).decode()
