"""Which shard the API server gives a new cluster Secret, with or without Ballast running."""

import base64
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import chain

from ballast.decide.assessment import Assessment
from ballast.decide.clusters import Clusters, departed_records
from ballast.decide.health import Shards
from ballast.decide.inputs import Inputs
from ballast.decide.memory import Memory
from ballast.decide.settings import BadSetting, parse
from ballast.decide.targets import Targets
from ballast.model.names import PREFIX
from ballast.model.policy import Discovery
from ballast.model.status import Admission, Offer, Switch

# The whole ShardPolicy must fit in the 1.5 MiB that etcd takes.
MAX_SERVER_BYTES = 700_000
_OPTED_OUT = "opted out"


def _encoded(text: object) -> str:
    return base64.b64encode(str(text).encode()).decode()


def _switches(discovery: Discovery) -> Iterator[Switch]:
    for entry in discovery.clusters:
        for key, text in entry.settings.items():
            if key.removeprefix(PREFIX) == "enabled":
                # A mistyped switch takes no cluster over.
                enabled = False
                with suppress(BadSetting):
                    enabled = parse("enabled", text, discovery.parameters)
                name = entry.name
                yield Switch(enabled, name, name and _encoded(name), entry.match_labels)


def _servers(inputs: Inputs, clusters: Clusters) -> Mapping[int | str | None, list[str]]:
    """By shard. Past the limit the opt-outs stay, then the clusters that cost most to move."""
    present = sorted(clusters, key=lambda each: -each.signals.applications)
    departed = departed_records(inputs, clusters.absent)
    by_shard, size = defaultdict[int | str | None, list[str]](list), 0
    for server, shard in chain(
        ((each.cluster.server, _OPTED_OUT) for each in clusters if each.settings.enabled is False),
        ((c.cluster.server, c.baseline) for c in present if c.settings.enabled is not False),
        ((server, record.last_shard) for server, record in departed.items()),
    ):
        text = _encoded(server)
        if (size := size + len(text) + 3) > MAX_SERVER_BYTES:
            break
        by_shard[shard].append(text)
    return by_shard


def _with_room(shards: Shards, memory: Memory, targets: Targets) -> set[int]:
    """Those that a typical cluster fits on, by the first test that any shard passes."""
    load, mib, placement = Counter[int](), Counter[int](), targets.placement
    placed = placement.shards
    for item in targets.items:
        load[placed[item.key]] += item.load
        mib[placed[item.key]] += item.memory
    count = len(targets.items) or 1
    usable = [slot for slot in memory.slots if shards.each[slot.shard].usable]
    fitting = [
        slot
        for slot in usable
        if slot.capacity is None or mib[slot.shard] + mib.total() / count <= slot.capacity
    ]
    well = [slot for slot in fitting if slot.intake is None]
    roomy = [s for s in well if load[s.shard] <= placement.fair_share[s.shard] + 1]
    return {slot.shard for slot in roomy or well or fitting or usable}


def offer_shards(assessment: Assessment) -> Admission | None:
    inputs, topology, shards = assessment.inputs, assessment.topology, assessment.shards
    clusters, memory, targets = assessment.clusters, assessment.memory, assessment.targets
    if not inputs.snapshot.admission:
        return None
    servers, roomy = _servers(inputs, clusters), _with_room(shards, memory, targets)
    return Admission(
        shards=tuple(
            Offer(n, _encoded(n), each.usable, n in roomy, tuple(sorted(servers.get(n, ()))))
            for n, each in enumerate(shards.each)
        ),
        switches=tuple(_switches(inputs.spec.discovery)),
        opted_out=tuple(servers.get(_OPTED_OUT, ())),
        ceiling=bool(topology.ceiling),
    )
