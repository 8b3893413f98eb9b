"""Helpers that write rows into a DolphinScheduler database, and read them through the source."""

import json
from datetime import datetime
from itertools import count
from zoneinfo import ZoneInfo

import sqlalchemy as sa

from dev.testing.catalogs import create_schema, get_catalog_path, read_catalog
from healthmon.config.sources import SourceSettings
from healthmon.sources.database import Database
from healthmon.sources.dolphinscheduler.source import DolphinSchedulerReader
from healthmon.sources.polling import PollingSource
from healthmon.utils.units import DAY

SHANGHAI = "Asia/Shanghai"
MIDNIGHT = datetime(2026, 3, 10, tzinfo=ZoneInfo(SHANGHAI)).timestamp()
VERSIONS = ("2.0.9", "3.1.2", "3.2.2", "3.4.1")
PROJECT_CODE = 77
SUBMITTED, RUNNING, PAUSE, STOP, FAILURE, SUCCESS, LOST, KILL, FORCED_SUCCESS, SERIAL_WAIT = (
    0,
    1,
    3,
    5,
    6,
    7,
    8,
    9,
    13,
    14,
)
COMMAND_TYPES = {
    "START_PROCESS": 0,
    "RECOVER_TOLERANCE_FAULT_PROCESS": 2,
    "RECOVER_SUSPENDED_PROCESS": 3,
    "START_FAILURE_TASK_PROCESS": 4,
    "COMPLEMENT_DATA": 5,
    "SCHEDULER": 6,
    "REPEAT_RUNNING": 7,
    "STOP": 9,
    "RECOVER_SERIAL_WAIT": 11,
}
_STATE_NAMES = {STOP: "STOP", FAILURE: "FAILURE", SUCCESS: "SUCCESS", PAUSE: "PAUSE"}
_EPOCH_TABLE_PREFIXES = ("qrtz_", "t_ds_jdbc_registry_client")


def get_timestamp(minutes):
    return MIDNIGHT + minutes * 60


def build_dependent_task(*codes, **definition):
    items = [
        {"projectCode": PROJECT_CODE, "definitionCode": code, "depTaskCode": 0, "dateValue": "today"} for code in codes
    ]
    parameters = {"dependence": {"relation": "AND", "dependTaskList": [{"relation": "AND", "dependItemList": items}]}}
    return {"task_type": "DEPENDENT", "task_params": json.dumps(parameters), **definition}


class DolphinSchedulerPoller:
    """Poll a source and accumulate its batches. With `restarting`, a new source reads each batch from the cursor."""

    def __init__(self, database, restarting=False, timezone=SHANGHAI, **settings):
        source_settings = SourceSettings(name="ds", timezone=timezone, **settings)
        self._open_source = lambda: PollingSource(lambda: DolphinSchedulerReader(source_settings, database), database)
        self._is_restarting = restarting
        self.source, self.cursor = self._open_source(), None
        self.runs, self.workflows, self.batches = {}, {}, []

    def poll_source(self, now, history_seconds=30 * DAY):
        self.batches = []
        while not self.batches or self.batches[-1].has_more:
            if self._is_restarting and self.cursor:
                self.source = self._open_source()
            batch, self.cursor = self.source.read_batch(self.cursor, now, now - history_seconds)
            self.batches.append(batch)
            for workflow, key in batch.vanished:
                if int(key) in self.runs and self.runs[int(key)].workflow == workflow:
                    del self.runs[int(key)]
            self.runs |= {int(run.key): run for run in batch.runs}
            if batch.catalog is not None:
                self.workflows = {int(workflow.key): workflow for workflow in batch.catalog}
        return self

    @property
    def reported_run_ids(self):
        return [int(run.key) for batch in self.batches for run in batch.runs]

    @property
    def warnings(self):
        return [line for batch in self.batches for line in batch.warnings]

    @property
    def health(self):
        return self.batches[-1].health


class DolphinSchedulerInstallation:
    """A DolphinScheduler test database. Table and column names are pre-3.3, and times are minutes after MIDNIGHT."""

    def __init__(self, url, version):
        self.url, self.version = url, tuple(map(int, version.split(".")[:2]))
        self.has_new_engine = self.version >= (3, 3)
        self.engine = sa.create_engine(url, isolation_level="AUTOCOMMIT")
        catalog = get_catalog_path(f"dolphinscheduler-{version}-{self.engine.name.replace('sqlite', 'mysql')}")
        create_schema(url, catalog)
        self._tables = {
            table.lower(): sa.Table(
                table,
                sa.MetaData(),
                *(sa.Column(column["name"], key=column["name"].lower()) for column in spec["columns"]),
            )
            for table, spec in read_catalog(catalog)["tables"].items()
        }
        self.database = Database(url)
        self._used_tables = set()

    def open_connection(self):
        """Connect, and reset the tables for a new test."""
        self._connection = self.engine.connect()
        if self.engine.name == "sqlite":
            self._connection.exec_driver_sql("pragma synchronous = off")
        for table in self._used_tables:
            self._connection.execute(table.delete())
        self.zone, self._used_tables, self._pollers = SHANGHAI, set(), []
        self._id_counters, self._task_types, self._runs = {}, {}, {}
        self.insert_row("t_ds_project", name="trade", code=PROJECT_CODE, create_time=0)
        self.insert_row("t_ds_user", user_name="lin", user_password="secret-hash")

    def close(self):
        self._connection.close()
        self.engine.dispose()
        self.database.close()

    def poll_runs(self, minutes):
        """Poll and return all runs. Assert that a continuous, a restarted and a new source report the same runs."""
        self._pollers = self._pollers or [
            DolphinSchedulerPoller(self.database),
            DolphinSchedulerPoller(self.database, restarting=True),
        ]
        continuous, restarted, fresh = (
            poller.poll_source(get_timestamp(minutes))
            for poller in [*self._pollers, DolphinSchedulerPoller(self.database)]
        )
        assert continuous.runs == fresh.runs
        assert restarted.runs == fresh.runs
        assert not continuous.warnings
        return continuous.runs

    def start_poller(self, minutes, **settings):
        return DolphinSchedulerPoller(self.database, **settings).poll_source(get_timestamp(minutes))

    def format_local_time(self, minutes):
        return datetime.fromtimestamp(get_timestamp(minutes), ZoneInfo(self.zone)).strftime("%Y-%m-%d %H:%M:%S")

    def translate_name(self, pre_3_3_name):
        return pre_3_3_name.replace("process", "workflow") if self.has_new_engine else pre_3_3_name

    def insert_row(self, table, **values):
        if "id" in self._get_table(table).c:
            values.setdefault("id", next(self._id_counters.setdefault(table, count(1))))
        self._connection.execute(self._get_table(table).insert().values(self._convert_values(table, values)))
        return values.get("id")

    def insert_rows(self, table, rows):
        self._connection.exec_driver_sql("begin")
        self._connection.execute(self._get_table(table).insert(), [self._convert_values(table, row) for row in rows])
        self._connection.exec_driver_sql("commit")

    def update_rows(self, table, where, **values):
        if values := self._convert_values(table, values):
            self._connection.execute(
                self._get_table(table).update().where(*self._build_conditions(table, where)).values(values)
            )

    def delete_rows(self, table, **where):
        self._connection.execute(self._get_table(table).delete().where(*self._build_conditions(table, where)))

    def add_workflow(self, code, graph="a", version=1, tasks=None, **definition):
        """Insert a workflow. `graph` lists task chains, as in "a>b>c a>d"; `tasks` has task definition columns."""
        common_columns = {"create_time": -9000, "update_time": -9000, "project_code": PROJECT_CODE}
        row = {"code": code, "name": f"flow_{code}", "version": version, "release_state": 1, "user_id": 1}
        self.delete_rows("t_ds_process_definition", code=code)
        for table in ("t_ds_process_definition", "t_ds_process_definition_log"):
            self.insert_row(table, **row | common_columns | definition)
        chains = [chain.split(">") for chain in graph.split()]
        edges = {(chain[index - 1], name) for chain in chains for index, name in enumerate(chain) if index}
        names = {name for chain in chains for name in chain}
        for upstream_name, name in sorted(edges | {("", name) for name in names - {name for _, name in edges}}):
            self.insert_row(
                "t_ds_process_task_relation_log",
                process_definition_code=code,
                process_definition_version=version,
                pre_task_code=_compute_task_code(code, upstream_name) if upstream_name else 0,
                pre_task_version=version if upstream_name else 0,
                post_task_code=_compute_task_code(code, name),
                post_task_version=version,
                **common_columns,
            )
        for name in sorted(names):
            task = {"task_type": "SHELL", "flag": 1, "task_params": '{"rawScript": "true"}'}
            task |= (tasks or {}).get(name, {})
            self._task_types[code, name] = task["task_type"]
            self.insert_row(
                "t_ds_task_definition_log",
                code=_compute_task_code(code, name),
                version=version,
                **task | common_columns,
            )

    def build_sub_workflow_task(self, code):
        task_type, key = ("SUB_WORKFLOW", "workflow") if self.has_new_engine else ("SUB_PROCESS", "process")
        return {"task_type": task_type, "task_params": json.dumps({f"{key}DefinitionCode": code})}

    def add_schedule(self, code, crontab="0 0 0 * * ? *", online=-8000, fired=None, **columns):
        """Insert a schedule and return its id. `online` is the start of its Quartz trigger; None for no trigger."""
        row = {"start_time": -10000, "end_time": 900_000, "create_time": -9000, "update_time": -9000}
        row |= {"timezone_id": SHANGHAI, "failure_strategy": 1, "user_id": 1, "release_state": 1, "warning_type": 0}
        schedule = self.insert_row("t_ds_schedules", process_definition_code=code, crontab=crontab, **row | columns)
        if online is not None:
            names = {f"{prefix}_name": f"job_{schedule}" for prefix in ("trigger", "job")}
            groups = {f"{prefix}_group": "jobgroup_1" for prefix in ("trigger", "job")}
            self.insert_row(
                "qrtz_triggers",
                sched_name="DolphinScheduler",
                trigger_state="WAITING",
                trigger_type="CRON",
                start_time=int(get_timestamp(online) * 1000),
                prev_fire_time=-1 if fired is None else int(get_timestamp(fired) * 1000),
                **names | groups,
            )
        return schedule

    def add_run(self, code, start, end=None, state=None, origin="SCHEDULER", fire_time=None, accepted=None, **columns):
        """Insert a run, submitted at `accepted` and dequeued at `start`, in this version's format. Return its id."""
        accepted = start if accepted is None else accepted
        fire_time = accepted if fire_time is None and origin == "SCHEDULER" else fire_time
        if self.has_new_engine:
            times = {"start_time": accepted, "restart_time": accepted}
            log = [(accepted, "SUBMITTED_SUCCESS"), *([(start, "RUNNING_EXECUTION")] if start is not None else [])]
        else:
            times = {"start_time": start, "restart_time": start, "command_start_time": accepted}
            log = [(start, "RUNNING_EXECUTION")] * 2
        row = {"process_definition_code": code, "process_definition_version": 1, "project_code": PROJECT_CODE}
        row |= {"name": f"flow_{code}-1-20260310000000123", "state": RUNNING, "run_times": 1, "executor_id": 1}
        row |= {"command_type": COMMAND_TYPES[origin], "history_cmd": origin, "schedule_time": fire_time}
        row |= {"failure_strategy": 1, "task_depend_type": 2, "is_sub_process": 0}
        run = self.insert_row("t_ds_process_instance", **row | times | columns)
        self._runs[run] = {"code": code, "log": [], "commands": [origin], "run_times": 1}
        self.append_state_history(run, *log)
        if end is not None:
            self.finish_run(run, end, SUCCESS if state is None else state)
        elif state is not None:
            self.update_run(run, state=state)
        return run

    def update_run(self, run, **columns):
        self.update_rows("t_ds_process_instance", {"id": run}, **columns)

    def append_state_history(self, run, *entries, desc="", hours_ahead=0):
        log = self._runs[run]["log"]
        log += entries
        serialized_entries = [
            {"time": self.format_local_time(time + 60 * hours_ahead), "state": state, "desc": desc}
            for time, state in log
        ]
        self.update_run(run, state_history=json.dumps(serialized_entries))

    def finish_run(self, run, end, state=SUCCESS):
        self.update_run(run, state=state, end_time=end)
        if not self.has_new_engine:
            self.append_state_history(run, (end, _STATE_NAMES[state]))

    def record_command(self, run, name):
        commands = self._runs[run]["commands"]
        commands += [] if self.has_new_engine else [name]
        self.update_run(run, command_type=COMMAND_TYPES[name], history_cmd=",".join(commands))

    def restart_run(self, run, restart_time, name="REPEAT_RUNNING"):
        self._runs[run]["run_times"] += 1
        self.record_command(run, name)
        self.update_run(run, state=RUNNING, restart_time=restart_time, run_times=self._runs[run]["run_times"])
        self.append_state_history(run, (restart_time, "RUNNING_EXECUTION"))
        is_rerun = name == "REPEAT_RUNNING"
        if self.has_new_engine or (is_rerun and self.version >= (3, 1)):
            self.update_run(run, end_time=None)
        if is_rerun and not self.has_new_engine:
            self.update_run(run, start_time=restart_time)
        for states in [{}] if is_rerun else [{"state": FAILURE}, {"state": KILL}]:
            self.update_rows("t_ds_task_instance", {"process_instance_id": run, **states}, flag=0)

    def add_task(self, run, name, start, end=None, state=None, **columns):
        code = self._runs[run]["code"]
        row = {"name": name, "task_type": self._task_types[code, name], "task_code": _compute_task_code(code, name)}
        row |= {"task_definition_version": 1, "process_instance_id": run, "flag": 1, "retry_times": 0}
        row |= {"submit_time": start, "start_time": start, "end_time": end}
        row["state"] = state if state is not None else RUNNING if end is None else SUCCESS
        return self.insert_row("t_ds_task_instance", **row | columns)

    def update_task(self, task, **columns):
        self.update_rows("t_ds_task_instance", {"id": task}, **columns)

    def _get_table(self, name):
        table = self._tables[self.translate_name(name)]
        self._used_tables.add(table)
        return table

    def _build_conditions(self, table, where):
        return [self._get_table(table).c[name] == value for name, value in self._convert_values(table, where).items()]

    def _convert_values(self, table, values):
        """Return `values` in their stored form, without the columns that this version lacks."""
        columns, stored = self._get_table(table).c, {}
        for name, value in values.items():
            if (
                name.endswith("_time")
                and isinstance(value, int | float)
                and not table.startswith(_EPOCH_TABLE_PREFIXES)
            ):
                value = datetime.fromisoformat(self.format_local_time(value))
                value = str(value) if self.engine.name == "sqlite" else value
            if self.translate_name(name) in columns:
                stored[self.translate_name(name)] = value
        return stored


def _compute_task_code(workflow, name):
    return workflow * 1000 + ord(name)
