"""What the commands that reach a cluster share. Slow to import, so they import it late."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import TypeVar

from msgspec.structs import replace

from ballast.cli.options import tell
from ballast.discovery.inventory import POLICY
from ballast.discovery.policies import in_force
from ballast.kube.api import Api, ApiError
from ballast.kube.config import Access
from ballast.kube.lease import read_lease
from ballast.kube.reflector import Source, read_page
from ballast.kube.watches import read_once
from ballast.model.errors import BallastError
from ballast.model.lookup import the_one_named
from ballast.model.objects import Policy
from ballast.model.policy import PolicySpec
from ballast.model.report import ClusterReport, Report
from ballast.model.snapshot import Snapshot
from ballast.storage import access
from ballast.storage.formats import REPORT

T = TypeVar("T")


def with_api(
    kubeconfig: str | None,
    context: str | None,
    namespace: str | None,
    work: Callable[[Api], Awaitable[T]],
) -> T:
    async def main() -> T:
        async with Api(Access(kubeconfig, context, namespace)) as api:
            return await work(api)

    try:
        return asyncio.run(main())
    except ApiError as error:
        raise BallastError(f"the API server: {error}. Check that kubectl can do this.") from None


async def patiently(read: Callable[[], Awaitable[T]]) -> T:
    """For a long command: an outage or an expired token is told once, and waited out."""
    told = False
    while True:
        try:
            return await read()
        except ApiError as error:
            if not error.transient:
                raise
            if not told:
                tell(f"warning: the API server: {error}. Trying again.")
            told = True
            await asyncio.sleep(max(1, error.retry_after))


def read_snapshot(kubeconfig: str | None, context: str | None, namespace: str | None) -> Snapshot:
    return with_api(kubeconfig, context, namespace, read_once).detailed_snapshot()


async def leader(api: Api) -> str | None:
    lease = await read_lease(api)
    return (lease and lease.running_holder(time.time())) or None


async def read_report(api: Api) -> tuple[Report, str | None]:
    """The operator's own report, and who leads. It takes no right to read Secrets."""
    (report, _), holder = await access.read(api, REPORT), await leader(api)
    if report is None and holder:
        raise BallastError(
            f"Ballast runs in namespace {api.namespace} but has published nothing. Check that "
            "there is a ShardPolicy, and read its status and the operator's log."
        )
    if report is None:
        raise BallastError(
            f"Ballast has published nothing in namespace {api.namespace}. Name Argo CD's "
            "namespace with -n, or use `ballast plan`, which needs no install."
        )
    return replace(report, stale=holder is None), holder


async def read_plan(api: Api) -> Report:
    report, _ = await read_report(api)
    if not report.shards:
        raise BallastError(f"Ballast is not Ready. {report.conditions[0].message}")
    return report


async def read_policy(api: Api) -> Policy | None:
    try:
        page = await read_page(api, Source(POLICY, api.namespace), "")
    except ApiError as error:
        # The CRD has been removed.
        if error.code == 404:
            return None
        raise
    return in_force(POLICY.decode(raw)[1] for raw in page.items or ())[0]


async def read_spec(api: Api) -> PolicySpec:
    policy = await read_policy(api)
    return policy.spec if policy else PolicySpec()


def find_cluster(report: Report, name: str) -> ClusterReport:
    return the_one_named(report.clusters, name, "ballast status -o yaml")
