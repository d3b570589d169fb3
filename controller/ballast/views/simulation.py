"""A simulation as text."""

from ballast.model.words import counted
from ballast.planning.whatif.simulate import Simulation
from ballast.views.text import printable, table

_LEGEND = """\
PEAK   The busiest shard at its worst, as a multiple of the least that is possible.
MiB    The memory of the busiest pod at its worst.
EXTRA  Clusters moved on scaling in, beyond those of the removed shard.
The rest are the Applications moved, on average: by adding a shard, by removing one, by one
cluster joining or leaving, and by one step in which every cluster's size wanders by about 5%."""


def subject(simulation: Simulation) -> str:
    size = f"{counted(simulation.clusters, 'cluster')} on {counted(simulation.shards, 'shard')}"
    return f"{size} ({simulation.shape})" if simulation.shape else size


def simulation_text(simulation: Simulation) -> str:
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
    title = f"{subject(simulation)}, {counted(len(seeds), 'run')} from seed {seeds[0]}"
    figures = table(header, rows, right=header[1:])
    return "\n\n".join([title, figures, _LEGEND, *map(printable, simulation.notes)])
