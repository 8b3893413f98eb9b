"""The `healthmon report` command."""

import heapq
import sys
from collections.abc import Iterator
from typing import Any

from rich import box
from rich.table import Table
from rich.text import Text

from healthmon.analysis.snapshot import build_fleet_snapshot
from healthmon.cli.output import create_console, print_json, print_warning, show_progress
from healthmon.config.settings import Settings
from healthmon.indicators.totals import AggregateIndicators
from healthmon.model.indicators import WorkflowIndicators
from healthmon.model.status import WorkflowSnapshot
from healthmon.model.workflows import Workflow, WorkflowState
from healthmon.notifications.i18n import MessageFormatter
from healthmon.reports.indicators import build_report, compute_ranking_key, serialize_workflow
from healthmon.topology.fleet import Fleet
from healthmon.utils.csv_format import format_csv
from healthmon.utils.text import sanitize_line
from healthmon.utils.units import format_duration, format_percent

_MAX_ROWS = 30


def run_report(settings: Settings, at: float, output_format: str, *, show_all: bool) -> int:
    with show_progress() as report_progress:
        fleet = build_fleet_snapshot(settings, at, report_progress)
    failed_sources = [state for state in fleet.sources.values() if state.error]
    if output_format == "json":
        print_json(build_report(fleet, at))
    elif output_format == "csv":
        header = [name for name, _ in _flatten_row(serialize_workflow(fleet, WorkflowSnapshot("", Workflow("", ""))))]
        rows = ([value for _, value in _flatten_row(row)] for row in build_report(fleet, at)["workflows"])
        sys.stdout.buffer.write(format_csv(header, rows).encode())
    elif len(failed_sources) < len(fleet.sources):
        print_table(fleet, at, None if show_all else _MAX_ROWS)
    for state in fleet.sources.values():
        for text in filter(None, (state.error, *state.warnings)):
            print_warning(f"{state.name}: {text}")
    return int(bool(failed_sources))


def print_table(fleet: Fleet, at: float, max_rows: int | None) -> None:
    terminal, snapshots = create_console(), fleet.list_visible_snapshots()
    window, until = format_duration(fleet.settings.window), MessageFormatter("en", fleet.settings.zone).format_time(at)
    core_count = sum(fleet.is_core(snapshot.ref) for snapshot in snapshots)
    terminal.print(
        f"{len(snapshots):,} workflows ({core_count:,} core), the {window} up to {until} ({fleet.settings.zone})",
        style="bold",
    )
    terminal.print(_build_totals_table(AggregateIndicators.aggregate_snapshots(snapshots)))
    displayed_snapshots = heapq.nlargest(
        max_rows or len(snapshots),
        sorted(snapshots, key=lambda snapshot: snapshot.workflow.name),
        key=compute_ranking_key,
    )
    if displayed_snapshots:
        terminal.print(_build_workflows_table(fleet, displayed_snapshots))
        terminal.print(
            "* core.  Failed counts recovered runs too; the order leaves out inherited failures.", style="dim"
        )
    if len(displayed_snapshots) < len(snapshots):
        terminal.print(
            f"{len(snapshots) - len(displayed_snapshots):,} more, none worse: add --all, or --format csv.", style="dim"
        )
    for snapshot in [snapshot for snapshot in snapshots if snapshot.indicators and snapshot.indicators.schedule_error][
        :_MAX_ROWS
    ]:
        reason = sanitize_line((snapshot.indicators or WorkflowIndicators()).schedule_error)
        terminal.print(f"{sanitize_line(snapshot.workflow.name)} has no misfire rate: {reason}", style="yellow")


def _build_totals_table(totals: AggregateIndicators) -> Table:
    counts = totals.window
    table = Table(box=None, show_header=False, pad_edge=False)
    table.add_column()
    table.add_column(justify="right", style="bold")
    table.add_column(style="dim")
    run_summary = f"{counts.succeeded:,} succeeded ({counts.recovered:,} recovered), {counts.failed:,} failed"
    run_summary += f", {counts.killed:,} killed, {counts.open:,} open"
    task_summary = (
        f"{counts.tasks_succeeded:,} succeeded, {counts.tasks_failed:,} failed, {counts.tasks_retried:,} retried"
    )
    fire_time_summary = f"{counts.fire_time_count:,} due, {counts.late:,} late, {counts.missed:,} missed" + (
        f"; {counts.unknown:,} unknown" if counts.unknown else ""
    )
    table.add_row("Failure rate", format_percent(counts.failure_rate), run_summary)
    table.add_row("Task failure rate", format_percent(counts.task_failure_rate), task_summary)
    table.add_row("Runtime fluctuation", format_percent(totals.fluctuation), "mean over the workflows")
    table.add_row(
        "Dependency blocking",
        format_percent(counts.blocked_rate),
        f"{counts.blocked_runs:,} runs, {counts.tasks_blocked:,} tasks",
    )
    table.add_row("Misfire rate", format_percent(counts.misfire_rate), fire_time_summary)
    return table


def _build_workflows_table(fleet: Fleet, snapshots: list[WorkflowSnapshot]) -> Table:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    table.add_column("Worst first", overflow="fold", max_width=36)
    table.add_column("Project", no_wrap=True, max_width=14)
    for heading in "Runs", "Failed", "Blocked", "Misfired", "Runtime", "Fluct.":
        table.add_column(heading, justify="right", no_wrap=True)
    for snapshot in snapshots:
        workflow, indicators = snapshot.workflow, snapshot.indicators or WorkflowIndicators()
        name = Text(sanitize_line(workflow.name) + " *" * fleet.is_core(snapshot.ref))
        if workflow.state is not WorkflowState.ACTIVE:
            name.append(f" ({workflow.state})", "dim")
        project = workflow.project if len(fleet.sources) == 1 else f"{snapshot.source}/{workflow.project}"
        table.add_row(
            name,
            Text(sanitize_line(project)),
            f"{indicators.window.run_count:,}",
            *map(
                _format_rate,
                (indicators.window.failure_rate, indicators.window.blocked_rate, indicators.window.misfire_rate),
            ),
            "-" if indicators.baseline is None else format_duration(indicators.baseline),
            format_percent(indicators.fluctuation),
        )
    return table


def _format_rate(ratio: float | None) -> Text:
    return Text(format_percent(ratio), "red" if ratio else "dim")


def _flatten_row(row: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, object]]:
    for key, value in row.items():
        if isinstance(value, dict):
            yield from _flatten_row(value, f"{key}_")
        else:
            yield prefix + key, value
