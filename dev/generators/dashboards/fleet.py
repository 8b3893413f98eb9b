"""The overview and project dashboards.

The overview queries only aggregate series, so a large fleet does not slow it.
"""

from grafana_foundation_sdk.builders import table
from grafana_foundation_sdk.builders.dashboard import Dashboard, Row

from dev.generators.dashboards import layout, queries
from dev.generators.dashboards.panels import (
    FLUCTUATION_THRESHOLDS,
    PERCENT,
    RATE_THRESHOLDS,
    RED_IF_NONZERO,
    SECONDS,
    YES_NO,
    PanelColumn,
    build_stat_panel,
    build_table_panel,
    build_timeseries_panel,
)
from dev.generators.dashboards.queries import QueryScope, build_selector, build_variable_matchers

WORKFLOW_LABELS = ("source", "project", "workflow")
FAILURE_DESCRIPTION = "Failed runs, and those that failed before a rerun, as a share of finished runs."
FLUCTUATION_DESCRIPTION = "Standard deviation over mean of a workflow's last 30 successful runtimes."
BLOCKING_DESCRIPTION = "Share of runs held up by a failure or a delay upstream."
MISFIRE_DESCRIPTION = "Share of scheduled fires that started late, or never."


def build_overview_dashboard() -> Dashboard:
    dashboard = layout.create_dashboard(
        "overview", "Overview", "The four indicators of every scheduler, and what is wrong.", "30d"
    )
    dashboard.with_variable(layout.build_sources_variable()).with_variable(layout.build_window_variable())
    scope = QueryScope("source", ("source",), build_variable_matchers("source"))
    _add_indicators(dashboard, scope)
    dashboard.with_panel(build_incidents_panel(scope.matchers))
    _add_trends(dashboard, scope)
    dashboard.with_row(Row("Where the trouble is"))
    return dashboard.with_panel(_build_top_failures_panel()).with_panel(_build_projects_panel())


def build_project_dashboard() -> Dashboard:
    dashboard = layout.create_dashboard(
        "project", "Project", "The four indicators of one project, and its workflows.", "30d"
    )
    dashboard.with_variable(layout.build_source_variable()).with_variable(
        layout.build_project_variable()
    ).with_variable(layout.build_window_variable())
    scope = QueryScope("project", ("source", "project"), build_variable_matchers("source", "project"))
    _add_indicators(dashboard, scope)
    dashboard.with_panel(build_incidents_panel(scope.matchers))
    _add_trends(dashboard, scope)
    return dashboard.with_row(Row("Workflows")).with_panel(_build_workflows_panel())


def build_incidents_panel(matchers: tuple[str, ...]) -> table.Panel:
    scope = QueryScope("incident", ("kind", *WORKFLOW_LABELS, "team", "incident"), matchers)
    return build_table_panel(
        "Open incidents",
        "Incidents that page, one row for each team that is told. The rest wait for the digest.",
        scope.identity_labels,
        [
            PanelColumn("Open for", scope.build_age_query("opened_timestamp_seconds"), SECONDS),
            PanelColumn("Acknowledged", scope.build_series_query("acknowledged"), YES_NO),
        ],
        height=6,
    )


def _add_indicators(dashboard: Dashboard, scope: QueryScope) -> None:
    window_scope = scope.replace_window("$window")
    # Show zero only while there is a leader, since only the leader exports incidents.
    paging_count = f"count(max by (incident) ({build_selector('incident_open', *scope.matchers)}))"
    zero_if_leader = f"0 * max({build_selector('on_duty')} == 1)"
    unreadable_count = (
        f"count({QueryScope('source', ('source',), build_variable_matchers('source')).build_series_query('up')} == 0)"
    )
    zero_if_polled = f"0 * count({build_selector('source_up', *build_variable_matchers('source'))})"
    for panel in (
        build_stat_panel(
            "Failure rate, $window",
            FAILURE_DESCRIPTION,
            queries.build_failure_rate_query(window_scope),
            PERCENT,
            RATE_THRESHOLDS,
        ),
        build_stat_panel(
            "Runtime fluctuation",
            f"{FLUCTUATION_DESCRIPTION} The mean of all.",
            queries.build_fluctuation_query(scope),
            PERCENT,
            FLUCTUATION_THRESHOLDS,
        ),
        build_stat_panel(
            "Dependency blocking, $window",
            BLOCKING_DESCRIPTION,
            queries.build_blocked_rate_query(window_scope),
            PERCENT,
            RATE_THRESHOLDS,
        ),
        build_stat_panel(
            "Misfire rate, $window",
            MISFIRE_DESCRIPTION,
            queries.build_misfire_rate_query(window_scope),
            PERCENT,
            RATE_THRESHOLDS,
        ),
        build_stat_panel(
            "Paging now", "Open incidents that page.", f"{paging_count} or {zero_if_leader}", colours=RED_IF_NONZERO
        ),
        build_stat_panel(
            "Unreadable sources",
            "While a source cannot be read, its figures stand still.",
            f"{unreadable_count} or {zero_if_polled}",
            colours=RED_IF_NONZERO,
        ),
    ):
        dashboard.with_panel(panel)


def _add_trends(dashboard: Dashboard, scope: QueryScope) -> None:
    history_scope = scope.include_history()
    day_scope = history_scope.replace_window("24h")
    dashboard.with_row(Row("Trends"))
    for title, description, build_rate_query in (
        ("Failure rate", FAILURE_DESCRIPTION, queries.build_failure_rate_query),
        ("Dependency blocking", BLOCKING_DESCRIPTION, queries.build_blocked_rate_query),
        ("Misfire rate", MISFIRE_DESCRIPTION, queries.build_misfire_rate_query),
    ):
        lines = {
            "Over a day": build_rate_query(day_scope),
            "Over $window": build_rate_query(history_scope.replace_window("$window")),
        }
        dashboard.with_panel(build_timeseries_panel(title, description, lines, PERCENT, 8))
    runs, fires = (
        {"{{outcome}}": day_scope.build_grouped_sum_query("runs", "outcome")},
        {"{{verdict}}": day_scope.build_grouped_sum_query("fires", "verdict")},
    )
    dashboard.with_panel(
        build_timeseries_panel(
            "Runtime fluctuation",
            FLUCTUATION_DESCRIPTION,
            {"Mean": queries.build_fluctuation_query(history_scope)},
            PERCENT,
            8,
        )
    )
    dashboard.with_panel(
        build_timeseries_panel("Runs a day", "Runs of the last 24 hours, by outcome.", runs, width=8, is_stacked=True)
    )
    dashboard.with_panel(
        build_timeseries_panel(
            "Fires a day", "Fires of the last 24 hours, by verdict.", fires, width=8, is_stacked=True
        )
    )


def _build_rate_columns(scope: QueryScope) -> list[PanelColumn]:
    return [
        PanelColumn("Failure rate", scope.build_series_query("failure_ratio"), PERCENT, RATE_THRESHOLDS),
        PanelColumn("Blocking", scope.build_series_query("blocked_ratio"), PERCENT, RATE_THRESHOLDS),
        PanelColumn("Misfire rate", scope.build_series_query("misfire_ratio"), PERCENT, RATE_THRESHOLDS),
    ]


def _build_top_failures_panel() -> table.Panel:
    scope = QueryScope("worst", WORKFLOW_LABELS, build_variable_matchers("source"))
    failures = scope.build_series_query("own_failures")
    # `topk` alone might break a tie differently in each column, so include all ties with the twentieth value.
    top_failures = f"({failures} >= scalar(min(topk(20, {failures}))))"
    rate_columns = [
        column._replace(query=f"{column.query} and {top_failures}") for column in _build_rate_columns(scope)
    ]
    return build_table_panel(
        "The worst 20",
        "By failures of their own over healthmon's `window`. Those that tie for last place are all shown.",
        WORKFLOW_LABELS,
        [PanelColumn("Own failures", top_failures), *rate_columns],
        height=12,
    )


def _build_projects_panel() -> table.Panel:
    scope = QueryScope("project", ("source", "project"), build_variable_matchers("source"))
    window_scope = scope.replace_window("$window")
    return build_table_panel(
        "Projects, $window",
        "Every project. A dash means that there is nothing to divide by.",
        scope.identity_labels,
        [
            PanelColumn("Failed runs", window_scope.build_series_query("runs", 'outcome="failed"')),
            *_build_rate_columns(window_scope),
            PanelColumn(
                "Fluctuation", scope.build_series_query("runtime_fluctuation_ratio"), PERCENT, FLUCTUATION_THRESHOLDS
            ),
            PanelColumn("Workflows", f"sum by (source, project) ({scope.build_series_query('workflows', by='core')})"),
            PanelColumn("Core", scope.build_series_query("workflows", 'core="true"')),
        ],
        height=12,
    )


def _build_workflows_panel() -> table.Panel:
    scope = QueryScope("workflow", ("workflow",), build_variable_matchers("source", "project"))
    core_query = scope.build_series_query("info", 'core="true"') + " or 0 * " + scope.build_series_query("info")
    return build_table_panel(
        "Workflows",
        "Rates are over healthmon's `window`. With `metrics: {workflows: core}`, only core workflows are here.",
        scope.identity_labels,
        [
            PanelColumn("Core", core_query, YES_NO),
            *_build_rate_columns(scope),
            PanelColumn(
                "Fluctuation", scope.build_series_query("runtime_fluctuation_ratio"), PERCENT, FLUCTUATION_THRESHOLDS
            ),
            PanelColumn("Runtime", scope.build_series_query("runtime_seconds"), SECONDS),
            PanelColumn("Baseline", scope.build_series_query("runtime_baseline_seconds"), SECONDS),
            PanelColumn("Since success", scope.build_age_query("last_success_timestamp_seconds"), SECONDS),
        ],
        height=16,
        sort_by="Failure rate",
    )
