"""Tests of paging with the Compose stack's configs on real programs.

Only addresses and intervals are changed.
"""

import os
import subprocess
import time
from contextlib import ExitStack, closing, contextmanager

from dev.testing.receivers import start_webhook_receiver
from dev.testing.servers import HOST, find_free_port, run_process, wait_until
from healthmon.utils.units import MINUTE
from tests.deploy.artifacts import (
    COMPOSE_DIRECTORY,
    ENVIRONMENT_VARIABLES,
    RULES_DIRECTORY,
    apply_grants,
    copy_with_replacements,
    fetch_response,
    run_serve_process,
)
from tests.sources.scheduler_adapters import DolphinSchedulerAdapter

GRANT_SCRIPT = "dolphinscheduler-postgresql"
KEEP_FIRING_SECONDS = 3  # the rule's keep_firing_for


@contextmanager
def run_monitoring_stack(program_finder, directory, healthmon_port, pager_url):
    """Start Prometheus and Alertmanager, and yield a function that runs a PromQL query."""
    prometheus_port, alertmanager_port = find_free_port(), find_free_port()
    copy_with_replacements(RULES_DIRECTORY / "healthmon.yml", directory / "alert_rules" / "healthmon.yml", {})
    copy_with_replacements(
        RULES_DIRECTORY / "incidents.yml",
        directory / "alert_rules" / "incidents.yml",
        {"for: 1m": f"for: {KEEP_FIRING_SECONDS}s"},
    )
    targets = {"healthmon:9750": f"{HOST}:{healthmon_port}", "alertmanager:9093": f"{HOST}:{alertmanager_port}"}
    copy_with_replacements(
        COMPOSE_DIRECTORY / "prometheus.yml", directory / "prometheus.yml", targets | {"15s": "500ms"}
    )
    pager_replacements = {"url_file: /run/secrets/pager_url": f"url: {pager_url}", "interval: 1m": "interval: 200ms"}
    copy_with_replacements(
        RULES_DIRECTORY / "alertmanager.example.yml", directory / "alertmanager.yml", pager_replacements
    )
    commands = {
        alertmanager_port: [
            program_finder("prometheus-alertmanager"),
            "--config.file=alertmanager.yml",
            "--storage.path=sent",
        ],
        prometheus_port: [program_finder("prometheus"), "--config.file=prometheus.yml", "--storage.tsdb.path=series"],
    }
    commands[alertmanager_port].append("--cluster.listen-address=")
    with ExitStack() as stack:
        for port, command in commands.items():
            address = f"--web.listen-address={HOST}:{port}"
            stack.enter_context(run_process([*command, address], cwd=directory, stderr=subprocess.DEVNULL))
            wait_until(lambda port=port: fetch_response(port, "/-/ready"))
        yield lambda query: fetch_response(prometheus_port, "/api/v1/query", query=query).json()["data"]["result"]


def test_a_core_failure_pages_once_across_a_restart_and_then_resolves(program_finder, postgres, tmp_path):
    url, port, fire_time = postgres.create_database(), find_free_port(), (time.time() // MINUTE - 3) * MINUTE
    replacements = {
        "/var/lib/healthmon": str(tmp_path),
        "0.0.0.0:9750": f"{HOST}:{port}\npoll: 1s",
        "tag: core": "workflow: ods",
    }
    replacements |= {"# timezone: Asia/Shanghai": "timezone: Asia/Shanghai"}
    config = copy_with_replacements(COMPOSE_DIRECTORY / "healthmon.yaml", tmp_path / "healthmon.yaml", replacements)
    with (
        closing(DolphinSchedulerAdapter(url, "3.2.2")) as scheduler,
        apply_grants(postgres, {GRANT_SCRIPT: url}) as reader_urls,
        start_webhook_receiver() as pager,
        run_monitoring_stack(program_finder, tmp_path, port, pager.url) as run_query,
    ):
        environment = os.environ | ENVIRONMENT_VARIABLES | {"SCHEDULER_URL": reader_urls[GRANT_SCRIPT]}
        scheduler.add_workflow("ods", since=fire_time - MINUTE, minute=int(fire_time // MINUTE % 60))
        run = scheduler.start_run("ods", fire_time, fire_time + 2)
        with run_serve_process(config, port, env=environment):
            scheduler.fail_run(run, fire_time + 50)
            pager.wait_for_messages(1, timeout=60)
        wait_until(lambda: run_query(f'max_over_time(up{{job="healthmon"}}[{KEEP_FIRING_SECONDS + 1}s]) == 0'))
        with run_serve_process(config, port, env=environment):
            wait_until(lambda: run_query(f'min_over_time(up{{job="healthmon"}}[{KEEP_FIRING_SECONDS + 1}s]) == 1'))
            assert len(pager.messages) == 1
            scheduler.complete_run(scheduler.restart_run(run, time.time() - 20), time.time())
            messages = pager.wait_for_messages(2, timeout=60)
    (page,), (recovery,) = (message["alerts"] for message in messages)
    assert (page["status"], page["annotations"]["summary"]) == ("firing", "failed: trade/ods on scheduler")
    assert (recovery["status"], recovery["labels"]) == ("resolved", page["labels"])
