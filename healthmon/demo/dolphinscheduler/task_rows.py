"""The rows of a run's tasks, sub-workflow links and task group slots, at any timestamp."""

from collections.abc import Iterable

from healthmon.demo.dolphinscheduler.definitions import MASTERS, POOL_ID, WORKERS
from healthmon.demo.dolphinscheduler.run_rows import SimulatedRunRow
from healthmon.demo.faults import StartMode
from healthmon.demo.fleet import SimulatedTask
from healthmon.demo.records import NEVER, SimulatedAttempt, SimulatedOutcome
from healthmon.demo.table_sync import SimulatedRow
from healthmon.demo.tables import RowValues

QUEUED, RUNNING = 0, 1
STATES_BY_OUTCOME = {SimulatedOutcome.SUCCEEDED: 7, SimulatedOutcome.FAILED: 6, SimulatedOutcome.KILLED: 9}
WAITING_FOR_SLOT, HOLDING_SLOT, RELEASED_SLOT = -1, 1, 2


class SimulatedTaskRow(SimulatedRow, gc=False):
    run_row: SimulatedRunRow
    attempt: SimulatedAttempt
    first_submitted: int
    later_attempts: tuple[SimulatedAttempt, ...] = ()  # later attempts that overwrite this row
    superseded_time: int = NEVER
    copied_attempt: SimulatedAttempt | None = None  # the attempt from which its initial columns were copied

    def iter_change_times(self) -> Iterable[int]:
        attempts = (self.attempt, *self.later_attempts)
        return (
            self.superseded_time,
            *(timestamp for attempt in attempts for timestamp in (attempt.submitted, attempt.started, attempt.ended)),
        )

    def get_attempt_at(self, timestamp: int) -> SimulatedAttempt:
        return next(
            (attempt for attempt in reversed(self.later_attempts) if attempt.submitted <= timestamp), self.attempt
        )

    def is_running(self, timestamp: int) -> bool:
        attempt = self.get_attempt_at(timestamp) if self.later_attempts else self.attempt
        return attempt.started <= timestamp < attempt.ended

    @property
    def host(self) -> str:
        task = self.attempt.task
        return (
            MASTERS[self.run_row.id % len(MASTERS)]
            if task.upstream_workflow or task.child_workflow
            else WORKERS[self.id % len(WORKERS)]
        )

    def build_values(self, timestamp: int) -> RowValues:
        run_row = self.run_row
        definitions, run = run_row.definitions, run_row.run
        local_times = definitions.local_times
        attempt = self.get_attempt_at(timestamp) if self.later_attempts else self.attempt
        has_started, has_ended = attempt.started <= timestamp, attempt.ended <= timestamp
        values = {
            **definitions.task_columns[run.workflow.name][attempt.task.name],
            "id": self.id,
            "process_instance_id": run_row.id,
            "process_instance_name": run_row.name,
            "state": STATES_BY_OUTCOME[attempt.outcome] if has_ended else RUNNING if has_started else QUEUED,
            "submit_time": local_times[attempt.submitted],
            "first_submit_time": local_times[self.first_submitted],
            "start_time": local_times[attempt.started] if has_started else None,
            "end_time": local_times[attempt.ended] if has_ended else None,
            "host": self.host if has_started else None,
            "retry_times": attempt.retry_number,
            "flag": 0 if self.superseded_time <= timestamp else 1,
            "dry_run": 1 if run.is_dry_run else 0,
        }
        if self.copied_attempt and not has_ended:
            values["end_time"] = local_times[self.copied_attempt.ended]
        return values

    def is_retained_by_recovery(self, timestamp: int) -> bool:
        """Return whether the row stays valid when its run is recovered at `timestamp`."""
        return self.get_attempt_at(timestamp).outcome is SimulatedOutcome.SUCCEEDED or bool(
            self.attempt.task.child_workflow
        )

    def is_overwritten_by(self, attempt: SimulatedAttempt) -> bool:
        """Return whether the task's next `attempt` updates this row instead of inserting one."""
        return not attempt.retry_number and self.superseded_time == NEVER

    def copy_previous_row(self, previous: "SimulatedTaskRow") -> None:
        """Initialize the row from the task's `previous` row. A retry copies its end time."""
        if self.attempt.retry_number:
            self.copied_attempt = previous.attempt


def build_task_rows(run_row: SimulatedRunRow, row_type: type[SimulatedTaskRow]) -> list[SimulatedTaskRow]:
    rows = []
    current_rows: dict[SimulatedTask, SimulatedTaskRow] = {}
    for run_pass in run_row.run.passes:
        is_recovery = run_pass.start_mode is StartMode.RECOVER
        for task, row in list(current_rows.items()):
            if not (is_recovery and row.is_retained_by_recovery(run_pass.started)):
                row.superseded_time = row.final_change_time = min(row.superseded_time, run_pass.started)
            if not is_recovery:
                del current_rows[task]
        for attempt in run_pass.attempts:
            submitted = attempt.submitted
            row = row_type(run_row, attempt, submitted, insert_time=submitted, final_change_time=attempt.ended)
            if previous := current_rows.get(attempt.task):
                if previous.is_overwritten_by(attempt):
                    previous.later_attempts += (attempt,)
                    previous.final_change_time = attempt.ended
                    continue
                if attempt.retry_number:
                    previous.superseded_time = previous.final_change_time = submitted
                row.copy_previous_row(previous)
            current_rows[attempt.task] = row
            rows.append(row)
    return rows


class SimulatedLinkRow(SimulatedRow, gc=False):
    """A row that links a sub-workflow's run to the newest of the `tasks` rows that ran it."""

    child: SimulatedRunRow
    tasks: list[SimulatedTaskRow]

    def iter_change_times(self) -> Iterable[int]:
        return (task.insert_time for task in self.tasks)

    def build_values(self, timestamp: int) -> RowValues:
        task = [task for task in self.tasks if task.insert_time <= timestamp][-1]
        return {
            "id": self.id,
            "parent_process_instance_id": task.run_row.id,
            "parent_task_instance_id": task.id,
            "process_instance_id": self.child.id,
        }


class SimulatedSlotRow(SimulatedRow, gc=False):
    """A task's row in the queue of its task group."""

    task: SimulatedTaskRow

    def iter_change_times(self) -> Iterable[int]:
        return self.task.attempt.started, self.final_change_time

    def get_status(self, timestamp: int) -> int:
        if self.final_change_time <= timestamp:
            return RELEASED_SLOT
        return HOLDING_SLOT if self.task.attempt.started <= timestamp else WAITING_FOR_SLOT

    def build_values(self, timestamp: int) -> RowValues | None:
        run_row, status = self.task.run_row, self.get_status(timestamp)
        return {
            "id": self.id,
            "task_id": self.task.id,
            "task_name": self.task.attempt.task.name,
            "group_id": POOL_ID,
            "process_id": run_row.id,
            "process_instance_id": run_row.id,
            "status": status,
            "in_queue": int(status != RELEASED_SLOT),
            "create_time": run_row.definitions.local_times[self.insert_time],
            "update_time": run_row.definitions.local_times[self.get_last_change_time(timestamp)],
        }
