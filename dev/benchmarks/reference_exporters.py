"""The existing exporters that healthmon is compared with, run as real processes."""

import json
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path
from statistics import median
from typing import NamedTuple

import httpx

from dev.benchmarks.context import BenchmarkContext
from dev.benchmarks.installations.airflow import AirflowBenchmarkInstallation
from dev.benchmarks.installations.base import RunOutcomeCounts
from dev.benchmarks.installations.dolphinscheduler import DolphinSchedulerBenchmarkInstallation
from dev.benchmarks.scraping import scrape_metrics, sum_samples
from dev.benchmarks.servers import DATABASE, PASSWORD, REFERENCE_USER
from dev.testing.servers import HOST, execute_sql, find_free_port, find_program, run_process
from healthmon.utils.units import WEEK

_REFRESH_COUNT = 3  # after one that warms the caches
_AIRFLOW_EXPORTER_REQUIREMENTS = "apache-airflow[postgres]==3.4.1", "airflow-exporter==2.1.0"


class RefreshMeasurement(NamedTuple):
    seconds: float
    pages: float
    statements: float
    max_statement_seconds: float
    actual: RunOutcomeCounts
    expected: RunOutcomeCounts


def _build_queries(installation: DolphinSchedulerBenchmarkInstallation) -> list[dict[str, object]]:
    since = f"'{installation.local_times[_get_window_start(installation)]}'"
    is_postgres = installation.host.dialect == "postgresql"
    runtime = (
        "extract(epoch from end_time - start_time)" if is_postgres else "timestampdiff(second, start_time, end_time)"
    )
    middle = f"(low + high) {'/' if is_postgres else 'div'} 2"
    hint = "" if is_postgres else "ignore index (process_instance_index)"  # avoids a full index scan for the grouping
    recent_runs = f"t_ds_process_instance {hint} where start_time > {since} and dry_run = 0"
    # Tasks have no time index, so find the week's first id by binary search on the contiguous primary key.
    is_recent = f"(select submit_time > {since} from t_ds_task_instance where id = {middle})"
    first_task = f"""(with recursive bounds (low, high) as (
            select min(id), max(id) from t_ds_task_instance union all
            select case when {is_recent} then low else {middle} + 1 end,
                case when {is_recent} then {middle} else high end
            from bounds where low < high)
        select max(low) from bounds)"""
    if is_postgres:
        recent_tasks = f"t_ds_task_instance where id between {first_task} and 2147483647"
    else:
        recent_tasks = f"(select {first_task} as low limit 1) as w straight_join t_ds_task_instance"
        recent_tasks += " force index (primary) where id >= low"
    workflow_queries = {
        ("outcomes", "succeeded", "failed"): f"""
            select process_definition_code as code, count(case when state = 7 then 1 end) as succeeded,
                count(case when state = 6 then 1 end) as failed
            from {recent_runs} group by 1""",
        ("runtimes", "mean", "spread", "longest"): f"""
            select process_definition_code as code, avg({runtime}) as mean, stddev_pop({runtime}) as spread,
                max({runtime}) as longest
            from {recent_runs} and state = 7 group by 1""",
        ("tasks", "finished", "failed"): f"""
            select process_definition_code as code, sum(finished) as finished, sum(failed) as failed
            from (select process_instance_id, count(*) as finished, count(case when state = 6 then 1 end) as failed
                  from {recent_tasks} and flag = 1 and state in (6, 7) group by 1) as tasks
                join t_ds_process_instance as runs on runs.id = process_instance_id
            where start_time > {since} and dry_run = 0 group by 1""",
    }
    return [
        {
            "name": name,
            "help": name,
            "labels": ["workflow"],
            "values": values,
            "query": f"""select name as workflow, {", ".join(f"coalesce({value}, 0) as {value}" for value in values)}
                from ({query}) as figures join t_ds_process_definition using (code)""",
        }
        for (name, *values), query in workflow_queries.items()
    ]


def _get_window_start(installation: DolphinSchedulerBenchmarkInstallation) -> int:
    return int(installation.now - WEEK)


@contextmanager
def start_sql_exporter(
    context: BenchmarkContext, installation: DolphinSchedulerBenchmarkInstallation
) -> Iterator[tuple[str, float]]:
    """Start the exporter. After one refresh, yield its metrics URL and the refresh duration from its log."""
    address, port = f"{HOST}:{find_free_port()}", installation.host.port
    job = {"name": "bench", "interval": "24h", "queries": _build_queries(installation)}
    if installation.host.dialect == "postgresql":
        job["connections"] = [f"postgres://{REFERENCE_USER}:{PASSWORD}@{HOST}:{port}/{DATABASE}?sslmode=disable"]
        job["startup_sql"] = ["set random_page_cost = 4", "set jit = off"]  # favours plans that read each page once
    else:
        job["connections"] = [f"mysql://{REFERENCE_USER}:{PASSWORD}@tcp({HOST}:{port})/{DATABASE}"]
    (config := context.temporary_directory / "sql-exporter.yaml").write_text(json.dumps({"jobs": [job]}))
    command = find_program("prometheus-sql-exporter"), "-config.file", config, "-web.listen-address", address
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "env": os.environ | {"LOGLEVEL": "DEBUG"}}
    with run_process(command, **options) as process:
        timestamps = []
        for entry in map(json.loads, process.stdout):
            if entry.get("level") in ("warn", "error"):
                raise RuntimeError(f"prometheus-sql-exporter logged a warning or error: {entry}")
            if entry.get("msg") in ("Running Query", "Query finished"):
                timestamps.append(datetime.fromisoformat(entry["ts"]).timestamp())
            if len(timestamps) == 6:
                break
        yield f"http://{address}/metrics", timestamps[-1] - timestamps[0]


def measure_sql_exporter_refresh(
    context: BenchmarkContext, installation: DolphinSchedulerBenchmarkInstallation
) -> RefreshMeasurement:
    samples = []
    for refresh_index in range(1 + _REFRESH_COUNT):
        with start_sql_exporter(context, installation) as (address, elapsed_seconds):
            samples.append((elapsed_seconds, *installation.host.collect_statement_cost(REFERENCE_USER)))
            if refresh_index == _REFRESH_COUNT:
                text = scrape_metrics(address).text
    actual = RunOutcomeCounts(
        *(round(sum_samples(text, "sql_outcomes", f'col="{column}"')) for column in RunOutcomeCounts._fields)
    )
    expected = installation.count_runs(f"start_time > '{installation.local_times[_get_window_start(installation)]}'")
    return RefreshMeasurement(*map(median, zip(*samples[1:], strict=True)), actual, expected)


def install_airflow_exporter(data_directory: Path) -> Path:
    python = data_directory / "airflow-exporter" / "bin" / "python"
    if not python.with_name("airflow").exists():
        subprocess.run([sys.executable, "-m", "venv", python.parent.parent], check=True)
        subprocess.run([python, "-m", "pip", "install", "--quiet", *_AIRFLOW_EXPORTER_REQUIREMENTS], check=True)
    return python


def measure_airflow_exporter_refresh(
    context: BenchmarkContext, installation: AirflowBenchmarkInstallation
) -> RefreshMeasurement:
    """Measure the second scrape; each scrape is a refresh. The plugin's app runs without Airflow's API server."""
    port = find_free_port()
    environment = os.environ | {
        "AIRFLOW_HOME": str(context.temporary_directory / "airflow"),
        "AIRFLOW__DATABASE__SQL_ALCHEMY_CONN": installation.host.build_url(DATABASE, REFERENCE_USER, PASSWORD).replace(
            "psycopg", "psycopg2"
        ),
    }
    app = "airflow_exporter.prometheus_exporter:fastapi_app"
    command = install_airflow_exporter(context.data_directory), "-m", "uvicorn", app, "--host", HOST, "--port", port
    with run_process([*command, "--log-level", "error"], env=environment, stdout=sys.stderr) as process:
        address = f"http://{HOST}:{port}/metrics"
        while True:
            try:
                scrape_metrics(address)
                break
            except httpx.ConnectError:
                if process.poll() is not None:
                    raise
                time.sleep(0.2)
        installation.host.collect_statement_cost(REFERENCE_USER)
        response = scrape_metrics(address)
        cost = installation.host.collect_statement_cost(REFERENCE_USER)
    states = "success", "failed"
    actual = RunOutcomeCounts(
        *(round(sum_samples(response.text, "airflow_dag_status", f'status="{state}"')) for state in states)
    )
    counts = dict(execute_sql(installation.url, "select state, count(*) from dag_run group by state"))
    return RefreshMeasurement(
        response.seconds, *cost, actual, RunOutcomeCounts(*(counts.get(state, 0) for state in states))
    )
