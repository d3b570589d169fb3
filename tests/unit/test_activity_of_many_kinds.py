from ballast.discovery.activity import RatePeriod, intervals_between
from ballast.model.snapshot import ByKind, Sample, Scrape


def figures_of(*counters):
    """The signals of a pod and of its one cluster, whose counters are read 15 s apart."""
    first, *later = samples = [
        Sample(claimed=frozenset("a"), events={"a": ByKind.of(tuple(each), each.values())})
        for each in counters
    ]
    period = RatePeriod(first)
    for before, sample in zip(samples, later, strict=False):
        period.add(intervals_between(before, sample, 15), sample, 15)
    pod, clusters = period.figures(Scrape(), later[-1])
    return pod.signals, clusters["a"]


def test_the_total_counts_every_kind_and_the_busiest_are_named():
    counters = ({f"Kind{n}": n * at for n in range(1, 31)} for at in (0, 15, 30, 45))
    for signals in figures_of(*counters):
        assert signals.events == 465
        assert signals.busiest_kinds == {"Kind30": 30, "Kind29": 29, "Kind28": 28}
        assert signals.least_events == 30


def test_a_kind_that_starts_quiet_or_late_has_all_its_events_counted():
    def others(count):
        return {f"Kind{n}": count for n in range(10)}

    counters = (
        others(0) | {"Quiet": 0},
        others(60) | {"Quiet": 30},
        {"Late": 450} | others(60) | {"Quiet": 330},
    )
    for signals in figures_of(*counters):
        assert signals.busiest_kinds == {"Late": 15, "Quiet": 11, "Kind0": 2}
        assert signals.least_events == 0
