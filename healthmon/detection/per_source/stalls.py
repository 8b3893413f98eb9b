"""Evidence in a source's runs that its scheduler has stalled, independent of heartbeats."""

from healthmon.model.findings import MissedFinding
from healthmon.model.health import SchedulerHealth
from healthmon.model.sources import TrackerState
from healthmon.model.status import WorkflowStatus
from healthmon.model.workflows import Workflow, WorkflowState

_MIN_OVERDUE_WORKFLOWS = 3  # overdue workflows, with no run starting, that indicate a stall
_MIN_STALLED_BACKLOG = 3  # backlog size that indicates a stall if no run starts
_MIN_ACTIVE_BACKLOG = 20  # backlog size that indicates a stall while other runs start


class OverdueFireTimes:
    """Each workflow's latest fire time that has no run, unless the workflow's own state is the cause."""

    def __init__(self) -> None:
        self._fire_times: dict[str, float] = {}

    def record_status(self, workflow: Workflow, status: WorkflowStatus) -> None:
        if status.overdue_fire_time and not _has_workflow_cause(workflow, status):
            self._fire_times[workflow.key] = status.overdue_fire_time
        elif self._fire_times:
            self._fire_times.pop(workflow.key, None)

    def is_threshold_reached(self, last_start: float) -> bool:
        return sum(fire_time > last_start for fire_time in self._fire_times.values()) >= _MIN_OVERDUE_WORKFLOWS


def _has_workflow_cause(workflow: Workflow, status: WorkflowStatus) -> bool:
    return (
        workflow.state is not WorkflowState.ACTIVE
        or any(run.started for run in status.open_runs)
        or any(isinstance(finding, MissedFinding) and finding.count > 1 for finding in status.findings)
    )


def compute_backlog_stall_time(
    previous_state: TrackerState, health: SchedulerHealth, current_state: TrackerState
) -> float | None:
    """Return the time since which the backlog has been stalled, or None.

    If the oldest queued run is unchanged while other runs start, ignore its age: one run that never starts must not
    backdate every later burst.
    """
    if not (health.backlog and health.backlog_since):
        return None
    if current_state.last_start < health.backlog_since:
        return health.backlog_since if health.backlog >= _MIN_STALLED_BACKLOG else None
    if health.backlog < _MIN_ACTIVE_BACKLOG:
        return None
    has_same_oldest_run = (
        previous_state.health is not None and previous_state.health.backlog_since == health.backlog_since
    )
    return (
        (previous_state.backlog_stall_time or current_state.read_until) if has_same_oldest_run else health.backlog_since
    )
