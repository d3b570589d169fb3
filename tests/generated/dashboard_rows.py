"""The dashboard's panels, row by row."""

from tests.generated.panels import (
    bars,
    counter,
    figure,
    gauge,
    lines,
    quantile,
    rows,
    series,
    stacked,
    steps,
    tiles,
    with_limit,
    word,
)

STUCK = {
    "stalled": gauge("clusters_stalled"),
    "handover overdue": gauge("handovers_overdue"),
    "contested": gauge("clusters_contested"),
    "two owners or none": gauge("clusters_misclaimed"),
    "quarantined": gauge("clusters_held", 'reason="Quarantined"'),
}


SHARD = "shard {{shard}}"
TROUBLE = (
    "max by (shard) ("
    + series("shard_health", 'state="warning"')
    + " or 2 * "
    + series("shard_health", 'state="critical"')
    + f" or 3 * {series('shard_crash_looping')})"
)
# Ballast's own figure stands in for a pod that it cannot scrape.
MEMORY = (
    f"({gauge('shard_resident_memory_bytes', by='shard')}"
    f" or {gauge('shard_memory_bytes', by='shard')})"
)
OF_THE_LIMIT = f"{MEMORY} / {gauge('shard_memory_limit_bytes', by='shard')}"
PEAK_OF_THE_LIMIT = (
    f"{gauge('shard_memory_peak_bytes', by='shard')}"
    f" / {gauge('shard_memory_limit_bytes', by='shard')}"
)
MOVES = f"1000 * {gauge('move_timestamp_seconds', by='name, from, to, reason')}"


def trouble():
    yield tiles(
        "Shards",
        "Each shard that is unwell. `ballast status` says why.",
        {SHARD: f"{TROUBLE} > 0", "every shard": f"max({TROUBLE}) == 0"},
        steps("green", (1, "orange"), (2, "red")),
        words=("Well", "Warning", "Down", "Crash loop"),
        span=8,
    )
    problems = gauge("problems", by="reason")
    yield tiles(
        "Problems now",
        "What status.problems lists, advice aside. `ballast doctor` gives each fix.",
        {"{{reason}}": problems, "problems": f"0 * {gauge('shards')} unless on () {problems}"},
        steps("green", (1, "red")),
        span=8,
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


def pods():
    description = "Resident memory and each pod's peak. Empty where the pods have no limit."
    queries = {SHARD: OF_THE_LIMIT, f"{SHARD} peak": PEAK_OF_THE_LIMIT}
    against = lines("Memory against the limit", description, queries, "percentunit", 12)
    yield with_limit(against, 1).no_value("The pods have no memory limit, or cannot be scraped")
    yield lines(
        "Memory by shard",
        "Resident memory. Compare the highest line before and after the marks, which are moves.",
        {SHARD: MEMORY},
        "bytes",
        span=12,
    )
    yield lines(
        "Restarts",
        "Restarts of the controller in each shard's present Pod.",
        {SHARD: gauge("shard_restarts", by="shard")},
    ).decimals(0)
    yield lines(
        "Queue depth",
        "Applications that wait for a refresh or a sync. A line that stays up is a pod that lags.",
        {SHARD: gauge("shard_queue_depth", by="shard")},
    ).decimals(0)
    yield lines(
        "Memory limit",
        "The lowest limit of any pod, the highest peak, and the limits that the fleet needs.",
        {
            "set": f"min({series('shard_memory_limit_bytes')})",
            "highest peak": f"max({series('shard_memory_peak_bytes')})",
            "needed": gauge("memory_needed_limit_bytes"),
            "needed to lose a shard": gauge("memory_failover_limit_bytes"),
        },
        "bytes",
    )


def moves_now():
    yield figure(
        "Balanced",
        "Every shard is within its bound, and no move is pending.",
        gauge("balanced"),
        steps("orange", (1, "green")),
        words=("No", "Yes"),
        span=6,
    )
    yield figure(
        "Busiest shard",
        "The busiest shard's load against its fair share. The default bound is 110%.",
        gauge("imbalance_ratio"),
        steps("green", (1.11, "orange"), (1.5, "red")),
        unit="percentunit",
        span=6,
    )
    yield figure(
        "Moves pending",
        "Clusters that are not at their target yet.",
        gauge("moves_pending"),
        steps("green", (1, "blue")),
        span=6,
    )
    yield figure(
        "Moves unconfirmed",
        "Clusters that have moved, and that their new shard has not yet been seen to work on.",
        gauge("handovers_unconfirmed"),
        steps("green", (1, "blue")),
        span=6,
    )
    yield rows(
        "Latest moves",
        "Each cluster's last move, for the 100 that moved last.",
        MOVES,
        {"name": "Cluster", "from": "From", "to": "To", "reason": "Why", "Value": "When"},
        "dateTimeAsIso",
        span=24,
    )


def moves():
    yield from moves_now()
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
    columns = {"name": "Cluster", "shard": "Shard"}
    yield rows(
        "Clusters by memory",
        "What each of the 100 largest clusters adds to its pod.",
        gauge("cluster_memory_bytes", by="name, shard"),
        columns | {"Value": "Memory"},
        "bytes",
        span=12,
    )
    yield rows(
        "Clusters by load",
        "The load of the same clusters. `ballast explain` shows any other.",
        gauge("cluster_load", by="name, shard"),
        columns | {"Value": "Load"},
        span=12,
    )
    used = f"{gauge('shard_load', by='shard')} / ({gauge('shard_bound', by='shard')} > 0)"
    description = "Each shard's load as a part of its own bound. Above the line, it sheds."
    against = lines("Load against the bound", description, {SHARD: used}, "percentunit", span=12)
    yield with_limit(against, 1)
    yield lines(
        "Load by shard",
        "Load as the policy defines it: by default, Applications.",
        {SHARD: gauge("shard_load", by="shard")},
        span=12,
    )
    yield lines(
        "Clusters by shard",
        "Uneven counts are expected: Ballast evens out load, not clusters.",
        {SHARD: gauge("shard_clusters", by="shard")},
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


def activity():
    yield lines(
        "CPU by shard",
        "Cores. `ballast top` says what would lighten a pod.",
        {SHARD: gauge("shard_cpu_cores", by="shard")},
    )
    yield lines(
        "Watch events by shard",
        "Events a second. Each costs CPU, whether or not an Application manages its object.",
        {SHARD: gauge("shard_events_per_second", by="shard")},
    )
    yield rows(
        "Busiest kinds",
        "The 100 kinds with the most watch events, of at most three for each cluster.",
        gauge("kind_events_per_second", by="name, kind"),
        {"name": "Cluster", "kind": "Kind", "Value": "Events a second"},
    )
    for title, name, heading in (
        ("Clusters by events", "events_per_second", "Events a second"),
        ("Clusters by time reconciling", "reconcile_seconds_per_minute", "Seconds a minute"),
        ("Clusters by cached objects", "cached_objects", "Objects"),
        ("Clusters out of reach", "unreachable", "Count"),
    ):
        columns = {"name": "Cluster", "shard": "Shard", "Value": heading}
        figures = gauge(f"cluster_{name}", by="name, shard")
        yield rows(title, "The first 100. `ballast top` has them all.", figures, columns, span=6)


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
    yield word(
        "Mode", "Only in Apply does Ballast write.", gauge("mode_info", by="mode"), "mode", 12
    )
    yield word(
        "Balance",
        "The Balanced condition's reason.",
        gauge("balance_info", by="reason"),
        "reason",
        12,
    )
    yield stacked(
        "Shard health",
        "A warning shard takes less. A critical one is emptied.",
        {"{{state}}": f"sum by (state) ({gauge('shard_health', by='shard, state')})"},
        span=6,
    )
    yield lines(
        "Weight by shard",
        "The effective weight, which sets a shard's fair share.",
        {SHARD: gauge("shard_weight", by="shard")},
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
    "Is anything wrong, and on which shard?": trouble,
    "Is each pod safe?": pods,
    "Which cluster is where?": load,
    "What is eating each pod?": activity,
    "What moved, when and why?": moves,
    "Did the new shards take over?": handovers,
    "What is the mode, and how many shards are there?": shards,
    "Is Ballast itself well?": operator,
}
