"""Row types of runs and tasks, and the statements that select them."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

import msgspec
import sqlalchemy as sa

from healthmon.model.runs import Role
from healthmon.sources.dolphinscheduler.schema import DolphinSchedulerSchema
from healthmon.sources.naive_times import StoredTimestamp
from healthmon.sources.polling import RowQuery

# State codes, shared by runs and tasks. They are plain integers because millions of rows are compared with them.
SUBMITTED, RUNNING, PAUSE, STOP, FAILURE, SUCCESS, LOST, KILL = 0, 1, 3, 5, 6, 7, 8, 9
DELAYED, FORCED_SUCCESS, SERIAL_WAIT, DISPATCHED = 12, 13, 14, 17
FINISHED_RUN_STATES = (STOP, FAILURE, SUCCESS)
FINISHED_TASK_STATES = (STOP, FAILURE, SUCCESS, LOST, KILL, FORCED_SUCCESS)

# The name that `history_cmd` uses for each `command_type`.
COMMAND_NAMES = {
    2: "RECOVER_TOLERANCE_FAULT_PROCESS",
    3: "RECOVER_SUSPENDED_PROCESS",
    4: "START_FAILURE_TASK_PROCESS",
    5: "COMPLEMENT_DATA",
    6: "SCHEDULER",
    7: "REPEAT_RUNNING",
    9: "STOP",
    11: "RECOVER_SERIAL_WAIT",
    12: "EXECUTE_TASK",
    13: "DYNAMIC_GENERATION",
}

_IDS_PER_STATEMENT = 100_000

ROLES_BY_TASK_TYPE = {
    "DEPENDENT": Role.WAIT,
    "SUB_PROCESS": Role.CHILD,
    "SUB_WORKFLOW": Role.CHILD,
    "DYNAMIC": Role.CHILD,
}


class WorkflowInstanceRow(msgspec.Struct, frozen=True, gc=False):
    id: int
    code: int
    version: int
    state: int
    start_time: StoredTimestamp | None
    end_time: StoredTimestamp | None
    restart_time: StoredTimestamp | None
    schedule_time: StoredTimestamp | None
    command_start_time: StoredTimestamp | None
    run_times: int
    command_type: int | None
    history_cmd: str | None
    is_child: int | None
    dry_run_flag: int
    failure_strategy: int | None
    task_depend_type: int | None
    state_history: str | None  # selected only if it has information that the other columns lack
    command_param: str | None  # selected only if it lists start tasks


class TaskAttemptRow(msgspec.Struct, frozen=True, gc=False):
    """The row of one task attempt."""

    id: int
    run_id: int
    code: int
    name: str | None
    type: str
    state: int
    flag: int | None  # 0 once a retry or a rerun has superseded it
    submit_time: StoredTimestamp | None
    start_time: StoredTimestamp | None
    end_time: StoredTimestamp | None
    retry_times: int
    max_retry_times: int
    is_cache: int | None
    first_submit_time: StoredTimestamp | None  # read only on 2.0, where a retry may overwrite the other times


class WorkflowInstance(msgspec.Struct, gc=False):
    """A run's row with its task rows."""

    row: WorkflowInstanceRow
    tasks: Sequence[TaskAttemptRow]
    change_time: float = 0.0  # when its record last changed; 0 if that must be taken from the record
    succeeded_count: int = 0  # the number of additional successful tasks whose rows were not fetched

    @property
    def unfinished_tasks(self) -> list[TaskAttemptRow]:
        return [task for task in self.tasks if task.state not in FINISHED_TASK_STATES and task.flag != 0]


def group_tasks_by_run(tasks: Iterable[TaskAttemptRow]) -> defaultdict[int, list[TaskAttemptRow]]:
    grouped = defaultdict(list)
    for task in tasks:
        grouped[task.run_id].append(task)
    return grouped


def build_run_query(schema: DolphinSchedulerSchema) -> RowQuery[WorkflowInstanceRow]:
    runs = schema.runs
    history, parameters = runs.get_optional_column("state_history"), runs["command_param"]
    if not schema.has_new_engine and runs.has_column("state_history"):
        history = sa.case((sa.or_(runs["run_times"] > 1, runs["state"] == STOP), history))
    has_start_nodes = sa.and_(
        parameters.like("%StartNodeList%") | parameters.like("%startNodes%"),
        *(parameters.not_like(f'%"startNodes":{empty_value}%') for empty_value in ("null", "[]")),
    )
    select = sa.select(
        runs["id"],
        runs["process_definition_code"],
        runs["process_definition_version"],
        runs["state"],
        runs["start_time"],
        runs["end_time"],
        runs.get_optional_column("restart_time"),
        runs["schedule_time"],
        runs["command_start_time"],
        sa.func.coalesce(runs["run_times"], 1),
        runs["command_type"],
        runs["history_cmd"],
        runs["is_sub_process"],
        sa.func.coalesce(runs["dry_run"], 0) + sa.func.coalesce(runs.get_optional_column("test_flag"), 0),
        runs["failure_strategy"],
        runs["task_depend_type"],
        history,
        sa.case((has_start_nodes, parameters)),
    )
    return RowQuery(
        "runs",
        select,
        WorkflowInstanceRow,
        runs["id"],
        [runs["process_definition_code"]],
        ids_per_statement=_IDS_PER_STATEMENT,
    )


def build_task_query(schema: DolphinSchedulerSchema) -> RowQuery[TaskAttemptRow]:
    tasks = schema.tasks
    select = sa.select(
        tasks["id"],
        tasks["process_instance_id"],
        tasks["task_code"],
        tasks["name"],
        tasks["task_type"],
        tasks["state"],
        tasks["flag"],
        tasks["submit_time"],
        tasks["start_time"],
        tasks["end_time"],
        sa.func.coalesce(tasks["retry_times"], 0),
        sa.func.coalesce(tasks["max_retry_times"], 0),
        tasks.get_optional_column("is_cache"),
        tasks.get_optional_column("first_submit_time") if schema.version < (3, 0) else sa.null(),
    )
    return RowQuery(
        "tasks",
        select,
        TaskAttemptRow,
        tasks["id"],
        [tasks["process_instance_id"], tasks["task_code"]],
        ids_per_statement=_IDS_PER_STATEMENT,
    )
