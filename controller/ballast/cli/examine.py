"""What `ballast doctor` reads from a live cluster. Every request is a GET."""

import contextlib
from collections.abc import Mapping

import msgspec

from ballast.cli.live import read_report, with_metrics
from ballast.decide.load import unreachable
from ballast.kube.api import Api, ApiError
from ballast.kube.crd_check import outdated_crd
from ballast.kube.reflector import Source
from ballast.kube.watches import read_what_can_be
from ballast.model.messages import BallastError
from ballast.model.objects import Policy
from ballast.model.problems import Cause, Problem
from ballast.model.snapshot import Snapshot
from ballast.whatif.evidence import Surroundings

ADMISSION = "admissionregistration.k8s.io"


async def _admission_api(api: Api) -> str | None:
    with contextlib.suppress(ApiError):
        for version in ("v1", "v1beta1", "v1alpha1"):
            served = await api.find(f"/apis/{ADMISSION}/{version}")
            if served and b'"mutatingadmissionpolicies"' in served:
                return version
        return ""
    return None


async def _of_operator(api: Api, policy: Policy) -> tuple[list[Problem], str | None]:
    """Only the operator knows of its own rights, and of what it cannot reach."""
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
    group = source.kind.api_version.rpartition("/")[0]
    return f"{source.kind.plural}.{group}".rstrip(".")


def _blind(unread: Mapping[Source, Problem]) -> Surroundings:
    """One Role mends all that is forbidden, so that is one problem."""
    refused = {source: each for source, each in unread.items() if each.reason is Cause.FORBIDDEN}
    problems = [each for source, each in unread.items() if source not in refused]
    if refused:
        message = (
            "you may not list all that doctor reads. The right to list Secrets shows their "
            "credentials, so you may prefer to have an administrator run doctor."
        )
        problems.insert(0, Problem(Cause.FORBIDDEN, next(iter(refused.values())).about, message))
    forbidden = {_resource(source): source.namespace is None for source in refused}
    return Surroundings(tuple(problems), forbidden, blind=True, live=True)


async def examine(api: Api) -> tuple[Snapshot, Surroundings]:
    inventory, unread = await read_what_can_be(api)
    if unread:
        return inventory.snapshot(), _blind(unread)
    snapshot, errors = await with_metrics(api, inventory)
    problems, leader = list[Problem](), None
    if errors:
        problems.append(unreachable(errors, "the API server may reach the pods for you"))
    with contextlib.suppress(ApiError, KeyError, msgspec.DecodeError):
        problems += await outdated_crd(api)
    if snapshot.policy:
        reported, leader = await _of_operator(api, snapshot.policy)
        problems += reported
    admission = await _admission_api(api)
    return snapshot, Surroundings(
        tuple(problems), admission_api=admission, leader=leader, live=True
    )
