"""The scraper, against stand-in pods on loopback."""

import asyncio
import gzip

import pytest
from msgspec.structs import replace

from ballast.demo.processes import free_port
from ballast.operator import scraper as scraping
from ballast.operator.scraper import MAX_PAGE_BYTES, MAX_PAGES, Scraper, _delays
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
        scraper.aim(world.snapshot())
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


def test_pods_that_hang_do_not_hold_up_the_others(pod):
    with MetricsPod() as hung:
        hung.hanging = True
        world = world_of(*[hung.port] * MAX_PAGES, pod.port, timeoutSeconds=300)
        *waiting, last = scrape(world, lambda results: results[-1])
    assert not any(waiting) and not last.failures


def test_a_round_ends_by_forgetting_the_averages_of_clusters_that_have_gone(pod, monkeypatch):
    world, kept = world_of(pod.port), []
    world.add("here")
    monkeypatch.setattr(scraping.Smoother, "keep_only", lambda _, servers: kept.append(servers))
    scrape(world)
    assert kept[0] == {server_of("here")}


def test_a_routine_round_is_spread_over_at_most_half_of_the_interval():
    assert _delays(3, 30) == [0, 0.1, 0.2]
    assert 14 < max(_delays(1000, 30)) < 15


class Paused:
    """A scraper of two pods, whose pauses last until the test ends them."""

    def __init__(self, world, monkeypatch):
        self.world, self.rounds, self.pauses = world, [], {}
        self.scraper = Scraper(lambda: self.rounds.append(dict(self.scraper.scrapes)))
        monkeypatch.setattr(scraping, "sleep_unless", self._pause)

    async def _pause(self, event, seconds):
        self.pauses[seconds] = None
        while seconds and seconds in self.pauses and not event.is_set():  # noqa: ASYNC110
            await asyncio.sleep(0.005)
        self.pauses.pop(seconds, None)

    async def until(self, condition):
        await run_until(self.running, condition)

    async def end_pause(self, seconds):
        await self.until(lambda: seconds in self.pauses)
        del self.pauses[seconds]

    async def into_second_round(self, first_pod):
        """Its first pod has answered, and its second one waits."""
        self.scraper.aim(self.world.snapshot())
        self.running = asyncio.create_task(self.scraper.run())
        await self.end_pause(30)
        await self.until(lambda: len(first_pod.requests) == 2)
        await asyncio.sleep(0.05)


@pytest.fixture
def second_pod():
    with MetricsPod(page=PAGE) as running:
        yield running


@pytest.fixture
def paused(pod, second_pod, monkeypatch):
    return Paused(world_of(pod.port, second_pod.port, intervalSeconds=30), monkeypatch)


def test_a_routine_rounds_answers_count_together_and_it_keeps_the_interval(paused, pod):
    async def main():
        await paused.into_second_round(pod)
        assert paused.rounds == [paused.scraper.scrapes]
        await paused.end_pause(0.1)
        await paused.until(lambda: 29.9 in paused.pauses)

    asyncio.run(main())
    first, second = paused.rounds
    assert len(first) == 2 and all(second[name].at > first[name].at for name in first)


def test_a_routine_round_gives_way_to_an_awaited_one(paused, pod, second_pod):
    async def main():
        await paused.into_second_round(pod)
        paused.scraper.aim(paused.world.snapshot(), asks_pods=True)
        await paused.until(lambda: not paused.scraper.claims_pending)

    asyncio.run(main())
    assert (len(paused.rounds), len(second_pod.requests)) == (2, 2)


def test_a_pod_that_goes_while_it_waits_for_its_turn_is_not_asked(paused, pod, second_pod):
    async def main():
        await paused.into_second_round(pod)
        paused.world.delete_pod(1)
        paused.scraper.aim(paused.world.snapshot())
        await paused.end_pause(0.1)
        await paused.until(lambda: len(paused.rounds) == 2)

    asyncio.run(main())
    assert len(second_pod.requests) == 1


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
