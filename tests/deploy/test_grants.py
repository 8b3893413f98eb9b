"""Tests of the grant scripts."""

import json
import time
from contextlib import closing

import pytest

from dev.testing.servers import HOST, find_free_port
from healthmon.utils.units import HOUR
from tests.deploy.artifacts import DEPLOY_DIRECTORY, apply_grants, fetch_response, run_serve_process
from tests.sources.scheduler_adapters import AirflowAdapter, AzkabanAdapter, DolphinSchedulerAdapter, XxlJobAdapter

SCRIPTS = {
    "dolphinscheduler-postgresql": (DolphinSchedulerAdapter, "3.4.1"),
    "dolphinscheduler-mysql": (DolphinSchedulerAdapter, "3.1.2"),
    "airflow-postgresql": (AirflowAdapter, "airflow-3.4.1-postgresql"),
    "airflow-mysql": (AirflowAdapter, "airflow-2.10.5-mysql"),
    "azkaban-mysql": (AzkabanAdapter, "azkaban-3.80.1-mysql"),
    "xxljob-mysql": (XxlJobAdapter, "xxljob-2.4.2-mysql"),
}


def test_every_grant_script_has_a_test_case():
    assert {path.stem for path in (DEPLOY_DIRECTORY / "grants").iterdir()} == SCRIPTS.keys()


@pytest.mark.parametrize(("fixture", "dialect"), [("postgres", "postgresql"), ("mariadb", "mysql")])
def test_serve_detects_a_failure_with_only_the_shipped_grants(request, tmp_path, fixture, dialect):
    server, port, fire_time = request.getfixturevalue(fixture), find_free_port(), (time.time() // HOUR - 1) * HOUR
    sources = {}
    for script, (tables, version) in SCRIPTS.items():
        if script.endswith(dialect):
            with closing(tables(server.create_database(), version)) as scheduler:
                scheduler.add_workflow("orders", since=fire_time - HOUR / 2)
                scheduler.fail_run(scheduler.start_run("orders", fire_time, fire_time + 2), fire_time + 50)
            sources[script] = scheduler.source_config
    with apply_grants(server, {script: source["url"] for script, source in sources.items()}) as urls:
        source_configs = [source | {"name": script, "url": urls[script]} for script, source in sources.items()]
        (tmp_path / "healthmon.yaml").write_text(json.dumps({"sources": source_configs, "listen": f"{HOST}:{port}"}))
        with run_serve_process(tmp_path / "healthmon.yaml", port):
            lines = fetch_response(port, "/metrics").text.splitlines()
    for script in sources:
        assert f'healthmon_source_up{{source="{script}"}} 1' in lines
        assert f'healthmon_source_warnings{{source="{script}"}} 0' in lines
        assert f'healthmon_source_tasks{{source="{script}",window="7d",outcome="blocked"}} 1' in lines
