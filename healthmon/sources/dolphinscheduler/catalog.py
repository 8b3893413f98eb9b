"""The reader of workflow definitions, with their schedules and links."""

import re
import sys
from collections.abc import Collection, Mapping
from functools import lru_cache
from itertools import chain, starmap
from typing import Any

import sqlalchemy as sa

from healthmon.model.base import Record
from healthmon.model.workflows import Dialect, Schedule, SchedulePeriod, ScheduleState, Workflow, WorkflowState
from healthmon.sources.dolphinscheduler.schema import DolphinSchedulerSchema
from healthmon.sources.dolphinscheduler.task_graphs import TaskGraphCache
from healthmon.sources.id_queries import Column, build_in_filter
from healthmon.sources.naive_times import StoredTimestamp, WallClock

_PRIORITIES = dict(enumerate(("highest", "high", "medium", "low", "lowest")))
_ONLINE = 1
_REFRESHES_PER_TRIGGER_READ = 15
_INTERVAL_TRIGGER = 1
_DISCARDING_EXECUTION_TYPES = (2, 3)  # values of `execution_type`: serial discard and serial priority
_RUN_NAME_SUFFIX = re.compile(r"(-\d+)?-\d{13,17}$")


class _WorkflowDefinitionRow(Record, frozen=True):
    code: int
    version: int
    name: str | None
    project_code: int
    user_id: int | None
    release_state: int | None
    execution_type: int | None
    update_time: StoredTimestamp | None


class _QuartzScheduleRow(Record, frozen=True):
    code: int
    id: int
    release_state: int
    crontab: str
    timezone_id: str | None
    start_time: StoredTimestamp
    end_time: StoredTimestamp
    update_time: StoredTimestamp
    priority: int
    trigger_type: int | None


class _WorkflowCatalogEntry(Record, frozen=True):
    """The input data from which one Workflow is built."""

    definition: _WorkflowDefinitionRow
    schedule_row: _QuartzScheduleRow | None
    trigger_start: int | None
    project: str
    owner: str


class DolphinSchedulerCatalog:
    def __init__(self, schema: DolphinSchedulerSchema, clock: WallClock, graphs: TaskGraphCache, ui_url: str) -> None:
        self._schema, self._clock, self._graphs = schema, clock, graphs
        self._ui_url = ui_url.rstrip("/")
        self._entries: dict[int, _WorkflowCatalogEntry] = {}
        self.workflows: dict[int, Workflow] = {}  # includes deleted workflows whose runs were read
        self._warnings: dict[int, list[str]] = {}  # by workflow code, from the latest build of the workflow
        self._schedule_rows: dict[int, _QuartzScheduleRow] | None = None
        self._unchanged_read_count = 0  # consecutive reads with unchanged schedules
        self._trigger_starts: dict[str, int] = {}
        self._project_names: dict[int, str] = {}
        self.project_codes: dict[int, int] = {}  # by workflow code

    def has_discard_policy(self, code: int) -> bool:
        return code in self._entries and self._entries[code].definition.execution_type in _DISCARDING_EXECUTION_TYPES

    def get_schedule(self, code: int) -> Schedule | None:
        workflow = self.workflows.get(code)
        return workflow.schedule_periods[-1].schedule if workflow and workflow.schedule_periods else None

    def refresh_workflows(self, connection: sa.Connection, warnings: list[str]) -> None:
        previous_entries, self._entries = self._entries, self._read_entries(connection, warnings)
        changed = {code: entry for code, entry in self._entries.items() if entry != previous_entries.get(code)}
        edited = {
            code
            for code in changed
            if code in previous_entries and previous_entries[code].definition != changed[code].definition
        }
        deleted = previous_entries.keys() - self._entries.keys()
        self._graphs.evict_workflows(edited | deleted)
        self.project_codes.update((code, entry.definition.project_code or 0) for code, entry in changed.items())
        versions = ((code, entry.definition.version) for code, entry in changed.items())
        self._graphs.load_graphs(connection, versions, self.project_codes)
        self.workflows.update((code, self._build_workflow(entry)) for code, entry in changed.items())
        for code in deleted:
            del self.workflows[code], self._warnings[code]
        warnings += chain.from_iterable(self._warnings.values())

    def add_deleted_workflows(self, connection: sa.Connection, run_ids: Mapping[int, int]) -> None:
        """Add catalog records for deleted workflows that still have runs. `run_ids` maps each code to one run id."""
        definition_log, runs = self._schema.definition_log, self._schema.runs
        names_and_projects = {
            code: (_RUN_NAME_SUFFIX.sub("", name or ""), project)
            for code, name, project in connection.execute(
                sa.select(
                    runs["process_definition_code"], runs["name"], runs.get_optional_column("project_code")
                ).where(build_in_filter(runs["id"], run_ids.values()))
            )
        }
        versions = sa.select(definition_log["code"], definition_log["name"], definition_log["project_code"]).where(
            build_in_filter(definition_log["code"], run_ids)
        )
        names_and_projects |= {
            code: (name, project) for code, name, project in connection.execute(versions.order_by(definition_log["id"]))
        }
        for code, (name, project) in names_and_projects.items():
            self.project_codes[code] = project or 0
            self.workflows[code] = Workflow(
                get_workflow_key(code),
                name or get_workflow_key(code),
                self._project_names.get(project, ""),
                state=WorkflowState.DELETED,
            )

    def _read_entries(self, connection: sa.Connection, warnings: list[str]) -> dict[int, _WorkflowCatalogEntry]:
        schema = self._schema

        def read_mapping(key: Column, value: Column) -> dict[Any, Any]:
            return dict(connection.execute(sa.select(key, value)).all())

        self._project_names = read_mapping(schema.projects["code"], schema.projects["name"])
        owners = read_mapping(schema.users["id"], schema.users["user_name"])
        schedule_rows = self._read_schedule_rows(connection, warnings)
        # Triggers are expensive to read, as each firing rewrites a row. Start times change only with a schedule.
        self._unchanged_read_count = self._unchanged_read_count + 1 if schedule_rows == self._schedule_rows else 0
        if self._unchanged_read_count < 2 or self._unchanged_read_count % _REFRESHES_PER_TRIGGER_READ == 0:
            self._trigger_starts = read_mapping(schema.triggers["trigger_name"], schema.triggers["start_time"])
        self._schedule_rows, trigger_starts = schedule_rows, self._trigger_starts
        entries = {}
        for definition in starmap(
            _WorkflowDefinitionRow, connection.execute(sa.select(*self._get_definition_columns())).all()
        ):
            schedule_row = schedule_rows.get(definition.code)
            entries[definition.code] = _WorkflowCatalogEntry(
                definition,
                schedule_row,
                trigger_starts.get(f"job_{schedule_row.id}") if schedule_row else None,
                self._project_names.get(definition.project_code) or "",
                owners.get(definition.user_id) or "",
            )
        return entries

    def _get_definition_columns(self) -> Collection[Column]:
        table = self._schema.definitions
        return [
            table.get_optional_column(name) if name == "execution_type" else table[name]
            for name in _WorkflowDefinitionRow.__struct_fields__
        ]

    def _read_schedule_rows(self, connection: sa.Connection, warnings: list[str]) -> dict[int, _QuartzScheduleRow]:
        table = self._schema.schedules
        query = sa.select(
            table["process_definition_code"],
            *(table[name] for name in _QuartzScheduleRow.__struct_fields__[1:-2]),
            table["process_instance_priority"],
            table.get_optional_column("trigger_type"),
        )
        schedule_rows: dict[int, _QuartzScheduleRow] = {}
        for schedule_row in starmap(_QuartzScheduleRow, connection.execute(query).all()):
            existing_row = schedule_rows.setdefault(schedule_row.code, schedule_row)
            if existing_row is not schedule_row:
                schedule_rows[schedule_row.code] = max(
                    existing_row, schedule_row, key=lambda row: (row.release_state, row.id)
                )
                if existing_row.release_state == schedule_row.release_state == _ONLINE:
                    warnings.append(
                        f"workflow {schedule_row.code} has several online schedules, "
                        "expected one; only the newest is used"
                    )
        return schedule_rows

    def _build_workflow(self, entry: _WorkflowCatalogEntry) -> Workflow:
        definition, schedule_row = entry.definition, entry.schedule_row
        is_online = definition.release_state == _ONLINE and (
            schedule_row is None or schedule_row.release_state == _ONLINE
        )
        url, run_url = self._build_urls(definition)
        graph = self._graphs[definition.code, definition.version]
        self._warnings[definition.code] = [
            f"workflow {definition.code}: cannot parse task_params of task {task_code}, "
            "so its upstream workflows are unknown"
            for task_code in graph.list_invalid_tasks()
        ]
        return Workflow(
            key=get_workflow_key(definition.code),
            name=definition.name or get_workflow_key(definition.code),
            project=entry.project,
            owner=entry.owner,
            priority=_PRIORITIES.get(schedule_row.priority, "") if schedule_row else "",
            state=WorkflowState.ACTIVE if is_online else WorkflowState.PAUSED,
            schedule_periods=(self._build_schedule_period(schedule_row, entry.trigger_start, is_online),)
            if schedule_row
            else (),
            links=graph.links,
            url=url,
            run_url=run_url,
        )

    def _build_schedule_period(
        self, schedule_row: _QuartzScheduleRow, trigger_start: int | None, is_online: bool
    ) -> SchedulePeriod:
        try:
            # Unlike all other times, `start_time` and `end_time` are stored in the schedule's own zone.
            schedule_clock = WallClock(schedule_row.timezone_id) if schedule_row.timezone_id else self._clock
            start, end = (
                schedule_clock.parse_timestamp(schedule_row.start_time),
                schedule_clock.parse_timestamp(schedule_row.end_time),
            )
            update_time = self._clock.parse_timestamp(schedule_row.update_time)
        except ValueError as error:
            self._warnings[schedule_row.code].append(
                f"schedule {schedule_row.id}: misfire detection is disabled: {error}"
            )
            return SchedulePeriod(
                0, ScheduleState.ON if is_online else ScheduleState.OFF, Schedule(Dialect.UNKNOWN, schedule_row.crontab)
            )
        dialect = Dialect.UNKNOWN if schedule_row.trigger_type == _INTERVAL_TRIGGER else Dialect.QUARTZ
        schedule = Schedule(dialect, sys.intern(schedule_row.crontab), sys.intern(schedule_clock.zone), start, end)
        if not is_online:
            return SchedulePeriod(0, ScheduleState.OFF, schedule)
        if trigger_start is not None:
            # Late 3.0 and 3.1 releases also store the activation time, indicated by a trigger start after `start`.
            trigger_start_time = trigger_start / 1000
            if self._schema.version >= (3, 2) or trigger_start_time > max(start + 1, update_time - 1):
                return SchedulePeriod(max(update_time, trigger_start_time), ScheduleState.ON, schedule)
        return SchedulePeriod(update_time, ScheduleState.UNVERIFIED, schedule)

    def _build_urls(self, definition: _WorkflowDefinitionRow) -> tuple[str, str]:
        if not self._ui_url:
            return "", ""
        code, project = definition.code, definition.project_code
        if self._schema.version < (3, 0):
            base_url = f"{self._ui_url}/#/projects/{project}"
            return f"{base_url}/definition/list/{code}", f"{base_url}/instance/list/{{run}}?code={code}"
        base_url = f"{self._ui_url}/projects/{project}/workflow"
        return f"{base_url}/definitions/{code}", f"{base_url}/instances/{{run}}?code={code}"


@lru_cache(maxsize=1 << 17)
def get_workflow_key(code: int) -> str:
    return sys.intern(str(code))
