"""Rules that decide whether a waiting run is blocked by its upstream workflows."""

from collections.abc import Callable, Iterable

from healthmon.model.findings import BlockedFinding, FailedFinding, MissedFinding, NonPagingFinding
from healthmon.model.runs import Task
from healthmon.model.status import WorkflowSnapshot, WorkflowStatus
from healthmon.model.workflows import WorkflowState

SnapshotLookup = Callable[[str], WorkflowSnapshot | None]


def find_blocking_upstreams(keys: Iterable[str], get_snapshot: SnapshotLookup) -> tuple[str, ...]:
    """Return those upstream `keys` whose workflows cannot complete without manual intervention."""
    return tuple(
        key for key in keys if (snapshot := get_snapshot(key)) and snapshot.status and _is_blocking(snapshot.status)
    )


def _is_blocking(status: WorkflowStatus) -> bool:
    return any(
        isinstance(finding, BlockedFinding)
        or (isinstance(finding, MissedFinding) and not any(run.started for run in status.open_runs))
        or (
            isinstance(finding, FailedFinding)
            and not isinstance(finding, NonPagingFinding)
            and not _has_run_since(status, finding.occurred_at)
        )
        for finding in status.findings
    )


def _has_run_since(status: WorkflowStatus, timestamp: float) -> bool:
    return any((run.restarted or run.submitted) > timestamp for run in status.open_runs)


def get_upstreams_inactive_time(
    wait: Task, waiter_key: str, wait_baseline: float, get_snapshot: SnapshotLookup
) -> float | None:
    """Return the time since which every upstream of `wait` has been complete or inactive, or None if one is not."""
    wait_start_time = wait.started or 0.0
    times = [wait_start_time]
    for key in wait.upstreams:
        if key == waiter_key:
            continue
        if (inactive_time := _get_inactive_time(get_snapshot(key), wait_start_time, wait_baseline)) is None:
            return None
        times.append(inactive_time)
    return max(times) if len(times) > 1 else None


def _get_inactive_time(upstream: WorkflowSnapshot | None, wait_start_time: float, wait_baseline: float) -> float | None:
    if upstream is None:  # it is in another scheduler, or its name is a template
        return None
    if (status := upstream.status) is None or status.open_runs or status.overdue_fire_time:
        return None
    if upstream.workflow.state is not WorkflowState.ACTIVE:
        return status.inactive_since or wait_start_time
    last_success = status.last_success or 0.0
    if status.next_fire_time is None:
        return last_success if last_success >= wait_start_time else wait_start_time + wait_baseline
    # Not every scheduler stores which run is awaited. Assume the next run if it is nearer than the last one, or if its
    # fire time is within `wait_baseline`.
    awaits_next = status.next_fire_time - wait_start_time <= max(
        wait_baseline, wait_start_time - (status.success_sequence_time or 0.0)
    )
    return None if awaits_next else last_success
