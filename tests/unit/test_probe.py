"""The scraper, against stand-in pods on loopback."""

import asyncio
import gzip

import pytest
from msgspec.structs import replace

from ballast.demo.processes import free_port
from ballast.operator import scraper as scraping
from ballast.operator.scraper import MAX_PAGE_BYTES, MAX_PAGES, Scraper
from tests.support.metrics_pod import MetricsPod
from tests.support.world import World, server_of

PAGE = 'argocd_app_info{dest_server="https://a.invalid",name="x"} 1\n'


def world_of(*ports, **probe):
    world = World(len(ports), health={"probe": {"enabled": True, "intervalSeconds": 1, **probe}})
    for shard, port in enumerate(ports):
        container = replace(world.pod(shard).container, metrics_port=port)
        world.set_pod(shard, addresses=("127.0.0.1",), container=container)
    return world


async def run_until(running, condition):
    async with asyncio.timeout(60):
        while not condition():
            assert not running.done(), running.exception()
            await asyncio.sleep(0.005)


def scrape(world, until=None):
    """Each pod's result by shard, after one round or as soon as `until(results)` holds."""

    async def main():
        ended = asyncio.Event()
        scraper = Scraper(ended.set)
        scraper.aim(world.snapshot(), asks_pods=False)
        running = asyncio.create_task(scraper.run())

        def results():
            return [scraper.scrapes.get(world.pod(shard).name) for shard in world.ordinals()]

        await run_until(running, lambda: until(results()) if until else ended.is_set())
        running.cancel()
        return results()

    return asyncio.run(main())


@pytest.fixture
def pod():
    with MetricsPod(page=PAGE) as running:
        yield running


def test_it_reads_the_configured_path_of_ready_pods_only(pod):
    world = world_of(pod.port, pod.port, path="/other")
    world.set_pod(1, ready=False)
    good, unready = scrape(world)
    assert good.sample.claimed == {"https://a.invalid"} and unready is None
    assert pod.requests == ["/other"]


def test_failures_are_counted_in_a_row_and_a_success_ends_them(pod):
    pod.status = 503

    def recovered(results):
        if results[0] and results[0].failures >= 2:
            assert results[0].error == "HTTP 503"
            pod.status = 200
        return results[0] and not results[0].failures

    assert scrape(world_of(pod.port), recovered)[0].sample.claimed and len(pod.requests) >= 3


def test_a_redirect_is_a_failure_and_is_not_followed(pod):
    with MetricsPod() as elsewhere:
        pod.status, pod.headers = 302, {"Location": f"http://127.0.0.1:{elsewhere.port}/metrics"}
        assert scrape(world_of(pod.port))[0].error == "HTTP 302"
        assert not elsewhere.requests


def test_a_proxy_in_the_environment_is_not_used(pod, monkeypatch):
    with MetricsPod() as proxy:
        monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{proxy.port}")
        monkeypatch.setenv("no_proxy", "")
        assert not scrape(world_of(pod.port))[0].failures and not proxy.requests


def test_a_name_is_no_address(pod):
    world = world_of(pod.port)
    world.set_pod(0, addresses=("localhost",))
    assert scrape(world)[0].failures == 1 and not pod.requests


@pytest.mark.parametrize("zipped", [False, True])
def test_a_page_over_the_limit_is_a_failure(pod, zipped):
    pod.page = b"#" * (MAX_PAGE_BYTES + 1)
    if zipped:
        pod.page, pod.headers = gzip.compress(pod.page, 1), {"Content-Encoding": "gzip"}
    assert scrape(world_of(pod.port, timeoutSeconds=50))[0].error == "the page is over 32 MiB"


def test_a_failure_says_what_went_wrong(pod):
    pod.headers = {"Content-Length": 1000}
    errors = [each.error for each in scrape(world_of(pod.port, free_port()))]
    assert errors == ["no whole HTTP answer", "connection refused"]
    pod.hanging = True
    assert scrape(world_of(pod.port, timeoutSeconds=1))[0].error == "timed out after 1 s"


def test_pods_that_hang_do_not_make_the_others_fail(pod):
    with MetricsPod() as hung:
        hung.hanging = True
        *waiting, last = scrape(world_of(*[hung.port] * MAX_PAGES, pod.port, timeoutSeconds=2))
    assert all(each.failures for each in waiting) and not last.failures


def test_a_round_ends_by_forgetting_the_averages_of_clusters_that_have_gone(pod, monkeypatch):
    world, kept = world_of(pod.port), []
    world.add("here")
    monkeypatch.setattr(scraping.Smoother, "keep_only", lambda _, servers: kept.append(servers))
    scrape(world)
    assert kept[0] == {server_of("here")}


class Held:
    """A scraper of two pods, whose first round waits for the first pod until the test goes on."""

    def __init__(self, first, second):
        self.first, self.second, self.rounds = first, second, []
        self.world = world_of(first.port, second.port, intervalSeconds=3600, timeoutSeconds=300)
        self.scraper = Scraper(lambda: self.rounds.append(dict(self.scraper.scrapes)))

    def aim(self):
        self.scraper.aim(self.world.snapshot(), asks_pods=True)

    async def until(self, condition):
        await run_until(self.running, condition)

    async def start(self):
        self.first.hanging = True
        self.aim()
        self.running = asyncio.create_task(self.scraper.run())
        await self.until(lambda: self.first.requests)

    async def go_on(self):
        self.first.hanging = False
        await self.until(lambda: self.rounds)


@pytest.fixture
def held(pod):
    with MetricsPod(page=PAGE) as second:
        yield Held(pod, second)


def test_a_rounds_answers_count_together(held):
    async def main():
        await held.start()
        await held.until(lambda: held.second.requests)
        await asyncio.sleep(0.2)
        assert not held.scraper.scrapes and held.scraper.claims_pending
        await held.go_on()
        assert len(held.rounds[0]) == 2 and not held.scraper.claims_pending

    asyncio.run(main())


def test_a_secret_that_comes_during_a_round_calls_for_another(held):
    async def main():
        await held.start()
        held.world.add("new")
        held.aim()
        await held.go_on()
        await held.until(lambda: not held.scraper.claims_pending)

    asyncio.run(main())
    assert len(held.rounds) == len(held.second.requests) == 2


def test_an_answer_does_not_count_for_a_container_that_was_killed_during_the_round(held):
    async def main():
        await held.start()
        held.world.now += 1
        held.world.set_pod(1, crash="OOMKilled")
        held.aim()
        await held.go_on()

    asyncio.run(main())
    assert held.rounds[0].keys() == {held.world.pod(0).name}


def test_a_pod_that_is_replaced_between_two_snapshots_is_asked_at_once(held):
    async def main():
        await held.start()
        await held.go_on()
        held.world.set_pod(1, uid="another")
        held.scraper.aim(held.world.snapshot(), asks_pods=False)
        assert held.scraper.pods_unasked
        await held.until(lambda: not held.scraper.pods_unasked)

    asyncio.run(main())
    assert len(held.second.requests) == 2


def test_a_pod_that_goes_while_it_waits_for_its_turn_is_not_asked(held):
    async def main():
        held.scraper._requests = asyncio.Semaphore(1)
        await held.start()
        held.world.delete_pod(1)
        held.aim()
        await held.go_on()

    asyncio.run(main())
    assert not held.second.requests


@pytest.mark.parametrize(
    ("page", "error"),
    [
        ("", "the page holds no metrics"),
        ("<html>\nError 404\n</html>", "the page holds no metrics"),
        ("# HELP go_goroutines Goroutines.\n", "the page holds no metrics"),
        ('argocd_app_info{cluster="a"} 1\n', "the page's argocd_ series cannot be read"),
    ],
)
def test_a_page_that_yields_nothing_is_a_failure(pod, page, error):
    pod.page = page
    (result,) = scrape(world_of(pod.port))
    assert (result.failures, result.error) == (1, error)


@pytest.mark.parametrize("rest", ["", 'argocd_app_info{dest_server="",name="invalid"} 1\n'])
def test_a_pod_with_no_clusters_is_healthy(pod, rest):
    pod.page = f"# TYPE go_goroutines gauge\ngo_goroutines 42\n{rest}"
    (result,) = scrape(world_of(pod.port))
    assert not result.failures and not result.sample.claimed
