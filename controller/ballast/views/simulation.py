"""The result of `ballast simulate`, as a table and as an SVG chart."""

import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate, groupby
from statistics import fmean

from ballast.model.fleet import Strategy
from ballast.model.messages import counted
from ballast.views.text import printable, table
from ballast.whatif.simulate import Happening, Simulation

_COLUMN_KEY = """\
PEAK   The busiest shard at its worst, as a multiple of the least that is possible.
MiB    The memory of the busiest pod at its worst.
EXTRA  Clusters moved on scaling in, beyond those of the removed shard.
The rest are the Applications moved, on average: by adding a shard, by removing one, by one
cluster joining or leaving, and by one step in which every cluster's size wanders by about 5%."""


def _subject(simulation: Simulation) -> str:
    """Describe the fleet that was simulated."""
    size = f"{counted(simulation.clusters, 'cluster')} on {counted(simulation.shards, 'shard')}"
    return f"{size} ({simulation.shape})" if simulation.shape else size


def simulation_text(simulation: Simulation) -> str:
    """Return a table with a row for each strategy, followed by its key and the notes."""

    def figure(value: float | None, form: str = "{:.2f}%") -> str:
        return "-" if value is None else form.format(value)

    rows = (
        [
            each.strategy,
            f"{each.worst_peak:.2f}",
            figure(each.worst_mib, "{:,}"),
            figure(each.scale_out_percent),
            figure(each.scale_in_percent),
            figure(each.scale_in_extra_clusters, "{:.1f}"),
            figure(each.turnover_percent),
            figure(each.drift_percent),
        ]
        for each in simulation.outcomes
    )
    header = ["STRATEGY", "PEAK", "MiB", "SCALE OUT", "SCALE IN", "EXTRA", "TURNOVER", "DRIFT"]
    seeds = simulation.seeds
    title = f"{_subject(simulation)}, {counted(len(seeds), 'run')} from seed {seeds[0]}"
    figures = table(header, rows, right=header[1:])
    return "\n\n".join([title, figures, _COLUMN_KEY, *map(printable, simulation.notes)])


# The chart's size, and the edges of its two panels, in pixels.
_WIDTH, _HEIGHT = 900, 400
_TOP, _BOTTOM = 112, 340
_PANEL_WIDTH = 330

_INK = "#1f2328"
_MUTED = "#59636e"
_GRID = "#e4e7eb"
# Each strategy's label, colour and line width. The colours are Okabe and Ito's, which colour-blind
# readers can tell apart.
_LINES = {
    Strategy.BALLAST: ("Ballast", "#0072b2", 3.0),
    Strategy.LEGACY: ("Argo CD legacy", "#d55e00", 1.6),
    Strategy.ROUND_ROBIN: ("Argo CD round-robin", "#e69f00", 1.6),
    Strategy.CONSISTENT_HASHING: ("Argo CD consistent-hashing", "#cc79a7", 1.6),
}
# The label under the steps of each kind. Neighbouring steps with the same label share it.
_PHASES = {
    Happening.INSTALL: "",
    Happening.SCALE_OUT: "+1",
    Happening.JOIN: "turnover",
    Happening.LEAVE: "turnover",
    Happening.SCALE_IN: "\N{MINUS SIGN}1",
    Happening.DRIFT: "Application counts drift",
}


def chart(simulation: Simulation) -> str:
    """Return an SVG image of each strategy's balance and churn, step by step."""
    # By strategy and then by step: that step in each of the runs.
    steps = {each.strategy: list(zip(*each.runs, strict=True)) for each in simulation.outcomes}
    events = [step.event for step in simulation.outcomes[0].runs[0]]
    peaks = {name: [fmean(s.peak for s in at) for at in each] for name, each in steps.items()}
    # The first step only changes over to the strategy, so its moves do not count as churn.
    moved = {
        name: [0, *accumulate(fmean(s.moved_percent for s in at) for at in each[1:])]
        for name, each in steps.items()
    }
    caption = (
        f"Simulated: {_subject(simulation)}, mean of {counted(len(simulation.seeds), 'run')}. "
        "+1 and \N{MINUS SIGN}1 add and remove a shard. Lower is better."
    )
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {_WIDTH} {_HEIGHT}" '
        f'width="{_WIDTH}" height="{_HEIGHT}" role="img" '
        'font-family="Helvetica, Arial, sans-serif" font-size="12">',
        "<title>Balance and churn: Ballast beside Argo CD's three algorithms</title>",
        f'<rect width="{_WIDTH}" height="{_HEIGHT}" rx="8" fill="#fff"/>',
        *_legend(),
        *_heading(24, "Balance", "Busiest shard, as a multiple of the least possible"),
        *_panel(64, peaks, events, lowest=1, form="{:.2f}\N{MULTIPLICATION SIGN}"),
        *_heading(464, "Churn", "Applications moved so far, as a share of the fleet"),
        *_panel(504, moved, events, lowest=0, form="{:.0f}%"),
        _text(24, _HEIGHT - 16, caption, _MUTED),
        "</svg>",
    ]
    return "\n".join(parts) + "\n"


def _text(x: float, y: float, text: str, colour: str, extra: str = "") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" fill="{colour}"{extra and " " + extra}>{text}</text>'


def _legend() -> Iterator[str]:
    x = 24.0
    for label, colour, width in _LINES.values():
        yield f'<path d="M{x:.0f} 28h24" stroke="{colour}" stroke-width="{width + 1}"/>'
        yield _text(x + 30, 32, label, _INK, 'font-size="13"')
        x += 60 + 7 * len(label)


def _heading(x: float, title: str, meaning: str) -> Iterator[str]:
    yield _text(x, 72, title, _INK, 'font-size="16" font-weight="bold"')
    yield _text(x, 91, meaning, _MUTED)


def _panel(
    left: float,
    series: Mapping[Strategy, Sequence[float]],
    events: Sequence[Happening],
    lowest: float,
    form: str,
) -> Iterator[str]:
    """Yield the SVG elements of one line chart, with a line for each strategy.

    Its vertical axis starts at `lowest`, and `form` formats the values.
    """
    # The grid has at most five intervals, each of 1, 2 or 5 times a power of ten.
    span = max(max(map(max, series.values())) - lowest, 0.1 if lowest else 5)
    scale = 10 ** math.floor(math.log10(span / 5))
    tick = next(scale * each for each in (1, 2, 5, 10) if scale * each * 5 >= span)
    ticks = math.ceil(span / tick)

    def x(step: float) -> float:
        return left + _PANEL_WIDTH * step / (len(events) - 1)

    def y(value: float) -> float:
        return float(_BOTTOM - (_BOTTOM - _TOP) * (value - lowest) / (tick * ticks))

    start = 0
    for phase, run in groupby(events[1:], key=_PHASES.get):
        end = start + len(list(run))
        if end - start == 1:
            box = f'x="{x(start):.1f}" y="{_TOP}" width="{x(end) - x(start):.1f}"'
            yield f'<rect {box} height="{_BOTTOM - _TOP}" fill="#f1f3f5"/>'
        yield _text(x((start + end) / 2), _BOTTOM + 17, str(phase), _MUTED, 'text-anchor="middle"')
        start = end
    for value in (lowest + tick * number for number in range(ticks + 1)):
        yield f'<path d="M{left} {y(value):.1f}h{_PANEL_WIDTH}" stroke="{_GRID}"/>'
        yield _text(left - 6, y(value) + 4, form.format(value), _MUTED, 'text-anchor="end"')
    label_at = math.inf
    for strategy, values in sorted(series.items(), key=lambda each: each[1][-1]):
        _, colour, width = _LINES[strategy]
        points = " ".join(f"{x(step):.1f},{y(value):.1f}" for step, value in enumerate(values))
        stroke = f'stroke="{colour}" stroke-width="{width}" stroke-linejoin="round"'
        yield f'<polyline points="{points}" fill="none" {stroke}/>'
        # The labels go from the lowest line up, each at least a line of text above the last.
        label_at = min(y(values[-1]) + 4, label_at - 13)
        label = form.format(values[-1])
        yield _text(left + _PANEL_WIDTH + 6, label_at, label, colour, 'font-weight="bold"')
