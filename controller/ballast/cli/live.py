"""What the commands that reach a cluster share. Slow to import, so they import it late."""

import asyncio
import contextlib
import functools
import time
from collections.abc import Awaitable, Callable
from datetime import datetime
from typing import TypeVar

import msgspec
from msgspec.structs import replace

from ballast.cli.options import tell
from ballast.discovery.inventory import CONFIGMAP, POLICY, Inventory, in_force
from ballast.discovery.wire import at_any_depth
from ballast.kube.api import Api, ApiError, resource_path
from ballast.kube.config import Access
from ballast.kube.lease import RENEW_EVERY, REPORT_AS_OF, REPORT_BEHIND, LeaseRecord, read_lease
from ballast.kube.reflector import Source, pages, read_page
from ballast.kube.watches import read_once
from ballast.kube.writes import Writer
from ballast.model.messages import BallastError, some
from ballast.model.names import the_one_named
from ballast.model.objects import Pod, Policy
from ballast.model.policy import PolicySpec
from ballast.model.report import ClusterReport, Report
from ballast.model.snapshot import Scrape, Snapshot, Usage
from ballast.model.state import State
from ballast.model.stored import REPORT, StoredFormat
from ballast.operator.scraper import MAX_PAGES, ScrapeFailed, read_body, read_sample

T = TypeVar("T")
ATTEMPTS = 20

TOTAL_SECONDS = 20

# A report that its leader has not brought up to date for this long is stale, whatever the cause.
MAX_LAG_SECONDS = 60
# A policy that has had no status for longer is not waiting for a pod to start.
START_SECONDS = 300
MAX_RENEWAL_WAIT_SECONDS = 10
POLL_SECONDS = 0.25


async def read_stored(api: Api, stored: StoredFormat[T]) -> tuple[T | None, str | None]:
    """The content and its resourceVersion, or neither."""
    raw = await api.find(api.path(CONFIGMAP, stored.configmap))
    if raw is None:
        return None, None
    document = at_any_depth(msgspec.json.decode, raw)
    try:
        value = stored.decode(document.get("data", {}) | document.get("binaryData", {}))
    except BallastError as error:
        raise BallastError(f"ConfigMap {stored.configmap}: {error}") from None
    return value, document["metadata"]["resourceVersion"]


async def update_stored(api: Api, stored: StoredFormat[T], change: Callable[[T | None], T]) -> str:
    """Gives the resourceVersion of the result."""
    for _ in range(ATTEMPTS):
        before, version = await read_stored(api, stored)
        try:
            content = stored.encode(change(before))
            raw = await Writer(api).configmap(stored.configmap, version, content)
        except ApiError as error:
            if error.code != 409:
                raise
        else:
            return CONFIGMAP.decode(raw)[0].resource_version
    raise BallastError(f"ConfigMap {stored.configmap} keeps changing. Try again.")


async def _scrape(api: Api, pod: Pod, spec: PolicySpec) -> Scrape:
    pods, probe = resource_path("v1", "pods", api.namespace, pod.name), spec.health.probe
    path = f"{pods}:{pod.container.metrics_port}/proxy{probe.path}"
    headers = {"Accept": "text/plain, */*"}
    async with api.open("GET", path, headers=headers, deadline=probe.timeout_seconds) as response:
        sample, now = read_sample(await read_body(response)), time.time()
    usage = None if sample.memory_mib is None else Usage(sample.memory_mib, False, 0, ())
    return Scrape(sample, now, usage=usage)


async def scrape_once(api: Api, snapshot: Snapshot) -> tuple[dict[str, Scrape], dict[str, str]]:
    """By pod name: the scrapes that worked, and why the others did not."""
    spec = snapshot.spec
    ready = [each.pod for each in snapshot.pods if each.pod.ready and spec.memory.enabled]
    scrapes, errors = {}, {pod.name: "it did not answer in time" for pod in ready}
    pages = asyncio.Semaphore(MAX_PAGES)

    async def scrape(pod: Pod) -> None:
        try:
            async with pages:
                scrapes[pod.name] = await _scrape(api, pod, spec)
            del errors[pod.name]
        except (ApiError, ScrapeFailed) as error:
            forbidden = isinstance(error, ApiError) and error.code == 403
            errors[pod.name] = "that takes get on pods/proxy" if forbidden else str(error)

    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(TOTAL_SECONDS):
            await asyncio.gather(*map(scrape, ready))
    return scrapes, errors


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


async def with_metrics(api: Api, inventory: Inventory) -> tuple[Snapshot, dict[str, str]]:
    """Also gives, by pod, why its metrics cannot be read."""
    snapshot = inventory.detailed_snapshot()
    scrapes, errors = await scrape_once(api, snapshot)
    footprints = (each.footprint for each in (snapshot.state or State()).clusters.values())
    if any(each and each.measured for each in footprints):
        with contextlib.suppress(ApiError):
            if await leader(api):
                # A running operator has watched the pods for minutes, which beats one look.
                scrapes = {name: replace(each, usage=None) for name, each in scrapes.items()}
                errors = {}
    return replace(snapshot, scrapes=scrapes), errors


async def _read_snapshot(api: Api) -> Snapshot:
    snapshot, errors = await with_metrics(api, await read_once(api))
    for cause in sorted(set(errors.values())):
        pods = some([name for name, each in errors.items() if each == cause])
        tell(
            f"note: the metrics of {pods} cannot be read, so their memory is not measured: {cause}."
        )
    return snapshot


def read_snapshot(kubeconfig: str | None, context: str | None, namespace: str | None) -> Snapshot:
    return with_api(kubeconfig, context, namespace, _read_snapshot)


def _holder(api: Api, lease: LeaseRecord | None) -> str | None:
    return (lease and lease.running_holder(api.last_answered_at())) or None


async def leader(api: Api) -> str | None:
    return _holder(api, await read_lease(api))


def _lag(lease: LeaseRecord) -> float:
    """Both times are the leader's, so this machine's clock has no say."""
    as_of, renewed = lease.metadata.annotations.get(REPORT_AS_OF), lease.spec.renew_time
    with contextlib.suppress(ValueError, TypeError):
        if as_of and renewed:
            return (datetime.fromisoformat(renewed) - datetime.fromisoformat(as_of)).total_seconds()
    return 0


def _dated(report: Report, lease: LeaseRecord | None, holder: str | None) -> Report:
    notes = lease.metadata.annotations if lease else {}
    cause = notes.get(REPORT_BEHIND, "") if holder else ""
    if lease and holder and not cause and _lag(lease) > MAX_LAG_SECONDS:
        cause = f"The leader, {holder}, has published none since. Read its log."
    if holder and not cause:
        return replace(report, stale=False)
    return replace(report, stale=True, stale_cause=cause, as_of=notes.get(REPORT_AS_OF))


async def _renewed(api: Api, lease: LeaseRecord) -> LeaseRecord | None:
    """An uninstall can take the leader's rights before it has freed the Lease."""
    patience = 2 * RENEW_EVERY * lease.spec.lease_duration_seconds
    if patience > MAX_RENEWAL_WAIT_SECONDS:
        return lease
    ends_at = time.monotonic() + patience
    while time.monotonic() < ends_at:
        if (now := await read_lease(api)) != lease:
            return now if now and now.spec.holder_identity else None
        await asyncio.sleep(POLL_SECONDS)
    return None


async def _why_no_report(api: Api, lease: LeaseRecord | None, running: bool) -> str:
    nothing = f"has published nothing in namespace {api.namespace}"
    if lease and running:
        cause = lease.metadata.annotations.get(REPORT_BEHIND) or (
            "Check that there is a ShardPolicy, and read its status and the operator's log."
        )
        return f"Ballast {nothing} so far. {cause}"
    policy = None
    # Reading a report takes no right to list these.
    with contextlib.suppress(ApiError):
        policy = await read_policy(api)
    pods = f"`kubectl get pods -n {api.namespace} -l app.kubernetes.io/name=ballast`"
    if (
        policy
        and not policy.status.conditions
        and api.last_answered_at() < policy.created_at + START_SECONDS
    ):
        return f"Ballast is starting, and {nothing} so far. If this lasts, see {pods}."
    if policy or lease:
        return (
            f"Ballast is not running in namespace {api.namespace}, and has left no report. If it "
            f"should be, see {pods}. `ballast plan` needs no install."
        )
    return (
        f"Ballast {nothing}. Name Argo CD's namespace with -n, or use `ballast plan`, which "
        "needs no install."
    )


async def read_report_and_lease(api: Api) -> tuple[Report, LeaseRecord | None]:
    """The Lease is read first, so the report is at least as new as the Lease says."""
    lease = await read_lease(api)
    report, _ = await read_stored(api, REPORT)
    running = bool(_holder(api, lease))
    if report is None and lease and running:
        renewed = await _renewed(api, lease)
        lease, running = renewed or lease, renewed is not None
        report, _ = await read_stored(api, REPORT)
    if report is None:
        raise BallastError(await _why_no_report(api, lease, running))
    return _dated(report, lease, _holder(api, lease) if running else None), lease


async def read_report(api: Api) -> tuple[Report, str | None]:
    """The operator's own report, and who leads. It takes no right to read Secrets."""
    report, lease = await read_report_and_lease(api)
    return report, _holder(api, lease)


def with_plan(report: Report) -> Report:
    if not report.shards:
        raise BallastError(f"Ballast is not Ready. {report.conditions[0].message}")
    return report


async def read_plan(api: Api) -> Report:
    return with_plan((await read_report(api))[0])


async def read_policy(api: Api) -> Policy | None:
    policies = []
    try:
        async for page in pages(functools.partial(read_page, api, Source(POLICY, api.namespace))):
            for identity, policy, flaw in page.read(POLICY):
                if flaw and not flaw.harmless:
                    raise BallastError(f"{POLICY.name} {identity.name}: {flaw.message}")
                policies.append(policy)
    except ApiError as error:
        # The CRD has been removed.
        if error.code == 404:
            return None
        raise
    return in_force(policies)[0]


async def read_spec(api: Api) -> PolicySpec:
    policy = await read_policy(api)
    return policy.spec if policy else PolicySpec()


def find_cluster(report: Report, name: str) -> ClusterReport:
    return the_one_named(report.clusters, name, "ballast status -o yaml")
