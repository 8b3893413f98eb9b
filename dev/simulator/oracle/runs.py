"""The expected task counts and wait time of one run at a given timestamp."""

from collections import Counter
from collections.abc import Iterable

from healthmon.demo.faults import StartMode
from healthmon.demo.fleet import SimulatedTask
from healthmon.demo.records import RunPass, SimulatedAttempt, SimulatedOutcome, SimulatedRun


def get_last_attempts(run: SimulatedRun, timestamp: float) -> dict[SimulatedTask, SimulatedAttempt]:
    """Return each task's latest attempt at `timestamp` that no rerun or recovery has superseded."""
    latest_attempts: dict[SimulatedTask, SimulatedAttempt] = {}
    for run_pass in run.passes:
        if run_pass.started <= timestamp:
            is_recovery = run_pass.start_mode is StartMode.RECOVER
            latest_attempts = {
                task: last_attempt
                for task, last_attempt in latest_attempts.items()
                if is_recovery and last_attempt.outcome is SimulatedOutcome.SUCCEEDED
            }
            latest_attempts.update(
                (attempt.task, attempt) for attempt in run_pass.attempts if attempt.submitted <= timestamp
            )
    return latest_attempts


def count_tasks(run: SimulatedRun, timestamp: float) -> Counter[str]:
    """Return the report's four task counts, and `own_failures`, which excludes failed sub-workflows."""
    attempts = get_last_attempts(run, timestamp)
    counts: Counter[str] = Counter()
    failed_indexes: set[int] = set()
    for index, (task, predecessor_indexes) in enumerate(
        zip(run.workflow.tasks, run.workflow.predecessors, strict=True)
    ):
        attempt = attempts.get(task)
        if attempt is None:
            if not failed_indexes.isdisjoint(predecessor_indexes):
                failed_indexes.add(index)
                counts["blocked"] += 1
            continue
        if attempt.retry_number or _is_restart_after_failure(run, attempt):
            counts["retried"] += 1
        if attempt.ended <= timestamp and attempt.outcome is SimulatedOutcome.SUCCEEDED:
            counts["succeeded"] += 1
        elif attempt.ended <= timestamp and _is_final_failure(attempt):
            failed_indexes.add(index)
            counts["blocked" if task.upstream_workflow else "failed"] += 1
            counts["own_failures"] += not (task.upstream_workflow or task.child_workflow)
    return counts


def _is_restart_after_failure(run: SimulatedRun, attempt: SimulatedAttempt) -> bool:
    """Return whether `attempt` is a manual restart of a failed task.

    A sub-workflow that is recovered in place counts as one attempt.
    """
    if len(run.passes) == 1:
        return False
    earlier_attempts = [
        candidate
        for candidate in run.iter_attempts()
        if candidate.task == attempt.task and candidate.submitted < attempt.submitted
    ]
    is_recovery = any(
        candidate.start_mode is StartMode.RECOVER and attempt in candidate.attempts for candidate in run.passes
    )
    is_in_place = (
        is_recovery
        and bool(earlier_attempts)
        and attempt.child is not None
        and earlier_attempts[-1].child is attempt.child
    )
    return bool(earlier_attempts) and earlier_attempts[-1].outcome is SimulatedOutcome.FAILED and not is_in_place


def compute_wait_seconds(run_pass: RunPass, timestamp: float) -> float:
    """Return the seconds until `timestamp` in which a wait task was open and no other task was."""
    intervals = [
        (attempt.submitted, min(attempt.ended, timestamp), attempt.task)
        for attempt in run_pass.attempts
        if attempt.submitted < timestamp
    ]
    if not any(task.upstream_workflow for *_, task in intervals):
        return 0.0
    total_seconds = _compute_union_length((since, until) for since, until, _ in intervals)
    return total_seconds - _compute_union_length(
        (since, until) for since, until, task in intervals if not task.upstream_workflow
    )


def _compute_union_length(intervals: Iterable[tuple[float, float]]) -> float:
    total = covered_until = 0.0
    for since, until in sorted(intervals):
        total += max(0.0, until - max(since, covered_until))
        covered_until = max(covered_until, until)
    return total


def _is_final_failure(attempt: SimulatedAttempt) -> bool:
    return attempt.outcome is SimulatedOutcome.FAILED and (
        attempt.retry_number >= attempt.task.retries or bool(attempt.task.upstream_workflow or attempt.child)
    )
