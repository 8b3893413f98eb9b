"""Fixtures of a real Apache Airflow on PostgreSQL, on the loopback interface."""

import os
import secrets
import shutil
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

from dev.testing.servers import HOST, Postgres, execute_sql, find_free_port, run_process, wait_until
from tests.deploy.artifacts import fetch_response

REQUIREMENT = "apache-airflow[postgres]==3.4.1"
ROOT = Path(__file__).parents[3]


def poll_until(predicate, timeout):
    """Call `wait_until` with a one-second interval, to leave CPU time for Airflow."""
    return wait_until(predicate, timeout, interval=1)


class LiveAirflow:
    def __init__(self, virtualenv, home_directory, url):
        self.url, self.home_directory, self.port = url, home_directory, find_free_port()
        self._program = virtualenv / "bin" / "airflow"
        self._environment_variables = os.environ | {
            "PATH": f"{virtualenv / 'bin'}{os.pathsep}{os.environ['PATH']}",
            "AIRFLOW_HOME": str(home_directory),
            "AIRFLOW__DATABASE__SQL_ALCHEMY_CONN": url.replace("+psycopg", "+psycopg2"),
            "AIRFLOW__CORE__LOAD_EXAMPLES": "false",
            "AIRFLOW__CORE__DAGS_ARE_PAUSED_AT_CREATION": "false",
            "AIRFLOW__CORE__PARALLELISM": "2",
            "AIRFLOW__CORE__EXECUTION_API_SERVER_URL": f"http://{HOST}:{self.port}/execution/",
            "AIRFLOW__API__HOST": HOST,
            "AIRFLOW__API__PORT": str(self.port),
            "AIRFLOW__API__WORKERS": "1",
            "AIRFLOW__API_AUTH__JWT_SECRET": secrets.token_hex(64),
            "AIRFLOW__DAG_PROCESSOR__PARSING_PROCESSES": "1",
            "AIRFLOW__DAG_PROCESSOR__REFRESH_INTERVAL": "5",
            "AIRFLOW__DAG_PROCESSOR__MIN_FILE_PROCESS_INTERVAL": "300",
        }
        (home_directory / "dags").mkdir()

    def run_command(self, *arguments):
        result = subprocess.run(
            [self._program, *arguments], env=self._environment_variables, capture_output=True, text=True
        )
        assert result.returncode == 0, result.stdout + result.stderr

    def start_component(self, stack, component, *options):
        log = stack.enter_context((self.home_directory / f"{component}.log").open("wb"))
        stack.enter_context(
            run_process([self._program, component, *options], env=self._environment_variables, stdout=log, stderr=log)
        )

    def deploy_dags(self, fire_time):
        (self.home_directory / "fire").write_text(str(fire_time))
        shutil.copy(Path(__file__).with_name("dags") / "warehouse.py", self.home_directory / "dags")
        poll_until(lambda: len(execute_sql(self.url, "select dag_id from serialized_dag")) == 2, 60)

    def read_run_states(self):
        return dict(execute_sql(self.url, "select dag_id, state from dag_run"))


def _ensure_virtualenv():
    if configured_path := os.environ.get("HEALTHMON_AIRFLOW"):
        return Path(configured_path)
    virtualenv = ROOT / ".venv-airflow"
    if not (virtualenv / "bin" / "airflow").exists():
        subprocess.run([sys.executable, "-m", "venv", virtualenv], check=True)
        subprocess.run([virtualenv / "bin" / "pip", "install", "--quiet", REQUIREMENT], check=True)
    return virtualenv


@pytest.fixture
def airflow(tmp_path_factory):
    with ExitStack() as stack:
        url = stack.enter_context(Postgres()).create_database()
        instance = LiveAirflow(_ensure_virtualenv(), tmp_path_factory.mktemp("airflow"), url)
        instance.run_command("db", "migrate")
        instance.start_component(stack, "api-server")
        instance.start_component(stack, "dag-processor")
        instance.start_component(stack, "scheduler", "--skip-serve-logs")
        poll_until(lambda: fetch_response(instance.port, "/api/v2/monitor/health"), 180)
        poll_until(lambda: len(execute_sql(url, "select id from job where state = 'running'")) == 2, 180)
        yield instance
