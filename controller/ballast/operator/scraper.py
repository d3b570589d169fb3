"""Reads the metrics page of each ready controller pod.

One page serves four ends: the health probe, measured load, measured memory, and evidence of which
clusters the pod runs. A round asks all pods. It starts after the probe's interval, or
sooner when a decision waits for the answers. Those count together at the round's end, since
costs that were learnt from only some of the pods would be off.
"""

import asyncio
import ipaddress
import os
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import aiohttp
from msgspec.structs import replace
from yarl import URL

from ballast.discovery.metrics import Smoother, page_defect, read_page
from ballast.kube.tasks import sleep_unless
from ballast.model.objects import Pod
from ballast.model.policy import PolicySpec
from ballast.model.snapshot import Cluster, Sample, Scrape, Snapshot

MAX_PAGE_BYTES = 32 * 2**20
# Several pods may be slow to answer at once. Each answer that waits for its turn holds a few
# hundred KB, and each page that is being read is held whole.
_MAX_REQUESTS = 20
MAX_PAGES = 4
# Pages are parsed in a thread, so that a large one does not hold up the Lease. More threads than
# one would only take the interpreter from a decision more often.
_READER = ThreadPoolExecutor(max_workers=1)


class ScrapeFailed(Exception):
    """A pod gave no usable page. The message says why."""


async def read_body(response: aiohttp.ClientResponse) -> bytes:
    """Return the page in a response, or raise ScrapeFailed if it is too large."""
    page = bytearray()
    async for chunk in response.content.iter_any():
        page += chunk
        if len(page) > MAX_PAGE_BYTES:
            raise ScrapeFailed(f"the page is over {MAX_PAGE_BYTES // 2**20} MiB")
    return bytes(page)


def read_sample(page: bytes, pod: Pod, stand_ins: Mapping[str, str]) -> Sample:
    """Return what a pod's page says, or raise ScrapeFailed if nothing in it can be read."""
    sample = read_page(page, pod.container.go, stand_ins)
    if sample == Sample(go=sample.go) and (defect := page_defect(page)):
        raise ScrapeFailed(defect)
    return sample


class _Secrets(NamedTuple):
    """The UIDs of all cluster Secrets, and of those that name no shard."""

    uids: set[str]
    shardless: set[str]


class _Answer(NamedTuple):
    pod: Pod
    # A sample, or the reason why there is none.
    result: Sample | str
    at: float


class Scraper:
    """Keeps `scrapes` up to date, by pod name. `on_round` is called when a round brings news."""

    def __init__(self, on_round: Callable[[], None]) -> None:
        self._on_round = on_round
        self.scrapes: dict[str, Scrape] = {}
        self._spec = PolicySpec()
        self._pods: dict[str, Pod] = {}
        self._clusters: tuple[Cluster, ...] = ()
        self._stand_ins: Mapping[str, str] = {}
        self._smoother = Smoother()
        self._round_wanted = asyncio.Event()
        self._requests = asyncio.Semaphore(_MAX_REQUESTS)
        self._pages = asyncio.Semaphore(MAX_PAGES)
        # The Secrets as they are, and as they were at the start of the last finished round. Both
        # are None unless decisions ask which clusters the pods run.
        self._secrets: _Secrets | None = None
        self._asked_about: _Secrets | None = None

    @property
    def claims_pending(self) -> bool:
        """Whether the pods have yet to say which clusters they run, since the fleet last changed.

        A Secret that comes or goes can shift every cluster that has no shard.
        """
        if self._secrets is None:
            return True
        if self._asked_about is None:
            return bool(self._pods)
        return (
            self._secrets.uids != self._asked_about.uids
            or not self._secrets.shardless <= self._asked_about.shardless
        )

    @property
    def pods_unasked(self) -> bool:
        """Whether some pod has yet to be scraped for the first time."""
        return bool(self._pods.keys() - self.scrapes.keys())

    def aim(self, snapshot: Snapshot, asks_pods: bool) -> None:
        """Take the pods and the settings from a snapshot, and start a round if they call for one.

        `asks_pods` says that decisions need to know which clusters the pods run.
        """
        spec = snapshot.spec
        members = snapshot.pods if spec.scrapes or spec.memory.enabled or asks_pods else ()
        pods = {
            each.pod.name: each.pod for each in members if each.pod.addresses and each.pod.ready
        }
        # A pod can be replaced between two snapshots, so its name does not tell whether it is new.
        any_new = not all(map(self._is_current, pods.values()))
        if any_new or spec.health.probe != self._spec.health.probe:
            self._round_wanted.set()
        # What an earlier container said is no evidence of this one.
        self.scrapes = {
            name: scrape
            for name, scrape in self.scrapes.items()
            if name in pods and self._is_current(pods[name])
        }
        self._spec = spec
        self._pods = pods
        self._clusters = snapshot.clusters
        self._stand_ins = snapshot.stand_ins
        self._secrets = _secrets_in(snapshot) if asks_pods else None
        if not asks_pods or not pods or self.pods_unasked:
            self._asked_about = None
        if asks_pods and self.claims_pending:
            self._round_wanted.set()

    async def run(self) -> None:
        """Scrape until cancelled."""
        connector = aiohttp.TCPConnector(force_close=True, limit=0)
        async with aiohttp.ClientSession(connector=connector) as session:
            while True:
                self._round_wanted.clear()
                if self._pods:
                    await self._round(session)
                await sleep_unless(self._round_wanted, self._spec.health.probe.interval_seconds)

    async def _round(self, session: aiohttp.ClientSession) -> None:
        secrets = self._secrets
        answers = await asyncio.gather(*(self._ask(session, pod) for pod in self._pods.values()))
        for answer in answers:
            if answer and self._is_current(answer.pod):
                self._note(answer)
        self._smoother.keep_only({cluster.server for cluster in self._clusters})
        # Pods that stay out of reach give nothing new to decide on.
        threshold = self._spec.health.probe.failure_threshold
        in_reach = any(each.failures <= threshold for each in self.scrapes.values())
        if in_reach or secrets is not self._asked_about:
            self._on_round()
        self._asked_about = secrets

    def _is_current(self, pod: Pod) -> bool:
        """Return whether the scraper is aimed at this very pod, and this run of its container."""
        known = self._pods.get(pod.name)
        return known is not None and (known.uid, known.started_at) == (pod.uid, pod.started_at)

    async def _ask(self, session: aiohttp.ClientSession, pod: Pod) -> _Answer | None:
        """Return the pod's answer, or None if the pod went while its request waited for a turn."""
        async with self._requests:
            # The address of a pod that has gone may be someone else's by now.
            if not self._is_current(pod):
                return None
            try:
                return _Answer(pod, await self._sample(session, pod), time.time())
            except ScrapeFailed as error:
                return _Answer(pod, str(error), time.time())

    async def _sample(self, session: aiohttp.ClientSession, pod: Pod) -> Sample:
        """Read the pod's page, or raise ScrapeFailed.

        The request goes only to the pod's own IP address: no name is resolved, and no redirect
        is followed.
        """
        probe = self._spec.health.probe
        try:
            host = str(ipaddress.ip_address(pod.addresses[0]))
            port = pod.container.metrics_port
            url = URL.build(scheme="http", host=host, port=port, path=probe.path)
            deadline = time.monotonic() + probe.timeout_seconds
            async with asyncio.timeout(probe.timeout_seconds):
                response = await session.get(url, allow_redirects=False)
            # The wait for other pods' pages does not count towards this pod's timeout.
            left = deadline - time.monotonic()
            async with response:
                if response.status != 200:
                    raise ScrapeFailed(f"HTTP {response.status}")
                async with self._pages:
                    async with asyncio.timeout(left):
                        page = await read_body(response)
                    reading = _READER.submit(read_sample, page, pod, self._stand_ins)
                    return await asyncio.wrap_future(reading)
        except TimeoutError:
            raise ScrapeFailed(f"timed out after {probe.timeout_seconds} s") from None
        except OSError as error:
            cause = os.strerror(error.errno).lower() if error.errno else "no answer"
            raise ScrapeFailed(cause) from None
        except (aiohttp.ClientError, ValueError):
            raise ScrapeFailed("no whole HTTP answer") from None

    def _note(self, answer: _Answer) -> None:
        """Take a sample into the pod's averages, or count a failure."""
        before = self.scrapes.get(answer.pod.name, Scrape())
        if isinstance(answer.result, Sample):
            half_life = self._spec.load.smoothing_seconds
            after = self._smoother.absorb(before, answer.result, answer.at, half_life)
        else:
            failures = before.failures + 1
            after = replace(
                before, failures=failures, error=answer.result, objects={}, reconcile_seconds={}
            )
        self.scrapes[answer.pod.name] = after


def _secrets_in(snapshot: Snapshot) -> _Secrets:
    secrets = [s for each in (*snapshot.clusters, *snapshot.unlisted) for s in each.secrets]
    return _Secrets({s.uid for s in secrets}, {s.uid for s in secrets if s.shard is None})
