"""Benchmarks of a poll's cost, with an in-process replica on a simulated clock and a changing installation."""

import time
from collections.abc import Callable
from contextlib import closing, nullcontext
from dataclasses import dataclass
from random import Random
from statistics import fmean
from typing import Any, NamedTuple

from dev.benchmarks import reference_exporters
from dev.benchmarks.context import POLL_SECONDS, SOURCE_NAME, BenchmarkContext, isolate_garbage_collection
from dev.benchmarks.installations.base import UTC_OFFSET, BenchmarkInstallation, InstallationSpec, RunOutcomeCounts
from dev.benchmarks.results import ResultTable, format_count, format_seconds
from dev.benchmarks.servers import READER_USER, StatementCost
from healthmon.config.loading import load_settings
from healthmon.indicators.totals import AggregateIndicators
from healthmon.model.messages import Message
from healthmon.notifications.digest import DigestBuilder
from healthmon.service.context import ServiceContext
from healthmon.service.replica import Replica
from healthmon.store import alerts
from healthmon.topology.config_checks import find_config_warnings

AIRFLOW_REFERENCE_FLEETS = "S", "M"  # at L one scrape takes minutes

_HOUR, _DAY = 3600, 86400
_POLL_OFFSET_SECONDS = 7  # so that no poll coincides with a fire time
_POLLS_PER_MINUTE = 60 // POLL_SECONDS  # this many consecutive polls include one catalog read
_PEAK_SECONDS = 6 * 60
_WARM_UP_POLLS = 2  # uncounted polls after a clock step: one reads the backlog, and one reaches steady state


class PollMeasurement(NamedTuple):
    seconds: float
    pages: int
    statements: int
    max_statement_seconds: float
    open_runs: int


@dataclass
class PollingResults:
    initial_load: PollMeasurement
    day_polls: list[PollMeasurement]
    peak_polls: list[PollMeasurement]
    alert_timer_seconds: float  # the duration of one alert timer call between polls
    digest_seconds: float


def compute_mean(polls: list[PollMeasurement], field_name: str) -> float:
    return fmean(getattr(poll, field_name) for poll in polls)


def compute_max(polls: list[PollMeasurement], field_name: str) -> float:
    return max(getattr(poll, field_name) for poll in polls)


def sample_poll_times(seed: int) -> tuple[list[int], list[int]]:
    """Return the poll times of the day sample and of the midnight peak, in seconds after midnight.

    The day sample covers one minute of each hour, at evenly distributed offsets.
    """
    rng = Random(seed)
    polls_per_slot = _HOUR // POLL_SECONDS // 24
    first_poll_times = [
        hour * _HOUR + POLL_SECONDS * (polls_per_slot * index + rng.randrange(polls_per_slot))
        for hour, index in enumerate(rng.sample(range(24), 24))
    ]
    day = [
        first_poll_time + _POLL_OFFSET_SECONDS + POLL_SECONDS * index
        for first_poll_time in first_poll_times
        for index in range(_POLLS_PER_MINUTE)
    ]
    return day, list(range(_POLL_OFFSET_SECONDS, _PEAK_SECONDS, POLL_SECONDS))


def measure_polls(context: BenchmarkContext, installation: BenchmarkInstallation, table: ResultTable) -> PollingResults:
    """Measure the initial load, then the sampled polls of the next 24 hours."""
    start_time = installation.now + (_WARM_UP_POLLS + 1) * POLL_SECONDS
    day, peak = (
        [start_time + (timestamp - UTC_OFFSET - start_time) % _DAY for timestamp in times]
        for times in sample_poll_times(context.seed)
    )
    poll_times = sorted(
        {timestamp - POLL_SECONDS * index for timestamp in day + peak for index in range(_WARM_UP_POLLS + 1)}
    )
    settings = load_settings(context.write_config(installation, "polled"))
    with isolate_garbage_collection(), closing(Replica(settings, lambda: installation.now)) as replica:
        installation.host.collect_statement_cost(READER_USER)
        with context.start_profiler(f"{installation.spec}-load") as profile:
            load = _measure_poll(replica, installation, profile)
        polls = {}
        with (
            context.start_profiler(f"{installation.spec}-day") as day_profiler,
            context.start_profiler(f"{installation.spec}-peak") as peak_profiler,
        ):
            for timestamp in poll_times:
                installation.advance_to(timestamp)
                polls[timestamp] = _measure_poll(
                    replica,
                    installation,
                    peak_profiler if timestamp in peak else day_profiler if timestamp in day else None,
                )
        alert_timer_seconds = fmean(_time_call(replica.evaluate_alerts) for _ in range(10))
        digest_seconds = _time_call(lambda: _build_digest(replica.context))
        counts = AggregateIndicators.aggregate_snapshots(replica.context.fleet.list_visible_snapshots()).window
        table.check_equal(
            f"runs in 7 days of {installation.spec}",
            RunOutcomeCounts(counts.succeeded, counts.failed),
            installation.count_expected_outcomes(installation.now),
        )
    context.close()  # the installation's clock is now a day ahead
    return PollingResults(
        load,
        [polls[timestamp] for timestamp in day],
        [polls[timestamp] for timestamp in peak],
        alert_timer_seconds,
        digest_seconds,
    )


def _build_digest(context: ServiceContext) -> Message:
    """Build the digest of the last 24 simulated hours."""
    now = context.clock()
    with context.store.begin_read() as connection:
        incidents, engine_state = (
            alerts.load_incidents_since(connection, now - _DAY),
            alerts.load_engine_state(connection),
        )
    digest = DigestBuilder(context.fleet, context.settings.default_team, incidents, now - _DAY, now)
    return digest.build_message(engine_state, find_config_warnings(context.fleet))


def _time_call(job: Callable[[], object]) -> float:
    start_time = time.perf_counter()
    job()
    return time.perf_counter() - start_time


def _measure_poll(replica: Replica, installation: BenchmarkInstallation, profile: Any) -> PollMeasurement:
    replica.rebalance_leases()
    with profile or nullcontext():
        elapsed_seconds = _time_call(lambda: replica.poll_source(SOURCE_NAME))
    replica.rebalance_leases()  # otherwise a long initial load is reported as a stall
    fleet = replica.context.fleet
    if error := fleet.sources[SOURCE_NAME].error or replica.get_health_error():
        raise RuntimeError(f"poll of source {SOURCE_NAME!r} failed: {error}")
    open_runs = sum(snapshot.indicators.window.open for snapshot in fleet.list_snapshots() if snapshot.indicators)
    return PollMeasurement(
        elapsed_seconds, *(installation.host.collect_statement_cost(READER_USER) or StatementCost(0, 0, 0)), open_runs
    )


class PollingGoals(NamedTuple):
    """The maximum ratios of healthmon's measurements to those of the reference exporter."""

    pages: float | None = None
    time: float | None = None
    peak_pages: float | None = None


def _add_result_rows(
    context: BenchmarkContext,
    table: ResultTable,
    polls: PollingResults,
    reference: reference_exporters.RefreshMeasurement | None,
    goals: PollingGoals,
) -> None:
    day, peak, peak_limit = polls.day_polls, polls.peak_polls, context.get_goal(L=1)
    elapsed_seconds, pages, statements, max_statement_seconds = reference[:4] if reference else (None,) * 4
    table.add_row(
        "Pages per refresh, mean of a day", format_count, compute_mean(day, "pages"), pages, max_ratio=goals.pages
    )
    table.add_row(
        "Time per refresh, mean of a day",
        format_seconds,
        compute_mean(day, "seconds"),
        elapsed_seconds,
        max_ratio=goals.time,
    )
    table.add_row("Statements per refresh, mean of a day", format_count, compute_mean(day, "statements"), statements)
    table.add_row(
        "Pages at the midnight peak, mean", format_count, compute_mean(peak, "pages"), pages, max_ratio=goals.peak_pages
    )
    table.add_row(
        "Pages at the midnight peak, worst", format_count, compute_max(peak, "pages"), pages, max_ratio=goals.peak_pages
    )
    table.add_row(
        "Time at the midnight peak, mean",
        format_seconds,
        compute_mean(peak, "seconds"),
        elapsed_seconds,
        limit=peak_limit,
    )
    table.add_row(
        "Time at the midnight peak, worst",
        format_seconds,
        compute_max(peak, "seconds"),
        elapsed_seconds,
        limit=peak_limit,
    )
    table.add_row(
        "Longest statement of a poll",
        format_seconds,
        compute_max(day + peak, "max_statement_seconds"),
        max_statement_seconds,
        limit=1,
    )
    table.add_row(
        "Longest statement of the first load", format_seconds, polls.initial_load.max_statement_seconds, limit=1
    )
    table.add_row("First load, without the process's start", format_seconds, polls.initial_load.seconds)
    table.add_row("Alert timer between polls, each second", format_seconds, polls.alert_timer_seconds)
    table.add_row("Building the digest", format_seconds, polls.digest_seconds, limit=context.get_goal(S=0.2, L=3))
    table.notes.append(f"{len(day)} polls across the day and {len(peak)} at the peak.")
    table.notes.append(f"Up to {compute_max(peak, 'open_runs'):,} runs were open at the peak.")
    if reference:
        table.check_equal("the peer's runs", reference.actual, reference.expected)


def measure_dolphinscheduler(context: BenchmarkContext, table: ResultTable, spec: InstallationSpec) -> None:
    installation: Any = context.get_installation(spec)
    reference = reference_exporters.measure_sql_exporter_refresh(context, installation)
    goals = PollingGoals(context.get_goal(L=1 / 300), context.get_goal(L=1 / 10), context.get_goal(L=1 / 25))
    _add_result_rows(context, table, measure_polls(context, installation, table), reference, goals)


def measure_airflow(context: BenchmarkContext, table: ResultTable, spec: InstallationSpec) -> None:
    installation: Any = context.get_installation(spec)
    reference = (
        reference_exporters.measure_airflow_exporter_refresh(context, installation)
        if context.fleet in AIRFLOW_REFERENCE_FLEETS
        else None
    )
    _add_result_rows(
        context,
        table,
        measure_polls(context, installation, table),
        reference,
        PollingGoals(context.get_goal(M=0.01), context.get_goal(M=0.01)),
    )


def measure_without_reference(context: BenchmarkContext, table: ResultTable, *specs: InstallationSpec) -> None:
    """Measure the sources that have no reference exporter."""
    for spec in specs:
        polls, name = measure_polls(context, context.get_installation(spec), table), spec.label
        table.add_row(f"{name}: first load", format_seconds, polls.initial_load.seconds)
        table.add_row(f"{name}: poll, mean of a day", format_seconds, compute_mean(polls.day_polls, "seconds"))
        table.add_row(f"{name}: poll, worst at the peak", format_seconds, compute_max(polls.peak_polls, "seconds"))
        if polls.initial_load.statements:
            table.add_row(
                f"{name}: pages per poll, mean of a day", format_count, compute_mean(polls.day_polls, "pages")
            )
            table.add_row(
                f"{name}: longest statement",
                format_seconds,
                compute_max([polls.initial_load, *polls.day_polls, *polls.peak_polls], "max_statement_seconds"),
                limit=1,
            )


def measure_scaling(
    context: BenchmarkContext,
    table: ResultTable,
    base_spec: InstallationSpec,
    doubled_spec: InstallationSpec,
    long_history_spec: InstallationSpec,
) -> None:
    baseline = measure_polls(context, context.get_installation(base_spec), table)
    table.columns = "healthmon", f"healthmon at {context.fleet}"
    # The goal of constant cost has a 10% tolerance, for one more index level and for timing noise.
    for name, spec, max_ratio in (
        ("Twice the workflows", doubled_spec, 2),
        ("Ten times the history", long_history_spec, 1.1),
    ):
        polls = measure_polls(context, context.get_installation(spec), table)
        for field_name, format_value, label in ("pages", format_count, "pages"), ("seconds", format_seconds, "time"):
            table.add_row(
                f"{name}: {label} per poll",
                format_value,
                compute_mean(polls.day_polls, field_name),
                compute_mean(baseline.day_polls, field_name),
                max_ratio=max_ratio,
            )
            table.add_row(
                f"{name}: {label} at the peak",
                format_value,
                compute_mean(polls.peak_polls, field_name),
                compute_mean(baseline.peak_polls, field_name),
                max_ratio=max_ratio,
            )
        table.add_row(f"{name}: first load", format_seconds, polls.initial_load.seconds, baseline.initial_load.seconds)
    table.notes.append(
        f"{base_spec.workflow_count:,} workflows and {base_spec.days} days, "
        f"against {doubled_spec.workflow_count:,}, and {long_history_spec.days} days."
    )
