from ballast.discovery.activity import RatePeriod, intervals_between
from ballast.model.snapshot import Sample, Scrape


def test_the_total_counts_every_kind_and_the_busiest_are_named():
    def sample(seconds):
        events = {f"Kind{rate}": rate * seconds for rate in range(1, 31)}
        return Sample(claimed=frozenset({"a"}), events={"a": events})

    period = RatePeriod(sample(0))
    for at in (15, 30, 45):
        period.add(intervals_between(sample(at - 15), sample(at), 15), sample(at), 15)
    pod, clusters = period.figures(Scrape(), sample(45))

    for signals in (pod.signals, clusters["a"]):
        assert signals.events == 465
        assert signals.busiest_kinds == {"Kind30": 30, "Kind29": 29, "Kind28": 28}
        assert signals.least_events == 30
