"""What the commands share that read a live cluster.

There are two ways to learn about the fleet. `read_report` fetches the report that the operator has
stored, and judges from the Lease whether it is current. `read_snapshot` lists Argo CD's objects and
scrapes its pods, and so needs no operator.
"""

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
from ballast.discovery.credentials import cluster_name, shown
from ballast.discovery.inventory import CONFIGMAP, POLICY, Inventory, Kind, in_force
from ballast.discovery.metrics import Smoother
from ballast.discovery.wire import at_any_depth
from ballast.kube.api import JSON_PATCH, Api, ApiError, resource_path
from ballast.kube.lease import RENEW_EVERY, REPORT_AS_OF, REPORT_BEHIND, LeaseRecord, read_lease
from ballast.kube.reflector import Source, pages, read_page
from ballast.kube.watches import read_once
from ballast.kube.writes import Writer
from ballast.model.messages import BallastError, some
from ballast.model.names import FIELD_MANAGER, Access, masked, the_one_named
from ballast.model.objects import Pod, Policy
from ballast.model.policy import PolicySpec
from ballast.model.report import ClusterReport, Report
from ballast.model.snapshot import Scrape, Snapshot, Usage
from ballast.model.state import State
from ballast.model.stored import REPORT, StoredFormat
from ballast.operator.scraper import MAX_PAGES, ScrapeFailed, read_body, read_sample

T = TypeVar("T")


# Connecting


def with_api(access: Access, work: Callable[[Api], Awaitable[T]]) -> T:
    """Connect, run `work` in a new event loop, and return its result."""

    async def main() -> T:
        async with Api(access) as api:
            return await work(api)

    try:
        return asyncio.run(main())
    except ApiError as error:
        raise BallastError(f"the API server: {error}. Check that kubectl can do this.") from None


async def retrying(read: Callable[[], Awaitable[T]]) -> T:
    """Return the result of `read`, trying again for as long as it fails with a transient error.

    This lets a long command outlast an outage or an expired token. The user is warned once.
    """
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


# Ballast's ConfigMaps and its policy

# How often a write is tried while the object keeps changing under it.
ATTEMPTS = 20


async def read_stored(api: Api, stored: StoredFormat[T]) -> tuple[T | None, str | None]:
    """Return a ConfigMap's decoded content and resourceVersion, both None if it is missing."""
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
    """Store `change` of a ConfigMap's content, and return the new resourceVersion.

    `change` gets None if the ConfigMap is missing, and is called again after each conflict.
    """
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


async def give_up_fields(api: Api, kind: Kind, name: str) -> bool:
    """Remove Ballast from the field managers of an object's spec, and return whether it was one."""
    document = msgspec.json.decode(await api.find(path := api.path(kind, name)) or b"{}")
    for position, each in enumerate(document.get("metadata", {}).get("managedFields", ())):
        if each["manager"] == FIELD_MANAGER and each.get("subresource") != "status":
            entry = f"/metadata/managedFields/{position}"
            test = {"op": "test", "path": entry, "value": each}
            await api.send("PATCH", path, [test, {"op": "remove", "path": entry}], JSON_PATCH)
            return True
    return False


async def read_policy(api: Api) -> Policy | None:
    """Return the ShardPolicy in force, or None if there is none."""
    policies = []
    try:
        async for page in pages(functools.partial(read_page, api, Source(POLICY, api.namespace))):
            for identity, policy, flaw in page.read(POLICY):
                if flaw and not flaw.harmless:
                    raise BallastError(f"{POLICY.name} {identity.name}: {flaw.message}")
                policies.append(policy)
    except ApiError as error:
        # A list fails with a 404 if the CRD is not installed.
        if error.code == 404:
            return None
        raise
    return in_force(policies)[0]


async def read_spec(api: Api) -> PolicySpec:
    """Return the spec of the ShardPolicy in force, or the defaults if there is none."""
    policy = await read_policy(api)
    return policy.spec if policy else PolicySpec()


# The operator's report

# A report that its leader has not brought up to date for this long is stale, whatever the cause.
_MAX_LAG_SECONDS = 60
# A policy that has had no status for longer than this is not waiting for the operator to start.
_START_SECONDS = 300
_MAX_RENEWAL_WAIT_SECONDS = 10
_RENEWAL_POLL_SECONDS = 0.25


def _holder(api: Api, lease: LeaseRecord | None) -> str | None:
    return (lease and lease.running_holder(api.last_answered_at())) or None


async def leader(api: Api) -> str | None:
    """Return the identity of the running leader, or None if there is none."""
    return _holder(api, await read_lease(api))


def _lag(lease: LeaseRecord) -> float:
    """Return by how many seconds the report was behind at the Lease's last renewal.

    Both times are the leader's, so this machine's clock has no say.
    """
    as_of = lease.metadata.annotations.get(REPORT_AS_OF)
    renewed = lease.spec.renew_time
    with contextlib.suppress(ValueError, TypeError):
        if as_of and renewed:
            return (datetime.fromisoformat(renewed) - datetime.fromisoformat(as_of)).total_seconds()
    return 0


def _with_staleness(report: Report, lease: LeaseRecord | None, holder: str | None) -> Report:
    """Return the report marked as current, or as stale with the cause and time if known."""
    notes = lease.metadata.annotations if lease else {}
    cause = notes.get(REPORT_BEHIND, "") if holder else ""
    if lease and holder and not cause and _lag(lease) > _MAX_LAG_SECONDS:
        cause = f"The leader, {holder}, has published none since. Read its log."
    if holder and not cause:
        return replace(report, stale=False)
    return replace(report, stale=True, stale_cause=cause, as_of=notes.get(REPORT_AS_OF))


async def _next_renewal(api: Api, lease: LeaseRecord) -> LeaseRecord | None:
    """Wait for the holder to renew the Lease. Return the renewed Lease, or None if it does not.

    A Lease that looks held proves nothing, since an uninstall can take the leader's rights before
    it has freed the Lease. If renewals are too rare to wait for, the Lease is returned as it is.
    """
    patience = 2 * RENEW_EVERY * lease.spec.lease_duration_seconds
    if patience > _MAX_RENEWAL_WAIT_SECONDS:
        return lease
    ends_at = time.monotonic() + patience
    while time.monotonic() < ends_at:
        if (latest := await read_lease(api)) != lease:
            return latest if latest and latest.spec.holder_identity else None
        await asyncio.sleep(_RENEWAL_POLL_SECONDS)
    return None


async def _why_no_report(api: Api, lease: LeaseRecord | None, running: bool) -> str:
    """Say why there is no report, and what the user can do about it."""
    nothing = f"has published nothing in namespace {api.namespace}"
    if lease and running:
        cause = lease.metadata.annotations.get(REPORT_BEHIND) or (
            "Check that there is a ShardPolicy, and read its status and the operator's log."
        )
        return f"Ballast {nothing} so far. {cause}"
    policy = None
    # A user who may read the report need not have the right to list policies.
    with contextlib.suppress(ApiError):
        policy = await read_policy(api)
    pods = f"`kubectl get pods -n {api.namespace} -l app.kubernetes.io/name=ballast`"
    if (
        policy
        and not policy.status.conditions
        and api.last_answered_at() < policy.created_at + _START_SECONDS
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
    """Return the stored report, marked if it is stale, and the Lease. Raise if there is no report.

    The Lease is read first, so the report is at least as new as the Lease says.
    """
    lease = await read_lease(api)
    report, _ = await read_stored(api, REPORT)
    running = bool(_holder(api, lease))
    if report is None and lease and running:
        renewed = await _next_renewal(api, lease)
        running = renewed is not None
        lease = renewed or lease
        report, _ = await read_stored(api, REPORT)
    if report is None:
        raise BallastError(await _why_no_report(api, lease, running))
    return _with_staleness(report, lease, _holder(api, lease) if running else None), lease


async def read_report(api: Api) -> tuple[Report, str | None]:
    """Return the stored report and the running leader. This takes no right to read Secrets."""
    report, lease = await read_report_and_lease(api)
    return report, _holder(api, lease)


def require_plan(report: Report) -> Report:
    """Return the report, or raise with the reason if the operator could make no plan."""
    if not report.shards:
        raise BallastError(f"Ballast is not Ready. {report.conditions[0].message}")
    return report


async def read_plan(api: Api) -> Report:
    """Return the stored report, which must have a plan."""
    return require_plan((await read_report(api))[0])


def find_cluster(report: Report, name: str) -> ClusterReport:
    """Return the one cluster with this server, name or Secret, or raise `BadInput`."""
    if cluster_name(name) != name:
        # The URL has a credential, which the report lacks and no message may repeat.
        alike = [each.server for each in report.clusters if masked(each.server) == shown(name)]
        name = alike[0] if len(alike) == 1 else shown(name)
    return the_one_named(report.clusters, name, "ballast status -o yaml")


# A snapshot, read without the operator

# The time for scraping all pods.
_SCRAPE_SECONDS = 20
_INTERVAL_SECONDS = 5


async def _scrape(api: Api, pod: Pod, snapshot: Snapshot) -> Scrape:
    """Read one pod's metrics through the API server's proxy, after any scrape in the snapshot."""
    probe = snapshot.spec.health.probe
    pod_path = resource_path("v1", "pods", api.namespace, pod.name)
    path = f"{pod_path}:{pod.container.metrics_port}/proxy{probe.path}"
    headers = {"Accept": "text/plain, */*"}
    async with api.open("GET", path, headers=headers, deadline=probe.timeout_seconds) as response:
        page, now = await read_body(response), time.time()
    sample = read_sample(page, pod, snapshot.stand_ins)
    before = replace(snapshot.scrapes.get(pod.name, Scrape()), usage=None)
    scrape = Smoother().absorb(before, sample, now, 0)
    # A command cannot wait for the readings that the operator would, so the last one counts.
    usage = None if sample.memory_mib is None else Usage(sample.memory_mib, False, 0, ())
    return replace(scrape, usage=usage)


# The error of a pod whose metrics the user has no right to read.
PROXY_FORBIDDEN = "that takes get on pods/proxy"
_PROXY_CLOSED = (
    "a NetworkPolicy, such as Argo CD's own, or a mesh that wants mTLS may keep the API server out"
)


async def _scrape_all(api: Api, snapshot: Snapshot) -> tuple[dict[str, Scrape], dict[str, str]]:
    """Scrape the ready pods. Return, by pod name, the scrapes and why the others failed."""
    ready = [each.pod for each in snapshot.pods if each.pod.ready]
    scrapes = {}
    errors = {pod.name: f"it did not answer in time; {_PROXY_CLOSED}" for pod in ready}
    slots = asyncio.Semaphore(MAX_PAGES)

    async def scrape(pod: Pod) -> None:
        try:
            async with slots:
                scrapes[pod.name] = await _scrape(api, pod, snapshot)
            del errors[pod.name]
        except (ApiError, ScrapeFailed) as error:
            forbidden = isinstance(error, ApiError) and error.code == 403
            errors[pod.name] = PROXY_FORBIDDEN if forbidden else f"{error}; {_PROXY_CLOSED}"

    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(_SCRAPE_SECONDS):
            await asyncio.gather(*map(scrape, ready))
    return scrapes, errors


async def with_metrics(
    api: Api, inventory: Inventory, intervals: int = 0
) -> tuple[Snapshot, dict[str, str]]:
    """Return a snapshot with the pods' metrics and, by pod name, why any could not be read.

    Rates take two scrapes or more, with so many `intervals` between them.
    """
    snapshot = inventory.detailed_snapshot()
    wanted = intervals or snapshot.spec.memory.enabled
    scrapes, errors = await _scrape_all(api, snapshot) if wanted else ({}, {})
    if intervals and scrapes:
        tell(f"Watching the pods for {intervals * _INTERVAL_SECONDS} s ...")
        for _ in range(intervals):
            await asyncio.sleep(_INTERVAL_SECONDS)
            scrapes, errors = await _scrape_all(api, replace(snapshot, scrapes=scrapes))
    footprints = (each.footprint for each in (snapshot.state or State()).clusters.values())
    if any(each and each.measured for each in footprints):
        with contextlib.suppress(ApiError):
            if await leader(api):
                # A running operator has measured the pods over minutes, so its stored figures are
                # better than one scrape.
                scrapes = {name: replace(each, usage=None) for name, each in scrapes.items()}
                errors = errors if intervals else {}
    return replace(snapshot, scrapes=scrapes), errors


async def read_snapshot(api: Api, intervals: int = 0) -> Snapshot:
    """Return a snapshot of the live cluster, and tell the user of pods that gave no metrics."""
    snapshot, errors = await with_metrics(api, await read_once(api), intervals)
    for cause in sorted(set(errors.values())):
        pods = some([name for name, each in errors.items() if each == cause])
        tell(
            f"note: the metrics of {pods} cannot be read, so their memory is not measured: {cause}."
        )
    return snapshot
