"""What `ballast doctor` reads from a live cluster. Every request is a GET.

Beside the snapshot, that is what the operator's decision cannot tell: the user's own rights, the
CRD's age, what the API server offers, and whether Ballast runs and what it reports.
"""

import contextlib
from collections.abc import Mapping

import msgspec

from ballast.cli.live import PROXY_FORBIDDEN, read_report, with_metrics
from ballast.decide.load import unreachable
from ballast.discovery.wire import Described, Wire
from ballast.kube.api import Api, ApiError, resource_path
from ballast.kube.crd_check import outdated_crd
from ballast.kube.reflector import Source
from ballast.kube.watches import read_what_can_be
from ballast.model.messages import BallastError
from ballast.model.objects import Policy
from ballast.model.problems import Cause, Problem
from ballast.model.snapshot import Snapshot
from ballast.whatif.evidence import LiveFacts


async def examine(api: Api) -> tuple[Snapshot, LiveFacts]:
    """Return a snapshot of as much as may be read, and the facts that a snapshot does not hold."""
    inventory, unread = await read_what_can_be(api)
    if unread:
        return inventory.snapshot(), _explain_unread(unread)
    snapshot, errors = await with_metrics(api, inventory)
    problems: list[Problem] = []
    leader = proxy_refusal = None
    if errors:
        problems.append(unreachable(errors, "the API server may reach the pods for you"))
        if errors[problems[0].about.name] == PROXY_FORBIDDEN:
            proxy_refusal = problems[0]
    with contextlib.suppress(ApiError, KeyError, msgspec.DecodeError):
        problems += await outdated_crd(api)
    if snapshot.policy:
        reported, leader = await _ask_operator(api, snapshot.policy)
        problems += reported
    external = await _external_secrets(api)
    return snapshot, LiveFacts(
        tuple(problems),
        proxy_refusal=proxy_refusal,
        admission_api=await _admission_api(api),
        external_owners={
            each.metadata.name: owner.name
            for each in external
            for owner in each.metadata.owner_references or ()
            if owner.kind == "ClusterExternalSecret"
        },
        merged=frozenset(
            each.spec.target.name or each.metadata.name
            for each in external
            if each.spec.target.creation_policy == "Merge"
        ),
        leader=leader,
        connected=True,
    )


async def _admission_api(api: Api) -> str | None:
    """Return the version that serves MutatingAdmissionPolicy: "" if none, and None if unknown."""
    with contextlib.suppress(ApiError):
        for version in ("v1", "v1beta1", "v1alpha1"):
            served = await api.find(f"/apis/admissionregistration.k8s.io/{version}")
            if served and b'"mutatingadmissionpolicies"' in served:
                return version
        return ""
    return None


class _Target(Wire):
    name: str = ""
    creation_policy: str = ""


class _ExternalSpec(Wire):
    target: _Target = msgspec.field(default_factory=_Target)


class _ExternalSecret(Described):
    spec: _ExternalSpec = msgspec.field(default_factory=_ExternalSpec)


class _ExternalList(Wire):
    items: list[_ExternalSecret]


async def _external_secrets(api: Api) -> list[_ExternalSecret]:
    """Return the namespace's ExternalSecrets, or none if they cannot be read."""
    for version in ("v1", "v1beta1"):
        path = resource_path(f"external-secrets.io/{version}", "externalsecrets", api.namespace)
        with contextlib.suppress(ApiError):
            return msgspec.json.decode(await api.get(path), type=_ExternalList).items
    return []


async def _ask_operator(api: Api, policy: Policy) -> tuple[list[Problem], str | None]:
    """Return the problems that the operator reports, or that it does not run, and its leader.

    Only the operator knows of its own rights, and of what it cannot reach.
    """
    try:
        report, leader = await read_report(api)
    except ApiError as error:
        message = (
            f"whether Ballast runs cannot be seen ({error}). Grant get on Leases and ConfigMaps."
        )
        return [Problem(Cause.NOT_RUNNING, policy.ref, message, advice=True)], None
    except BallastError as error:
        return [Problem(Cause.NOT_RUNNING, policy.ref, str(error))], None
    stale = [Problem(Cause.NOT_RUNNING, policy.ref, report.staleness)] if report.stale else []
    return [*(report.problems if leader else ()), *stale], leader


def _resource(source: Source) -> str:
    """Return a kind as kubectl names it, such as statefulsets.apps."""
    group = source.kind.api_version.rpartition("/")[0]
    return f"{source.kind.plural}.{group}".rstrip(".")


def _explain_unread(unread: Mapping[Source, Problem]) -> LiveFacts:
    """Return the facts when some kinds cannot be listed.

    All that is forbidden makes one problem, since one Role mends it.
    """
    refused = {source: each for source, each in unread.items() if each.reason is Cause.FORBIDDEN}
    problems = [each for source, each in unread.items() if source not in refused]
    if refused:
        message = (
            "you may not list all that doctor reads. The right to list Secrets shows their "
            "credentials, so you may prefer to have an administrator run doctor."
        )
        problems.insert(0, Problem(Cause.FORBIDDEN, next(iter(refused.values())).about, message))
    forbidden = {_resource(source): source.namespace is None for source in refused}
    return LiveFacts(tuple(problems), forbidden, incomplete=True, connected=True)
