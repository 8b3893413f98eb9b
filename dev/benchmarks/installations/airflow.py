"""An installation with Airflow 3.4.1's tables, whose DAGs are chains of ten tasks."""

import json
from datetime import UTC, datetime
from typing import Any
from uuid import UUID

from dev.benchmarks.installations.base import ZONE, RunOutcomeCounts
from dev.benchmarks.installations.synthetic import (
    DAY,
    HOUR,
    TASK_COUNT,
    StagingTableInstallation,
    SyntheticJob,
    SyntheticRun,
)
from dev.benchmarks.servers import BenchmarkPostgres
from dev.testing.catalogs import create_schema
from dev.testing.servers import execute_sql

_LOG_RETENTION_SECONDS = 2 * DAY
_RUN_ID_SQL = """'scheduled__' || to_char(to_timestamp(due), 'YYYY-MM-DD"T"HH24:MI:SS+00:00')"""
_TRACE_CONTEXT_SQL = """'{"__var": {"traceparent": "00-%s-%s-00"}, "__type": "dict"}'""" % ("0" * 32, "0" * 16)  # noqa: UP031


class AirflowBenchmarkInstallation(StagingTableInstallation):
    host_type = BenchmarkPostgres
    _failed_dag = _cleared_dag = ""  # the DAGs whose latest run was modified

    def build_source_config(self) -> dict[str, Any]:
        return {"url": super().build_source_config()["url"]}

    def install_database(self) -> None:
        """Write the history, then create the task table's indexes. This order takes a third of the time."""
        create_schema(self.url, "airflow-3.4.1-postgresql")
        indexes = execute_sql(
            self.url,
            "select indexname, indexdef from pg_indexes where tablename = 'task_instance' and indexname !~ 'pkey'",
        )
        execute_sql(self.url, *(f'drop index "{name}"' for name, _ in indexes))
        super().install_database()
        execute_sql(self.url, *(definition for _, definition in indexes))

    def write_definitions(self) -> None:
        rows = [_build_definition_row(job, self.start) for job in self.jobs]
        for table in "dag", "dag_version", "serialized_dag":
            self.insert_rows(table, rows)
        self.insert_rows("slot_pool", [{"pool": "default_pool", "slots": 10_000, "include_deferred": False}])
        roles = "SchedulerJob", "DagProcessorJob"
        self.insert_rows("job", [{"job_type": role, "state": "running", "hostname": "airflow"} for role in roles])

    def fail_core_workflow(self) -> str:
        self._failed_dag = self._rewrite_latest("state = 'failed'", "state = 'failed'")
        return self._failed_dag

    def start_canary(self) -> str:
        """Reopen the latest run of a core DAG as if its last task had just been cleared. Return the DAG id."""
        running_values = "state = 'running', start_date = now(), end_date = null"
        self._cleared_dag = self._rewrite_latest(
            f"{running_values}, queued_at = now(), clear_number = 1", running_values
        )
        return self._cleared_dag

    def fail_last_retry(self, canary: str) -> None:
        execute_sql(
            self.url,
            "update task_instance set state = 'failed', end_date = now()"
            f" where dag_id = '{canary}' and state = 'running'",
        )

    def count_expected_outcomes(self, timestamp: float) -> RunOutcomeCounts:
        planned_counts, has_failed_dag = super().count_expected_outcomes(timestamp), bool(self._failed_dag)
        return RunOutcomeCounts(
            planned_counts.succeeded - has_failed_dag - bool(self._cleared_dag), planned_counts.failed + has_failed_dag
        )

    def _rewrite_latest(self, run_values: str, task_values: str) -> str:
        """Update the latest run of a daily core DAG, which succeeded, and its last task. Return the DAG id."""
        core_names = {rule["workflow"] for rule in self.build_core_rules()} - {self._failed_dag, self._cleared_dag}
        inactive_jobs = (
            job
            for job in self.jobs
            if job.name in core_names and not job.list_fire_times(self.now - HOUR, self.now + HOUR)
        )
        latest_runs = (
            (job.name, SyntheticRun.from_job(job, job.list_fire_times(self.now - DAY, self.now)[-1]))
            for job in inactive_jobs
        )
        name, fire_time = next((name, run.due) for name, run in latest_runs if not run.is_failing)
        key_query = (
            f"select dag_id, run_id from dag_run where dag_id = '{name}' and run_after = to_timestamp({fire_time})"
        )
        execute_sql(
            self.url,
            f"update dag_run set {run_values} where (dag_id, run_id) = ({key_query})",
            f"update task_instance set {task_values} where (dag_id, run_id) = ({key_query})"
            f" and task_id = 'task_{TASK_COUNT - 1}'",
        )
        return name

    def build_statements(self, previous_time: int, timestamp: int) -> list[str]:
        return [
            _build_run_upsert(timestamp),
            _build_task_upsert(
                previous_time, timestamp, is_logged=timestamp > self.build_time - _LOG_RETENTION_SECONDS
            ),
            f"update job set latest_heartbeat = to_timestamp({timestamp})",
            f"""update dag set next_dagrun = next.due, next_dagrun_create_after = next.due,
                    next_dagrun_data_interval_start = next.due, next_dagrun_data_interval_end = next.due
                from (select job, max(due) as due from planned where due > {previous_time} group by job) as last
                    join dag as own on own.dag_id = 'job_' || job,
                    lateral (select to_timestamp(last.due
                        + case when own.timetable_summary like '% * * * *' then 3600 else 86400 end) as due) as next
                where dag.dag_id = own.dag_id""",
        ]


def _build_version_id_sql(job: str) -> str:
    return f"lpad(to_hex({job}), 32, '0')::uuid"


def _build_run_upsert(timestamp: int) -> str:
    return f"""
        insert into dag_run (id, dag_id, run_id, run_type, triggered_by, conf, context_carrier, created_dag_version_id,
            logical_date, run_after, data_interval_start, data_interval_end, created_at, queued_at, start_date,
            state, end_date, updated_at)
        select id, 'job_' || job, {_RUN_ID_SQL}, 'scheduled', 'TIMETABLE', '{{}}', {_TRACE_CONTEXT_SQL},
            {_build_version_id_sql("job")},
            began, began, began, began, began, began, began,
            case when ended > {timestamp} then 'running' when fails_at < {TASK_COUNT} then 'failed' else 'success' end,
            case when ended <= {timestamp} then to_timestamp(ended) end, to_timestamp(least(ended, {timestamp}))
        from planned, to_timestamp(due) as began order by id
        on conflict (id) do update set state = excluded.state, end_date = excluded.end_date,
            updated_at = excluded.updated_at"""


def _build_task_upsert(previous_time: int, timestamp: int, *, is_logged: bool) -> str:
    """Return the SQL that upserts task rows, which are all created with their run.

    Task number -1 is the failed try of the first task, which is retained as history.
    """
    return f"""
        with tasks as (
            select planned.*, number, 'task_' || greatest(number, 0) as name,
                case when number > fails_at then ended else due + greatest(number, 0) * step end as began,
                case when number > fails_at then ended else due + (number + 1) * step end as done
            from planned, generate_series(-retried, {TASK_COUNT - 1}) as number
        ), written as (
            insert into task_instance (id, dag_id, run_id, task_id, task_display_name, dag_version_id, working_set,
                state, try_number, max_tries, start_date, queued_dttm, end_date, duration, updated_at,
                hostname, unixname, pool, pool_slots, queue, priority_weight, operator, context_carrier)
            select lpad(to_hex(id * 16 + number + 1), 32, '0')::uuid, 'job_' || job, {_RUN_ID_SQL}, name, name,
                {_build_version_id_sql("job")}, nullif(number >= 0, false),
                case when began > {timestamp} then null when done > {timestamp} then 'running'
                    when number > fails_at then 'upstream_failed' when number in (fails_at, -1) then 'failed'
                    else 'success' end,
                case when began > {timestamp} or number > fails_at then 0 when number = 0 then 1 + retried else 1 end,
                case when number <= 0 then retried else 0 end, started, started,
                case when done <= {timestamp} then to_timestamp(done) end,
                case when done <= {timestamp} then done - began end,
                to_timestamp(case when done <= {timestamp} then done when began <= {timestamp} then began else due end),
                'worker', 'airflow', 'default_pool', 1, 'default', {TASK_COUNT} - number, 'EmptyOperator',
                {_TRACE_CONTEXT_SQL}
            from tasks, to_timestamp(case when began <= {timestamp} then began end) as started
            where due > {previous_time} or began between {previous_time + 1} and {timestamp}
                or done between {previous_time + 1} and {timestamp}
            order by id, number
            on conflict (id) do update set state = excluded.state, try_number = excluded.try_number,
                start_date = excluded.start_date, queued_dttm = excluded.queued_dttm, end_date = excluded.end_date,
                duration = excluded.duration, updated_at = excluded.updated_at
        )
        insert into log (dttm, event, dag_id, run_id, task_id, map_index, try_number, owner)
        select to_timestamp(moment), event, 'job_' || job, {_RUN_ID_SQL}, name, -1, 1, 'airflow'
        from tasks, lateral (values (began, 'running'),
            (done, case when number in (fails_at, -1) then 'failed' else 'success' end)) as events (moment, event)
        where {is_logged} and number <= fails_at and moment between {previous_time + 1} and {timestamp}
        order by moment"""


def _build_definition_row(job: SyntheticJob, since: int) -> dict[str, Any]:
    """Return the combined columns of `dag`, `dag_version` and `serialized_dag`."""
    version, created = UUID(int=job.id), datetime.fromtimestamp(since, UTC)
    return {
        **dict.fromkeys(("id", "dag_version_id"), version),
        **dict.fromkeys(("created_at", "last_updated", "last_parsed_time"), created),
        **dict.fromkeys(("is_paused", "is_stale", "has_task_concurrency_limits", "has_import_errors"), False),
        **dict.fromkeys(("max_active_tasks", "max_active_runs"), 16),
        "dag_id": job.name,
        "fileloc": f"/dags/{job.name}.py",
        "relative_fileloc": f"{job.name}.py",
        "bundle_name": "dags-folder",
        "owners": f"project_{job.project}",
        "timetable_type": "CronTriggerTimetable",
        "timetable_summary": job.crontab,
        "timetable_periodic": True,
        "partition_mapper_info": "[]",
        "max_consecutive_failed_dag_runs": 0,
        "version_number": 1,
        "dag_hash": version.hex,
        "data": json.dumps({"__version": 3, "dag": _build_serialized_dag(job, since)}),
    }


def _build_serialized_dag(job: SyntheticJob, since: int) -> dict[str, Any]:
    """Return a serialized DAG with all the fields that Airflow needs to load it."""
    names = [f"task_{number}" for number in range(TASK_COUNT)]
    operator = {
        "task_type": "EmptyOperator",
        "_task_module": "airflow.providers.standard.operators.empty",
        "template_fields": [],
        "retry_delay": 300.0,
    }
    cron = {"expression": job.crontab, "timezone": ZONE, "interval": 0.0, "run_immediately": False}
    edge_keys = "upstream_task_ids", "upstream_group_ids", "downstream_task_ids", "downstream_group_ids"
    return {
        "dag_id": job.name,
        "fileloc": f"/dags/{job.name}.py",
        "timezone": ZONE,
        "start_date": float(since),
        "catchup": False,
        "params": [],
        "edge_info": {},
        "dag_dependencies": [],
        "timetable": {"__type": "airflow.timetables.trigger.CronTriggerTimetable", "__var": cron},
        "tasks": [
            {
                "__type": "operator",
                "__var": {"task_id": name, "downstream_task_ids": names[number : number + 1], **operator},
            }
            for number, name in enumerate(names, 1)
        ],
        "task_group": {
            "_group_id": None,
            "prefix_group_id": True,
            "children": {name: ["operator", name] for name in names},
            **dict.fromkeys(("tooltip", "group_display_name", "ui_color", "ui_fgcolor"), ""),
            **{key: [] for key in edge_keys},
        },
    }
