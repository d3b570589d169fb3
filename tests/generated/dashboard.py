"""The Grafana dashboard."""

import itertools
import json

from grafana_foundation_sdk.builders import dashboard
from grafana_foundation_sdk.cog.encoder import JSONEncoder
from grafana_foundation_sdk.models import dashboard as model

from tests.generated.dashboard_rows import MOVES, ROWS
from tests.generated.panels import DATASOURCE

# The SDK has no type for Prometheus's annotations.
ANNOTATION = {
    "name": "Moves",
    "datasource": DATASOURCE,
    "enable": True,
    "iconColor": "purple",
    "expr": MOVES,
    "step": "60s",
    "useValueForTime": True,
    "titleFormat": "{{name}}",
    "textFormat": "shard {{from}} to shard {{to}}: {{reason}}",
    "tagKeys": "reason",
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
    document = board.build().to_json() | {"annotations": {"list": [ANNOTATION]}}
    return json.dumps(document, cls=JSONEncoder, indent=2, sort_keys=True) + "\n"
