"""Two DAGs with one fire time, which the test writes to AIRFLOW_HOME/fire."""

import os
from datetime import UTC, datetime, timedelta
from pathlib import Path

from airflow.providers.standard.operators.bash import BashOperator
from airflow.sdk import DAG

AIRFLOW_HOME = Path(os.environ["AIRFLOW_HOME"])
FIRE_TIME = datetime.fromtimestamp(int((AIRFLOW_HOME / "fire").read_text()), UTC)
DAILY_SCHEDULE = {
    "schedule": f"{FIRE_TIME.minute} {FIRE_TIME.hour} * * *",
    "start_date": FIRE_TIME - timedelta(minutes=10),
    "catchup": False,
}


def build_task(name, command="true", **options):
    return BashOperator(task_id=name, bash_command=command, **options)


with DAG("coretrade", tags=["core"], default_args={"owner": "trade"}, **DAILY_SCHEDULE):
    ods = build_task("ods", f"test -e {AIRFLOW_HOME}/repaired", retries=1, retry_delay=timedelta(seconds=1))
    parallel_tasks = [build_task(name) for name in ("dim_user", "dim_item", "dim_shop", "dim_region", "dwd")]
    ods >> parallel_tasks >> build_task("dws") >> build_task("ads")

with DAG("side_report", default_args={"owner": "bi"}, **DAILY_SCHEDULE):
    build_task("export", "false")
