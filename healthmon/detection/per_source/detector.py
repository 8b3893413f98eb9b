"""Detection of one workflow's findings at a given time, and of the time of its next evaluation."""

import math
from collections.abc import Sequence

from msgspec.structs import replace

from healthmon.detection.per_source import blocking
from healthmon.detection.per_source.finding_set import FindingSet
from healthmon.indicators import runs, runtime
from healthmon.indicators.fire_time_log import FireTimeLog
from healthmon.indicators.misfires import FireOutcome
from healthmon.indicators.run_history import RunHistory
from healthmon.model.base import Record
from healthmon.model.evaluation_settings import EvaluationSettings
from healthmon.model.findings import (
    BackfillFailureFinding,
    BlockedFinding,
    DisabledFinding,
    FailedFinding,
    InheritedFailureFinding,
    ManualFailureFinding,
    MissedFinding,
    NonPagingFinding,
    RunFinding,
    SlowFinding,
)
from healthmon.model.runs import Failure, Origin, Role, Run, RunState, Task
from healthmon.model.status import WorkflowStatus
from healthmon.model.workflows import Ref, Workflow, WorkflowState
from healthmon.utils.units import DAY, HOUR, WEEK

FLAP_WINDOW_SECONDS = HOUR
ABANDON_TIMEOUT_SECONDS = WEEK
_DEFAULT_SLOW_THRESHOLD = DAY


class EvaluationContext(Record, frozen=True):
    """The state of a source that the evaluation of its workflows requires."""

    source: str
    now: float  # the time up to which the source has been read
    catalog_at: float
    first_read_time: float
    is_loaded: bool
    loaded_since: float  # the time since which the run history is complete
    settings: EvaluationSettings
    get_snapshot: blocking.SnapshotLookup


class FindingDetector:
    __slots__ = ("_context", "_history", "_next_evaluation_time", "_workflow", "findings", "status")

    def __init__(
        self, workflow: Workflow, status: WorkflowStatus, history: RunHistory, context: EvaluationContext
    ) -> None:
        self._workflow, self._history, self._context = workflow, history, context
        self._next_evaluation_time = math.inf
        self.status = status
        self.findings = FindingSet(status.findings, history)

    def detect_findings(
        self,
        failures: list[tuple[Run, Failure]],
        fire_time_log: FireTimeLog,
        open_runs: Sequence[Run],
        baseline: runtime.RuntimeBaseline | None,
    ) -> None:
        for run, failure in sorted(failures, key=lambda event: event[1].ended):
            self._detect_failure(run, failure)
        self._detect_misses(fire_time_log, open_runs)
        if open_runs or self.findings.open:
            self._detect_slow_run(open_runs, baseline)
            self._detect_blocked_run(open_runs)
        if self.status.inactive_since or self.findings.open:
            self._detect_disabled_workflow()
            self._resolve_findings()
        self.status = replace(
            self.status,
            findings=tuple(self.findings.open.values()),
            next_evaluation_time=self._next_evaluation_time if self._next_evaluation_time < math.inf else None,
        )

    @property
    def _ref(self) -> Ref:
        return self._context.source, self._workflow.key

    def _schedule_evaluation(self, timestamp: float) -> None:
        if timestamp < self._next_evaluation_time:
            self._next_evaluation_time = timestamp

    def _get_non_paging_class(self, run: Run) -> type[NonPagingFinding] | None:
        """Return the finding class for a failure of `run` if its origin means that it never pages, otherwise None."""
        if run.origin is Origin.BACKFILL:
            return BackfillFailureFinding
        if run.origin is not Origin.MANUAL:
            return None
        parent = self._context.get_snapshot(run.parent) if run.parent else None
        return ManualFailureFinding if (parent.workflow if parent else self._workflow).active_schedule else None

    def _detect_failure(self, run: Run, failure: Failure) -> None:
        task = failure.task
        upstreams = task.upstreams if task and task.role is not Role.WORK else ()
        non_paging_class, is_flapping = self._get_non_paging_class(run), False
        if non_paging_class is None:
            previous_failure_time = self.status.last_failure
            is_flapping = (
                previous_failure_time is not None and 0 <= failure.ended - previous_failure_time <= FLAP_WINDOW_SECONDS
            )
            self.status = replace(self.status, last_failure=max(previous_failure_time or 0.0, failure.ended))
        finding_class = non_paging_class or (InheritedFailureFinding if upstreams else FailedFinding)
        self.findings.record_occurrence(
            finding_class(
                *self._ref,
                failure.ended,
                failure.ended,
                sequence_time=run.sequence_time,
                logical_date=run.logical_date,
                run=run.key,
                task=task.name if task else "",
                upstreams=upstreams,
                is_flapping=is_flapping,
            )
        )

    def _detect_misses(self, fire_time_log: FireTimeLog, open_runs: Sequence[Run]) -> None:
        context, miss_timeout = self._context, self._context.settings.missed_after
        if fire_time_log.next_fire_time:
            self._schedule_evaluation(fire_time_log.next_fire_time + min(miss_timeout, context.settings.grace))
        if fire_time_log.is_all_on_time:
            return
        if pending_time := fire_time_log.first_pending_time:
            self._schedule_evaluation(pending_time + context.settings.grace)
        for fire_time in fire_time_log.list_fire_times(
            (FireOutcome.MISSED, FireOutcome.PENDING), self.status.missed_until
        ):
            if fire_time + miss_timeout > context.now or fire_time > context.catalog_at:
                self._schedule_evaluation(fire_time + miss_timeout)
                return
            finding = MissedFinding(
                *self._ref, fire_time + miss_timeout, fire_time + miss_timeout, sequence_time=fire_time
            )
            if blocking_run := next((run for run in open_runs if run.started and run.sequence_time < fire_time), None):
                task = runs.find_current_task(blocking_run)
                awaited_keys = tuple(key for wait in runs.list_open_waits(blocking_run) for key in wait.upstreams)
                finding = replace(finding, run=blocking_run.key, task=task.name if task else "", upstreams=awaited_keys)
            self.findings.record_occurrence(finding)
            self.status = replace(self.status, missed_until=fire_time)

    def _detect_slow_run(self, open_runs: Sequence[Run], baseline: runtime.RuntimeBaseline | None) -> None:
        existing = self.findings.get_finding(SlowFinding)
        if self._workflow.state is WorkflowState.PAUSED:
            if existing and not existing.is_stuck:
                self.findings.resolve_finding(existing, self._context.now, is_abandoned=True)
            return
        tracked_run = self._history.open.get(existing.run) if existing else None
        for run in [tracked_run] if tracked_run else open_runs:
            is_candidate = run is tracked_run or runs.get_attempt_start_time(run) > self.status.slow_until
            if (
                is_candidate
                and run.state is RunState.RUNNING
                and (finding := self._evaluate_runtime(run, baseline, existing))
            ):
                self.findings.put_finding(finding)
                self.status = replace(
                    self.status, slow_until=max(self.status.slow_until, runs.get_attempt_start_time(run))
                )
                return

    def _evaluate_runtime(
        self, run: Run, baseline: runtime.RuntimeBaseline | None, existing: SlowFinding | None
    ) -> SlowFinding | None:
        now, periods = self._context.now, self._workflow.schedule_periods
        if len(runs.list_failures(run)) > len(run.failures):
            return None
        elapsed = runs.compute_runtime(run, now)
        if len(periods) > 1 and not periods[-2].active_schedule:
            elapsed = min(elapsed, now - periods[-1].since)  # a pause suspends running runs
        expected, slow_threshold, stuck_threshold = None, _DEFAULT_SLOW_THRESHOLD, math.inf
        if baseline:
            cached_runtime = run is self.status.open_runs[-1] and self.status.expected_runtime
            expected = cached_runtime or runtime.compute_expected_runtime(self._history, baseline, run.sequence_time)
            slow_threshold = baseline.compute_slow_threshold(expected)
            stuck_threshold = (
                math.inf
                if self._get_non_paging_class(run)
                else max(slow_threshold, runtime.compute_stuck_threshold(expected))
            )
        if elapsed < stuck_threshold and not runs.is_waiting(run):
            self._schedule_evaluation(now + (slow_threshold if elapsed < slow_threshold else stuck_threshold) - elapsed)
        if elapsed < slow_threshold:
            return None
        is_stuck = elapsed >= stuck_threshold
        is_same_run = existing is not None and existing.run == run.key
        if existing and is_same_run and existing.is_stuck >= is_stuck:
            return existing
        task = runs.find_current_task(run)
        return SlowFinding(
            *self._ref,
            started_at=existing.started_at if existing else now,
            occurred_at=now,
            count=existing.count + (not is_same_run) if existing else 1,
            sequence_time=run.sequence_time,
            logical_date=run.logical_date,
            run=run.key,
            task=task.name if task else "",
            upstreams=task.upstreams if task else (),
            effective_start_time=now - elapsed,
            expected_runtime=expected,
            is_stuck=is_stuck,
        )

    def _detect_blocked_run(self, open_runs: Sequence[Run]) -> None:
        existing = self.findings.get_finding(BlockedFinding)
        for run in open_runs:
            if run.tasks and (finding := self._evaluate_waits(run)):
                if existing and existing.run == run.key:
                    has_same_upstreams = existing.upstreams == finding.upstreams
                    finding = (
                        existing
                        if has_same_upstreams
                        else replace(finding, started_at=existing.started_at, count=existing.count)
                    )
                elif existing:
                    finding = replace(finding, started_at=existing.started_at, count=existing.count + 1)
                self.findings.put_finding(finding)
                return
        # If the run was killed instead, it is incomplete, so the finding stays open.
        if existing and existing.run in self._history.open:
            self.findings.resolve_finding(existing, self._context.now)

    def _evaluate_waits(self, run: Run) -> BlockedFinding | None:
        context, key = self._context, self._workflow.key
        if run.state is not RunState.RUNNING or self._workflow.state is WorkflowState.PAUSED:
            return None
        waits = runs.list_open_waits(run)
        if not waits or self._get_non_paging_class(run):
            return None
        for wait in waits:
            if blocking_keys := blocking.find_blocking_upstreams(
                (other for other in wait.upstreams if other != key), context.get_snapshot
            ):
                return self._build_blocked_finding(run, wait, blocking_keys, None)
        baseline = runtime.compute_wait_baseline(self._history, context.now, context.settings.history) or 0.0
        for wait in waits:
            if (since := blocking.get_upstreams_inactive_time(wait, key, baseline, context.get_snapshot)) is not None:
                if since + context.settings.blocked_after <= context.now:
                    return self._build_blocked_finding(run, wait, (), since)
                self._schedule_evaluation(since + context.settings.blocked_after)
        return None

    def _build_blocked_finding(
        self, run: Run, wait: Task, upstreams: tuple[str, ...], upstreams_inactive_since: float | None
    ) -> BlockedFinding:
        return BlockedFinding(
            *self._ref,
            self._context.now,
            self._context.now,
            sequence_time=run.sequence_time,
            logical_date=run.logical_date,
            run=run.key,
            task=wait.name,
            upstreams=upstreams,
            upstreams_inactive_since=upstreams_inactive_since,
        )

    def _detect_disabled_workflow(self) -> None:
        context, workflow, since = self._context, self._workflow, self.status.inactive_since
        existing = self.findings.get_finding(DisabledFinding)
        if since is None:
            if existing:
                self.findings.resolve_finding(existing, context.now)
            return
        # Skip the debounce delay after a miss, so that `missed` never pages before the import error that caused it.
        skip_debounce = workflow.state is WorkflowState.BROKEN and MissedFinding in self.findings.open
        if context.catalog_at < since + context.settings.disabled_after and not skip_debounce:
            self._schedule_evaluation(since + context.settings.disabled_after)
            return
        finding = existing or DisabledFinding(*self._ref, since, since)
        self.findings.put_finding(replace(finding, import_error=workflow.import_error))

    def _resolve_findings(self) -> None:
        now, workflow = self._context.now, self._workflow
        is_deleted = workflow.state is WorkflowState.DELETED and DisabledFinding in self.findings.open
        is_unscheduled = not workflow.active_schedule and workflow.state is not WorkflowState.BROKEN
        for finding in list(self.findings.open.values()):
            is_stuck = isinstance(finding, SlowFinding) and finding.is_stuck
            is_in_progress = isinstance(finding, RunFinding) and finding.run in self._history.open and not is_stuck
            if (
                isinstance(finding, RunFinding)
                and not (is_in_progress and isinstance(finding, SlowFinding | BlockedFinding))
                and (resolve_time := self.findings.find_resolve_time(finding)) is not None
            ):
                self.findings.resolve_finding(finding, resolve_time)
            elif is_deleted and not isinstance(finding, DisabledFinding):
                self.findings.resolve_finding(finding, now, is_abandoned=True)
            elif is_unscheduled and not is_in_progress:
                if finding.occurred_at + ABANDON_TIMEOUT_SECONDS > now:
                    self._schedule_evaluation(finding.occurred_at + ABANDON_TIMEOUT_SECONDS)
                    continue
                self.findings.resolve_finding(finding, finding.occurred_at + ABANDON_TIMEOUT_SECONDS, is_abandoned=True)
                if isinstance(finding, DisabledFinding):
                    self.status = replace(self.status, inactive_since=None)
