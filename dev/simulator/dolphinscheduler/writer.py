"""The writer of any DolphinScheduler version's tables, which can resume from checkpoints."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from dev.simulator.dolphinscheduler.definitions import VersionedDefinitionRows
from dev.simulator.dolphinscheduler.heartbeats import write_heartbeats
from dev.simulator.dolphinscheduler.run_rows import NewEngineCommandRow, NewEngineRunRow, VersionedRunRow
from dev.simulator.dolphinscheduler.task_rows import NewEngineSlotRow, NewEngineTaskRow, RetriedInPlaceTaskRow
from dev.simulator.dolphinscheduler.versions import SimulatedVersion
from dev.simulator.tables import NullTableWriter
from dev.simulator.timeline import TracedTimeline
from healthmon.demo.dolphinscheduler.run_rows import SimulatedRunRow
from healthmon.demo.dolphinscheduler.task_rows import SimulatedTaskRow
from healthmon.demo.dolphinscheduler.writer import DolphinSchedulerWriter
from healthmon.demo.faults import SimulationScenario
from healthmon.demo.records import SimulatedDay, SimulatedRun
from healthmon.demo.tables import TableWriter


class DayCheckpoint(NamedTuple):
    """The start time of a day and the last id of each table at that time."""

    start: int
    last_ids: list[int]
    final_change_time: int  # the last change to any of its rows


class VersionedWriter(DolphinSchedulerWriter):
    def __init__(self, scenario: SimulationScenario, version: SimulatedVersion) -> None:
        self.timeline = TracedTimeline(scenario, version.behaviour)
        self.definitions = VersionedDefinitionRows(scenario, version)
        self.checkpoints: list[DayCheckpoint] = []
        self._has_new_engine = version.has_new_engine
        if version.has_new_engine:
            self._command_row_type = NewEngineCommandRow
            self._task_row_type, self._slot_row_type = NewEngineTaskRow, NewEngineSlotRow
        elif version.retries_in_place:
            self._task_row_type = RetriedInPlaceTaskRow
        super().__init__(self.timeline, self.definitions)

    def insert_rows(self, tables: TableWriter, until: int, timestamp: int) -> None:
        super().insert_rows(tables, until, timestamp)
        if self.checkpoints:
            # To assign the ids of active days, `resume_from` also needs the earlier days whose rows overlap them.
            start = _find_first_active_checkpoint(self.checkpoints, timestamp).start
            while max(self.checkpoints[0].start, self.checkpoints[0].final_change_time) < start:
                del self.checkpoints[0]

    def resume_from(self, checkpoints: Sequence[DayCheckpoint], timestamp: int) -> None:
        """Restore the state of an identical writer at `timestamp`, by replaying the days of its `checkpoints`."""
        tables = NullTableWriter()
        if checkpoints:
            self._enqueued_until = checkpoints[0].start
            self._days = self.timeline.iter_days(since=checkpoints[0].start)
            active_checkpoint = _find_first_active_checkpoint(checkpoints, timestamp)
            self.insert_rows(tables, active_checkpoint.start - 1, timestamp)
            for synchronizer, last_id in zip(self._synchronizers, active_checkpoint.last_ids, strict=True):
                synchronizer.last_id = last_id
        self.insert_rows(tables, timestamp, timestamp)
        self._links.update_changed_rows(tables, timestamp)  # links are inserted in an earlier state

    def _enqueue_day(self, day: SimulatedDay) -> None:
        start, last_ids = self._enqueued_until, [synchronizer.last_id for synchronizer in self._synchronizers]
        super()._enqueue_day(day)
        change_times = [
            *(fire.handled_time for fire in self._pending_fires[-1:]),
            *(row.final_change_time for synchronizer in self._synchronizers for row in synchronizer.pending_rows),
        ]
        self.checkpoints.append(DayCheckpoint(start, last_ids, max(change_times, default=0)))

    def _build_run_row(self, run: SimulatedRun) -> SimulatedRunRow:
        if self._has_new_engine:
            return NewEngineRunRow.from_run(self.definitions, run, run.submitted)
        return VersionedRunRow.from_run(self.definitions, run, run.passes[0].started)

    def _group_by_link(self, calling_tasks: list[SimulatedTaskRow]) -> list[list[SimulatedTaskRow]]:
        # The new engine inserts a link for each attempt of the calling task.
        return [[row] for row in calling_tasks] if self._has_new_engine else super()._group_by_link(calling_tasks)

    def _write_heartbeats(self, tables: TableWriter, running_counts: Counter[str], timestamp: int) -> None:
        write_heartbeats(tables, self.definitions, self.timeline.outages, running_counts, timestamp)


def _find_first_active_checkpoint(checkpoints: Sequence[DayCheckpoint], timestamp: int) -> DayCheckpoint:
    return next((checkpoint for checkpoint in checkpoints if checkpoint.final_change_time > timestamp), checkpoints[-1])
