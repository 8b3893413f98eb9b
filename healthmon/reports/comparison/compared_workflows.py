"""The workflows of one compared source, each with the run fields that the comparison uses."""

from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from itertools import takewhile
from typing import NamedTuple

from healthmon.errors import ScheduleError
from healthmon.indicators.misfires import EARLY_TOLERANCE_SECONDS, is_scheduled_run
from healthmon.indicators.point_in_time import reconstruct_runs
from healthmon.indicators.runs import compute_runtime, is_sample
from healthmon.indicators.schedule_periods import find_period_at
from healthmon.model.runs import Origin, Run, RunState
from healthmon.model.sources import Batch
from healthmon.model.workflows import Dialect, Schedule, ScheduleState, Workflow, WorkflowState
from healthmon.schedules import build_timetable


class ComparedRun(NamedTuple):
    sequence_time: float  # the fire time, or else the submission time
    started: float
    ended: float | None
    outcome: RunState  # FAILED even if a rerun later succeeded
    runtime: float | None
    is_dry_run: bool
    is_manual: bool


class ComparedWorkflow(NamedTuple):
    workflow: Workflow
    schedule: Schedule | None  # None if the workflow has no enabled schedule
    runs: list[ComparedRun]  # sorted by `sequence_time`
    since: float  # from `since` to `until`, the absence of a run means that the workflow did not run
    until: float


class ComparedSource(NamedTuple):
    name: str
    kind: str
    workflows: list[ComparedWorkflow]
    warnings: list[str]


def build_compared_source(name: str, kind: str, batches: Iterable[Batch], timestamp: float) -> ComparedSource:
    """Build a source's workflows and runs as of `timestamp` from `batches`, the first of which has the catalog."""
    workflows: dict[str, Workflow] = {}
    runs_by_workflow: defaultdict[str, dict[str, ComparedRun]] = defaultdict(dict)
    warnings: dict[str, None] = {}
    until = timestamp
    for batch in batches:
        workflows |= {w.key: w for w in batch.catalog or () if w.state is not WorkflowState.DELETED}
        warnings |= dict.fromkeys(batch.warnings)
        until = min(timestamp, batch.read_until)
        for run in reconstruct_runs(batch.runs, timestamp):
            if (workflow := workflows.get(run.workflow)) and (
                compared_run := _build_compared_run(workflow, run, timestamp)
            ):
                runs_by_workflow[run.workflow][run.key] = compared_run
    # Before this time, the scheduler was not in use or its history has been purged.
    oldest_run_time = min(
        (compared_run.sequence_time for runs in runs_by_workflow.values() for compared_run in runs.values()),
        default=0.0,
    )
    compared_workflows = [
        _build_compared_workflow(workflow, runs_by_workflow[key].values(), oldest_run_time, until)
        for key, workflow in workflows.items()
    ]
    return ComparedSource(name, kind, compared_workflows, list(warnings))


def _build_compared_run(workflow: Workflow, run: Run, timestamp: float) -> ComparedRun | None:
    if run.started is None or run.state is RunState.DISCARDED or run.origin in (Origin.BACKFILL, Origin.CATCH_UP):
        return None
    is_manual = run.origin is Origin.MANUAL
    if is_manual and workflow.active_schedule and not run.is_dry_run:
        return None  # a manual rerun, which is not expected on the other source
    outcome = RunState.FAILED if run.failures else RunState.RUNNING if run.is_open else run.state
    runtime_seconds = compute_runtime(run, timestamp) if is_sample(run) and not run.is_dry_run else None
    return ComparedRun(
        _infer_sequence_time(workflow, run), run.started, run.ended, outcome, runtime_seconds, run.is_dry_run, is_manual
    )


def _infer_sequence_time(workflow: Workflow, run: Run) -> float:
    period = (
        find_period_at(workflow.schedule_periods, run.submitted + EARLY_TOLERANCE_SECONDS)
        if run.fire_time is None and is_scheduled_run(run)
        else None
    )
    if period and period.active_schedule:
        with suppress(ScheduleError):
            fire_time = build_timetable(period.active_schedule).find_latest_time(
                run.submitted + EARLY_TOLERANCE_SECONDS
            )
            if fire_time is not None and fire_time >= period.since:
                return fire_time
    return run.sequence_time


def _build_compared_workflow(
    workflow: Workflow, runs: Iterable[ComparedRun], oldest_run_time: float, until: float
) -> ComparedWorkflow:
    sorted_runs = sorted(runs, key=lambda compared_run: compared_run.sequence_time)
    first_run_time = sorted_runs[0].sequence_time if sorted_runs else oldest_run_time
    periods = [period for period in workflow.schedule_periods if period.since <= until]
    schedule = periods[-1].active_schedule if periods else None
    if schedule:
        *_, first_period = takewhile(lambda period: period.active_schedule == schedule, reversed(periods))
        has_known_start = first_period.state is ScheduleState.ON and first_period.since > 0
        return ComparedWorkflow(
            workflow,
            schedule,
            sorted_runs,
            max(first_period.since, oldest_run_time if has_known_start else first_run_time),
            until,
        )
    if workflow.active_schedule and not periods:  # a later edit overwrote the schedule that applied at `until`
        schedule = Schedule(Dialect.UNKNOWN, "edited since")
    if workflow.state is WorkflowState.PAUSED:
        until = sorted_runs[-1].sequence_time if sorted_runs else 0.0
    return ComparedWorkflow(workflow, schedule, sorted_runs, first_run_time, until)
