"""Conversion of the rows of one run to its record."""

import json
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from msgspec.structs import replace

from healthmon.model.runs import OPEN_STATES, Failure, Origin, Run, RunState, Task, TaskState
from healthmon.sources.dolphinscheduler import rows as db
from healthmon.sources.dolphinscheduler.catalog import DolphinSchedulerCatalog, get_workflow_key
from healthmon.sources.dolphinscheduler.rows import WorkflowInstance, WorkflowInstanceRow
from healthmon.sources.dolphinscheduler.schema import DolphinSchedulerSchema
from healthmon.sources.dolphinscheduler.state_history import CommandHistory, StateHistory, parse_command_history
from healthmon.sources.dolphinscheduler.task_graphs import TaskGraphCache, WorkflowTaskGraph
from healthmon.sources.dolphinscheduler.tasks import RunTaskAttempts
from healthmon.sources.naive_times import WallClock
from healthmon.sources.polling import Poll
from healthmon.sources.run_summary import summarise_run

RUN_STATES = {
    **dict.fromkeys((0, 14, 17), RunState.QUEUED),
    **dict.fromkeys((1, 2, 4, 10, 11, 12, 15, 18), RunState.RUNNING),
    **dict.fromkeys((3, 16), RunState.PAUSED),
    db.STOP: RunState.KILLED,
    db.FAILURE: RunState.FAILED,
    db.SUCCESS: RunState.SUCCEEDED,
}
_END_ON_FAILURE = 0  # a value of `failure_strategy`
_LOG_PRECISION_SECONDS = 2.0  # `state_history` truncates to seconds, and MySQL rounds the columns
_ROOT_CAUSE_STATES = (TaskState.FAILED, TaskState.BLOCKED)


class OutermostParentRun(NamedTuple):
    """The top-level run that contains a sub-workflow's run."""

    workflow: str | None
    origin: Origin


class DolphinSchedulerRunBuilder:
    def __init__(
        self,
        schema: DolphinSchedulerSchema,
        clock: WallClock,
        catalog: DolphinSchedulerCatalog,
        graphs: TaskGraphCache,
    ) -> None:
        self._clock, self._catalog, self._graphs = clock, catalog, graphs
        self._version, self._has_new_engine = schema.version, schema.has_new_engine

    def build_run(
        self, poll: Poll[Any], instance: WorkflowInstance, fire_time: float | None, parent: OutermostParentRun | None
    ) -> Run:
        """Build the record of `instance`. Raise ValueError if its row is invalid."""
        row, tasks, succeeded_count = instance.row, instance.tasks, instance.succeeded_count
        parse_timestamp = self._clock.parse_timestamp
        commands = parse_command_history(row.history_cmd, row.command_type, row.run_times)
        origin = parent.origin if parent else commands.origin
        submit_time = parse_timestamp(
            row.command_start_time or row.start_time, fire_time if origin is Origin.SCHEDULED else None
        )
        if submit_time is None:
            raise ValueError("command_start_time and start_time are both NULL; expected a timestamp")
        state = RUN_STATES.get(row.state, RunState.RUNNING)
        graph = self._graphs[row.code, row.version]
        attempts = RunTaskAttempts(tasks, graph, self._clock, self._version, submit_time) if tasks else None
        history = self._parse_state_history(row, commands)
        restart_time = self._compute_restart_time(row, submit_time) if commands.is_restarted else None
        started = self._compute_start_time(
            row, commands, history, attempts, submit_time, has_tasks=bool(tasks or succeeded_count)
        )
        ended = None if state in OPEN_STATES else parse_timestamp(row.end_time, restart_time or started or submit_time)
        if ended is not None and restart_time and ended < restart_time:  # a stale value from the previous attempt
            ended = None
        if state is RunState.KILLED and not tasks and self._is_discarded(row, commands):
            state, started = RunState.DISCARDED, None
        scope = _parse_task_scope(row, graph) if row.command_param else None
        has_own_fire_time = parent is None and origin is not Origin.MANUAL
        run = Run(
            str(row.id),
            get_workflow_key(row.code),
            state,
            submit_time,
            started,
            ended,
            fire_time if has_own_fire_time else None,
            origin,
            parent.workflow if parent else None,
            None if has_own_fire_time else fire_time,
            restart_time,
            partial=commands.is_partial or scope is not None or self._has_unlogged_failover(row, history, submit_time),
            is_dry_run=row.dry_run_flag > 0,
            tasks_succeeded=succeeded_count,
        )
        if restart_time or attempts:
            run = _add_failures(run, commands, history, attempts)
        if attempts:
            include_timings = poll.timings.is_included(run.workflow, run.effective_end_time, poll.now)
            latest_tasks = attempts.build_latest_tasks(run.is_open, restart_time)
            if not commands.is_stopped and (
                row.state == db.FAILURE or (row.state == db.RUNNING and not self._has_new_engine)
            ):
                latest_tasks |= _find_externally_killed_tasks(latest_tasks, attempts, row, graph)
            run = _add_tasks(run, row, commands, attempts, latest_tasks, graph, scope, include_timings)
        return (
            replace(run, tasks_succeeded=run.tasks_succeeded + succeeded_count) if attempts and succeeded_count else run
        )

    def _parse_state_history(self, row: WorkflowInstanceRow, commands: CommandHistory) -> StateHistory | None:
        if not row.state_history:
            return None
        try:
            return StateHistory(row, self._clock, commands.has_rerun and not self._has_new_engine, self._has_new_engine)
        except ValueError:  # MySQL truncates a very long value; the columns and task rows provide most of its data
            return None

    def _compute_restart_time(self, row: WorkflowInstanceRow, submit_time: float) -> float:
        times = (self._clock.parse_timestamp(time, submit_time) for time in (row.restart_time, row.start_time))
        return max(filter(None, times), default=submit_time)

    def _has_unlogged_failover(
        self, row: WorkflowInstanceRow, history: StateHistory | None, submit_time: float
    ) -> bool:
        """Return whether `restart_time` is later than the state history, as after a master failover from 3.3 on."""
        if not self._has_new_engine or row.restart_time == row.start_time or not history:
            return False
        return (
            self._compute_restart_time(row, submit_time)
            > history.get_last_entry_time(submit_time) + _LOG_PRECISION_SECONDS
        )

    def _compute_start_time(
        self,
        row: WorkflowInstanceRow,
        commands: CommandHistory,
        history: StateHistory | None,
        attempts: RunTaskAttempts | None,
        submit_time: float,
        has_tasks: bool,
    ) -> float | None:
        if not has_tasks and not commands.is_restarted and RUN_STATES.get(row.state) is RunState.QUEUED:
            return None
        is_started_at_once = row.command_start_time in (row.start_time, None)  # `submit_time` is that same value
        start_time = (
            submit_time
            if is_started_at_once
            else self._clock.parse_timestamp(row.start_time, submit_time) or submit_time
        )
        if not self._has_new_engine and not commands.has_rerun:
            if not commands.has_serial_wait:
                is_stopped_in_queue = not has_tasks and history and not history.find_first_start_time(submit_time)
                return None if is_stopped_in_queue else start_time
            if row.run_times == 1:
                return self._compute_restart_time(row, submit_time)
        logged_start_time = history.find_first_start_time(submit_time) if history else None
        first_task_submit_time = attempts.first_submit_time if attempts else None
        if logged_start_time is not None:
            return (
                min(logged_start_time, first_task_submit_time or logged_start_time)
                if commands.is_restarted
                else logged_start_time
            )
        if self._has_new_engine:
            return None if history and not has_tasks and row.state != db.SUCCESS else start_time
        return first_task_submit_time or submit_time

    def _is_discarded(self, row: WorkflowInstanceRow, commands: CommandHistory) -> bool:
        if commands.is_stopped or commands.is_restarted:
            return False
        is_logged_as_discarded = "serial_discard" in (row.state_history or "")
        return (
            is_logged_as_discarded
            or self._catalog.has_discard_policy(row.code)
            or (not self._has_new_engine and row.end_time is None)
        )


def _add_failures(
    run: Run, commands: CommandHistory, history: StateHistory | None, attempts: RunTaskAttempts | None
) -> Run:
    succeeded_at = run.effective_end_time if run.state is RunState.SUCCEEDED else None
    has_forced_success = bool(attempts and attempts.forced_success_codes)
    if not run.restarted and not has_forced_success:
        return run
    failures = attempts.find_replaced_failures(run.restarted, succeeded_at) if attempts else []
    if history and (logged_failures := history.find_replaced_failures(run.submitted)):
        kills = attempts.find_replaced_stops(run.restarted, failures) if attempts and run.restarted else []
        failures = [
            Failure(
                ended,
                replacement_time,
                _find_root_cause_task(failures, replacement_time) or _find_killed_task(kills, replacement_time),
            )
            for ended, replacement_time in logged_failures
        ]
    stops = attempts.find_replaced_stops(run.restarted, failures) if attempts and run.restarted else []
    if not (failures or stops or commands.has_stop) and commands.has_recovery and run.restarted:
        failures = [Failure(run.restarted, run.restarted)]  # the row of the failed task was reused
    if attempts and run.restarted and failures and failures[-1].task is None:
        failures[-1] = replace(failures[-1], task=attempts.find_restarted_child_task(run.restarted, failures[-1].ended))
    return replace(run, failures=tuple(failures), manual_stops=tuple(stops), partial=run.partial or has_forced_success)


def _find_root_cause_task(failures: Sequence[Failure], replacement_time: float) -> Task | None:
    """Return the task of the last failure before `replacement_time`. The state history has 1-second precision."""
    return next((failure.task for failure in reversed(failures) if failure.ended <= replacement_time + 1), None)


def _find_killed_task(kills: Sequence[Failure], replacement_time: float) -> Task | None:
    """Return, as failed, the killed task of an attempt that ended in FAILURE without any failed task."""
    task = _find_root_cause_task(kills, replacement_time)
    return task and replace(task, state=TaskState.FAILED)


def _find_externally_killed_tasks(
    tasks: Mapping[int, Task], attempts: RunTaskAttempts, row: WorkflowInstanceRow, graph: WorkflowTaskGraph
) -> dict[int, Task]:
    """Return, as failed, the tasks in state KILL that neither a manual stop nor a sibling's failure terminated.

    DolphinScheduler writes that state for exit status 137, as from the OOM killer, and does not retry the task.
    """
    killed_codes = tasks.keys() & attempts.killed_codes
    if killed_codes and row.failure_strategy == _END_ON_FAILURE:
        if attempts.forced_success_codes or _find_unhandled_failures(tasks, graph):
            return {}
        killed_codes = {min(sorted(killed_codes), key=lambda code: tasks[code].ended or math.inf)}
    return {
        code: replace(tasks[code], state=TaskState.FAILED, handled=bool(graph.find_failure_handlers(code)))
        for code in killed_codes
    }


def _add_tasks(
    run: Run,
    row: WorkflowInstanceRow,
    commands: CommandHistory,
    attempts: RunTaskAttempts,
    tasks: Mapping[int, Task],
    graph: WorkflowTaskGraph,
    scope: set[int] | None,
    include_timings: bool,
) -> Run:
    blocked_count = 0
    if run.state in (RunState.FAILED, RunState.KILLED):
        failed_codes = _find_unhandled_failures(tasks, graph)
        blocked_count = graph.count_blocked_tasks([*failed_codes, *attempts.forced_success_codes], tasks.keys(), scope)
        if (
            failed_codes
            and not commands.is_stopped
            and (row.failure_strategy == _END_ON_FAILURE or not _has_killed_task(tasks))
        ):
            run = replace(run, state=RunState.FAILED)
        elif commands.is_stopped and not failed_codes and _has_killed_task(tasks):
            run = replace(run, state=RunState.KILLED)  # 3.2.2 can pass through FAILURE during a stop
    if attempts.has_cache_hit:
        run = replace(run, partial=True)
    return summarise_run(
        run, list(tasks.values()), blocked_without_row_count=blocked_count, include_timings=include_timings
    )


def _find_unhandled_failures(tasks: Mapping[int, Task], graph: WorkflowTaskGraph) -> list[int]:
    """Return the codes of failed or blocked tasks for which no CONDITIONS task ran.

    Some releases fail the run without executing the CONDITIONS task.
    """
    return [
        code
        for code, task in tasks.items()
        if task.state in _ROOT_CAUSE_STATES
        and not any(handler in tasks for handler in graph.find_failure_handlers(code))
    ]


def _has_killed_task(tasks: Mapping[int, Task]) -> bool:
    return any(task.state is TaskState.KILLED for task in tasks.values())


def _parse_task_scope(row: WorkflowInstanceRow, graph: WorkflowTaskGraph) -> set[int] | None:
    """Return the codes of the tasks that the run covers, or None if it covers the whole graph."""
    try:
        parameters = json.loads(row.command_param or "{}")
        start_nodes = parameters.get("startNodes") or filter(None, (parameters.get("StartNodeList") or "").split(","))
        codes = set(map(int, start_nodes))
    except (ValueError, TypeError, AttributeError):
        return set(graph.task_codes)  # a partial run whose scope is unknown
    scope = graph.compute_scope(codes, row.task_depend_type) - {0}
    return scope if codes and scope != graph.task_codes else None
