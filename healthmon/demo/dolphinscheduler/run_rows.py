"""The rows of a run and of the command that requests it, at any timestamp."""

from collections.abc import Iterable, Iterator
from enum import IntEnum
from typing import Self

from healthmon.demo.dolphinscheduler.definitions import MASTERS, WORKER_COLUMNS, DefinitionRows
from healthmon.demo.faults import StartMode
from healthmon.demo.records import RunPass, SimulatedOutcome, SimulatedRun
from healthmon.demo.table_sync import SimulatedRow
from healthmon.demo.tables import RowValues
from healthmon.model.runs import Origin


class RunCommandType(IntEnum):
    START_PROCESS = 0
    RECOVER_TOLERANCE_FAULT_PROCESS = 2
    START_FAILURE_TASK_PROCESS = 4
    COMPLEMENT_DATA = 5
    SCHEDULER = 6
    REPEAT_RUNNING = 7
    STOP = 9


class RunStateCode(IntEnum):
    SUBMITTED_SUCCESS = 0
    RUNNING_EXECUTION = 1
    STOP = 5
    FAILURE = 6
    SUCCESS = 7


COMMANDS_BY_ORIGIN = {
    Origin.SCHEDULED: RunCommandType.SCHEDULER,
    Origin.MANUAL: RunCommandType.START_PROCESS,
    Origin.BACKFILL: RunCommandType.COMPLEMENT_DATA,
}
COMMANDS_BY_START_MODE = {
    StartMode.RERUN: RunCommandType.REPEAT_RUNNING,
    StartMode.RECOVER: RunCommandType.START_FAILURE_TASK_PROCESS,
}
STATES_BY_OUTCOME = {
    SimulatedOutcome.SUCCEEDED: RunStateCode.SUCCESS,
    SimulatedOutcome.FAILED: RunStateCode.FAILURE,
    SimulatedOutcome.KILLED: RunStateCode.STOP,
}


class SimulatedRunRow(SimulatedRow, gc=False):
    definitions: DefinitionRows
    run: SimulatedRun
    name: str

    @classmethod
    def from_run(cls, definitions: DefinitionRows, run: SimulatedRun, insert_time: int) -> Self:
        digits = definitions.local_times[insert_time].replace("-", "").replace(":", "").replace(" ", "")
        name = f"{run.workflow.name}-1-{digits}000"
        return cls(definitions, run, name, insert_time=insert_time, final_change_time=run.passes[-1].ended)

    def iter_change_times(self) -> Iterable[int]:
        return (
            change_time
            for run_pass in self.run.passes
            for change_time in (run_pass.started, run_pass.ended, *run_pass.failovers)
        )

    @property
    def origin(self) -> RunCommandType:
        return COMMANDS_BY_ORIGIN[self.run.origin]

    def build_command_columns(self) -> RowValues:
        """Return the columns that a run copies from its command."""
        run, definitions = self.run, self.definitions
        return {
            "process_definition_code": definitions.get_workflow_code(run.workflow.name),
            "process_definition_version": 1,
            "command_type": self.origin.value,
            "command_param": f'{{"schedule_timezone":"{definitions.fleet.zone}"}}',
            "schedule_time": definitions.local_times[run.fire_time] if run.fire_time else None,
            "task_depend_type": 2,
            "failure_strategy": 1,
            "warning_type": 0,
            "executor_id": definitions.user_ids[run.workflow.owner],
            "process_instance_priority": 2,
            "dry_run": int(run.is_dry_run),
            "test_flag": 0,
            **WORKER_COLUMNS,
        }

    def build_values(self, timestamp: int) -> RowValues:
        run, definitions = self.run, self.definitions
        started_passes = [run_pass for run_pass in run.passes if run_pass.started <= timestamp]
        has_ended = started_passes and started_passes[-1].ended <= timestamp
        state = STATES_BY_OUTCOME[started_passes[-1].outcome] if has_ended else RunStateCode.RUNNING_EXECUTION
        return {
            "id": self.id,
            "name": self.name,
            "project_code": definitions.get_project_code(run.workflow),
            "state": state.value,
            "host": MASTERS[self.id % len(MASTERS)],
            "is_sub_process": int(run.is_child),
            "executor_name": run.workflow.owner,
            "flag": 1,
            "var_pool": "[]",
            **self.build_command_columns(),
            **self._build_progress_columns(started_passes, timestamp),
        }

    def _format_state_history(self, entries: Iterable[tuple[int, RunStateCode, str]]) -> str:
        local_times = self.definitions.local_times
        items = [
            f'{{"time":"{local_times[timestamp]}","state":"{state.name}","desc":"{text}"}}'
            for timestamp, state, text in entries
        ]
        return f"[{','.join(items)}]"

    def _build_progress_columns(self, started_passes: list[RunPass], timestamp: int) -> RowValues:
        local_times = self.definitions.local_times
        commands = []
        started = restarted = self.insert_time
        ended, run_times, has_failed_over = None, 0, False
        for run_pass in started_passes:
            commands.append(COMMANDS_BY_START_MODE.get(run_pass.start_mode, self.origin))
            restarted, run_times = run_pass.started, run_times + 1
            if run_pass.start_mode is StartMode.RERUN:
                started, ended = run_pass.started, None
            for failover in run_pass.failovers:
                if failover <= timestamp:
                    commands.append(RunCommandType.RECOVER_TOLERANCE_FAULT_PROCESS)
                    restarted, run_times, has_failed_over = failover, run_times + 1, True
            if run_pass.ended <= timestamp:
                ended = run_pass.ended
                if run_pass.outcome is SimulatedOutcome.KILLED:
                    commands.append(RunCommandType.STOP)
        return {
            "command_start_time": local_times[self.run.submitted],
            "start_time": local_times[started],
            "restart_time": local_times[restarted],
            "end_time": local_times[ended] if ended else None,
            "run_times": run_times,
            "recovery": int(has_failed_over),
            "command_type": commands[-1].value,
            "history_cmd": ",".join([command.name for command in commands]),
            "state_history": self._format_state_history(
                entry for entry in self._iter_state_history() if entry[0] <= timestamp
            ),
        }

    def _iter_state_history(self) -> Iterator[tuple[int, RunStateCode, str]]:
        yield self.insert_time, RunStateCode.RUNNING_EXECUTION, "init running"
        for run_pass in self.run.passes:
            text = (
                "start a new process"
                if run_pass.start_mode is StartMode.FIRST
                else COMMANDS_BY_START_MODE[run_pass.start_mode].name
            )
            yield run_pass.started, RunStateCode.RUNNING_EXECUTION, text
            for failover in run_pass.failovers:
                yield failover, RunStateCode.RUNNING_EXECUTION, RunCommandType.RECOVER_TOLERANCE_FAULT_PROCESS.name
            yield run_pass.ended, STATES_BY_OUTCOME[run_pass.outcome], "update by workflow executor"


class SimulatedCommandRow(SimulatedRow, gc=False):
    """A row of the command queue, which is deleted when a master starts the run."""

    run_row: SimulatedRunRow

    def build_values(self, timestamp: int) -> RowValues | None:
        if self.final_change_time <= timestamp:
            return None
        definitions = self.run_row.definitions
        return {
            "id": self.id,
            "process_instance_id": 0,
            "start_time": definitions.local_times[self.insert_time],
            "update_time": definitions.local_times[self.insert_time],
            **self.run_row.build_command_columns(),
        }
