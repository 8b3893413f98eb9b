"""Prediction of a run's completion time, along the critical path of the workflow and its upstreams."""

from typing import NamedTuple

from healthmon.errors import ScheduleError
from healthmon.indicators import runs
from healthmon.indicators.misfires import EARLY_TOLERANCE_SECONDS
from healthmon.model.runs import Run
from healthmon.model.status import WorkflowSnapshot, WorkflowStatus
from healthmon.model.workflows import Dialect, Ref, WorkflowState
from healthmon.schedules import build_timetable
from healthmon.topology.fleet import Fleet
from healthmon.utils.units import DAY

_MAX_DEPTH = 200
_MIN_PROGRESS_RATIO = 0.05
DEFAULT_DELAY_FACTOR = 0.3  # an ongoing delay is predicted to continue for this fraction of its duration


class Forecast(NamedTuple):
    finish_time: float
    blocking_workflow: Ref  # the first workflow on the critical path
    blocking_fire_time: float  # fire time of `blocking_workflow`; no action is possible earlier


def find_last_fire_time(snapshot: WorkflowSnapshot, until: float) -> float | None:
    """Return the latest fire time of the active schedule at or before `until`, or None."""
    workflow, status = snapshot.workflow, snapshot.status or WorkflowStatus()
    if not (schedule := workflow.active_schedule):
        return None
    if schedule.dialect is Dialect.RATE:
        candidate_times = (
            status.next_fire_time,
            status.overdue_fire_time,
            status.success_sequence_time,
            *(run.sequence_time for run in status.open_runs),
        )
        return max((fire_time for fire_time in candidate_times if fire_time and fire_time <= until), default=None)
    try:
        fire_time = build_timetable(schedule).find_latest_time(until)
    except ScheduleError:
        return None
    # A later schedule edit does not invalidate a fire time that has a run.
    is_applicable = fire_time and (
        fire_time >= workflow.schedule_periods[-1].since
        or any(run.sequence_time >= fire_time for run in status.open_runs)
    )
    return (
        fire_time
        if fire_time and is_applicable and fire_time >= (status.known_since or 0.0) - EARLY_TOLERANCE_SECONDS
        else None
    )


def is_complete(status: WorkflowStatus | None, fire_time: float) -> bool:
    return status is not None and (status.success_sequence_time or 0.0) >= fire_time - EARLY_TOLERANCE_SECONDS


class Forecaster:
    """Predicts completion times at `now` for one deadline. With `delay_factor` 0, every delay ends immediately."""

    def __init__(self, fleet: Fleet, deadline: float, now: float, delay_factor: float = DEFAULT_DELAY_FACTOR) -> None:
        self._fleet, self._deadline, self._now, self._delay_factor = fleet, deadline, now, delay_factor
        self._cache: dict[Ref, Forecast | None] = {}

    def predict_completion(self, snapshot: WorkflowSnapshot, fire_time: float, depth: int = 0) -> Forecast | None:
        """Return the forecast for the run of `fire_time`, or None if it is complete.

        A failed run is assumed to restart immediately.
        """
        ref, status = snapshot.ref, snapshot.status
        if status is None or is_complete(status, fire_time) or depth > _MAX_DEPTH:
            return None
        if ref in self._cache:
            return self._cache[ref]
        self._cache[ref] = None  # terminates dependency cycles
        run = _find_active_run(status, fire_time)
        start_delay = self._now - status.overdue_fire_time if status.overdue_fire_time and not run else 0.0
        start_forecast = Forecast(max(self._now, fire_time) + self._delay_factor * start_delay, ref, fire_time)
        for upstream in self._list_upstreams(ref, run):
            other = self._fleet.snapshots.get(upstream)
            required_fire_time = self._find_required_fire_time(other, fire_time) if other else None
            forecast = (
                self.predict_completion(other, required_fire_time, depth + 1) if other and required_fire_time else None
            )
            if forecast and forecast.finish_time > start_forecast.finish_time:
                start_forecast = forecast
        result = self._cache[ref] = start_forecast._replace(
            finish_time=start_forecast.finish_time + self._estimate_remaining_seconds(status, run)
        )
        return result

    def _list_upstreams(self, ref: Ref, run: Run | None) -> list[Ref]:
        graph = self._fleet.graph
        if run:
            return [(ref[0], key) for wait in runs.list_open_waits(run) for key in wait.upstreams]
        # A sub-workflow's runtime is already included in its parent's runtime.
        return [other for other in graph.upstream.get(ref, ()) if (ref, other) not in graph.sub_workflow_edges]

    def _find_required_fire_time(self, upstream: WorkflowSnapshot, fire_time: float) -> float | None:
        """Return the fire time of `upstream` that the run of `fire_time` requires, or None.

        Within the day before the deadline, prefer the last one up to `fire_time`, and otherwise a later one.
        """
        cycle_start = self._deadline - DAY
        if upstream.workflow.active_schedule:
            fire_times = find_last_fire_time(upstream, fire_time), find_last_fire_time(upstream, self._deadline)
            if required_fire_time := next(
                (candidate for candidate in fire_times if candidate and candidate > cycle_start), None
            ):
                return required_fire_time
        status = upstream.status
        if status and status.open_runs:
            return status.open_runs[-1].sequence_time
        is_triggered = not upstream.workflow.schedule_periods and upstream.workflow.state is WorkflowState.ACTIVE
        return cycle_start if is_triggered and self._fleet.graph.upstream.get(upstream.ref) else None

    def _estimate_remaining_seconds(self, status: WorkflowStatus, run: Run | None) -> float:
        expected = status.expected_runtime or 0.0
        if run is None:
            return expected
        task = runs.find_current_task(run)
        stage = status.task_progress_ranges.get(task.name) if task and status.task_progress_ranges else None
        begin, end = (expected * permille / 1000 for permille in stage or (0, 1000))
        runtime_before_task = runs.compute_runtime_at(run, task.started) if stage and task and task.started else 0.0
        elapsed = runs.compute_runtime(run, self._now)
        # Estimate the slowdown of the whole run from its finished tasks.
        slowdown_factor = (
            max(1.0, runtime_before_task / begin)
            if self._delay_factor and begin >= _MIN_PROGRESS_RATIO * expected > 0
            else 1.0
        )
        overrun = elapsed - runtime_before_task - slowdown_factor * (end - begin)
        if overrun > 0 and self._delay_factor and end:
            slowdown_factor = max(slowdown_factor, elapsed / end)
        return max(-overrun, self._delay_factor * overrun) + slowdown_factor * max(0.0, expected - end)


def _find_active_run(status: WorkflowStatus, fire_time: float) -> Run | None:
    for run in reversed(status.open_runs):
        if (
            run.sequence_time >= fire_time - EARLY_TOLERANCE_SECONDS
            and run.started
            and len(runs.list_failures(run)) == len(run.failures)
        ):
            return run
    return None
