"""The Grafana dashboard."""

import itertools
import json

from grafana_foundation_sdk.builders import dashboard
from grafana_foundation_sdk.cog.encoder import JSONEncoder
from grafana_foundation_sdk.models import dashboard as model

from tests.generated.panels import (
    DATASOURCE,
    bars,
    counter,
    figure,
    gauge,
    lines,
    quantile,
    series,
    stacked,
    steps,
    with_limit,
)

STUCK = {
    "stalled": gauge("clusters_stalled"),
    "handover overdue": gauge("handovers_overdue"),
    "contested": gauge("clusters_contested"),
    "two owners or none": gauge("clusters_misclaimed"),
    "quarantined": gauge("clusters_held", 'reason="Quarantined"'),
}


def at_a_glance():
    yield figure(
        "Balanced",
        "Every shard is within its bound, and no move is pending.",
        gauge("balanced"),
        steps("orange", (1, "green")),
        words=("No", "Yes"),
    )
    yield figure(
        "Busiest shard",
        "The busiest shard's load against its fair share. The default bound is 110%.",
        gauge("imbalance_ratio"),
        steps("green", (1.11, "orange"), (1.5, "red")),
        unit="percentunit",
    )
    yield figure(
        "Moves pending",
        "Clusters that are not at their target yet.",
        gauge("moves_pending"),
        steps("green", (1, "blue")),
    )
    yield figure(
        "Moves unconfirmed",
        "Clusters that have moved, and that their new shard has not yet been seen to work on.",
        gauge("handovers_unconfirmed"),
        steps("green", (1, "blue")),
    )
    yield figure(
        "Stuck",
        "The sum of the panel 'Stuck clusters'. `ballast status` names them.",
        " + ".join(STUCK.values()),
        steps("green", (1, "red")),
    )
    yield figure(
        "Operator",
        "A replica leads, its policy is in force, and its view is current.",
        f"max({series('leader')} * {series('ready')} * (1 - {series('report_stale')}))"
        " or vector(0)",
        steps("red", (1, "green")),
        words=("Not working", "Working"),
    )


def moves():
    yield bars(
        "Reassignments by reason",
        "Clusters moved to another shard, counted once the write has succeeded.",
        {"{{reason}}": counter("reassignments_total", by="reason") + " > 0"},
        span=12,
    )
    yield bars(
        "Applications moved",
        "The Applications of those clusters: what the moves cost.",
        {"{{reason}}": counter("reassigned_applications_total", by="reason") + " > 0"},
        span=12,
    )
    yield stacked(
        "Moves waiting",
        "Clusters whose move or pin waits, by what for.",
        {"{{reason}}": gauge("moves_waiting", by="reason") + " > 0"},
        span=12,
    )
    yield bars(
        "Writes that are not moves",
        "First shards of new and existing clusters, values put back, and writes that failed.",
        {
            "{{kind}} cluster": counter("first_placements_total", by="kind"),
            "restored": counter("restores_total"),
            "failed": counter("write_errors_total"),
        },
        span=12,
    )


def load():
    shard = "shard {{shard}}"
    used = f"{gauge('shard_load', by='shard')} / ({gauge('shard_bound', by='shard')} > 0)"
    description = "Each shard's load as a part of its own bound. Above the line, it sheds."
    against = lines("Load against the bound", description, {shard: used}, "percentunit", span=12)
    yield with_limit(against, 1)
    yield lines(
        "Load by shard",
        "Load as the policy defines it: by default, Applications.",
        {shard: gauge("shard_load", by="shard")},
        span=12,
    )
    yield lines(
        "Clusters by shard",
        "Uneven counts are expected: Ballast evens out load, not clusters.",
        {shard: gauge("shard_clusters", by="shard")},
        span=6,
    )
    signal = gauge("shard_signal", by="shard, signal")
    yield lines(
        "Evenness of each signal",
        "The busiest shard against the mean. A signal far above 100% may belong in spec.load.",
        {"{{signal}}": f"max by (signal) ({signal}) / (avg by (signal) ({signal}) > 0)"},
        "percentunit",
        span=6,
    )
    yield stacked(
        "Shared clusters",
        "Each member's Applications, for the clusters of spec.split.",
        {"{{name}} on shard {{shard}}": gauge("split_applications", by="name, shard")},
        span=6,
    )
    yield stacked(
        "Clusters held",
        "Clusters whose shard Ballast does not choose, by why. Their load still counts.",
        {"{{reason}}": gauge("clusters_held", by="reason") + " > 0"},
        span=6,
    )


def handovers():
    yield lines(
        "Handover time",
        "From a move until the new shard is seen to work, over the last 15 minutes.",
        {
            "median": quantile(0.5, "handover_duration_seconds", "15m"),
            "95th percentile": quantile(0.95, "handover_duration_seconds", "15m"),
        },
        "s",
    )
    yield stacked("Stuck clusters", "Each of these has an alert and a runbook.", STUCK)
    yield stacked(
        "Stalled clusters by name",
        "The largest clusters that nobody reconciles.",
        {"{{name}}": gauge("stalled_cluster_info", by="name")},
    )


def shards():
    yield stacked(
        "Shard health",
        "A warning shard takes less. A critical one is emptied.",
        {"{{state}}": f"sum by (state) ({gauge('shard_health', by='shard, state')})"},
        span=6,
    )
    yield lines(
        "Weight by shard",
        "The effective weight, which sets a shard's fair share.",
        {"shard {{shard}}": gauge("shard_weight", by="shard")},
        span=6,
    )
    yield lines(
        "Shard count",
        "The shards in use, those being drained, and the number that the load needs.",
        {
            "in use": gauge("shards"),
            "draining": f"sum({gauge('shard_draining', by='shard')})",
            "recommended": gauge("recommended_shards"),
        },
        span=6,
    ).decimals(0)
    yield stacked(
        "Resizing",
        "The Resizing condition's reason. Empty unless spec.scaling.mode is Auto.",
        {"{{reason}}": gauge("resize_info", by="reason")},
        span=6,
    )


def operator():
    yield stacked(
        "Problems",
        "What the ShardPolicy's status.problems lists, advice aside.",
        {"{{reason}}": gauge("problems", by="reason")},
        span=6,
    )
    yield stacked(
        "Leader", "The replica that holds the Lease.", {"{{pod}}": gauge("leader", by="pod")}, 6
    )
    yield lines(
        "Decision time",
        "How long one decision for the whole fleet takes. An idle Ballast makes none.",
        {"95th percentile": quantile(0.95, "loop_duration_seconds")},
        "s",
        span=6,
    )
    yield lines(
        "Staleness",
        "How long a replica has been without a current view of the API server.",
        {"{{pod}}": gauge("report_stale_seconds", by="pod")},
        "s",
        span=6,
    )


ROWS = {
    "Is it balanced? Is anything moving? Is anything stuck?": at_a_glance,
    "Moves": moves,
    "Load": load,
    "Handovers": handovers,
    "Health and size": shards,
    "Operator": operator,
}


def text():
    namespace = (
        dashboard.QueryVariable("namespace")
        .id("namespace")
        .label("Namespace")
        .datasource(DATASOURCE)
        .query("label_values(ballast_build_info, namespace)")
        .refresh(model.VariableRefresh.ON_TIME_RANGE_CHANGED)
        .sort(model.VariableSort.ALPHABETICAL_ASC)
    )
    board = (
        dashboard.Dashboard("Ballast")
        .uid("ballast")
        .description("How Argo CD's clusters are spread over its shards, and what moves.")
        .tags(["argocd", "ballast"])
        .time("now-6h", "now")
        .refresh("1m")
        .tooltip(model.DashboardCursorSync.CROSSHAIR)
        .with_variable(
            dashboard.DatasourceVariable("datasource")
            .id("datasource")
            .label("Data source")
            .type("prometheus")
        )
        .with_variable(namespace)
    )
    ids = itertools.count(1)
    for title, panels in ROWS.items():
        board.with_row(dashboard.Row(title).id(next(ids)))
        for panel in panels():
            board.with_panel(panel.id(next(ids)))
    return json.dumps(board.build(), cls=JSONEncoder, indent=2, sort_keys=True) + "\n"
