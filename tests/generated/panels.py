"""The few kinds of panel that the dashboard is made of, and its queries' shorthand."""

from grafana_foundation_sdk.builders import common, dashboard, prometheus, stat, table, timeseries
from grafana_foundation_sdk.models import common as kinds
from grafana_foundation_sdk.models import dashboard as model
from grafana_foundation_sdk.models.prometheus import PromQueryFormat

DATASOURCE = model.DataSourceRef("prometheus", "${datasource}")


def series(name, *matchers):
    return "ballast_" + name + "{" + ", ".join(['namespace="$namespace"', *matchers]) + "}"


def gauge(name, *matchers, by=""):
    """max, so that a change of leader neither doubles a line nor starts a new one."""
    return f"max{f' by ({by}) ' if by else ''}({series(name, *matchers)})"


def counter(name, by=""):
    """sum, since each replica counts only what it did as the leader."""
    return f"sum{f' by ({by}) ' if by else ''}(increase({series(name)}[$__interval]))"


def quantile(fraction, name, window="$__rate_interval"):
    buckets = series(f"{name}_bucket")
    return f"histogram_quantile({fraction}, sum by (le) (rate({buckets}[{window}])))"


def steps(base, *above):
    """A colour, then (from this value, colour) pairs."""
    thresholds = [model.Threshold(value, colour) for value, colour in [(None, base), *above]]
    return dashboard.ThresholdsConfig().mode(model.ThresholdsMode.ABSOLUTE).steps(thresholds)


def _filled(panel, title, description, queries, unit, instant=False):
    for letter, (legend, expression) in zip("ABCDEF", queries.items(), strict=False):
        query = prometheus.Dataquery().expr(expression).legend_format(legend).ref_id(letter)
        panel.with_target(query.instant() if instant else query.range())
    return panel.title(title).description(description).datasource(DATASOURCE).unit(unit)


def tiles(title, description, queries, colours, unit="short", words=(), span=4):
    """A tile for each series: its current number, or the word at that position of `words`."""
    panel = _filled(stat.Panel(), title, description, queries, unit, instant=True)
    # Without this, no data would take the base colour, and look healthy.
    grey = model.ValueMappingResult("No data", "gray")
    missing = model.DashboardSpecialValueMapOptions(model.SpecialValueMatch.NULL, grey)
    meanings = {str(n): model.ValueMappingResult(word) for n, word in enumerate(words)}
    panel.mappings([model.SpecialValueMap(missing), *([model.ValueMap(meanings)] if words else [])])
    return (
        panel.span(span)
        .height(4)
        .decimals(0)
        .thresholds(colours)
        .color_mode(kinds.BigValueColorMode.BACKGROUND)
        .graph_mode(kinds.BigValueGraphMode.NONE)
        .text_mode(kinds.BigValueTextMode.VALUE_AND_NAME)
        .reduce_options(common.ReduceDataOptions().calcs(["lastNotNull"]))
    )


def figure(title, description, expression, colours, unit="short", words=(), span=4):
    panel = tiles(title, description, {title: expression}, colours, unit, words, span)
    return panel.text_mode(kinds.BigValueTextMode.VALUE)


def word(title, description, expression, label, span=4):
    """The value of a label."""
    panel = tiles(title, description, {"{{" + label + "}}": expression}, steps("blue"), span=span)
    return panel.text_mode(kinds.BigValueTextMode.NAME)


def rows(title, description, expression, columns, unit="short", span=8):
    """`columns` maps each label, and then Value, to its heading. The largest value comes first."""
    legend = " ".join("{{" + label + "}}" for label in columns if label != "Value")
    query = prometheus.Dataquery().expr(expression).legend_format(legend).ref_id("A").instant()
    order = {"indexByName": {name: at for at, name in enumerate(columns)}, "renameByName": columns}
    largest_first = common.TableSortByFieldState().display_name(columns["Value"]).desc(True)
    return (
        _filled(table.Panel(), title, description, {}, "string")
        .with_target(query.format(PromQueryFormat.TABLE))
        .with_transformation(
            model.DataTransformerConfig(
                "organize", options={"excludeByName": {"Time": True}, **order}
            )
        )
        .override_by_name(columns["Value"], [model.DynamicConfigValue("unit", unit)])
        .sort_by([largest_first])
        .span(span)
        .height(8)
        .no_value("None")
    )


def lines(title, description, queries, unit="short", span=8):
    """`queries` maps each legend to its expression."""
    legend = (
        common.VizLegendOptions()
        .show_legend(True)
        .display_mode(kinds.LegendDisplayMode.LIST)
        .placement(kinds.LegendPlacement.BOTTOM)
    )
    tooltip = (
        common.VizTooltipOptions()
        .mode(kinds.TooltipDisplayMode.MULTI)
        .sort(kinds.SortOrder.DESCENDING)
    )
    return (
        _filled(timeseries.Panel(), title, description, queries, unit)
        .span(span)
        .height(8)
        .min(0)
        .legend(legend)
        .tooltip(tooltip)
        .line_interpolation(kinds.LineInterpolation.STEP_AFTER)
    )


def stacked(title, description, queries, span=8):
    stacking = common.StackingConfig().mode(kinds.StackingMode.NORMAL)
    panel = lines(title, description, queries, span=span)
    return panel.stacking(stacking).fill_opacity(40).decimals(0).no_value("None")


def bars(title, description, queries, span=8):
    """Each bar spans several scrapes, or increase() would have nothing to compare."""
    panel = stacked(title, description, queries, span)
    return panel.draw_style(kinds.GraphDrawStyle.BARS).fill_opacity(80).interval("2m")


def with_limit(panel, limit):
    dashed = common.GraphThresholdsStyleConfig().mode(kinds.GraphTresholdsStyleMode.DASHED)
    return panel.thresholds(steps("transparent", (limit, "red"))).thresholds_style(dashed)
