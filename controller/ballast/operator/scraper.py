"""Reads each controller pod's metrics: the health probe, load, memory and ownership in one."""

import asyncio
import ipaddress
import os
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import aiohttp
from msgspec.structs import replace
from yarl import URL

from ballast.discovery.metrics import Smoother, page_defect, read_page
from ballast.kube.tasks import sleep_unless
from ballast.model.objects import Pod
from ballast.model.policy import PolicySpec, Probe
from ballast.model.snapshot import Cluster, Sample, Scrape, Snapshot

MAX_PAGE_BYTES = 32 * 2**20
# Many pods may be slow to answer at once, but each page is held whole while it is read.
MAX_REQUESTS = 100
MAX_PAGES = 4
GAP_SECONDS = 0.1
# A large page must not hold up the Lease. More threads would only take turns from a decision.
_READER = ThreadPoolExecutor(max_workers=1)


class _Fleet(NamedTuple):
    """The cluster Secrets."""

    uids: set[str]
    shardless: set[str]


class _Answer(NamedTuple):
    pod: Pod
    # Or why there is none.
    said: Sample | str
    at: float


class ScrapeFailed(Exception):
    pass


async def read_body(response: aiohttp.ClientResponse) -> bytes:
    page = bytearray()
    async for chunk in response.content.iter_any():
        page += chunk
        if len(page) > MAX_PAGE_BYTES:
            raise ScrapeFailed(f"the page is over {MAX_PAGE_BYTES // 2**20} MiB")
    return bytes(page)


def read_sample(page: bytes) -> Sample:
    sample = read_page(page)
    if sample == Sample() and (defect := page_defect(page)):
        raise ScrapeFailed(defect)
    return sample


async def _sample(
    session: aiohttp.ClientSession, pod: Pod, probe: Probe, pages: asyncio.Semaphore
) -> Sample:
    """Only ever at a Pod's own IP address: no name is resolved and no redirect followed."""
    try:
        host = str(ipaddress.ip_address(pod.addresses[0]))
        url = URL.build(scheme="http", host=host, port=pod.container.metrics_port, path=probe.path)
        deadline = time.monotonic() + probe.timeout_seconds
        async with asyncio.timeout(probe.timeout_seconds):
            response = await session.get(url, allow_redirects=False)
        # The wait for its turn is not held against the pod.
        left = deadline - time.monotonic()
        async with response:
            if response.status != 200:
                raise ScrapeFailed(f"HTTP {response.status}")
            async with pages:
                async with asyncio.timeout(left):
                    page = await read_body(response)
                return await asyncio.wrap_future(_READER.submit(read_sample, page))
    except TimeoutError:
        raise ScrapeFailed(f"timed out after {probe.timeout_seconds} s") from None
    except OSError as error:
        raise ScrapeFailed(
            os.strerror(error.errno).lower() if error.errno else "no answer"
        ) from None
    except (aiohttp.ClientError, ValueError):
        raise ScrapeFailed("no whole HTTP answer") from None


def _delays(pods: int, interval: float) -> list[float]:
    """A routine round is spread out, which leaves time for the decisions that fall into it."""
    gap = min(GAP_SECONDS, interval / 2 / (pods or 1))
    return [gap * position for position in range(pods)]


class Scraper:
    def __init__(self, on_round: Callable[[], None]) -> None:
        self._on_round = on_round
        self._spec = PolicySpec()
        self._pods: dict[str, Pod] = {}
        self._clusters: tuple[Cluster, ...] = ()
        self._smoother = Smoother()
        self._retuned = asyncio.Event()
        self._requests = asyncio.Semaphore(MAX_REQUESTS)
        self._pages = asyncio.Semaphore(MAX_PAGES)
        self.scrapes: dict[str, Scrape] = {}
        # The fleet as it is, and as it was before the last whole round.
        self._fleet: _Fleet | None = None
        self._asked_about: _Fleet | None = None

    @property
    def claims_pending(self) -> bool:
        """A Secret that comes or goes can shift every cluster that has no shard."""
        now, then = self._fleet, self._asked_about
        if now is None or then is None:
            return now is None or bool(self._pods)
        return now.uids != then.uids or not now.shardless <= then.shardless

    @property
    def pods_unasked(self) -> bool:
        return bool(self._pods.keys() - self.scrapes.keys())

    def aim(self, snapshot: Snapshot, asks_pods: bool = False) -> None:
        spec = snapshot.spec
        wanted = spec.scrapes or spec.memory.enabled or asks_pods
        members = snapshot.pods if wanted else ()
        pods = {
            each.pod.name: each.pod for each in members if each.pod.addresses and each.pod.ready
        }
        if spec.health.probe != self._spec.health.probe or pods.keys() - self._pods.keys():
            self._retuned.set()
        # What an earlier container said is no evidence of this one.
        self.scrapes = {
            name: scrape
            for name, scrape in self.scrapes.items()
            if name in pods and self._same_run(pods[name])
        }
        self._spec, self._pods, self._fleet = spec, pods, None
        if asks_pods:
            secrets = [s for each in (*snapshot.clusters, *snapshot.unlisted) for s in each.secrets]
            self._fleet = _Fleet(
                {s.uid for s in secrets}, {s.uid for s in secrets if s.shard is None}
            )
        if not asks_pods or not pods or pods.keys() - self.scrapes.keys():
            self._asked_about = None
        if asks_pods and self.claims_pending:
            self._retuned.set()
        self._clusters = snapshot.clusters

    def _same_run(self, pod: Pod) -> bool:
        known = self._pods.get(pod.name)
        return known is not None and (known.uid, known.started_at) == (pod.uid, pod.started_at)

    async def _ask(self, session: aiohttp.ClientSession, pod: Pod) -> _Answer | None:
        async with self._requests:
            # The address of a pod that has gone meanwhile may be someone else's.
            if not self._same_run(pod):
                return None
            try:
                sample = await _sample(session, pod, self._spec.health.probe, self._pages)
            except ScrapeFailed as error:
                return _Answer(pod, str(error), time.time())
            return _Answer(pod, sample, time.time())

    def _note(self, answer: _Answer | None) -> None:
        if answer is None or not self._same_run(answer.pod):
            return
        before = self.scrapes.get(answer.pod.name, Scrape())
        if isinstance(answer.said, Sample):
            half_life = self._spec.load.smoothing_seconds
            after = self._smoother.absorb(before, answer.said, answer.at, half_life)
        else:
            failures = before.failures + 1
            after = replace(
                before, failures=failures, error=answer.said, objects={}, reconcile_seconds={}
            )
        self.scrapes[answer.pod.name] = after

    async def _awaited_round(self, session: aiohttp.ClientSession) -> None:
        async def scrape(pod: Pod) -> None:
            self._note(await self._ask(session, pod))

        await asyncio.gather(*map(scrape, self._pods.values()))

    async def _routine_round(self, session: aiohttp.ClientSession, delays: list[float]) -> bool:
        """False if it gave way to an awaited one.

        Its answers count together, since costs that are learnt from the first pods alone are off.
        """

        async def in_turn(pod: Pod, delay: float) -> _Answer | None:
            await sleep_unless(self._retuned, delay)
            return None if self._retuned.is_set() else await self._ask(session, pod)

        answers = await asyncio.gather(*map(in_turn, self._pods.values(), delays))
        if self._retuned.is_set():
            return False
        for answer in answers:
            self._note(answer)
        return True

    def _end_round(self, fleet: _Fleet | None) -> None:
        self._smoother.keep_only({cluster.server for cluster in self._clusters})
        news, self._asked_about = self._asked_about is not fleet, fleet
        threshold = self._spec.health.probe.failure_threshold
        # Pods that stay out of reach give nothing to decide on.
        if news or any(each.failures <= threshold for each in self.scrapes.values()):
            self._on_round()

    async def run(self) -> None:
        connector = aiohttp.TCPConnector(force_close=True, limit=0)
        async with aiohttp.ClientSession(connector=connector) as session:
            while True:
                fleet, interval = self._fleet, float(self._spec.health.probe.interval_seconds)
                awaited, delays = self._retuned.is_set(), _delays(len(self._pods), interval)
                self._retuned.clear()
                if self._pods and awaited:
                    await self._awaited_round(session)
                    self._end_round(fleet)
                elif self._pods and await self._routine_round(session, delays):
                    self._end_round(fleet)
                    interval -= delays[-1]
                await sleep_unless(self._retuned, interval)
