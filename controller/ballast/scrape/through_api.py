"""One look at the controller pods' metrics through the API server's pod proxy, for the CLI."""

import asyncio
import contextlib
import time

from ballast.kube.api import Api, ApiError, resource_path
from ballast.model.health import Scrape, Usage
from ballast.model.objects import Pod
from ballast.model.policy import PolicySpec
from ballast.model.snapshot import Snapshot
from ballast.scrape.scraper import MAX_PAGES, ScrapeFailed, read_body, read_sample

TOTAL_SECONDS = 20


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
