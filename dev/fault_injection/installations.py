"""Writers of workflows and finished runs for Airflow, Azkaban, XXL-JOB, an in-house scheduler and cron.

Where a scheduler stores parameters, commands or error text, the writers put a secret there.
"""

import json
import os
from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, NamedTuple
from uuid import UUID

import sqlalchemy as sa

from dev.fault_injection.secret_generator import SecretGenerator
from dev.simulator.tables import VersionedTableWriter
from dev.testing.azkaban import AzkabanRowWriter, build_node
from dev.testing.catalogs import create_schema
from dev.testing.servers import execute_sql
from dev.testing.xxljob import XxlJobRowWriter

RUN_SECONDS = 10
_HEARTBEAT_LEAD_SECONDS = 20  # so that a pause of the harness is not an outage of the scheduler


class PlannedWorkflow(NamedTuple):
    id: int
    name: str
    minute: int | None  # of its hourly schedule, or None if it has no schedule


class PlannedRun(NamedTuple):
    """A run of one task, `load`. It is a scheduled run if its workflow has a schedule."""

    end_time: int
    id: int
    workflow: PlannedWorkflow
    is_failed: bool

    @property
    def start_time(self) -> int:
        return self.end_time - RUN_SECONDS

    @property
    def is_scheduled(self) -> bool:
        return self.workflow.minute is not None


class Installation:
    """The storage of one scheduler. `location` is the URL of an empty database, or a directory for cron."""

    source_options: dict[str, object]  # the keys of the source's config, other than `name` and `url`
    engine: sa.Engine | None = None

    def __init__(self, location: str, secrets: SecretGenerator) -> None:
        self._location = location
        self._secret = secrets.create_secret(f"a job's password in {type(self).__name__}")
        self._create_storage()

    def write_workflows(self, workflows: Sequence[PlannedWorkflow], timestamp: int) -> None:
        raise NotImplementedError

    def write_runs(self, runs: Sequence[PlannedRun]) -> None:
        raise NotImplementedError

    def write_heartbeat(self, timestamp: int) -> None:
        """Record that the scheduler is alive, if it has a heartbeat."""

    def close_connections(self) -> None:
        if self.engine:
            self.engine.dispose()

    def _create_storage(self) -> None:
        raise NotImplementedError


class AirflowInstallation(Installation):
    """Airflow 3.4 on PostgreSQL, or 2.10 on MariaDB."""

    def _create_storage(self) -> None:
        self.engine, self.source_options = sa.create_engine(self._location), {}
        self._is_version_3 = self.engine.name == "postgresql"
        create_schema(self._location, "airflow-3.4.1-postgresql" if self._is_version_3 else "airflow-2.10.5-mysql")
        self._tables = VersionedTableWriter(self.engine)
        with self._tables.begin_transaction():
            self._tables.insert_rows("job", [{"id": 1, "job_type": "SchedulerJob", "state": "running"}])

    def write_workflows(self, workflows: Sequence[PlannedWorkflow], timestamp: int) -> None:
        rows = [self._build_dag_row(workflow, timestamp) for workflow in workflows]
        with self._tables.begin_transaction():
            for table in "dag", "dag_version", "serialized_dag":
                self._tables.insert_rows(table, rows)

    def write_runs(self, runs: Sequence[PlannedRun]) -> None:
        rows = list(map(self._build_run_row, runs))
        with self._tables.begin_transaction():
            self._tables.insert_rows("dag_run", rows)
            self._tables.insert_rows("task_instance", [row | {"id": UUID(int=row["id"])} for row in rows])

    def write_heartbeat(self, timestamp: int) -> None:
        with self._tables.begin_transaction():
            heartbeat = _format_time(timestamp + _HEARTBEAT_LEAD_SECONDS)
            self._tables.update_rows("job", [{"id": 1, "latest_heartbeat": heartbeat}])

    def write_import_error(self, workflow: PlannedWorkflow, error: str | None) -> None:
        """Record that the file of `workflow` raises `error` when it is imported, or imports again if that is None."""
        with self._tables.begin_transaction():
            flags = {"has_import_errors": bool(error), "is_stale": bool(error), "is_active": not error}
            self._tables.update_rows("dag", [{"dag_id": workflow.name} | flags], ["dag_id"])
            self._tables.delete_rows("import_error", [workflow.id])
            if error:
                stacktrace = f'Traceback (most recent call last):\n  File "{workflow.name}.py", line 3\n{error}\n'
                file = {"filename": self._get_file_path(workflow), "bundle_name": "dags"}
                self._tables.insert_rows("import_error", [{"id": workflow.id, "stacktrace": stacktrace} | file])

    def _get_file_path(self, workflow: PlannedWorkflow) -> str:
        return f"{'' if self._is_version_3 else '/dags/'}{workflow.name}.py"

    def _build_dag_row(self, workflow: PlannedWorkflow, timestamp: int) -> dict[str, Any]:
        """Return the combined columns of `dag`, `dag_version` and `serialized_dag`."""
        timetable = {"__type": "airflow.timetables.simple.NullTimetable", "__var": {}}
        if workflow.minute is not None:
            cron = {"expression": f"{workflow.minute} * * * *", "timezone": "UTC"}
            timetable = {"__type": "airflow.timetables.trigger.CronTriggerTimetable", "__var": cron}
        task = {"task_id": "load", "downstream_task_ids": [], "bash_command": f"PGPASSWORD={self._secret} ./load"}
        dag = {"timetable": timetable, "tasks": [{"__type": "operator", "__var": task}], "dag_dependencies": []}
        return {
            **dict.fromkeys(("id", "dag_version_id"), UUID(int=workflow.id)),
            **dict.fromkeys(("created_at", "last_updated"), _format_time(timestamp)),
            **dict.fromkeys(("is_paused", "is_stale", "has_task_concurrency_limits", "has_import_errors"), False),
            **dict.fromkeys(("max_active_tasks", "max_active_runs"), 16),
            **dict.fromkeys(("max_consecutive_failed_dag_runs", "fileloc_hash"), 0),
            **dict.fromkeys(("fileloc", "relative_fileloc"), self._get_file_path(workflow)),
            "dag_id": workflow.name,
            "is_active": True,
            "bundle_name": "dags",
            "owners": "airflow",
            "timetable_type": str(timetable["__type"]).rpartition(".")[2],
            "partition_mapper_info": "[]",
            "version_number": 1,
            "dag_hash": f"{workflow.id:032x}",
            "data": json.dumps({"__version": 1, "dag": dag}),
        }

    def _build_run_row(self, run: PlannedRun) -> dict[str, Any]:
        """Return the combined columns of `dag_run` and `task_instance`."""
        run_type, start_time = "scheduled" if run.is_scheduled else "manual", _format_time(run.start_time)
        return {
            **dict.fromkeys(("execution_date", "logical_date", "run_after", "data_interval_end"), start_time),
            **dict.fromkeys(("created_at", "queued_at", "start_date"), start_time),
            **dict.fromkeys(("end_date", "updated_at"), _format_time(run.end_time)),
            **dict.fromkeys(("try_number", "pool_slots"), 1),
            "id": run.id,
            "dag_id": run.workflow.name,
            "run_id": f"{run_type}__{run.start_time}",
            "run_type": run_type,
            "state": "failed" if run.is_failed else "success",
            "conf": json.dumps({"password": self._secret}),
            "created_dag_version_id": UUID(int=run.workflow.id),
            "task_id": "load",
            "max_tries": 0,
            "pool": "default_pool",
            "working_set": True,
        }


class AzkabanInstallation(Installation):
    def _create_storage(self) -> None:
        self._rows, self.source_options = AzkabanRowWriter(self._location), {}
        self.engine = self._rows.engine
        self._rows.insert_executor(1, "executor")

    def write_workflows(self, workflows: Sequence[PlannedWorkflow], timestamp: int) -> None:
        for workflow in workflows:
            self._rows.write_flow(workflow.name, nodes=[{"id": "load"}])
            if workflow.minute is not None:
                cron = f"0 {workflow.minute} * ? * *"
                self._rows.write_schedule(timestamp, cron, flow=workflow.name, trigger_id=workflow.id)

    def write_runs(self, runs: Sequence[PlannedRun]) -> None:
        for run in runs:
            progress = "FAILED" if run.is_failed else "SUCCEEDED", run.start_time, run.end_time
            self._rows.write_execution(
                run.start_time,
                *progress,
                [build_node("load", *progress) | {"inputProps": {"password": self._secret}}],
                flow=run.workflow.name,
                exec_id=run.id,
                execution_source="schedule" if run.is_scheduled else "adhoc",
            )


class XxlJobInstallation(Installation):
    def _create_storage(self) -> None:
        self._rows, self.source_options = XxlJobRowWriter(self._location), {"timezone": "Asia/Shanghai"}
        self.engine = self._rows.engine

    def write_workflows(self, workflows: Sequence[PlannedWorkflow], timestamp: int) -> None:
        for workflow in workflows:
            columns: dict[str, object] = {"executor_param": f"--password {self._secret}"}
            if workflow.minute is None:
                columns |= {"schedule_type": "NONE", "schedule_conf": "", "trigger_status": 0}
            cron = f"0 {workflow.minute} * * * ?"
            self._rows.insert_job(workflow.id, workflow.name, cron, edited=timestamp, **columns)

    def write_runs(self, runs: Sequence[PlannedRun]) -> None:
        for run in runs:
            self._rows.insert_log_row(
                run.workflow.id,
                run.start_time,
                500 if run.is_failed else 200,
                duration=RUN_SECONDS,
                kind="cron" if run.is_scheduled else "manual",
                id=run.id,
                handle_msg=f"jdbc:mysql://dwh/prod?user=etl&password={self._secret}",
            )

    def write_heartbeat(self, timestamp: int) -> None:
        self._rows.write_admin_heartbeat(timestamp + _HEARTBEAT_LEAD_SECONDS)


class SqlInstallation(Installation):
    """An in-house scheduler. Its `runs` query calls a function, which can fail as a link to a remote database does."""

    run_url = "https://logs.example.com/search?run={run}"  # of the workflows that are written next

    def _create_storage(self) -> None:
        self.engine = sa.create_engine(self._location)
        execute_sql(
            self._location,
            "create table job (id integer primary key, name text, schedule text, changed_at bigint, run_url text)",
            "create table run (id integer primary key, workflow_id integer, state text, origin text, due_at bigint, "
            "started_at bigint, ended_at bigint, error_text text)",
        )
        self.set_link_error(None)
        self._tables = VersionedTableWriter(self.engine)
        queries = {
            "workflows": "select id, name, schedule, changed_at, run_url from job",
            "runs": "select id, workflow_id, state, origin, due_at, started_at, ended_at from run where is_link_up()",
        }
        self.source_options = {"kind": "sql", "timezone": "UTC", "queries": queries}

    def write_workflows(self, workflows: Sequence[PlannedWorkflow], timestamp: int) -> None:
        rows = [
            {"id": workflow.id, "name": workflow.name, "changed_at": timestamp, "run_url": self.run_url}
            | {"schedule": None if workflow.minute is None else f"{workflow.minute} * * * *"}
            for workflow in workflows
        ]
        with self._tables.begin_transaction():
            self._tables.insert_rows("job", rows)

    def write_runs(self, runs: Sequence[PlannedRun]) -> None:
        rows = [
            {
                "id": run.id,
                "workflow_id": run.workflow.id,
                "state": "failed" if run.is_failed else "succeeded",
                "origin": "scheduled" if run.is_scheduled else "manual",
                "due_at": run.start_time if run.is_scheduled else None,
                "started_at": run.start_time,
                "ended_at": run.end_time,
                "error_text": f"password={self._secret}",
            }
            for run in runs
        ]
        with self._tables.begin_transaction():
            self._tables.insert_rows("run", rows)

    def set_link_error(self, error: str | None) -> None:
        """Make the server fail each query of runs with the message `error`, or succeed if that is None."""
        signature = "create or replace function is_link_up() returns boolean"
        if self.engine and self.engine.name == "postgresql":
            statement = f"raise exception '{error}';" if error else ""
            definition = f"stable language plpgsql as $$ begin {statement} return true; end $$"
        else:
            statement = f"signal sqlstate '45000' set message_text = '{error}';" if error else ""
            definition = f"deterministic begin {statement} return true; end"
        execute_sql(self._location, f"{signature} {definition}")


class CronInstallation(Installation):
    def _create_storage(self) -> None:
        directory = Path(self._location)
        self._crontab, self._spool, self._mount = directory / "etl", directory / "spool", directory / "mount"
        self._spool.mkdir(parents=True)
        self.set_spool_mounted(True)
        self._lines = [f"PGPASSWORD={self._secret}", f"HEALTHMON_SPOOL={self._mount}"]
        paths = {"crontabs": str(self._crontab), "spool": str(self._mount)}
        self.source_options = {"kind": "cron", "timezone": "UTC", "daemon": "cronie"} | paths

    def write_workflows(self, workflows: Sequence[PlannedWorkflow], timestamp: int) -> None:
        for workflow in workflows:
            schedule = "@reboot" if workflow.minute is None else f"{workflow.minute} * * * *"
            self._lines.append(f"{schedule} healthmon wrap {workflow.name} -- ./load --token {self._secret}")
        new_crontab = self._crontab.with_suffix(".new")
        new_crontab.write_text("\n".join([*self._lines, ""]))
        os.utime(new_crontab, (timestamp, timestamp))
        new_crontab.replace(self._crontab)

    def write_runs(self, runs: Sequence[PlannedRun]) -> None:
        for run in runs:
            record = {"id": run.id, "name": run.workflow.name, "started": run.start_time, "ended": run.end_time}
            with (self._spool / f"{_format_time(run.start_time)[:10]}-etl.runs").open("a") as file:
                print(json.dumps(record | {"status": int(run.is_failed)}), file=file)

    def set_spool_mounted(self, is_mounted: bool) -> None:
        """Create or remove the path at which the service reads the spool. Jobs record their runs either way."""
        self._mount.symlink_to(self._spool) if is_mounted else self._mount.unlink()


INSTALLATION_TYPES: dict[str, type[Installation]] = {
    "airflow": AirflowInstallation,
    "azkaban": AzkabanInstallation,
    "xxljob": XxlJobInstallation,
    "sql": SqlInstallation,
    "cron": CronInstallation,
}


def _format_time(timestamp: int) -> str:
    return f"{datetime.fromtimestamp(timestamp, UTC):%Y-%m-%d %H:%M:%S}"
