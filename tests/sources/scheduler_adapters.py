"""Adapters that write the same events into each scheduler's tables, for the contract tests.

A workflow is hourly and has two tasks: `load`, then `publish` for the last ten seconds. A method that starts a run
returns the handle that the other methods take as `run`. Times are epoch seconds. `add_invalid_run` writes a run
that causes one warning.
"""

import fcntl
import json
import os
import struct
from datetime import UTC, datetime
from itertools import count
from types import SimpleNamespace

from ruamel.yaml import YAML

from dev.testing.azkaban import AzkabanRowWriter, build_node
from dev.testing.servers import execute_sql
from dev.testing.xxljob import XxlJobRowWriter
from tests.sources.airflow.metadata import AirflowTestDatabase, build_cron_timetable
from tests.sources.dolphinscheduler.installation import (
    FAILURE,
    MIDNIGHT,
    SHANGHAI,
    SUCCESS,
    DolphinSchedulerInstallation,
)
from tests.sources.sql.conftest import extract_code_block

PUBLISH_SECONDS = 10


def _convert_to_minutes(timestamp):
    return (timestamp - MIDNIGHT) / 60


class DolphinSchedulerAdapter:
    def __init__(self, url, version):
        self.source_config = {"url": url, "timezone": SHANGHAI}
        self._installation, self._codes = DolphinSchedulerInstallation(url, version), {}
        self._installation.open_connection()
        self.close = self._installation.close

    def add_workflow(self, name, since, minute=0):
        self._codes[name] = code = len(self._codes) + 1
        self._installation.add_workflow(code, "a>b", name=name)
        self._installation.add_schedule(
            code, f"0 {minute} * * * ? *", online=_convert_to_minutes(since), end_time=30_000_000
        )

    def start_run(self, name, fire_time, timestamp):
        run = SimpleNamespace(
            id=self._installation.add_run(
                self._codes[name], _convert_to_minutes(timestamp), fire_time=_convert_to_minutes(fire_time or timestamp)
            )
        )
        return self._add_load_task(run, timestamp)

    def retry_task(self, run, timestamp):
        self._installation.update_task(
            run.load, state=FAILURE, end_time=_convert_to_minutes(timestamp), flag=0, max_retry_times=1
        )
        self._add_load_task(run, timestamp, retry_times=1, max_retry_times=1)

    def complete_run(self, run, timestamp):
        self._installation.update_task(
            run.load, state=SUCCESS, end_time=_convert_to_minutes(timestamp - PUBLISH_SECONDS)
        )
        self._installation.add_task(
            run.id, "b", _convert_to_minutes(timestamp - PUBLISH_SECONDS), _convert_to_minutes(timestamp)
        )
        self._installation.finish_run(run.id, _convert_to_minutes(timestamp))

    def fail_run(self, run, timestamp):
        self._installation.update_task(run.load, state=FAILURE, end_time=_convert_to_minutes(timestamp))
        self._installation.finish_run(run.id, _convert_to_minutes(timestamp), FAILURE)

    def restart_run(self, run, timestamp):
        self._installation.restart_run(run.id, _convert_to_minutes(timestamp))
        return self._add_load_task(run, timestamp)

    def add_invalid_run(self, name, timestamp):
        run = self.start_run(name, timestamp, timestamp)
        self._installation.update_run(run.id, state=99)
        return run

    def delete_run(self, run):
        self._installation.delete_rows("t_ds_process_instance", id=run.id)

    def _add_load_task(self, run, timestamp, **columns):
        run.load = self._installation.add_task(run.id, "a", _convert_to_minutes(timestamp), **columns)
        return run


class AirflowAdapter:
    def __init__(self, url, catalog):
        self.source_config = {"url": url}
        self._site = AirflowTestDatabase(url, catalog)
        self.close = self._site.engine.dispose

    def add_workflow(self, name, since, minute=0):
        self._site.insert_dag(name, build_cron_timetable(f"{minute} * * * *"), timestamp=since)

    def start_run(self, name, fire_time, timestamp):
        times = dict.fromkeys(("created_at", "queued_at", "start_date", "updated_at"), timestamp)
        fire_time = fire_time or timestamp
        run = self._site.insert_run(name, f"scheduled__{fire_time:.0f}", fire_time, "running", **times)
        return run.insert_task("load", "running", timestamp).insert_task("publish", None)

    def retry_task(self, run, timestamp):
        run.update_task("load", state="failed", end_date=timestamp, max_tries=1)
        run.start_next_try("load", "running", timestamp)

    def complete_run(self, run, timestamp):
        run.update_task("load", state="success", end_date=timestamp - PUBLISH_SECONDS)
        run.update_task(
            "publish", state="success", start_date=timestamp - PUBLISH_SECONDS, end_date=timestamp, try_number=1
        )
        run.finish_run("success", timestamp)

    def fail_run(self, run, timestamp):
        run.update_task("load", state="failed", end_date=timestamp)
        run.update_task("publish", state="upstream_failed", start_date=timestamp, end_date=timestamp)
        run.finish_run("failed", timestamp)

    def restart_run(self, run, timestamp):
        run.clear_tasks(timestamp, "load", "publish")
        run.update_run(state="running", start_date=timestamp)
        run.start_next_try("load", "running", timestamp)
        return run

    def add_invalid_run(self, name, timestamp):
        return self._site.insert_run(name, "invalid", timestamp, "hibernating", end_date=timestamp + 5)

    def delete_run(self, run):
        self._site.delete_rows("dag_run", **run.where)


class AzkabanAdapter:
    def __init__(self, url, catalog):
        self.source_config = {"url": url}
        self._azkaban, self._trigger_ids = AzkabanRowWriter(url, catalog), count(1)
        self.close = self._azkaban.engine.dispose

    def add_workflow(self, name, since, minute=0):
        self._azkaban.write_flow(name)
        self._azkaban.write_schedule(since, f"0 {minute} * ? * *", flow=name, trigger_id=next(self._trigger_ids))

    def start_run(self, name, fire_time, timestamp, **columns):
        run = SimpleNamespace(started=timestamp, attempt=timestamp, earlier=[], columns={"flow": name, **columns})
        run.columns["exec_id"] = self._write_execution(run)
        return run

    def retry_task(self, run, timestamp):
        run.earlier, run.attempt = [(run.attempt, timestamp)], timestamp
        self._write_execution(run)

    def complete_run(self, run, timestamp):
        self._write_execution(
            run,
            "SUCCEEDED",
            timestamp,
            timestamp - PUBLISH_SECONDS,
            ("SUCCEEDED", timestamp - PUBLISH_SECONDS, timestamp),
        )

    def fail_run(self, run, timestamp):
        self._write_execution(run, "FAILED", timestamp, timestamp, ("CANCELLED", timestamp, timestamp))

    def restart_run(self, run, timestamp):
        return self.start_run(run.columns["flow"], None, timestamp, execution_source="adhoc", submit_user="ann")

    def add_invalid_run(self, name, timestamp):
        run = self.start_run(name, timestamp, timestamp)
        self._azkaban.update_rows("execution_flows", {"exec_id": run.columns["exec_id"]}, status=99)
        return run

    def delete_run(self, run):
        self._azkaban.delete_rows("execution_flows", exec_id=run.columns["exec_id"])

    def _write_execution(self, run, status="RUNNING", ended=None, load_end_time=None, publish=("READY",)):
        jobs = [
            build_node("load", status, run.attempt, load_end_time, past_attempts=run.earlier),
            build_node("publish", *publish, after=["load"]),
        ]
        return self._azkaban.write_execution(run.started, status, run.started, ended, jobs, **run.columns)


class XxlJobAdapter:
    """An adapter in which `publish` is a child job, whose own runs are not written."""

    def __init__(self, url, catalog):
        self.source_config = {"url": url, "timezone": SHANGHAI}
        self._xxl, self._ids = XxlJobRowWriter(url, catalog), {}
        self._xxl.insert_job(100, "publish", trigger_status=0)
        self.close = self._xxl.engine.dispose

    def add_workflow(self, name, since, minute=0):
        self._ids[name] = len(self._ids) + 1
        self._xxl.insert_job(self._ids[name], name, f"0 {minute} * * * ?", edited=since, child_jobid="100")

    def start_run(self, name, fire_time, timestamp, kind="cron"):
        return SimpleNamespace(
            name=name, timestamp=timestamp, log=self._xxl.insert_log_row(self._ids[name], timestamp, 0, kind=kind)
        )

    def retry_task(self, run, timestamp):
        failed = self._xxl.build_log_row(
            self._ids[run.name], run.timestamp, 500, duration=timestamp - run.timestamp, retries=1, id=run.log
        )
        self._xxl.update_rows("xxl_job_log", {"id": run.log}, **failed)
        run.log = self._xxl.insert_log_row(self._ids[run.name], timestamp, 0, kind="retry")

    def complete_run(self, run, timestamp):
        self._xxl.write_result(run.log, timestamp)

    def fail_run(self, run, timestamp):
        self._xxl.write_result(run.log, timestamp, 500)

    def restart_run(self, run, timestamp):
        return self.start_run(run.name, None, timestamp, "manual")

    def add_invalid_run(self, name, timestamp):
        return SimpleNamespace(log=self._xxl.insert_log_row(self._ids[name], timestamp, trigger_msg="Auslöser：Cron"))

    def delete_run(self, run):
        self._xxl.delete_rows("xxl_job_log", id=run.log)


class InHouseAdapter:
    """An adapter for the example schema in the docs, in which a rerun overwrites the run's row."""

    RUNNING, SUCCEEDED, FAILED, BLOCKED = 1, 2, 3, 5

    def __init__(self, url):
        self.source_config = YAML(typ="safe").load(extract_code_block("yaml"))["sources"][0] | {"url": url}
        self._url, self._job_ids, self._run_ids = url, {}, count(1)
        execute_sql(url, *extract_code_block("sql").split(";")[:-1])

    def close(self):
        """Do nothing: the adapter keeps no connection open."""

    def add_workflow(self, name, since, minute=0):
        self._job_ids[name] = job = len(self._job_ids) + 1
        execute_sql(self._url, f"insert into job values ({job}, '{name}', 'trade', '{minute} * * * *', 'online', 2)")

    def start_run(self, name, fire_time, timestamp):
        run = next(self._run_ids)
        times = f"{self._format_time_literal(fire_time)}, {self._format_time_literal(timestamp)}"
        values = f"{run}, {self._job_ids[name]}, {self.RUNNING}, 0, {times}, null"
        execute_sql(
            self._url,
            f"insert into job_run values ({values})",
            self._build_step_insert(run, "load", self.RUNNING, timestamp),
        )
        return run

    def retry_task(self, run, timestamp):
        execute_sql(
            self._url,
            self._build_step_update(run, self.FAILED, timestamp),
            self._build_step_insert(run, "load", self.RUNNING, timestamp, attempt=2),
        )

    def complete_run(self, run, timestamp):
        load_update = self._build_step_update(run, self.SUCCEEDED, timestamp - PUBLISH_SECONDS)
        self._finish_run(
            run,
            self.SUCCEEDED,
            timestamp,
            load_update,
            self._build_step_insert(run, "publish", self.SUCCEEDED, timestamp - PUBLISH_SECONDS, timestamp),
        )

    def fail_run(self, run, timestamp):
        self._finish_run(
            run,
            self.FAILED,
            timestamp,
            self._build_step_update(run, self.FAILED, timestamp),
            self._build_step_insert(run, "publish", self.BLOCKED),
        )

    def restart_run(self, run, timestamp):
        began = self._format_time_literal(timestamp)
        restart = f"update job_run set status = {self.RUNNING}, began = {began}, finished = null where id = {run}"
        execute_sql(
            self._url,
            restart,
            f"delete from step_run where run_id = {run}",
            self._build_step_insert(run, "load", self.RUNNING, timestamp),
        )
        return run

    def add_invalid_run(self, name, timestamp):
        run = self.start_run(name, timestamp, timestamp)
        self._finish_run(run, 99, timestamp + 5)
        return run

    def delete_run(self, run):
        execute_sql(self._url, f"delete from job_run where id = {run}")

    def _finish_run(self, run, status, timestamp, *steps):
        finished = self._format_time_literal(timestamp)
        execute_sql(self._url, *steps, f"update job_run set status = {status}, finished = {finished} where id = {run}")

    def _build_step_insert(self, run, name, status, began=None, finished=None, attempt=1):
        times = f"{self._format_time_literal(began)}, {self._format_time_literal(finished)}"
        return f"insert into step_run values ({run}, '{name}', {attempt}, {status}, {times})"

    def _build_step_update(self, run, status, timestamp):
        where = f"run_id = {run} and status = {self.RUNNING}"
        return f"update step_run set status = {status}, finished = {self._format_time_literal(timestamp)} where {where}"

    def _format_time_literal(self, timestamp):
        return "null" if timestamp is None else f"'{datetime.fromtimestamp(timestamp, UTC):%Y-%m-%d %H:%M:%S}'"


class CronAdapter:
    """An adapter that writes the spool as `healthmon wrap` does, and holds the lock of each open run."""

    def __init__(self, directory):
        self._crontab, self._spool = directory / "crontab-of-etl", directory / "spool"
        self._spool.mkdir()
        self._locked_files = []
        self._crontab.write_text(f"HEALTHMON_SPOOL={self._spool}\n")
        self.source_config = {"kind": "cron", "crontabs": [self._crontab], "spool": self._spool, "timezone": "UTC"}

    def close(self):
        for file in self._locked_files:
            file.close()

    def add_workflow(self, name, since, minute=0):
        self._crontab.write_text(f"{self._crontab.read_text()}{minute} * * * * healthmon wrap {name} -- ./job\n")
        os.utime(self._crontab, (since, since))

    def start_run(self, name, fire_time, timestamp):
        return self._append_start_record({"id": int(timestamp), "name": name, "started": timestamp})

    def retry_task(self, run, timestamp):
        """Do nothing: retries inside the wrapped command are not recorded."""

    def complete_run(self, run, timestamp):
        self._append_record(run | {"ended": timestamp, "status": 0})

    def fail_run(self, run, timestamp):
        self._append_record(run | {"ended": timestamp, "status": 1})

    def restart_run(self, run, timestamp):
        return self._append_start_record(run | {"id": int(timestamp), "started": timestamp, "manual": True})

    def add_invalid_run(self, name, timestamp):
        self._append_record(run := {"name": name, "started": timestamp})
        return run

    def delete_run(self, run):
        """Delete the file of the day on which `run` started."""
        self._get_path(run).unlink()

    def _append_start_record(self, run):
        self._append_record(run)
        self._locked_files.append(self._get_path(run).open("a"))
        # Unlike the wrapper's lock, the lock of an open file description is visible to the process that holds it.
        lock = struct.pack("hhqqi", fcntl.F_WRLCK, os.SEEK_SET, run["id"], 1, 0)
        fcntl.fcntl(self._locked_files[-1], fcntl.F_OFD_SETLK, lock)
        return run

    def _append_record(self, record):
        with self._get_path(record).open("a") as file:
            print(json.dumps(record), file=file)

    def _get_path(self, record):
        return self._spool / f"{datetime.fromtimestamp(record['started'], UTC):%Y-%m-%d}-etl.runs"


class AcmeAdapter:
    """An adapter for the fictional scheduler of `docs/examples/acme_source.py`."""

    def __init__(self, url):
        self.source_config = {"url": url}
        self._url, self._job_ids, self._run_ids = url, {}, count(1)
        times = "started_at float, ended_at float"
        self.execute_sql(
            "create table acme_job (id int primary key, name text, cron text, is_enabled bool, updated_at float)",
            "create table acme_run "
            f"(id int primary key, job_id int, state text, is_manual bool, fire_time float, {times})",
            f"create table acme_step (run_id int, name text, state text, {times}, attempts int)",
        )

    def close(self):
        """Do nothing: the adapter keeps no connection open."""

    def execute_sql(self, *statements):
        execute_sql(self._url, *statements)

    def add_workflow(self, name, since, minute=0):
        self._job_ids[name] = job_id = len(self._job_ids) + 1
        self.execute_sql(f"insert into acme_job values ({job_id}, '{name}', '{minute} * * * *', true, {since})")

    def start_run(self, name, fire_time, timestamp, is_manual=False, state="active"):
        run = SimpleNamespace(id=next(self._run_ids), name=name)
        values = f"{run.id}, {self._job_ids[name]}, '{state}', {is_manual}, {fire_time or 'null'}, {timestamp}, null"
        self.execute_sql(
            f"insert into acme_run values ({values})",
            f"insert into acme_step values ({run.id}, 'load', 'active', {timestamp}, null, 1)",
        )
        return run

    def retry_task(self, run, timestamp):
        self.execute_sql(f"update acme_step set attempts = attempts + 1 where run_id = {run.id}")

    def complete_run(self, run, timestamp):
        load_end_time = timestamp - PUBLISH_SECONDS
        self._finish_run(run, "ok", timestamp, load_end_time, f"'ok', {load_end_time}, {timestamp}")

    def fail_run(self, run, timestamp):
        self._finish_run(run, "error", timestamp, timestamp, "'upstream_error', null, null")

    def restart_run(self, run, timestamp):
        return self.start_run(run.name, None, timestamp, is_manual=True)

    def add_invalid_run(self, name, timestamp):
        return self.start_run(name, timestamp, timestamp, state="hibernating")

    def delete_run(self, run):
        self.execute_sql(f"delete from acme_run where id = {run.id}")

    def _finish_run(self, run, state, timestamp, load_end_time, publish_values):
        self.execute_sql(
            f"update acme_step set state = '{state}', ended_at = {load_end_time} where run_id = {run.id}",
            f"insert into acme_step values ({run.id}, 'publish', {publish_values}, 1)",
            f"update acme_run set state = '{state}', ended_at = {timestamp} where id = {run.id}",
        )


# By scheduler kind, the adapter class and its arguments after the location.
FILE_SCHEDULERS = {
    "dolphinscheduler": (DolphinSchedulerAdapter, "3.2.2"),
    "airflow": (AirflowAdapter, "airflow-3.3.2-postgresql"),
    "azkaban": (AzkabanAdapter, "azkaban-4.0.0-mysql"),
    "xxljob": (XxlJobAdapter, "xxljob-2.4.2-mysql"),
    "sql": (InHouseAdapter,),
    "cron": (CronAdapter,),
    "acme": (AcmeAdapter,),
}


def create_file_scheduler(kind, directory):
    """Return an adapter of `kind` that keeps all its data in `directory`, and so needs no server."""
    adapter_class, *arguments = FILE_SCHEDULERS[kind]
    return adapter_class(directory if kind == "cron" else f"sqlite:///{directory}/scheduler.db", *arguments)
