"""The test from a failing task in real Airflow to a page, a digest, Prometheus and a recovery.

It takes about four minutes.
"""

import json
import subprocess
import time

from dev.testing.servers import find_program
from tests.deploy.artifacts import fetch_response
from tests.live.airflow.conftest import poll_until
from tests.live.monitoring import POLL_SECONDS, grant_shipped_privileges, start_monitoring


def test_core_failure_pages_once_other_failure_goes_to_the_digest_and_clear_resolves_the_incident(airflow, tmp_path):
    fire_time = (int(time.time()) + 120) // 60 * 60
    airflow.deploy_dags(fire_time)
    source = {"name": "airflow", "url": grant_shipped_privileges(airflow.url, "airflow")}
    with start_monitoring(tmp_path, source, digest_time=fire_time + 120) as monitoring:
        pager, query_prometheus = monitoring.webhook, monitoring.query_prometheus
        assert not airflow.read_run_states(), "expected no DAG runs before healthmon was ready; the host is overloaded"

        poll_until(lambda: airflow.read_run_states() == {"coretrade": "failed", "side_report": "failed"}, 200)
        [page] = poll_until(lambda: pager.messages, 30)
        [incident] = page["incidents"]
        assert page["type"] == "page"
        assert (incident["kind"], incident["workflow"], incident["task"]) == ("failed", "coretrade", "ods")
        assert incident["core"]

        coretrade = monitoring.run_report()["coretrade"]
        assert coretrade["tasks"] == {"succeeded": 0, "failed": 1, "retried": 1, "blocked": 7}
        assert (coretrade["failure_rate"], coretrade["blocking"]["rate"]) == (1, 1)
        assert coretrade["fires"] == {"due": 1, "on_time": 1, "late": 0, "missed": 0, "unknown": 0}

        poll_until(
            lambda: query_prometheus('healthmon_workflow_runs_total{workflow="coretrade",outcome="failed"}') == 1, 60
        )
        assert query_prometheus('healthmon_workflow_failure_ratio{workflow="coretrade"}') == 1
        assert query_prometheus('healthmon_workflow_blocked_ratio{workflow="coretrade"}') == 1
        assert query_prometheus("healthmon_source_up") == 1
        metrics = fetch_response(monitoring.healthmon_port, "/metrics").text
        lint = subprocess.run(
            [find_program("promtool"), "check", "metrics"], input=metrics, capture_output=True, text=True
        )
        assert (lint.returncode, lint.stdout + lint.stderr) == (0, "")

        poll_until(lambda: any("side_report" in text for text in monitoring.get_email_texts()), 200)
        assert pager.messages == [page]

        (airflow.home_directory / "repaired").touch()
        airflow.run_command("tasks", "clear", "coretrade", "--yes")
        poll_until(lambda: airflow.read_run_states()["coretrade"] == "success", 200)
        poll_until(lambda: len(pager.messages) > 1, 30)
        time.sleep(3 * POLL_SECONDS)  # allow time for a duplicate notification to arrive
        assert [message["type"] for message in pager.messages] == ["page", "recovery"]
        assert pager.messages[1]["incidents"][0]["id"] == incident["id"]
        assert "side_report" not in json.dumps(pager.messages)

        coretrade = monitoring.run_report()["coretrade"]
        assert (coretrade["runs"]["recovered"], coretrade["failure_rate"], coretrade["fires"]["on_time"]) == (1, 1, 1)
