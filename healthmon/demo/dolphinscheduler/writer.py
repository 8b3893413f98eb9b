"""The writer that advances DolphinScheduler's tables from one timestamp of a timeline to a later one."""

from bisect import bisect_right
from collections import Counter, defaultdict
from operator import attrgetter
from typing import Any

from healthmon.demo.dolphinscheduler.definitions import POOL_ID, DefinitionRows
from healthmon.demo.dolphinscheduler.heartbeats import build_check_in_rows, build_registry_rows, get_heartbeat_time
from healthmon.demo.dolphinscheduler.run_rows import SimulatedCommandRow, SimulatedRunRow
from healthmon.demo.dolphinscheduler.task_rows import (
    HOLDING_SLOT,
    SimulatedLinkRow,
    SimulatedSlotRow,
    SimulatedTaskRow,
    build_task_rows,
)
from healthmon.demo.records import SimulatedDay, SimulatedFire, SimulatedRun
from healthmon.demo.table_sync import TableSynchronizer
from healthmon.demo.tables import TableWriter
from healthmon.demo.timeline import ScenarioTimeline

_HANDLED_TIME_KEY = attrgetter("handled_time")


class DolphinSchedulerWriter:
    _command_row_type = SimulatedCommandRow
    _task_row_type = SimulatedTaskRow
    _slot_row_type = SimulatedSlotRow

    def __init__(self, timeline: ScenarioTimeline, definitions: DefinitionRows) -> None:
        self._definitions = definitions
        self._days = timeline.iter_days()
        self._enqueued_until = timeline.scenario.start
        self._runs = TableSynchronizer[SimulatedRunRow]("t_ds_process_instance")
        self._commands = TableSynchronizer[SimulatedCommandRow]("t_ds_command")
        self._tasks = TableSynchronizer[SimulatedTaskRow]("t_ds_task_instance")
        self._links = TableSynchronizer[SimulatedLinkRow]("t_ds_relation_process_instance")
        self._slots = TableSynchronizer[SimulatedSlotRow]("t_ds_task_group_queue")
        self._synchronizers: list[TableSynchronizer[Any]] = [
            self._runs,
            self._commands,
            self._tasks,
            self._links,
            self._slots,
        ]
        self._pending_fires: list[SimulatedFire] = []
        self._changed_triggers: dict[str, SimulatedFire] = {}
        self._previous_fire_times: dict[str, int] = {}

    def insert_rows(self, tables: TableWriter, until: int, timestamp: int) -> None:
        """Insert the rows that are created by `until`, in their state at `timestamp`."""
        while self._enqueued_until <= until:
            self._insert_enqueued_rows(tables, self._enqueued_until - 1, timestamp)
            self._enqueue_day(next(self._days))
        self._insert_enqueued_rows(tables, until, timestamp)

    def update_rows(self, tables: TableWriter, timestamp: int) -> None:
        """Update all inserted rows to their state at `timestamp`."""
        for synchronizer in self._synchronizers:
            synchronizer.update_changed_rows(tables, timestamp)
        self._write_triggers(tables)
        used_slots = sum(slot.get_status(timestamp) == HOLDING_SLOT for slot in self._slots.active_rows)
        tables.update_rows("t_ds_task_group", [{"id": POOL_ID, "use_size": used_slots}])
        running_counts = Counter(row.host for row in self._tasks.active_rows if row.is_running(timestamp))
        self._write_heartbeats(tables, running_counts, timestamp)

    def _enqueue_day(self, day: SimulatedDay) -> None:
        self._definitions.local_times.clear()
        runs = {run: self._build_run_row(run) for run in day.runs}
        tasks = [task for row in runs.values() for task in build_task_rows(row, self._task_row_type)]
        calling_tasks: dict[SimulatedRun, list[SimulatedTaskRow]] = defaultdict(list)
        slots = []
        for task in tasks:
            if task.attempt.child:
                calling_tasks[task.attempt.child].append(task)
            if task.attempt.task.is_pooled:
                slots.append(
                    self._slot_row_type(task, insert_time=task.insert_time, final_change_time=task.attempt.ended)
                )
        self._runs.enqueue_rows(list(runs.values()))
        self._commands.enqueue_rows(
            [
                self._command_row_type(row, insert_time=run.submitted, final_change_time=run.passes[0].started)
                for run, row in runs.items()
            ]
        )
        self._tasks.enqueue_rows(tasks)
        self._links.enqueue_rows(
            [
                SimulatedLinkRow(
                    runs[child], rows, insert_time=rows[0].insert_time, final_change_time=rows[-1].insert_time
                )
                for child, task_rows in calling_tasks.items()
                for rows in self._group_by_link(task_rows)
            ]
        )
        self._slots.enqueue_rows(slots)
        self._pending_fires = sorted(self._pending_fires + day.fires, key=_HANDLED_TIME_KEY)
        self._enqueued_until = day.end

    def _build_run_row(self, run: SimulatedRun) -> SimulatedRunRow:
        return SimulatedRunRow.from_run(self._definitions, run, run.passes[0].started)

    def _group_by_link(self, calling_tasks: list[SimulatedTaskRow]) -> list[list[SimulatedTaskRow]]:
        """Group the `calling_tasks` of one sub-workflow run by the link row that references them."""
        return [calling_tasks]

    def _insert_enqueued_rows(self, tables: TableWriter, inserted_until: int, timestamp: int) -> None:
        for synchronizer in self._synchronizers:
            # A link may later reference a task row of a later day, which has no id yet.
            as_of = inserted_until if synchronizer is self._links else timestamp
            synchronizer.insert_rows(tables, inserted_until, as_of)
        fire_count = bisect_right(self._pending_fires, inserted_until, key=_HANDLED_TIME_KEY)
        for fire in self._pending_fires[:fire_count]:
            self._changed_triggers[fire.workflow.name] = fire
            if fire.run:
                self._previous_fire_times[fire.workflow.name] = fire.fire_time * 1000
        del self._pending_fires[:fire_count]

    def _write_heartbeats(self, tables: TableWriter, running_counts: Counter[str], timestamp: int) -> None:
        heartbeat_time = get_heartbeat_time(timestamp)
        tables.replace_rows("qrtz_scheduler_state", build_check_in_rows(heartbeat_time))
        registry_rows = build_registry_rows(self._definitions, running_counts, heartbeat_time)
        tables.replace_rows("t_ds_jdbc_registry_data", registry_rows)

    def _write_triggers(self, tables: TableWriter) -> None:
        rows = [
            {
                **self._definitions.build_trigger_key(fire.workflow),
                **({"prev_fire_time": self._previous_fire_times[name]} if name in self._previous_fire_times else {}),
                "next_fire_time": self._definitions.get_next_fire_time(fire.workflow.cron, fire.fire_time),
            }
            for name, fire in self._changed_triggers.items()
            if fire.workflow.cron
        ]
        for has_run in True, False:
            matching_rows = [row for row in rows if ("prev_fire_time" in row) is has_run]
            tables.update_rows(
                "qrtz_triggers", matching_rows, key_columns=("sched_name", "trigger_name", "trigger_group")
            )
        self._changed_triggers.clear()
