"""The dashboard of the schedulers' own health.

A value that a scheduler's database does not hold has no series, so its panel is empty.
"""

from grafana_foundation_sdk.builders.dashboard import Dashboard, Row

from dev.generators.dashboards import layout
from dev.generators.dashboards.panels import (
    PERCENT,
    RED_IF_NONZERO,
    RED_IF_ZERO,
    SECONDS,
    UTILIZATION_THRESHOLDS,
    YES_NO,
    PanelColumn,
    build_stat_panel,
    build_table_panel,
    build_timeseries_panel,
)
from dev.generators.dashboards.queries import QueryScope, build_ratio_query, build_variable_matchers

_SCHEDULER = QueryScope("scheduler", ("source",), build_variable_matchers("source"))
_SERVER = QueryScope("scheduler_server", ("source", "role", "host"), build_variable_matchers("source"))
_POOL = QueryScope("scheduler_pool", ("source", "pool"), build_variable_matchers("source"))
_DATABASE = QueryScope("scheduler_database", ("source",), build_variable_matchers("source"))


def build_scheduler_dashboard() -> Dashboard:
    dashboard = layout.create_dashboard(
        "scheduler", "Scheduler health", "Servers, queues, pools and the metadata database.", "24h"
    )
    dashboard.with_variable(layout.build_sources_variable())
    for add_section in _add_summary, _add_servers, _add_queues, _add_database, _add_connection_pools:
        add_section(dashboard)
    return dashboard


def _add_summary(dashboard: Dashboard) -> None:
    up = _SERVER.build_series_query("up")
    # Measure from the time of the read, to exclude the delay until the next poll and scrape.
    read_until = QueryScope("source", ("source",), build_variable_matchers("source")).build_series_query(
        "read_until_timestamp_seconds"
    )
    heartbeat_age = f"clamp_min(max({read_until} - {_SCHEDULER.build_series_query('heartbeat_timestamp_seconds')}), 0)"
    for panel in (
        build_stat_panel(
            "Heartbeat age", "Of the scheduler that had been silent longest when it was read.", heartbeat_age, SECONDS
        ),
        build_stat_panel("Servers alive", "Masters, workers and executors.", f"sum({up})", colours=RED_IF_ZERO),
        build_stat_panel(
            "Servers silent", "Registered, with a stale heartbeat.", f"sum(1 - {up})", colours=RED_IF_NONZERO
        ),
        build_stat_panel(
            "Backlog", "Runs that were accepted and have yet to start.", _SCHEDULER.build_sum_query("backlog")
        ),
        build_stat_panel("Tasks running", "On all workers.", _SCHEDULER.build_sum_query("tasks", "state", "running")),
        build_stat_panel(
            "Tasks queued", "Waiting for a worker.", _SCHEDULER.build_sum_query("tasks", "state", "queued")
        ),
    ):
        dashboard.with_panel(panel)


def _add_servers(dashboard: Dashboard) -> None:
    utilization_metrics = {
        "CPU": "cpu_ratio",
        "Memory": "memory_ratio",
        "Disk": "disk_ratio",
        "Thread pool": "threads_ratio",
    }
    columns = [
        PanelColumn("Alive", _SERVER.build_series_query("up"), YES_NO, RED_IF_ZERO),
        PanelColumn("Overloaded", _SERVER.build_series_query("overloaded"), YES_NO, RED_IF_NONZERO),
        *(
            PanelColumn(title, _SERVER.build_series_query(metric), PERCENT, UTILIZATION_THRESHOLDS)
            for title, metric in utilization_metrics.items()
        ),
        PanelColumn("Busy threads", _SERVER.build_series_query("threads_busy")),
    ]
    dashboard.with_row(Row("Servers"))
    dashboard.with_panel(
        build_table_panel("Servers", "As each last reported. A dash means unknown.", _SERVER.identity_labels, columns)
    )
    for title, metric in utilization_metrics.items():
        lines = {"{{source}} {{role}} {{host}}": _SERVER.build_series_query(metric)}
        dashboard.with_panel(
            build_timeseries_panel(title, "Share in use, where heartbeats carry it.", lines, PERCENT, 6)
        )
    alive = {"{{source}} {{role}}": f"sum by (source, role) ({_SERVER.build_series_query('up')})"}
    busy = {"{{source}} {{host}}": _SERVER.build_series_query("threads_busy")}
    dashboard.with_panel(build_timeseries_panel("Servers alive, by role", "Those with a fresh heartbeat.", alive))
    dashboard.with_panel(build_timeseries_panel("Busy threads", "Tasks that hold or await a worker's thread.", busy))


def _add_queues(dashboard: Dashboard) -> None:
    def build_wait_query(timestamp_metric: str, count_query: str) -> str:
        return f"{_SCHEDULER.build_age_query(timestamp_metric)} or 0 * ({count_query} == 0)"

    backlog = _SCHEDULER.build_series_query("backlog")
    waits = {
        "{{source}} oldest run": build_wait_query("backlog_since_timestamp_seconds", backlog),
        "{{source}} oldest task": build_wait_query(
            "queued_since_timestamp_seconds", _SCHEDULER.build_series_query("tasks", 'state="queued"')
        ),
    }
    tasks = {"{{source}} {{state}}": _SCHEDULER.build_series_query("tasks", by="state")}
    pool_legend = "{{source}} {{pool}}"
    saturation = {
        pool_legend: build_ratio_query(_POOL.build_series_query("used_slots"), _POOL.build_series_query("slots"))
    }
    dashboard.with_row(Row("Queues and pools"))
    for panel in (
        build_timeseries_panel("Tasks", "Running, and queued for a worker.", tasks, width=8),
        build_timeseries_panel(
            "Command backlog", "Runs that were accepted and have yet to start.", {"{{source}}": backlog}, width=8
        ),
        build_timeseries_panel("Queue wait", "How long the oldest run and task have waited.", waits, SECONDS, 8),
        build_timeseries_panel(
            "Pool saturation", "Airflow pools and DolphinScheduler task groups.", saturation, PERCENT
        ),
        build_timeseries_panel(
            "Waiting for a slot",
            "Tasks that a full pool holds back.",
            {pool_legend: _POOL.build_series_query("waiting_tasks")},
        ),
    ):
        dashboard.with_panel(panel)


def _add_database(dashboard: Dashboard) -> None:
    connections = {
        "{{source}}": _DATABASE.build_series_query("connections"),
        "{{source}} limit": _DATABASE.build_series_query("max_connections"),
    }
    traffic = {
        f"{{{{source}}}} {direction}": (
            f"max by (source) (rate({_DATABASE.build_selector(f'{direction}_bytes_total')}[$__rate_interval]))"
        )
        for direction in ("read", "written")
    }
    dashboard.with_row(Row("Metadata database"))
    dashboard.with_panel(
        build_timeseries_panel("Database connections", "Open connections against the server's limit.", connections)
    )
    dashboard.with_panel(
        build_timeseries_panel("Database I/O", "Bytes read from outside its cache, and written.", traffic, "Bps")
    )


def _add_connection_pools(dashboard: Dashboard) -> None:
    def build_hikari_selector(metric: str) -> str:
        return f'hikaricp_connections_{metric}{{job="dolphinscheduler"}}'

    def sum_by_instance(query: str) -> str:
        return f"sum by (instance) ({query})"

    requirement_note = "Needs the `dolphinscheduler` scrape job."
    utilization = {
        "{{instance}}": build_ratio_query(
            sum_by_instance(build_hikari_selector("active")), sum_by_instance(build_hikari_selector("max"))
        )
    }
    waiting = {"{{instance}}": sum_by_instance(build_hikari_selector("pending"))}
    timeouts = {"{{instance}}": sum_by_instance(f"rate({build_hikari_selector('timeout_total')}[$__rate_interval])")}
    dashboard.with_row(Row("DolphinScheduler's connection pools (from its own exporter)"))
    dashboard.with_panel(
        build_timeseries_panel(
            "Connections in use", f"Share of each server's pool. {requirement_note}", utilization, PERCENT, 8
        )
    )
    dashboard.with_panel(
        build_timeseries_panel(
            "Waiting for a connection", f"Threads that found none free. {requirement_note}", waiting, width=8
        )
    )
    dashboard.with_panel(
        build_timeseries_panel(
            "Connection timeouts", f"Threads that gave up waiting. {requirement_note}", timeouts, "ops", 8
        )
    )
