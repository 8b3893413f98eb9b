"""Conversion of an `execution_flows` row and its graph to a run."""

import sys
from enum import IntEnum
from typing import NamedTuple

from healthmon.model.runs import OPEN_STATES, Origin, Run, RunState
from healthmon.sources.azkaban.blobs import to_epoch_seconds
from healthmon.sources.azkaban.flows import ExecutionGraph
from healthmon.sources.run_summary import summarise_run


class AzkabanStatus(IntEnum):
    READY = 10
    DISPATCHING = 15
    PREPARING = 20
    RUNNING = 30
    PAUSED = 40
    SUCCEEDED = 50
    KILLING = 55
    KILLED = 60
    EXECUTION_STOPPED = 65
    FAILED = 70
    FAILED_FINISHING = 80
    QUEUED = 110
    FAILED_SUCCEEDED = 120
    CANCELLED = 125


RUN_STATE_BY_STATUS: dict[int | None, RunState] = {
    None: RunState.QUEUED,
    AzkabanStatus.READY: RunState.QUEUED,
    AzkabanStatus.DISPATCHING: RunState.QUEUED,
    AzkabanStatus.PREPARING: RunState.QUEUED,
    AzkabanStatus.QUEUED: RunState.QUEUED,
    AzkabanStatus.RUNNING: RunState.RUNNING,
    AzkabanStatus.KILLING: RunState.RUNNING,
    AzkabanStatus.FAILED_FINISHING: RunState.RUNNING,
    AzkabanStatus.PAUSED: RunState.PAUSED,
    AzkabanStatus.SUCCEEDED: RunState.SUCCEEDED,
    AzkabanStatus.FAILED_SUCCEEDED: RunState.SUCCEEDED,
    AzkabanStatus.KILLED: RunState.KILLED,
    AzkabanStatus.CANCELLED: RunState.KILLED,
    AzkabanStatus.EXECUTION_STOPPED: RunState.FAILED,
    AzkabanStatus.FAILED: RunState.FAILED,
}


def build_workflow_key(project_id: int, flow_id: str) -> str:
    return sys.intern(f"{project_id}/{flow_id}")


class ExecutionRow(NamedTuple):
    """The selected columns of `execution_flows`. Times are in epoch milliseconds; an unset time is -1 or NULL."""

    exec_id: int
    project_id: int
    flow_id: str
    status: int | None
    submit_user: str | None
    submit_time: int | None
    update_time: int | None
    start_time: int | None
    end_time: int | None
    executor_id: int | None
    execution_source: str | None = None  # from 4.0

    @property
    def workflow(self) -> str:
        return build_workflow_key(self.project_id, self.flow_id)

    @property
    def submission_time(self) -> float:
        return (
            to_epoch_seconds(self.submit_time)
            or to_epoch_seconds(self.start_time)
            or to_epoch_seconds(self.update_time)
            or 0.0
        )

    @property
    def last_activity_time(self) -> float:
        return max(
            self.submission_time, to_epoch_seconds(self.start_time) or 0.0, to_epoch_seconds(self.update_time) or 0.0
        )

    @property
    def state(self) -> RunState:
        """The run state derived from the columns, without the blob."""
        if self.is_ready_after_retry:
            return RunState.RUNNING
        return RUN_STATE_BY_STATUS.get(self.status) or (
            RunState.FAILED if to_epoch_seconds(self.end_time) else RunState.RUNNING
        )

    @property
    def is_ready_after_retry(self) -> bool:
        """Whether "retry failed" has reset a running execution to READY, as it does when it finds no job to retry."""
        return self.status == AzkabanStatus.READY and to_epoch_seconds(self.start_time) is not None

    def is_changeable(self, active_since: float) -> bool:
        """Return whether the row is open, or was active after `active_since` and has no end time.

        Azkaban sometimes writes a final status before the end time.
        """
        return self.state in OPEN_STATES or (
            not to_epoch_seconds(self.end_time) and self.last_activity_time > active_since
        )

    def build_successful_run(self, origin: Origin, job_count: int) -> Run:
        """Build a run whose `job_count` jobs all succeeded at their first attempt."""
        return Run(
            str(self.exec_id),
            self.workflow,
            RunState.SUCCEEDED,
            self.submission_time,
            to_epoch_seconds(self.start_time),
            to_epoch_seconds(self.end_time),
            origin=origin,
            tasks_succeeded=job_count,
        )

    def build_run(self, origin: Origin, graph: ExecutionGraph, *, include_timings: bool) -> Run:
        state, start_time, end_time = self.state, to_epoch_seconds(self.start_time), to_epoch_seconds(self.end_time)
        timed_out_jobs = None
        if state is RunState.KILLED and not end_time and (graph.running_job_count or graph.queued_job_count):
            state = RunState.RUNNING  # an SLA killed one job, and the others continue
        elif state is RunState.KILLED:
            timed_out_jobs = graph.find_jobs_killed_by_sla(
                (end_time or self.last_activity_time) - start_time if start_time else 0.0
            )
            if timed_out_jobs is not None or graph.is_cancelled_by_failure():
                state = RunState.FAILED
            elif graph.is_ended_by_conditions():
                state = RunState.FAILED if graph.has_unhandled_failure else RunState.SUCCEEDED
        run = Run(
            str(self.exec_id),
            self.workflow,
            state,
            self.submission_time,
            start_time,
            None if state in OPEN_STATES else end_time or self.last_activity_time,
            origin=origin,
            # Jobs that a schedule disables are disabled in all its runs, so those runs stay comparable.
            partial=(origin is Origin.MANUAL and graph.has_disabled_jobs) or graph.is_short_circuited(),
        )
        is_failure_final = (
            state not in OPEN_STATES
            or self.is_ready_after_retry
            or self.status in (AzkabanStatus.FAILED_FINISHING, AzkabanStatus.KILLING, AzkabanStatus.KILLED)
        )
        return summarise_run(
            run,
            graph.build_tasks(state, is_failure_final=is_failure_final, timed_out_jobs=timed_out_jobs or set()),
            include_timings=include_timings,
        )


class ParsedExecution(NamedTuple):
    """The most recently read version of a row, and the run built from it."""

    row: ExecutionRow
    run: Run
    running_job_count: int = 0
    queued_job_count: int = 0
    has_blob: bool = True  # a row is first inserted without a blob
