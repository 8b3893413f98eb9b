"""Parsers of the command history and the state history in a run's row."""

from functools import lru_cache
from typing import NamedTuple

import msgspec

from healthmon.model.runs import Origin
from healthmon.sources.dolphinscheduler.rows import COMMAND_NAMES, WorkflowInstanceRow
from healthmon.sources.naive_times import UTC_CLOCK, StoredTimestamp, WallClock, round_utc_offset

_ORIGINS = {"SCHEDULER": Origin.SCHEDULED, "COMPLEMENT_DATA": Origin.BACKFILL, "DYNAMIC_GENERATION": Origin.TRIGGERED}
_RERUN = "REPEAT_RUNNING"
_RECOVERY = "START_FAILURE_TASK_PROCESS"
_RESTARTS = (_RERUN, _RECOVERY, "RECOVER_SUSPENDED_PROCESS", "EXECUTE_TASK")
_FAILOVER = "RECOVER_TOLERANCE_FAULT_PROCESS"
_RUNNING = "RUNNING_EXECUTION"


class CommandHistory(NamedTuple):
    origin: Origin
    is_restarted: bool  # restarted manually
    has_rerun: bool  # some attempt restarted the whole graph
    has_recovery: bool  # some attempt resumed from the failed tasks
    is_partial: bool  # the latest attempt is not one complete execution of the graph
    has_serial_wait: bool  # the run was queued by a serial execution policy
    is_stopped: bool
    has_stop: bool


@lru_cache(maxsize=1024)
def parse_command_history(history_cmd: str | None, command_type: int | None, run_times: int) -> CommandHistory:
    """Parse the commands applied to a run. From 3.3 `history_cmd` has only the first, and `command_type` the last."""
    names = [*filter(None, (history_cmd or "").split(",")), COMMAND_NAMES.get(command_type or 0, "")]
    restarts = [name for name in names[1:] if name in _RESTARTS]
    interruptions = [name for name in names[1:] if name in _RESTARTS or name == _FAILOVER]
    return CommandHistory(
        origin=_ORIGINS.get(names[0], Origin.MANUAL),
        is_restarted=bool(restarts) or (run_times > 1 and _FAILOVER not in names),
        has_rerun=_RERUN in restarts or (run_times > 1 and not interruptions),
        has_recovery=_RECOVERY in restarts,
        is_partial=bool(interruptions) and interruptions[-1] != _RERUN,
        has_serial_wait="RECOVER_SERIAL_WAIT" in names,
        is_stopped=names[-1] == "STOP",
        has_stop="STOP" in names,
    )


class _StateHistoryEntry(msgspec.Struct, gc=False):
    time: str
    state: str


_decode_entries = msgspec.json.Decoder(list[_StateHistoryEntry]).decode


class StateHistory:
    """A run's parsed `state_history`. Its zone can differ from the columns', so its times are aligned with a column."""

    def __init__(
        self, row: WorkflowInstanceRow, clock: WallClock, is_start_overwritten: bool, has_new_engine: bool
    ) -> None:
        self._clock = clock
        self._entries = _decode_entries(row.state_history) if row.state_history else []
        self._offset_seconds = 0.0
        running_entries = [entry for entry in self._entries if entry.state == _RUNNING]
        if is_start_overwritten and running_entries:
            self._calibrate_offset(running_entries[-1], row.restart_time or row.start_time)
        elif self._entries and not is_start_overwritten and not (has_new_engine and self._entries[0].state == _RUNNING):
            self._calibrate_offset(self._entries[0], row.start_time)

    def __bool__(self) -> bool:
        return bool(self._entries)

    def find_first_start_time(self, not_before: float) -> float | None:
        """Return the first start time, or None. Before 3.3 a serial run is logged as running before it is queued."""
        start_entry = None
        for entry in self._entries:
            if entry.state == _RUNNING:
                start_entry = start_entry or entry
            elif entry.state == "SERIAL_WAIT":
                start_entry = None
            elif start_entry and entry.state != "SUBMITTED_SUCCESS":
                break
        return max(not_before, self._parse_entry_time(start_entry, not_before)) if start_entry else None

    def get_last_entry_time(self, not_before: float) -> float:
        return self._parse_entry_time(self._entries[-1], not_before)

    def find_replaced_failures(self, not_before: float) -> list[tuple[float, float]]:
        """Return the end time and replacement time of each replaced failure. From 3.3 no final state is logged."""
        return [
            (self._parse_entry_time(entry, not_before), self._parse_entry_time(next_entry, not_before))
            for previous_entry, entry, next_entry in zip(
                self._entries, self._entries[1:], self._entries[2:], strict=False
            )
            # 3.2.2 can log a manual stop as STOP, FAILURE, STOP.
            if entry.state == "FAILURE" and next_entry.state != "FAILURE" and previous_entry.state != "STOP"
        ]

    def _calibrate_offset(self, entry: _StateHistoryEntry, column_time: StoredTimestamp | None) -> None:
        if column_time is not None:
            self._offset_seconds = round_utc_offset(
                UTC_CLOCK.parse_timestamp(column_time) - UTC_CLOCK.parse_timestamp(entry.time)
            )

    def _parse_entry_time(self, entry: _StateHistoryEntry, not_before: float) -> float:
        return self._clock.parse_timestamp(entry.time, not_before - self._offset_seconds) + self._offset_seconds
