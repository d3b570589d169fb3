"""ShardPolicies, and which of several is in force."""

from collections.abc import Iterable
from typing import Any

import msgspec

from ballast.discovery.wire import Identity, Metadata, Wire, seconds
from ballast.model.objects import Policy, Ref
from ballast.model.policy import PolicySpec
from ballast.model.problems import Cause, Problem
from ballast.model.status import PolicyStatus


class _Policy(Wire):
    metadata: Metadata
    spec: Any = None
    status: Any = None


def decode_policy(raw: bytes) -> tuple[Identity, Policy]:
    wire = msgspec.json.decode(raw, type=_Policy)
    metadata = wire.metadata
    try:
        spec, defect = msgspec.convert(wire.spec or {}, PolicySpec, strict=False), ""
    except msgspec.ValidationError as error:
        spec, defect = PolicySpec(), f"its spec is invalid ({error}). Correct that field."
    try:
        status = msgspec.convert(wire.status or {}, PolicyStatus)
    except msgspec.ValidationError:
        status = PolicyStatus()
    ref = Ref("ShardPolicy", metadata.name, metadata.uid)
    created_at = seconds(metadata.creation_timestamp)
    return metadata, Policy(ref, metadata.generation, created_at, spec, defect, status)


def in_force(policies: Iterable[Policy]) -> tuple[Policy | None, list[Problem]]:
    """The oldest counts. Within one second, the one that Ballast has already acted on does."""

    def seniority(policy: Policy) -> tuple[float, bool, str]:
        return policy.created_at, policy.status.shards is None, policy.ref.name

    ranked = sorted(policies, key=seniority)
    problems = [
        Problem(
            Cause.DUPLICATE_POLICY,
            each.ref,
            f"it is ignored, since the older {ranked[0].ref} is in force. Delete one of the two.",
        )
        for each in ranked[1:]
    ]
    return (ranked[0] if ranked else None), problems
