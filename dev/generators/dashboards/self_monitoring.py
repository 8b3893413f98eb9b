"""The dashboard of healthmon's own health."""

from grafana_foundation_sdk.builders.dashboard import Dashboard, Row

from dev.generators.dashboards import layout
from dev.generators.dashboards.panels import (
    PERCENT,
    RED_IF_NONZERO,
    RED_IF_ZERO,
    SECONDS,
    YES_NO,
    PanelColumn,
    build_stat_panel,
    build_table_panel,
    build_timeseries_panel,
)
from dev.generators.dashboards.queries import JOB_MATCHER, QueryScope, build_selector

_INSTANCE_MATCHER = 'instance=~"$instance"'
_REPLICA = QueryScope("", ("instance",), (_INSTANCE_MATCHER,))
_SOURCE = QueryScope("source", ("source",), (_INSTANCE_MATCHER,))
_OUTBOX = QueryScope("outbox", ("channel",), (_INSTANCE_MATCHER,))


def build_self_monitoring_dashboard() -> Dashboard:
    dashboard = layout.create_dashboard(
        "self", "healthmon itself", "Whether healthmon can be relied on to page.", "24h"
    )
    dashboard.with_variable(layout.build_multi_select_variable("instance", build_selector("on_duty")))
    healthy, leader = _REPLICA.build_series_query("healthy"), _REPLICA.build_series_query("on_duty")
    staleness = _SOURCE.build_age_query("last_poll_timestamp_seconds")
    depth, age = _OUTBOX.build_series_query("depth"), _OUTBOX.build_series_query("age_seconds")
    for panel in (
        build_stat_panel(
            "Healthy replicas", "No job has stalled, and the store works.", f"sum({healthy})", colours=RED_IF_ZERO
        ),
        build_stat_panel("On duty", "One replica decides and sends messages.", f"sum({leader})", colours=RED_IF_ZERO),
        build_stat_panel(
            "Unreadable sources",
            "Their last poll failed.",
            f"sum(1 - {_SOURCE.build_series_query('up')})",
            colours=RED_IF_NONZERO,
        ),
        build_stat_panel("Stalest poll", "The longest time since a source was read.", f"max({staleness})", SECONDS),
        build_stat_panel(
            "Unsent messages", "In the outbox, over all channels.", f"sum({depth})", colours=RED_IF_NONZERO
        ),
        build_stat_panel("Oldest unsent", "How long it has waited.", f"max({age})", SECONDS),
    ):
        dashboard.with_panel(panel)
    _add_sources(dashboard)
    memory = _restrict_to_replicas(f"process_resident_memory_bytes{{{JOB_MATCHER}, {_INSTANCE_MATCHER}}}")
    cpu = _restrict_to_replicas(
        f"rate(process_cpu_seconds_total{{{JOB_MATCHER}, {_INSTANCE_MATCHER}}}[$__rate_interval])"
    )
    replicas = [PanelColumn("On duty", leader, YES_NO), PanelColumn("Healthy", healthy, YES_NO, RED_IF_ZERO)]
    return (
        dashboard.with_row(Row("Outbox"))
        .with_panel(build_timeseries_panel("Depth", "Messages that a channel has yet to take.", {"{{channel}}": depth}))
        .with_panel(
            build_timeseries_panel("Age", "How long the oldest of them has waited.", {"{{channel}}": age}, SECONDS)
        )
        .with_row(Row("Replicas"))
        .with_panel(build_table_panel("Replicas", "Those that Prometheus can scrape.", ["instance"], replicas, 8, 8))
        .with_panel(build_timeseries_panel("Memory", "Resident memory.", {"{{instance}}": memory}, "bytes", 8))
        .with_panel(build_timeseries_panel("CPU", "Share of one core.", {"{{instance}}": cpu}, PERCENT, 8))
    )


def _add_sources(dashboard: Dashboard) -> None:
    replica_source_scope = QueryScope("source", ("source", "instance"), (_INSTANCE_MATCHER,))
    columns = [
        PanelColumn("History loaded", replica_source_scope.build_series_query("loaded"), YES_NO, RED_IF_ZERO),
        PanelColumn("Readable", replica_source_scope.build_series_query("up"), YES_NO, RED_IF_ZERO),
        PanelColumn("Since last poll", replica_source_scope.build_age_query("last_poll_timestamp_seconds"), SECONDS),
        PanelColumn("Warnings", replica_source_scope.build_series_query("warnings"), colours=RED_IF_NONZERO),
        PanelColumn(
            "Unreadable schedules",
            replica_source_scope.build_series_query("unreadable_schedules"),
            colours=RED_IF_NONZERO,
        ),
    ]
    polls = {
        f"{{{{source}}}} {name}": f"sum by (source) (rate({_REPLICA.build_selector(counter)}[$__rate_interval]))"
        for name, counter in (("polls", "polls_total"), ("errors", "poll_errors_total"))
    }
    duration = {"{{source}}": _SOURCE.build_series_query("poll_duration_seconds")}
    lag = {"{{source}}": _SOURCE.build_age_query("read_until_timestamp_seconds")}
    dashboard.with_row(Row("Sources"))
    dashboard.with_panel(
        build_table_panel(
            "Sources", "Each, with the replica that reads it.", replica_source_scope.identity_labels, columns, height=6
        )
    )
    dashboard.with_panel(build_timeseries_panel("Polls", "Polls and failed polls a second.", polls, "ops", 8))
    dashboard.with_panel(build_timeseries_panel("Poll duration", "The database's time included.", duration, SECONDS, 8))
    dashboard.with_panel(
        build_timeseries_panel("Lag", "How far behind the present each has been read.", lag, SECONDS, 8)
    )


def _restrict_to_replicas(query: str) -> str:
    """Restrict `query` to healthmon's replicas, since other programs export the same process metrics."""
    return f"max by (instance) ({query} and on (job, instance) {_REPLICA.build_selector('on_duty')})"
