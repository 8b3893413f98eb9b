"""The run and command rows of the DolphinScheduler versions whose values differ from 3.2.2's."""

from dev.simulator.dolphinscheduler.definitions import VersionedDefinitionRows
from healthmon.demo.dolphinscheduler.run_rows import (
    COMMANDS_BY_START_MODE,
    RunCommandType,
    RunStateCode,
    SimulatedCommandRow,
    SimulatedRunRow,
)
from healthmon.demo.faults import StartMode
from healthmon.demo.records import RunPass
from healthmon.demo.tables import RowValues


class VersionedRunRow(SimulatedRunRow, gc=False):
    definitions: VersionedDefinitionRows

    def build_values(self, timestamp: int) -> RowValues:
        values, definitions = super().build_values(timestamp), self.definitions
        update_time = self.get_last_change_time(timestamp) if definitions.version.sets_run_update_time else None
        values["update_time"] = update_time and definitions.local_times[update_time]
        return values

    def _build_progress_columns(self, started_passes: list[RunPass], timestamp: int) -> RowValues:
        columns, version = super()._build_progress_columns(started_passes, timestamp), self.definitions.version
        if not version.failover_counts_as_run:
            columns["run_times"] = len(started_passes)
        if not version.rerun_clears_end:
            end_times = [run_pass.ended for run_pass in started_passes if run_pass.ended <= timestamp]
            columns["end_time"] = self.definitions.local_times[end_times[-1]] if end_times else None
        return columns


class NewEngineRunRow(VersionedRunRow, gc=False):
    """A run from 3.3 onward. It exists while it is queued, and a sub-workflow inherits no origin or fire time."""

    @property
    def origin(self) -> RunCommandType:
        return RunCommandType.START_PROCESS if self.run.is_child else super().origin

    def build_command_columns(self) -> RowValues:
        return super().build_command_columns() | ({"schedule_time": None} if self.run.is_child else {})

    def build_values(self, timestamp: int) -> RowValues:
        values = super().build_values(timestamp)
        if self.run.passes[0].started > timestamp:
            values |= {"state": RunStateCode.SUBMITTED_SUCCESS.value, "host": None}
        return values

    def _build_progress_columns(self, started_passes: list[RunPass], timestamp: int) -> RowValues:
        """Return the new engine's progress columns.

        It retains the first start time and the origin, and omits final states from the history.
        """
        local_times = self.definitions.local_times
        entries = [(self.insert_time, RunStateCode.SUBMITTED_SUCCESS, self.origin.name)]
        command, restarted = self.origin, self.insert_time
        for run_pass in started_passes:
            if run_pass.start_mode is not StartMode.FIRST:
                command, restarted = COMMANDS_BY_START_MODE[run_pass.start_mode], run_pass.started
            if run_pass.start_mode is StartMode.RECOVER:
                entries.append((run_pass.started, RunStateCode.SUBMITTED_SUCCESS, command.name))
            entries.append((run_pass.started, RunStateCode.RUNNING_EXECUTION, command.name))
            restarted = max([restarted, *(failover for failover in run_pass.failovers if failover <= timestamp)])
        return {
            "start_time": local_times[self.insert_time],
            "restart_time": local_times[restarted],
            "end_time": local_times[started_passes[-1].ended]
            if started_passes and started_passes[-1].ended <= timestamp
            else None,
            "run_times": max(1, len(started_passes)),
            "command_type": command.value,
            "history_cmd": self.origin.name,
            "state_history": self._format_state_history(entries),
        }


class NewEngineCommandRow(SimulatedCommandRow, gc=False):
    def build_values(self, timestamp: int) -> RowValues | None:
        values = super().build_values(timestamp)
        return values and values | {"process_instance_id": self.run_row.id}
