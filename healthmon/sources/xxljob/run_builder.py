"""Conversion of the log rows of one fire time, with all its shards and retries, to one run."""

from collections.abc import Iterator
from typing import NamedTuple

import msgspec

from healthmon.model.runs import Origin, Run, RunState, Task, TaskState
from healthmon.sources.run_summary import summarise_run
from healthmon.sources.xxljob.log_rows import DispatchOutcome, TriggerType, XxlJobLogEntry
from healthmon.utils.units import DAY, MINUTE

NEXT_ROW_TIMEOUT_SECONDS = 2 * MINUTE  # for a retry, which XXL-JOB scans for every 10 s, or for the next shard

_ORIGIN_BY_TRIGGER_TYPE = {
    TriggerType.MANUAL: Origin.MANUAL,
    TriggerType.OTHER_JOB: Origin.TRIGGERED,
    TriggerType.RETRY: Origin.TRIGGERED,
}
_TASK_STATE_BY_OUTCOME = {
    DispatchOutcome.FAILED: TaskState.FAILED,
    DispatchOutcome.TIMED_OUT: TaskState.FAILED,
    DispatchOutcome.KILLED: TaskState.KILLED,
}

# No id links a row to its predecessor. Rows are matched by job, trigger type, shard index, shard count and retries
# left.
EntryMatchKey = tuple[str, TriggerType, int, int, int]


def build_match_key(entry: XxlJobLogEntry) -> EntryMatchKey:
    return entry.job, entry.trigger_type, entry.shard_index, entry.shard_count, entry.retries_left


class JobMetadata(NamedTuple):
    handler: str = "job"
    dependant_count: int = 0  # the number of its direct and indirect child jobs


class LogEntryGroup(msgspec.Struct, gc=False):
    entries: list[XxlJobLogEntry]  # sorted by id

    @property
    def first_entry(self) -> XxlJobLogEntry:
        return self.entries[0]

    @property
    def last_activity_time(self) -> float:
        return max(entry.end_time for entry in self.entries)

    @property
    def is_single_row_success(self) -> bool:
        first_entry = self.entries[0]
        is_only_row = len(self.entries) == 1 and first_entry.shard_count == 1 and first_entry.is_first_of_run
        return is_only_row and first_entry.outcome is DispatchOutcome.SUCCEEDED and not first_entry.is_dispatch_failed

    def list_expected_rows(self) -> Iterator[tuple[EntryMatchKey, float]]:
        """Yield the match key of each row that XXL-JOB has yet to insert, and the time from which it is expected."""
        first_entry, attempts_by_shard = self.first_entry, self._group_attempts_by_shard()
        if (
            first_entry.trigger_type is not TriggerType.RETRY
            and (shard := max(attempts_by_shard) + 1) < first_entry.shard_count
        ):
            yield (
                (first_entry.job, first_entry.trigger_type, shard, first_entry.shard_count, first_entry.retries_left),
                attempts_by_shard[shard - 1][0].trigger_time,
            )
        for *_, last_attempt in attempts_by_shard.values():
            if last_attempt.retries_left > 0 and (failure_time := last_attempt.failure_time) is not None:
                yield (
                    (
                        last_attempt.job,
                        TriggerType.RETRY,
                        last_attempt.shard_index,
                        last_attempt.shard_count,
                        last_attempt.retries_left - 1,
                    ),
                    failure_time,
                )

    def is_changeable(self, now: float) -> bool:
        """Return whether the run can still change at `now`.

        A result may follow a dispatch that timed out, and an admin that was down retries late.
        """
        outcomes = {entry.outcome for entry in self.entries}
        if DispatchOutcome.OPEN in outcomes:
            return True
        return self.last_activity_time > now - DAY and (
            DispatchOutcome.TIMED_OUT in outcomes or any(self.list_expected_rows())
        )

    def build_run(self, job: JobMetadata, now: float) -> Run:
        first_entry = self.first_entry
        origin = _ORIGIN_BY_TRIGGER_TYPE.get(first_entry.trigger_type, Origin.SCHEDULED)
        if self.is_single_row_success and first_entry.end_time < now - DAY:  # fast path for most history rows
            times = first_entry.trigger_time, first_entry.trigger_time, first_entry.end_time
            return Run(
                str(first_entry.id), first_entry.job, RunState.SUCCEEDED, *times, origin=origin, tasks_succeeded=1
            )
        pending_shards = {
            shard for (_, _, shard, _, _), since in self.list_expected_rows() if now < since + NEXT_ROW_TIMEOUT_SECONDS
        }
        attempts_by_shard = self._group_attempts_by_shard()
        tasks = [
            _build_task(
                job.handler if first_entry.shard_count == 1 else f"{job.handler} {shard}/{first_entry.shard_count}",
                attempts,
                shard in pending_shards,
            )
            for shard, attempts in attempts_by_shard.items()
        ]
        states = {task.state for task in tasks}
        start_time = min((task.started for task in tasks if task.started is not None), default=None)
        if pending_shards or TaskState.RUNNING in states:
            state, end_time = RunState.QUEUED if start_time is None else RunState.RUNNING, None
        else:
            state, end_time = _compute_final_state(states), self.last_activity_time
        is_partial = not first_entry.is_first_of_run or (
            end_time is not None and len(attempts_by_shard) < first_entry.shard_count
        )
        run = Run(
            str(first_entry.id),
            first_entry.job,
            state,
            first_entry.trigger_time,
            start_time,
            end_time,
            origin=origin,
            partial=is_partial,
        )
        # Any successful shard triggers the child jobs.
        blocked_count = job.dependant_count if state is RunState.FAILED and TaskState.SUCCEEDED not in states else 0
        return summarise_run(
            run, tasks, blocked_without_row_count=blocked_count, include_timings=(end_time or now) >= now - DAY
        )

    def _group_attempts_by_shard(self) -> dict[int, list[XxlJobLogEntry]]:
        """Return the entries of each shard, by shard index."""
        attempts_by_shard: dict[int, list[XxlJobLogEntry]] = {}
        for entry in self.entries:
            attempts_by_shard.setdefault(entry.shard_index, []).append(entry)
        return attempts_by_shard


def _build_task(name: str, attempts: list[XxlJobLogEntry], is_retry_due: bool) -> Task:
    executed_attempts = [entry for entry in attempts if entry.outcome is not DispatchOutcome.DISCARDED]
    outcomes = {entry.outcome for entry in executed_attempts}
    start_time = executed_attempts[0].trigger_time if executed_attempts else None
    if is_retry_due or DispatchOutcome.OPEN in outcomes:
        return Task(name, TaskState.RUNNING, start_time, attempts=len(attempts))
    if DispatchOutcome.SUCCEEDED in outcomes:  # not always the last attempt, because a result can arrive late
        state = TaskState.SUCCEEDED
    else:
        state = _TASK_STATE_BY_OUTCOME[executed_attempts[-1].outcome] if executed_attempts else TaskState.SKIPPED
    return Task(name, state, start_time, max(entry.end_time for entry in attempts), len(attempts))


def _compute_final_state(shard_states: set[TaskState]) -> RunState:
    if shard_states == {TaskState.SUCCEEDED}:
        return RunState.SUCCEEDED
    if shard_states == {TaskState.SKIPPED}:
        return RunState.DISCARDED
    if TaskState.KILLED in shard_states and TaskState.FAILED not in shard_states:
        return RunState.KILLED
    return RunState.FAILED  # also if only some shards were discarded, because their part was not processed
