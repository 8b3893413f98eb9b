"""Records of a workflow's current status, and of its definition, status and indicators together."""

from healthmon.model.base import Record
from healthmon.model.findings import Finding
from healthmon.model.indicators import WorkflowIndicators
from healthmon.model.runs import Run
from healthmon.model.workflows import Ref, Workflow


class WorkflowStatus(Record, frozen=True):
    """A workflow's current status, and the tracking state that must persist across a restart."""

    findings: tuple[Finding, ...] = ()  # open findings only
    open_runs: tuple[Run, ...] = ()  # the latest few by sequence time, without backfills
    last_success: float | None = None
    success_sequence_time: float | None = None
    last_failure: float | None = None
    expected_runtime: float | None = None  # of the run in progress, or else of the next run
    next_fire_time: float | None = None
    overdue_fire_time: float | None = None  # the latest fire time, if no run has started for it
    task_durations: dict[str, float] | None = None  # duration of each task in the latest successful run, in seconds
    task_progress_ranges: dict[str, tuple[int, int]] | None = None  # start and end, in permille of that runtime
    succeeded_total: int = 0
    failed_total: int = 0
    misfires_total: int = 0
    known_since: float | None = None  # no fire time before this counts as missed
    inactive_since: float | None = None  # when the workflow was first observed to be inactive
    misfires_until: float = 0.0  # this and the next two: high-water marks of counted or reported events
    missed_until: float = 0.0
    slow_until: float = 0.0
    next_evaluation_time: float | None = None  # the next time at which the status may change without new data


class WorkflowSnapshot(Record, frozen=True):
    source: str
    workflow: Workflow
    status: WorkflowStatus | None = None  # None until the first evaluation
    indicators: WorkflowIndicators | None = None  # None until history is loaded

    @property
    def ref(self) -> Ref:
        return self.source, self.workflow.key
