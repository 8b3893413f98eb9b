"""The settings, variables and links that all dashboards share."""

import json

from grafana_foundation_sdk.builders import dashboard
from grafana_foundation_sdk.cog.encoder import JSONEncoder
from grafana_foundation_sdk.models import dashboard as models
from grafana_foundation_sdk.models.common import DataSourceRef

from dev.generators.dashboards.queries import build_selector, build_variable_matchers
from healthmon.export.bundle import Dashboard

DATA_SOURCE = DataSourceRef(type_val="prometheus", uid="${datasource}")


def create_dashboard(name: str, title: str, description: str, default_range: str) -> dashboard.Dashboard:
    dashboard_link = dashboard.DashboardLink("healthmon").type(models.DashboardLinkType.DASHBOARDS).tags(["healthmon"])
    return (
        dashboard.Dashboard(f"healthmon / {title}")
        .uid(f"healthmon-{name}")
        .description(description)
        .tags(["healthmon"])
        .readonly()
        .refresh("1m")
        .time(f"now-{default_range}", "now")
        .tooltip(models.DashboardCursorSync.CROSSHAIR)
        .link(dashboard_link.include_vars(True))
        .with_variable(dashboard.DatasourceVariable("datasource").label("Data source").type("prometheus"))
        .with_variable(build_multi_select_variable("job", "healthmon_on_duty"))
    )


def build_single_select_variable(label: str, series: str) -> dashboard.QueryVariable:
    return (
        dashboard.QueryVariable(label)
        .label(label.capitalize())
        .datasource(DATA_SOURCE)
        .query(f"label_values({series}, {label})")
        .refresh(models.VariableRefresh.ON_TIME_RANGE_CHANGED)
        .sort(models.VariableSort.ALPHABETICAL_ASC)
    )


def build_multi_select_variable(label: str, series: str) -> dashboard.QueryVariable:
    all_option = models.VariableOption(text="All", value="$__all")
    return build_single_select_variable(label, series).multi(True).include_all(True).all_value(".+").current(all_option)


def build_sources_variable() -> dashboard.QueryVariable:
    return build_multi_select_variable("source", build_selector("source_loaded"))


def build_source_variable() -> dashboard.QueryVariable:
    return build_single_select_variable("source", build_selector("source_loaded"))


def build_project_variable() -> dashboard.QueryVariable:
    return build_single_select_variable(
        "project", build_selector("project_workflows", *build_variable_matchers("source"))
    )


def build_window_variable() -> dashboard.QueryVariable:
    """Return a variable with no saved value, so that Grafana selects its first option: the configured `window`.

    The options are ranked: the window that is configured now, one that was in the time range, and all others.
    """
    configured, any_window = build_selector("window_info"), build_selector("source_blocked_runs")
    ranked_series = (configured, f"last_over_time({configured}[$__range])", f"last_over_time({any_window}[$__range])")
    query = " or ".join(f"group by (window) ({series}) * {rank}" for rank, series in enumerate(ranked_series, 1))
    return (
        build_single_select_variable("window", any_window)
        .query(f"query_result(sort({query}))")
        .regex('/window="([^"]+)"/')
        .sort(models.VariableSort.DISABLED)
    )


def convert_to_json(builder: dashboard.Dashboard) -> Dashboard:
    result: Dashboard = json.loads(JSONEncoder().encode(builder.build()))
    for panel_id, panel in enumerate(result["panels"], 1):
        panel["id"] = panel_id
    for link in result["links"]:
        del link["placement"]  # the SDK always places links in a menu
    return result
