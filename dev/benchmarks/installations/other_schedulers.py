"""Installations of XXL-JOB, Azkaban, an in-house scheduler and cron."""

import json
import os
import time
from collections import defaultdict
from functools import cached_property
from typing import Any

import sqlalchemy as sa

from dev.benchmarks.installations.base import UTC_OFFSET, ZONE, InstallationSpec
from dev.benchmarks.installations.synthetic import (
    MINUTE,
    TASK_COUNT,
    StagingTableInstallation,
    SyntheticInstallation,
    SyntheticJob,
    SyntheticRun,
)
from dev.benchmarks.servers import BenchmarkHost, BenchmarkMariaDB, BenchmarkPostgres
from dev.simulator.tables import VersionedTableWriter
from dev.testing import azkaban, xxljob
from dev.testing.servers import execute_sql


def _build_local_time_sql(seconds: object) -> str:
    return f"from_unixtime({seconds} + {UTC_OFFSET})"


class XxlJobBenchmarkInstallation(StagingTableInstallation):
    host_type = BenchmarkMariaDB

    def write_definitions(self) -> None:
        with xxljob.XxlJobRowWriter(self.url, zone=ZONE) as installation:
            installation.write_executor_heartbeat("http://executor/", self.start)
            for job in self.jobs:
                installation.insert_job(job.id, job.name, job.quartz_cron, edited=self.start)

    def build_statements(self, previous_time: int, timestamp: int) -> list[str]:
        localized_terms = xxljob.TRIGGER_LABELS["zh_CN"]
        message = f"{localized_terms['label']}：{localized_terms['cron']}<br>调度机器：192.0.2.1<br><br>code：200"
        period = "case when schedule_conf like '* %' then 1 when schedule_conf like '0 * %' then 60"
        period += " when schedule_conf like '% * * * ?' then 3600 else 86400 end"
        return [
            f"""insert into xxl_job_log (id, job_group, job_id, trigger_time, trigger_code, trigger_msg,
                    handle_time, handle_code)
                select id, 1, job, {_build_local_time_sql("due")}, 200, '{message}',
                    if(ended <= {timestamp}, {_build_local_time_sql("ended")}, null),
                    case when ended > {timestamp} then 0 when fails_at < {TASK_COUNT} then 500 else 200 end
                from planned
                on duplicate key update handle_time = values(handle_time), handle_code = values(handle_code)""",
            f"""update xxl_job_info join (select job, max(due) as due from planned group by job) as last on job = id
                set trigger_last_time = 1000 * due, trigger_next_time = 1000 * (due + {period})""",
            *(
                f"update {table} set update_time = {_build_local_time_sql(timestamp)}"
                for table in ("xxl_job_group", "xxl_job_registry")
            ),
        ]


class BusyXxlJobBenchmarkInstallation(XxlJobBenchmarkInstallation):
    """An XXL-JOB installation with additional high-frequency jobs.

    One fires every second, and enough fire every minute to produce five million rows in 30 days of fleet M.
    """

    def __init__(self, spec: InstallationSpec, host: Any, build_time: int) -> None:
        super().__init__(spec, host, build_time)
        periods = [1] + [MINUTE] * round(spec.workflow_count * 53 / 2000)
        self.jobs += [SyntheticJob(job_id, period, 0, 0) for job_id, period in enumerate(periods, len(self.jobs) + 1)]


class InHouseBenchmarkInstallation(StagingTableInstallation):
    """A `kind: sql` source that is read by increasing id, since its runs have no `updated_at`."""

    host_type = BenchmarkPostgres

    def build_source_config(self) -> dict[str, Any]:
        queries = {
            "workflows": "select id, name, project, schedule from job",
            "runs": "select id, workflow_id, state, due_at, started_at, ended_at from run",
            "tasks": "select run_id, name, state, started_at, ended_at from task",
        }
        return super().build_source_config() | {"kind": "sql", "queries": queries}

    def write_definitions(self) -> None:
        progress_columns = "state text, started_at timestamptz, ended_at timestamptz"
        execute_sql(
            self.url,
            "create table job (id integer primary key, name text, project text, schedule text)",
            f"create table run (id integer primary key, workflow_id integer, due_at timestamptz, {progress_columns})",
            f"create table task (run_id integer, name text, {progress_columns}, primary key (run_id, name))",
        )
        self.insert_rows(
            "job",
            [{"id": job.id, "name": job.name, "project": job.project, "schedule": job.crontab} for job in self.jobs],
        )

    def build_statements(self, previous_time: int, timestamp: int) -> list[str]:
        def build_progress_sql(start_time: str, end_time: str, is_failing: str) -> str:
            return f"""case when {end_time} > {timestamp} then 'running'
                when {is_failing} then 'failed' else 'succeeded' end,
                to_timestamp({start_time}), case when {end_time} <= {timestamp} then to_timestamp({end_time}) end"""

        update = """do update set state = excluded.state, ended_at = excluded.ended_at
            where excluded.state <> 'running' and old.state = 'running'"""
        return [
            f"""insert into run as old
                select id, job, to_timestamp(due), {build_progress_sql("due", "ended", f"fails_at < {TASK_COUNT}")}
                from planned on conflict (id) {update}""",
            f"""insert into task as old
                select id, 'task_' || n, {build_progress_sql("due + n * step", "due + (n + 1) * step", "n = fails_at")}
                from planned, generate_series(0, least(fails_at, {TASK_COUNT - 1})) as n
                where due + n * step <= {timestamp}
                on conflict (run_id, name) {update}""",
        ]


class AzkabanBenchmarkInstallation(SyntheticInstallation):
    """An Azkaban installation. Python writes its rows, which hold compressed documents. `execution_jobs` is empty."""

    host_type = BenchmarkMariaDB

    def __init__(self, spec: InstallationSpec, host: Any, build_time: int) -> None:
        super().__init__(spec, host, build_time)
        self._engine = sa.create_engine(self.url)
        self._builder = azkaban.AzkabanRowWriter(f"sqlite:///{host.directory / 'shapes.db'}")  # only builds row values

    def write_definitions(self) -> None:
        with azkaban.AzkabanRowWriter(self.url) as installation:
            installation.insert_executor(1, "executor")
            nodes = [{"id": f"task_{task_index}"} for task_index in range(TASK_COUNT)]
            edges = [
                {"source": f"task_{task_index}", "target": f"task_{task_index + 1}"}
                for task_index in range(TASK_COUNT - 1)
            ]
            for job in self.jobs:
                installation.write_flow(job.name, nodes=nodes, edges=edges)
                installation.write_schedule(self.start, job.quartz_cron, flow=job.name, trigger_id=job.id, zone=ZONE)

    def write_runs(self, runs: dict[int, SyntheticRun], timestamp: int) -> None:
        rows = [self._build_execution_row(run_id, run, timestamp) for run_id, run in runs.items()]
        with self._tables.begin_transaction():
            self._tables.update_rows(
                "execution_flows", [row for row in rows if row["submit_time"] <= 1000 * self.now], ["exec_id"]
            )
            self._tables.insert_rows("execution_flows", [row for row in rows if row["submit_time"] > 1000 * self.now])

    def close(self) -> None:
        self._engine.dispose()

    @cached_property
    def _tables(self) -> VersionedTableWriter:
        return VersionedTableWriter(self._engine)

    def _build_execution_row(self, run_id: int, run: SyntheticRun, timestamp: int) -> dict[str, Any]:
        def get_progress(start_time: int, end_time: int, is_failing: bool) -> tuple[str, int | None, int | None]:
            if end_time > timestamp:
                return ("RUNNING", start_time, None) if start_time <= timestamp else ("READY", None, None)
            return "FAILED" if is_failing else "SUCCEEDED", start_time, end_time

        def get_task_progress(task_index: int) -> tuple[str, int | None, int | None]:
            if task_index > run.fails_at:
                return ("CANCELLED", run.ended, run.ended) if run.ended <= timestamp else ("READY", None, None)
            return get_progress(
                run.due + task_index * run.step, run.due + (task_index + 1) * run.step, task_index == run.fails_at
            )

        nodes = [
            azkaban.build_node(
                f"task_{task_index}",
                *get_task_progress(task_index),
                after=[f"task_{task_index - 1}"] if task_index else (),
            )
            for task_index in range(TASK_COUNT)
        ]
        flow = self.jobs[run.job - 1].name
        state = get_progress(run.due, run.ended, run.is_failing)
        return self._builder.build_execution_row(run.due, *state, nodes, flow=flow, exec_id=run_id)


class CronBenchmarkInstallation(SyntheticInstallation):
    host_type = BenchmarkHost

    def build_source_config(self) -> dict[str, Any]:
        files = {"crontabs": str(self.host.data_directory / "jobs"), "spool": str(self.host.data_directory / "spool")}
        return {"kind": "cron", "timezone": ZONE, "daemon": "cronie", **files}

    def write_definitions(self) -> None:
        (self.host.data_directory / "spool").mkdir()
        crontab = self.host.data_directory / "jobs"
        crontab.write_text("".join(f"{job.crontab} healthmon wrap {job.name} -- true\n" for job in self.jobs))
        os.utime(crontab, (self.start, self.start))

    def write_runs(self, runs: dict[int, SyntheticRun], timestamp: int) -> None:
        """Append the finished runs to the spool. Omit open runs, since only a live wrapper can hold their lock."""
        files = defaultdict(list)
        for run_id, run in runs.items():
            if run.ended <= timestamp:
                start = {"id": run_id, "name": self.jobs[run.job - 1].name, "started": run.due}
                end = start | {"ended": run.ended, "status": int(run.is_failing)}
                files[time.strftime("%Y-%m-%d-bench.runs", time.gmtime(run.due))] += start, end
        for name, lines in files.items():
            with (self.host.data_directory / "spool" / name).open("a") as file:
                file.writelines(f"{json.dumps(line)}\n" for line in lines)
