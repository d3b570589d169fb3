"""`ballast plan`"""

from typing import Annotated

import msgspec
import typer

from ballast.cli.fleets import File, IgnorePins, MaxLoadPercent, Shards, adjusted, load_fleet
from ballast.cli.options import Context, Format, Kubeconfig, Namespace, Output, show
from ballast.model.plan import Fleet, Plan, Strategy
from ballast.planning.whatif import plan as whatif
from ballast.views.plan import plan_text


def plan(
    file: File = None,
    shards: Shards = None,
    strategy: Annotated[
        Strategy, typer.Option("--strategy", help="Who places the clusters.")
    ] = Strategy.BALLAST,
    compare: Annotated[
        bool, typer.Option("--compare", help="Set Ballast beside Argo CD's three algorithms.")
    ] = False,
    signals: Annotated[
        bool, typer.Option("--signals", help="Show how evenly each measure of cost is spread.")
    ] = False,
    max_load_percent: MaxLoadPercent = None,
    ignore_pins: IgnorePins = False,
    output: Output = Format.TABLE,
    kubeconfig: Kubeconfig = None,
    context: Context = None,
    namespace: Namespace = None,
) -> None:
    """Show where each cluster would go, and what would move. Changes nothing."""
    fleet = load_fleet(file, kubeconfig, context, namespace, shards)
    fleet = adjusted(fleet, max_load_percent, ignore_pins)
    result = whatif.make_plan(fleet, strategy, shards)
    if compare:
        notes = tuple(dict.fromkeys([*result.notes, *whatif.stand_in_note(fleet)]))
        comparison = whatif.compare(fleet, shards)
        result = msgspec.structs.replace(result, comparison=comparison, notes=notes)
    if signals:
        _show_with_signals(output, fleet, result)
    else:
        show(output, result, lambda: plan_text(result))


def _show_with_signals(output: Format, fleet: Fleet, result: Plan) -> None:
    from ballast.model.report import Signals
    from ballast.views.signals import spread, spread_table

    target = {cluster.server: cluster.shard for cluster in result.clusters}
    spreads = spread(
        (
            (target[c.server], Signals(c.apps, c.resources, c.cached_objects, c.reconcile_seconds))
            for c in fleet.clusters
        ),
        (row.shard for row in result.shards if row.state == "Active" or row.after.clusters),
    )
    document = {**msgspec.to_builtins(result), "signals": spreads}
    show(output, document, lambda: f"{plan_text(result)}\n\n{spread_table(spreads)}")
