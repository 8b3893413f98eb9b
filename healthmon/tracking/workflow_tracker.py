"""The tracker of one workflow: its runs, its fire times, and the status derived from them."""

import math
from collections.abc import Mapping, Sequence
from statistics import median

from msgspec.structs import replace

from healthmon.detection.per_source.detector import EvaluationContext, FindingDetector
from healthmon.indicators import runtime
from healthmon.indicators.counts import HourlyCountCache
from healthmon.indicators.fire_time_log import FireTimeLog
from healthmon.indicators.misfires import FireOutcome, ObservationWindow, is_scheduled_run, resolve_unverified_periods
from healthmon.indicators.run_history import RunHistory
from healthmon.indicators.runs import (
    compute_task_stages,
    is_resolving_run,
    is_sample,
    list_failures,
    merge_run_history,
    remove_succeeded_tasks,
)
from healthmon.indicators.schedule_periods import has_pause_between
from healthmon.indicators.workflow_indicators import compute_workflow_indicators
from healthmon.model.changes import RunId
from healthmon.model.findings import BlockedFinding, Finding
from healthmon.model.runs import Failure, Origin, Role, Run, RunState, TaskState
from healthmon.model.status import WorkflowSnapshot, WorkflowStatus
from healthmon.model.workflows import Workflow, WorkflowState
from healthmon.utils.units import HOUR

_MAX_OPEN_RUNS = 3


class WorkflowTracker:
    __slots__ = (
        "_baseline",
        "_count_cache",
        "_expected_runtime_cache",
        "_pending_failures",
        "_status",
        "fire_time_log",
        "history",
        "snapshot",
    )

    def __init__(self, snapshot: WorkflowSnapshot) -> None:
        self.snapshot = snapshot
        self.history = RunHistory()
        self.fire_time_log = FireTimeLog()
        self._count_cache = HourlyCountCache()
        self._status = snapshot.status or WorkflowStatus()
        self._pending_failures: list[tuple[Run, Failure]] = []  # not yet evaluated
        self._baseline: runtime.RuntimeBaseline | None = None
        self._expected_runtime_cache: tuple[float | None, float | None] | None = None  # (fire time, runtime)

    @property
    def has_new_failures(self) -> bool:
        return bool(self._pending_failures)

    def update_definition(self, workflow: Workflow, now: float) -> None:
        previous = self.snapshot.workflow
        if workflow.schedule_periods != previous.schedule_periods:
            self.fire_time_log.invalidate_outcomes()
        if workflow.state is WorkflowState.ACTIVE:
            self._status = replace(self._status, inactive_since=None)
        elif previous.state is WorkflowState.ACTIVE and self.snapshot.status:
            self._status = replace(self._status, inactive_since=now)
        self.snapshot = replace(self.snapshot, workflow=workflow)

    def apply_runs(self, runs: Sequence[Run], old_runs: Mapping[RunId, Run], context: EvaluationContext) -> list[Run]:
        """Apply the `runs` that a source reported, and return those that are new or changed.

        `old_runs` has the stored state of the runs that are too old to be in `history`.
        """
        changed_runs, timed_runs = [], []
        periods = self.snapshot.workflow.schedule_periods
        for run in runs:
            previous = self.history.runs.get(run.key) or old_runs.get((run.workflow, run.key))
            if previous:
                run = merge_run_history(previous, run, context.now)
            if len(periods) > 1 and run.ended and has_pause_between(periods, run.started or run.ended, run.ended):
                run = replace(run, partial=True)
            if run.tasks and not run.is_open:
                timed_runs.append(run)
                run = remove_succeeded_tasks(run)
            if run == previous:
                continue
            if previous:
                self.history.remove_run(previous)
            if not previous or previous.started != run.started or run.state is RunState.DISCARDED:
                self.fire_time_log.invalidate_outcomes(run)
            if self.snapshot.status:
                self._record_outcome(previous, run, context)
            changed_runs.append(run)
        if timed_runs:
            self._record_timings(timed_runs)
        self.add_to_history(changed_runs, context)
        return changed_runs

    def add_to_history(self, runs: Sequence[Run], context: EvaluationContext) -> None:
        """Add `runs` to the history and to the status fields that summarize it, without recording their outcomes."""
        status = self._status
        known_since, last_success, success_sequence_time = (
            status.known_since or context.first_read_time,
            status.last_success,
            status.success_sequence_time,
        )
        for run in runs:
            if run.sequence_time < known_since:
                if is_scheduled_run(run):
                    known_since = run.sequence_time
                elif run.origin is Origin.CATCH_UP:
                    known_since = min(known_since, run.submitted)
            if is_resolving_run(run):
                last_success, success_sequence_time = (
                    max(last_success or 0.0, run.effective_end_time),
                    max(success_sequence_time or 0.0, run.sequence_time),
                )
                self._expected_runtime_cache = None
        if known_since != status.known_since:
            self.fire_time_log.invalidate_outcomes()
        self._status = replace(
            status, known_since=known_since, last_success=last_success, success_sequence_time=success_sequence_time
        )
        self.history.add_runs(runs, context.now - context.settings.detail_seconds - HOUR)

    def resolve_unverified_periods(self, start_times: Sequence[float], context: EvaluationContext) -> None:
        workflow = self.snapshot.workflow
        self.fire_time_log.invalidate_outcomes()
        since = context.now - context.settings.detail_seconds
        periods = resolve_unverified_periods(
            workflow.schedule_periods,
            self.history.runs.values(),
            since,
            self._build_observation_window(context),
            start_times,
        )
        self.update_definition(
            replace(workflow, schedule_periods=periods) if periods != workflow.schedule_periods else workflow,
            context.now,
        )

    def evaluate_status(self, context: EvaluationContext) -> list[Finding]:
        """Update `snapshot.status`, and return the findings that were opened, extended or resolved."""
        workflow, now = self.snapshot.workflow, context.now
        if self.snapshot.status is None:
            self._initialize_status(context)
        if self.fire_time_log.is_update_required(now):
            self.fire_time_log.update_outcomes(
                workflow.schedule_periods,
                self.history,
                now - context.settings.detail_seconds,
                self._build_observation_window(context),
            )
            self._count_misfires(context)
        open_runs = [run for run in self.history.open.values() if run.origin is not Origin.BACKFILL]
        if len(open_runs) > 1:
            open_runs.sort(key=lambda run: run.sequence_time)
        expected = self._update_expected_runtime(
            open_runs[-1].sequence_time if open_runs else self.fire_time_log.next_fire_time, context
        )
        self._status = replace(
            self._status,
            open_runs=tuple(open_runs[-_MAX_OPEN_RUNS:]),
            expected_runtime=expected,
            next_fire_time=self.fire_time_log.next_fire_time,
            overdue_fire_time=self.fire_time_log.overdue_fire_time,
        )
        detector = FindingDetector(workflow, self._status, self.history, context)
        detector.detect_findings(self._pending_failures, self.fire_time_log, open_runs, self._baseline)
        self._pending_failures = []
        self._status = detector.status
        self.snapshot = replace(self.snapshot, status=self._status)
        return list(detector.findings.changed.values())

    def compute_indicators(self, context: EvaluationContext) -> None:
        """Update `snapshot.indicators`, the workflow's indicators."""
        now, settings = context.now, context.settings
        self.history.prune_runs(now - settings.detail_seconds - HOUR, now - settings.retention)
        blocked_run_keys = [finding.run for finding in self._status.findings if isinstance(finding, BlockedFinding)]
        indicators = compute_workflow_indicators(
            self.history, self._count_cache, self.fire_time_log, blocked_run_keys, settings, now
        )
        self.snapshot = replace(self.snapshot, indicators=indicators)

    def _initialize_status(self, context: EvaluationContext) -> None:
        workflow_state = self.snapshot.workflow.state
        if workflow_state is WorkflowState.BROKEN:
            self._status = replace(self._status, inactive_since=context.now)
        for run in self.history.runs.values():
            self._record_outcome(None, run, context)
        if workflow_state in (WorkflowState.PAUSED, WorkflowState.DELETED):
            self._pending_failures = [
                (run, failure) for run, failure in self._pending_failures if failure.ended > context.first_read_time
            ]
            self._status = replace(self._status, missed_until=context.first_read_time)

    def _record_outcome(self, previous: Run | None, run: Run, context: EvaluationContext) -> None:
        if failures := list_failures(run):
            recorded_count = len(list_failures(previous)) if previous else 0
            self._pending_failures += [(run, failure) for failure in failures[recorded_count:]]
        if not context.is_loaded or (previous is None and run.effective_end_time <= context.first_read_time):
            return
        if _has_succeeded(run) and not (previous and _has_succeeded(previous)):
            self._status = replace(self._status, succeeded_total=self._status.succeeded_total + 1)
        if _has_failed(run) and not (previous and _has_failed(previous)):
            self._status = replace(self._status, failed_total=self._status.failed_total + 1)

    def _record_timings(self, runs: Sequence[Run]) -> None:
        """Store the task timings of the newest of `runs` that has them, unless a later run has succeeded."""
        for run in sorted(filter(is_sample, reversed(runs)), key=lambda run: -run.effective_end_time):
            if run.effective_end_time < (self._status.last_success or 0.0):
                return
            tasks = [task for task in run.tasks if task.role is not Role.WAIT and task.state is TaskState.SUCCEEDED]
            if any(task.role is Role.WORK for task in tasks):
                durations = {
                    task.name: round(task.ended - task.started, 3) for task in tasks if task.started and task.ended
                }
                stages = compute_task_stages(run, tasks)
                self._status = replace(self._status, task_durations=durations, task_progress_ranges=stages)
                return

    def _count_misfires(self, context: EvaluationContext) -> None:
        status = self._status
        if not context.is_loaded:
            self._status = replace(status, misfires_until=context.now - context.settings.grace)
        elif not self.fire_time_log.is_all_on_time:
            first_pending_time = self.fire_time_log.first_pending_time or math.inf
            fire_times = self.fire_time_log.list_fire_times(
                (FireOutcome.LATE, FireOutcome.MISSED), status.misfires_until or context.first_read_time
            )
            if fire_times := [fire_time for fire_time in fire_times if fire_time < first_pending_time]:
                total = status.misfires_total + len(fire_times)
                self._status = replace(status, misfires_total=total, misfires_until=fire_times[-1])

    def _update_expected_runtime(self, fire_time: float | None, context: EvaluationContext) -> float | None:
        """Recompute the baseline and the expected runtime at `fire_time` if they are stale, and return the latter."""
        if self._expected_runtime_cache is None or self._expected_runtime_cache[0] != fire_time:
            runtimes = runtime.select_sample(self.history.runtimes, context.now, context.settings.history)
            self._baseline = runtime.compute_runtime_baseline(runtimes)
            if self._baseline and fire_time:
                self._expected_runtime_cache = (
                    fire_time,
                    runtime.compute_expected_runtime(self.history, self._baseline, fire_time),
                )
            else:
                # The sample is too small to detect slow runs, but its median still improves deadline forecasts.
                runtimes = runtimes or self.history.runtimes.values
                self._expected_runtime_cache = fire_time, median(runtimes) if runtimes else None
        return self._expected_runtime_cache[1]

    def _build_observation_window(self, context: EvaluationContext) -> ObservationWindow:
        known_since = max(self._status.known_since or context.first_read_time, context.loaded_since)
        return ObservationWindow(known_since, context.now, context.catalog_at, context.settings.grace)


def _has_succeeded(run: Run) -> bool:
    return run.state is RunState.SUCCEEDED or run.succeeded_before


def _has_failed(run: Run) -> bool:
    return run.state is RunState.FAILED or bool(run.failures)
