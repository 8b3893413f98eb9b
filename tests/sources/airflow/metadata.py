"""Helpers that write rows in each Airflow schema, and read them through the source."""

import json
import zlib
from datetime import UTC, datetime
from uuid import uuid4

import pytest
import sqlalchemy as sa

from dev.testing.catalogs import create_schema, get_catalog_path, read_catalog
from healthmon.config.sources import SourceSettings
from healthmon.sources import open_source
from healthmon.utils.units import DAY, HOUR

T0 = datetime(2027, 1, 4, tzinfo=UTC).timestamp()
DAG_CREATED_AT = T0 - 20 * DAY
POLL_TIME = T0 + HOUR

_DEFAULT_BY_TYPE = {"int": 0, "bool": False, "json": "[]", "timestamp": T0, "": ""}


def build_cron_timetable(expression, kind="CronTriggerTimetable", zone="UTC"):
    return {"__type": f"airflow.timetables.{kind}", "__var": {"expression": expression, "timezone": zone}}


def build_operator(name, *downstream, **fields):
    return {"task_id": name, "downstream_task_ids": list(downstream), **fields}


def build_dependency(kind, source, target, task):
    return {"dependency_type": kind, "source": source, "target": target, "dependency_id": task}


class AirflowTestPoller:
    """A poller that accumulates the runs and workflows that a source reports, as the service does."""

    def __init__(self, url, **settings):
        self.settings = SourceSettings(name="airflow", url=url, **settings)
        self.source, self.cursor, self.batches = None, None, []
        self.runs, self.workflows = {}, {}

    def poll_source(self, now):
        """Read batches until `has_more` is false, and return the runs in them."""
        self.source = self.source or open_source(self.settings)
        self.batches = []
        while not self.batches or self.batches[-1].has_more:
            batch, self.cursor = self.source.read_batch(self.cursor, now, now - 30 * DAY)
            self.batches.append(batch)
            if batch.catalog is not None:
                self.workflows = {workflow.key: workflow for workflow in batch.catalog}
            self.runs.update({(run.workflow, run.key): run for run in batch.runs})
            for key in batch.vanished:
                del self.runs[key]
        self.health = batch.health
        return [run for batch in self.batches for run in batch.runs]

    def close(self):
        """Close the source. The next poll opens a new one and resumes from the cursor."""
        if self.source:
            self.source.close()
        self.source = None


def poll_new_source(url, now, **settings):
    poller = AirflowTestPoller(url, **settings)
    try:
        poller.poll_source(now)
    finally:
        poller.close()
    return poller


class AirflowTestDatabase:
    """A metadata database whose writes omit columns that its schema lacks and fill required columns with defaults."""

    def __init__(self, url, catalog):
        create_schema(url, catalog)
        self.url = url
        self.version = tuple(map(int, catalog.split("-")[1].split(".")[:2]))
        tables = read_catalog(get_catalog_path(catalog))["tables"]
        self.columns = {name: {column["name"]: column for column in spec["columns"]} for name, spec in tables.items()}
        self.engine = sa.create_engine(url, isolation_level="AUTOCOMMIT")
        self.version_ids, self.written_tables = {}, set()

    def clear_tables(self):
        for table in self.written_tables:
            self.delete_rows(table)
        self.written_tables.clear()

    def insert_rows(self, table, *rows, **values):
        if table not in self.columns:
            return
        defaults = {
            name: next(default for kind, default in _DEFAULT_BY_TYPE.items() if kind in column["type"])
            for name, column in self.columns[table].items()
            if not column["nullable"] and "default" not in column and not column.get("serial")
        }
        self.written_tables.add(table)
        rows = [self._encode_values(table, defaults | values | row) for row in rows or [{}]]
        self._execute_statement(self._build_table(table).insert(), rows)

    def update_rows(self, table, where, **values):
        self._execute_statement(
            self._build_table(table)
            .update()
            .filter_by(**self._encode_values(table, where))
            .values(self._encode_values(table, values))
        )

    def delete_rows(self, table, **where):
        self._execute_statement(self._build_table(table).delete().filter_by(**where))

    def select_rows(self, table, **where):
        with self.engine.connect() as connection:
            return (
                connection.execute(self._build_table(table).select().filter_by(**self._encode_values(table, where)))
                .mappings()
                .all()
            )

    def insert_dag(self, dag_id, timetable=None, tasks=None, links=(), timestamp=DAG_CREATED_AT, **columns):
        files = {"fileloc": f"/dags/{dag_id}.py", "relative_fileloc": f"{dag_id}.py", "bundle_name": "dags"}
        flags = {"is_paused": False, "is_active": True, "is_stale": False, "has_import_errors": False}
        defaults = {"owners": "trade, airflow", "max_active_runs": 16, **files, **flags}
        self.insert_rows("dag", dag_id=dag_id, **defaults | columns)
        self.insert_dag_version(dag_id, timetable, tasks, links, timestamp)

    def insert_dag_version(
        self, dag_id, timetable=None, tasks=None, links=(), timestamp=DAG_CREATED_AT, is_compressed=False
    ):
        tasks = tasks or [build_operator("load", "publish"), build_operator("publish")]
        if self.version > (2, 6):
            tasks = [{"__type": "operator", "__var": task} for task in tasks]
        dag = {
            "timetable": timetable or build_cron_timetable("0 * * * *"),
            "tasks": tasks,
            "dag_dependencies": list(links),
        }
        text = json.dumps({"__version": 1, "dag": dag})
        version = self.version_ids[dag_id] = uuid4().hex
        if self.version < (3, 0):
            self.delete_rows("serialized_dag", dag_id=dag_id)
        self.insert_rows(
            "dag_version",
            id=version,
            dag_id=dag_id,
            version_number=int(timestamp - DAG_CREATED_AT + DAY),
            created_at=timestamp,
        )
        data = {"data": "null", "data_compressed": zlib.compress(text.encode())} if is_compressed else {"data": text}
        ids = {"id": uuid4().hex, "dag_version_id": version, "dag_hash": version}
        self.insert_rows("serialized_dag", dag_id=dag_id, created_at=timestamp, last_updated=timestamp, **ids, **data)

    def build_run_row(self, dag_id, run_id, fire_time, state="success", seconds=100, **columns):
        ended = fire_time + 2 + seconds if state in ("success", "failed") else None
        dates = dict.fromkeys(("execution_date", "logical_date", "run_after", "data_interval_end"), fire_time)
        times = {
            "created_at": fire_time + 1,
            "queued_at": fire_time + 1,
            "start_date": None if state == "queued" else fire_time + 2,
        }
        defaults = {"run_type": "scheduled", "end_date": ended, "updated_at": ended or fire_time + 2, **dates, **times}
        version = {"created_dag_version_id": self.version_ids.get(dag_id)}
        return {"dag_id": dag_id, "run_id": run_id, "state": state} | defaults | version | columns

    def insert_run(self, dag_id, run_id, fire_time, state="success", **columns):
        self.insert_rows("dag_run", self.build_run_row(dag_id, run_id, fire_time, state, **columns))
        return DagRunFixture(self, dag_id, run_id)

    def build_task_row(self, dag_id, run_id, name, state, started=None, ended=None, **columns):
        defaults = {"try_number": int(started is not None and state != "upstream_failed"), "max_tries": 0}
        defaults |= {"id": uuid4().hex, "pool": "default_pool", "pool_slots": 1, "working_set": True}
        key = {"dag_id": dag_id, "run_id": run_id, "task_id": name}
        return key | {"state": state, "start_date": started, "end_date": ended} | defaults | columns

    def insert_log_row(self, timestamp, event, dag_id, extra=None, **columns):
        last_id = max((row["id"] for row in self.select_rows("log")), default=0)
        self.insert_rows("log", {"id": last_id + 1} | columns, dttm=timestamp, event=event, dag_id=dag_id, extra=extra)

    def _build_table(self, name):
        return sa.table(name, *map(sa.column, self.columns[name]))

    def _execute_statement(self, statement, rows=None):
        with self.engine.connect() as connection:
            connection.execute(statement, rows)

    def _encode_values(self, table, values):
        def encode_value(name, value):
            if isinstance(value, float | int) and "timestamp" in self.columns[table][name]["type"]:
                return datetime.fromtimestamp(value, UTC).strftime("%Y-%m-%d %H:%M:%S.%f")
            return value

        return {name: encode_value(name, value) for name, value in values.items() if name in self.columns[table]}


class DagRunFixture:
    """A writer of the row changes that the scheduler and users make to one DAG run."""

    def __init__(self, database, dag_id, run_id):
        self.database, self.key = database, (dag_id, run_id)
        self.where = {"dag_id": dag_id, "run_id": run_id}

    def insert_task(self, name, state, started=None, ended=None, **columns):
        row = self.database.build_task_row(*self.key, name, state, started, ended, **columns)
        self.database.insert_rows("task_instance", row)
        self._record_failure(name, state, started, ended)
        return self

    def update_run(self, **columns):
        self.database.update_rows("dag_run", self.where, **columns)

    def update_task(self, name, **columns):
        self.database.update_rows("task_instance", self._build_task_filter(name), **columns)

    def finish_run(self, state, timestamp):
        self.update_run(state=state, end_date=timestamp, updated_at=timestamp)

    def start_next_try(self, name, state, started, ended=None):
        """Write the next try of task `name`, as after a failure with retries remaining or after a clear."""
        row = self._read_task_row(name)
        try_number = row["try_number"]
        if row["state"] is not None:
            self._archive_try(name)
        is_pending_on_3_4 = row["state"] is None and self.database.version >= (3, 4) and try_number
        try_number += not is_pending_on_3_4
        self.update_task(name, state=state, start_date=started, end_date=ended, try_number=try_number)
        self._record_failure(name, state, started, ended)

    def clear_tasks(self, timestamp, *names, retries=0):
        for name in names:
            try_number = self._read_task_row(name)["try_number"]
            self._archive_try(name)
            self.update_task(name, state=None, max_tries=try_number + retries)
        clear_count = self.database.select_rows("dag_run", **self.where)[0].get("clear_number", 0)
        self.update_run(
            state="queued",
            queued_at=timestamp,
            start_date=None,
            end_date=None,
            updated_at=timestamp,
            clear_number=clear_count + 1,
        )

    def log_mark(self, timestamp, state):
        """Insert only the log row that marking the run as `state` in the UI produces."""
        if self.database.version >= (3, 0):
            event, extra = "patch_dag_run", json.dumps({"state": state, "method": "PATCH"})
        elif self.database.version >= (2, 9):
            event, extra = f"dagrun_{state}", json.dumps({"confirmed": "true"})
        else:
            event, extra = f"dagrun_{state}", repr([("dag_run_id", self.key[1]), ("confirmed", "true")])
        self.database.insert_log_row(timestamp, event, self.key[0], extra, run_id=self.key[1])

    def insert_poke(self, name, timestamp):
        row = self._read_task_row(name)
        self.database.insert_rows(
            "task_reschedule", **self.where, task_id=name, ti_id=row.get("id"), start_date=timestamp
        )

    def _build_task_filter(self, name):
        return self.where | {"task_id": name, "working_set": True}

    def _read_task_row(self, name):
        return dict(self.database.select_rows("task_instance", **self._build_task_filter(name))[0])

    def _archive_try(self, name):
        row = self._read_task_row(name)
        if self.database.version < (3, 4):
            row = {column: value for column, value in row.items() if value is not None and column != "id"}
            self.database.insert_rows("task_instance_history", row, task_instance_id=uuid4().hex)
            return
        self.update_task(name, working_set=None)
        successor = {"try_number": row["try_number"] + 1, "max_tries": row["max_tries"]}
        self.insert_task(name, None, **successor)

    def _record_failure(self, name, state, started, ended):
        if state in ("failed", "up_for_retry"):
            self.database.insert_rows("task_fail", **self.where, task_id=name, start_date=started, end_date=ended)


def insert_failed_run(database, dag_id="orders", run_id="r", fire_time=T0):
    """Insert a failed run in which `load` fails twice, which blocks `publish`."""
    run = database.insert_run(dag_id, run_id, fire_time, "failed").insert_task(
        "load", "failed", fire_time + 5, fire_time + 20, max_tries=1
    )
    run.start_next_try("load", "failed", fire_time + 60, fire_time + 90)
    return run.insert_task("publish", "upstream_failed", fire_time + 95, fire_time + 95)


def insert_successful_run(database, dag_id="orders", run_id="r", fire_time=T0, **columns):
    run = database.insert_run(dag_id, run_id, fire_time, **columns)
    return run.insert_task("load", "success", fire_time + 5, fire_time + 50).insert_task(
        "publish", "success", fire_time + 55, fire_time + 95
    )


def parametrize_schemas(*schemas):
    return pytest.mark.parametrize("database", schemas, indirect=True)
