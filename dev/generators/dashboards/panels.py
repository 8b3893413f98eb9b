"""Builders of the three panel types."""

from collections.abc import Mapping, Sequence
from string import ascii_uppercase
from typing import NamedTuple

from grafana_foundation_sdk.builders import common, dashboard, prometheus, stat, table, timeseries
from grafana_foundation_sdk.models import common as styles
from grafana_foundation_sdk.models import dashboard as models
from grafana_foundation_sdk.models.dashboard import DataTransformerConfig, DynamicConfigValue
from grafana_foundation_sdk.models.prometheus import PromQueryFormat

from dev.generators.dashboards.layout import DATA_SOURCE
from healthmon.export.bundle import SCRAPE_INTERVAL

PERCENT, SECONDS, COUNT, YES_NO = "percentunit", "s", "short", "bool_yes_no"

ColourThresholds = Sequence[tuple[float | None, str]]  # (lower bound, colour) pairs
NO_THRESHOLDS: ColourThresholds = [(None, "text")]
RATE_THRESHOLDS: ColourThresholds = [(None, "green"), (0.02, "orange"), (0.1, "red")]
FLUCTUATION_THRESHOLDS: ColourThresholds = [(None, "green"), (0.3, "orange"), (0.6, "red")]
UTILIZATION_THRESHOLDS: ColourThresholds = [(None, "green"), (0.8, "orange"), (0.95, "red")]
RED_IF_NONZERO: ColourThresholds = [(None, "green"), (1, "red")]
RED_IF_ZERO: ColourThresholds = [(None, "red"), (1, "green")]

_SERIES_COLOURS = {
    "green": "succeeded|on_time",
    "red": "failed|missed",
    "orange": "killed|late|misfired",
    "blue": "open",
    "text": "unknown|Baseline|Limit",
}
_DRILL_DOWN_VARIABLES = {"project": ("source", "project"), "workflow": ("source", "project", "workflow")}


class PanelColumn(NamedTuple):
    title: str
    query: str
    unit: str = COUNT
    colours: ColourThresholds = NO_THRESHOLDS


def build_stat_panel(
    title: str,
    description: str,
    query: str,
    unit: str = COUNT,
    colours: ColourThresholds = NO_THRESHOLDS,
    width: int = 4,
) -> stat.Panel:
    return (
        stat.Panel()
        .title(title)
        .description(description)
        .datasource(DATA_SOURCE)
        .with_target(_build_query(0, query).instant())
        .unit(unit)
        .no_value("-")
        .thresholds(_build_thresholds(colours))
        .reduce_options(common.ReduceDataOptions().calcs(["lastNotNull"]))
        .graph_mode(styles.BigValueGraphMode.NONE)
        .span(width)
        .height(4)
    )


def build_timeseries_panel(
    title: str,
    description: str,
    queries_by_legend: Mapping[str, str],
    unit: str = COUNT,
    width: int = 12,
    *,
    is_stacked: bool = False,
) -> timeseries.Panel:
    """Return a time series panel with one query for each item of `queries_by_legend`."""
    legend = common.VizLegendOptions().show_legend(True).display_mode(styles.LegendDisplayMode.LIST)
    panel = (
        timeseries.Panel()
        .title(title)
        .description(description)
        .datasource(DATA_SOURCE)
        .unit(unit)
        .min(0)
        .legend(legend.placement(styles.LegendPlacement.BOTTOM))
        .tooltip(common.VizTooltipOptions().mode(styles.TooltipDisplayMode.MULTI).sort(styles.SortOrder.DESCENDING))
        .color_scheme(dashboard.FieldColor().mode(models.FieldColorModeId.PALETTE_CLASSIC))
        .line_interpolation(styles.LineInterpolation.STEP_AFTER)
        .show_points(styles.VisibilityMode.NEVER)
        .fill_opacity(50 if is_stacked else 8)
        .span(width)
        .height(8)
    )
    for index, (name, query) in enumerate(queries_by_legend.items()):
        panel.with_target(_build_query(index, query).range().legend_format(name))
    if is_stacked:
        panel.stacking(common.StackingConfig().mode(styles.StackingMode.NORMAL))
    if queries_by_legend.keys() & {"{{outcome}}", "{{verdict}}", "Baseline", "Limit"}:
        for colour, names in _SERIES_COLOURS.items():
            fixed_colour = DynamicConfigValue("color", {"mode": "fixed", "fixedColor": colour})
            panel.override_by_regexp(f"/^({names})$/", [fixed_colour])
    return panel


def build_table_panel(
    title: str,
    description: str,
    labels: Sequence[str],
    columns: Sequence[PanelColumn],
    width: int = 24,
    height: int = 9,
    sort_by: str = "",
) -> table.Panel:
    """Return a table panel with one row per combination of `labels`.

    Every query must return exactly these labels. A column with an empty title is hidden.
    """
    values = {f"Value #{letter}": column.title for letter, column in zip(ascii_uppercase, columns, strict=False)}
    # Grafana omits the letter if only one query returns data. That is the first query, which covers every row.
    names = {label: _format_heading(label) for label in labels} | {"Value": columns[0].title} | values
    organize_options = {
        "excludeByName": {"Time": True} | {name: True for name, title in names.items() if not title},
        "indexByName": {name: index for index, name in enumerate(names)},
        "renameByName": names,
    }
    panel = (
        table.Panel()
        .title(title)
        .description(description)
        .datasource(DATA_SOURCE)
        .with_transformation(DataTransformerConfig("merge", options={}))
        .with_transformation(DataTransformerConfig("organize", options=organize_options))
        .sort_by([common.TableSortByFieldState().display_name(sort_by or columns[0].title).desc(True)])
        .unit(COUNT)
        .no_value("-")
        .filterable(True)
        .span(width)
        .height(height)
    )
    for index, column in enumerate(columns):
        panel.with_target(_build_query(index, column.query).instant().format(PromQueryFormat.TABLE))
        if column.title:
            panel.override_by_name(column.title, _build_column_overrides(column))
    for label in labels:
        # Without the string unit, a name such as 20240101 would be formatted as a number.
        string_unit = [DynamicConfigValue("unit", "string")]
        links = _build_links(label, labels)
        panel.override_by_name(
            _format_heading(label), [*string_unit, DynamicConfigValue("links", links)] if links else string_unit
        )
    return panel


def _build_column_overrides(column: PanelColumn) -> list[DynamicConfigValue]:
    return [
        DynamicConfigValue("unit", column.unit),
        DynamicConfigValue("thresholds", _build_thresholds(column.colours).build()),
        DynamicConfigValue("custom.cellOptions", {"type": "color-text"}),
    ]


def _format_heading(label: str) -> str:
    return "Link" if label == "url" else label.capitalize()


def _build_links(label: str, labels: Sequence[str]) -> list[dict[str, object]]:
    if label == "url":
        return [{"title": "Open in the scheduler", "url": "${__value.raw:raw}", "targetBlank": True}]
    if label not in _DRILL_DOWN_VARIABLES:
        return []
    variables = ["${datasource:queryparam}", "${job:queryparam}"] + [
        f"var-{variable}=${{__data.fields.{_format_heading(variable)}:percentencode}}"
        if variable in labels
        else f"${{{variable}:queryparam}}"
        for variable in _DRILL_DOWN_VARIABLES[label]
    ]
    return [{"title": f"Open this {label}", "url": f"/d/healthmon-{label}?{'&'.join(variables)}"}]


def _build_query(index: int, query: str) -> prometheus.Dataquery:
    target = prometheus.Dataquery().ref_id(ascii_uppercase[index]).expr(query)
    # The query's minimum step replaces the scrape interval of the data source, which the user may not have set.
    return target.interval(SCRAPE_INTERVAL) if "$__rate_interval" in query else target


def _build_thresholds(colours: ColourThresholds) -> dashboard.ThresholdsConfig:
    steps = [models.Threshold(value=value, color=colour) for value, colour in colours]
    return dashboard.ThresholdsConfig().mode(models.ThresholdsMode.ABSOLUTE).steps(steps)
