"""The dashboard of one workflow."""

from grafana_foundation_sdk.builders.dashboard import Dashboard, Row

from dev.generators.dashboards import layout
from dev.generators.dashboards.fleet import (
    BLOCKING_DESCRIPTION,
    FAILURE_DESCRIPTION,
    FLUCTUATION_DESCRIPTION,
    MISFIRE_DESCRIPTION,
    WORKFLOW_LABELS,
    build_incidents_panel,
)
from dev.generators.dashboards.panels import (
    FLUCTUATION_THRESHOLDS,
    PERCENT,
    RATE_THRESHOLDS,
    SECONDS,
    PanelColumn,
    build_stat_panel,
    build_table_panel,
    build_timeseries_panel,
)
from dev.generators.dashboards.queries import QueryScope, build_selector, build_variable_matchers
from healthmon.export.openmetrics import BACKFILL_INSTANCE

_WORKFLOW = QueryScope("workflow", ("workflow",), build_variable_matchers(*WORKFLOW_LABELS))
_TASKS = QueryScope("task", ("task",), build_variable_matchers(*WORKFLOW_LABELS))


def build_workflow_dashboard() -> Dashboard:
    dashboard = layout.create_dashboard("workflow", "Workflow", "One workflow's indicators, runtime and tasks.", "30d")
    dashboard.with_variable(layout.build_source_variable()).with_variable(layout.build_project_variable())
    dashboard.with_variable(
        layout.build_single_select_variable(
            "workflow", build_selector("workflow_info", *build_variable_matchers("source", "project"))
        )
    )
    live_scope, history_scope = _WORKFLOW, _WORKFLOW.include_history()
    info_scope = QueryScope("workflow", ("state", "core", "team", "url"), live_scope.matchers)
    since_success = live_scope.build_age_query("last_success_timestamp_seconds")
    for panel in (
        build_stat_panel(
            "Failure rate",
            FAILURE_DESCRIPTION,
            live_scope.build_series_query("failure_ratio"),
            PERCENT,
            RATE_THRESHOLDS,
        ),
        build_stat_panel(
            "Runtime fluctuation",
            FLUCTUATION_DESCRIPTION,
            live_scope.build_series_query("runtime_fluctuation_ratio"),
            PERCENT,
            FLUCTUATION_THRESHOLDS,
        ),
        build_stat_panel(
            "Dependency blocking",
            BLOCKING_DESCRIPTION,
            live_scope.build_series_query("blocked_ratio"),
            PERCENT,
            RATE_THRESHOLDS,
        ),
        build_stat_panel(
            "Misfire rate",
            MISFIRE_DESCRIPTION,
            live_scope.build_series_query("misfire_ratio"),
            PERCENT,
            RATE_THRESHOLDS,
        ),
        build_stat_panel(
            "Last runtime",
            "Of the latest successful whole run.",
            live_scope.build_series_query("runtime_seconds"),
            SECONDS,
        ),
        build_stat_panel("Since success", "Time since a run last succeeded.", since_success, SECONDS),
        build_table_panel(
            "About",
            "The link opens it in the scheduler, if the source has a `ui` in healthmon's config.",
            info_scope.identity_labels,
            [PanelColumn("", info_scope.build_series_query("info"))],
            height=4,
        ),
        build_incidents_panel(live_scope.matchers),
    ):
        dashboard.with_panel(panel)
    runtimes = {
        "Runtime": history_scope.build_series_query("runtime_seconds"),
        "Baseline": history_scope.build_series_query("runtime_baseline_seconds"),
    }
    rates = {
        "Failure rate": history_scope.build_series_query("failure_ratio"),
        "Task failure rate": history_scope.build_series_query("task_failure_ratio"),
        "Blocking": history_scope.build_series_query("blocked_ratio"),
        "Misfire rate": history_scope.build_series_query("misfire_ratio"),
    }
    events = {
        "{{outcome}}": _build_increase_query("runs_total", "outcome"),
        "misfired": _build_increase_query("misfires_total", "workflow"),
    }
    fluctuation = {"Fluctuation": history_scope.build_series_query("runtime_fluctuation_ratio")}
    return (
        dashboard.with_row(Row("Trends"))
        .with_panel(
            build_timeseries_panel(
                "Runtime against baseline", "Time spent waiting for others is left out.", runtimes, SECONDS
            )
        )
        .with_panel(build_timeseries_panel("Rates", "Each over healthmon's `window`.", rates, PERCENT))
        .with_panel(build_timeseries_panel("Runtime fluctuation", FLUCTUATION_DESCRIPTION, fluctuation, PERCENT))
        .with_panel(
            build_timeseries_panel(
                "Outcomes", "1 when a run ended, or a fire was late or missed.", events, is_stacked=True
            )
        )
        .with_row(Row("Tasks (core workflows only)"))
        .with_panel(
            build_table_panel(
                "Tasks",
                "Failures over healthmon's `window`, and times in the latest successful run.",
                _TASKS.identity_labels,
                [
                    PanelColumn("Failures", _TASKS.build_series_query("failures")),
                    PanelColumn("Runtime", _TASKS.build_series_query("runtime_seconds"), SECONDS),
                ],
                width=10,
                height=8,
            )
        )
        .with_panel(
            build_timeseries_panel(
                "Task runtimes",
                "Each task's time in the latest successful run.",
                {"{{task}}": _TASKS.include_history().build_series_query("runtime_seconds")},
                SECONDS,
                14,
            )
        )
    )


def _build_increase_query(counter: str, label: str) -> str:
    """Return a query that is 1 where `counter` increased. `increase` extrapolates, so it gives no exact count."""
    live_selector = _WORKFLOW.build_selector(counter, f'instance!="{BACKFILL_INSTANCE}"')
    return f"max by ({label}) (increase({live_selector}[$__rate_interval])) > bool 0"
