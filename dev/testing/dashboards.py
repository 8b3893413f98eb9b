"""The committed dashboards, and interpolation of their queries as Grafana does it."""

import re

from healthmon.export.bundle import load_dashboards

DASHBOARDS = {dashboard["uid"].removeprefix("healthmon-"): dashboard for dashboard in load_dashboards()}
DEFAULT_VARIABLES = {"job": ".+", "instance": ".+", "window": "7d", "__rate_interval": "1m", "__range": "30d"}
ALL_VALUES = object()


def list_panels(*dashboard_names, panel_type=None):
    return [
        (dashboard_name, panel)
        for dashboard_name in dashboard_names or DASHBOARDS
        for panel in DASHBOARDS[dashboard_name]["panels"]
        if panel["type"] != "row" and panel_type in (None, panel["type"])
    ]


def get_panel(dashboard_name, title, panel_type=None):
    (matching_panel,) = [
        panel for _, panel in list_panels(dashboard_name, panel_type=panel_type) if panel["title"] == title
    ]
    return matching_panel


def interpolate_query(query, **variables):
    def format_regex_value(variable):
        value = variables[variable[1]]
        return ".+" if value is ALL_VALUES else re.sub(r"[\\^$*+?.()|[\]{}/]", r"\\\g<0>", value)

    query = re.sub(r"\$(\w+)", lambda variable: (DEFAULT_VARIABLES | variables)[variable[1]], query)
    return re.sub(r"\$\{(\w+):regex\}", format_regex_value, query)


def build_variable_request(variable, **variables):
    """Return the path under Prometheus' /api/v1 and the parameters with which Grafana loads `variable`'s options."""
    if query := re.fullmatch(r"query_result\((.+)\)", variable["query"]):
        return "query", {"query": interpolate_query(query[1], **variables)}
    series, label = re.fullmatch(r"label_values\((.+), (\w+)\)", variable["query"]).groups()
    return f"label/{label}/values", {"match[]": interpolate_query(series, **variables)}
