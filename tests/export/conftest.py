"""A real Prometheus that stores a backfill of the demo and scrapes the demo as two overlapping replicas."""

import gzip
import json
import os
import subprocess
import sys
import time
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import httpx
import pytest

from dev.testing.dashboards import interpolate_query
from dev.testing.receivers import WebhookResponse, start_webhook_receiver
from dev.testing.servers import HOST, MissingProgramError, find_free_port, find_program, run_process, wait_until
from healthmon.utils.units import format_iso_time
from tests.export.fleets import OTHER_WINDOWS, ExpositionHarness, build_snapshot, build_special_character_fleet
from tests.support.commands import run_healthmon

# The metrics that Micrometer exports for a HikariCP pool.
_CONNECTION_POOL_METRICS = b"".join(
    b'hikaricp_connections_%s{application="master-server",pool="DolphinScheduler",} %.1f\n' % pair
    for pair in [(b"active", 10), (b"max", 50), (b"pending", 0), (b"timeout_total", 0)]
)
_WINDOW_VARIABLE_METRICS = (b"healthmon_window_info", b"healthmon_source_blocked_runs")


def _find_program_or_skip(name):
    try:
        return find_program(name)
    except MissingProgramError as error:
        pytest.skip(str(error))


@pytest.fixture(scope="session")
def promtool():
    return _find_program_or_skip("promtool")


@dataclass
class PrometheusStack:
    client: httpx.Client
    scraped_body: bytes
    config_path: Path
    backfill_path: Path
    backfilled_until: int
    now: float = 0.0  # a time at which the injected failure was paging, independent of test duration

    def request_api(self, path, **parameters):
        response = self.client.get(f"/api/v1/{path}", params=parameters).json()
        assert response["status"] == "success", (parameters, response)
        return response["data"]

    def run_query(self, query, timestamp=None, **variables):
        return self.request_api(
            "query", query=interpolate_query(query, **variables), time=timestamp or self.now or time.time()
        )["result"]

    def query_value(self, query, timestamp=None, **variables):
        (sample,) = self.run_query(query, timestamp, **variables)
        return float(sample["value"][1])


@pytest.fixture(scope="session")
def prometheus_stack(tmp_path_factory, promtool):
    prometheus = _find_program_or_skip("prometheus")
    directory = tmp_path_factory.mktemp("prometheus")
    port, demo_address = find_free_port(), f"{HOST}:{find_free_port()}"
    discard_output = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with ExitStack() as exit_stack:
        command = [sys.executable, "-m", "healthmon", "demo", "--listen", demo_address]
        exit_stack.enter_context(run_process(command, env={**os.environ, "TMPDIR": str(directory)}, **discard_output))
        wait_until(lambda: _is_ready(f"http://{demo_address}/readyz"), 60)
        config, backfill_path, until = _run_backfill(directory, promtool)
        third_target = _serve_metrics(
            exit_stack, gzip.decompress(build_special_character_fleet().exposition.compressed_body)
        )
        pool_target = _serve_metrics(exit_stack, _CONNECTION_POOL_METRICS)
        jobs = {
            "healthmon": {"one": demo_address, "two": demo_address, "three": third_target},
            "dolphinscheduler": {"master": pool_target},
        }
        for window in OTHER_WINDOWS:
            body = gzip.decompress(
                ExpositionHarness([build_snapshot("1", "load")], window=window).exposition.compressed_body
            )
            lines = [line for line in body.splitlines(True) if line.startswith(_WINDOW_VARIABLE_METRICS)]
            jobs[f"window-{window}"] = {"other": _serve_metrics(exit_stack, b"".join(lines))}
        (directory / "prometheus.yml").write_text(json.dumps(_build_scrape_config(jobs)))
        options = [f"--web.listen-address={HOST}:{port}", "--storage.tsdb.retention.time=90d"]
        options += [f"--config.file={directory / 'prometheus.yml'}", f"--storage.tsdb.path={directory / 'data'}"]
        exit_stack.enter_context(run_process([prometheus, *options], **discard_output))
        wait_until(lambda: _is_ready(f"http://{HOST}:{port}/-/ready"))
        client = exit_stack.enter_context(httpx.Client(base_url=f"http://{HOST}:{port}", timeout=30))
        result = PrometheusStack(client, b"", config, backfill_path, until)
        target_count = sum(map(len, jobs.values()))
        wait_until(lambda: len(result.run_query("count_over_time(up[1m]) > 2 and up == 1")) == target_count, 60)
        wait_until(lambda: result.run_query("count(count by (instance) (healthmon_incident_open)) == 2"), 60)
        result.scraped_body = httpx.get(f"http://{demo_address}/metrics").content
        result.now = time.time()
        yield result


def _is_ready(url):
    try:
        return httpx.get(url).is_success
    except httpx.TransportError:
        return False


def _serve_metrics(exit_stack, text):
    response = WebhookResponse(200, text, {"Content-Type": "text/plain; version=0.0.4"})
    return f"{HOST}:{exit_stack.enter_context(start_webhook_receiver(lambda _: response)).server_port}"


def _run_backfill(directory, promtool):
    (database,) = directory.glob("*/dolphinscheduler.db")
    config, backfill_path, until = directory / "healthmon.yaml", directory / "history.om", int(time.time()) - 3 * 3600
    source = {"name": "warehouse", "url": f"sqlite:///{database}"}
    config.write_text(json.dumps({"sources": [source], "core": [{"workflow": "ads_*"}]}))
    process = run_healthmon(
        "backfill", "--config", config, "--until", format_iso_time(until), "--output", backfill_path
    )
    assert process.returncode == 0, process.stderr
    load_command = [promtool, "tsdb", "create-blocks-from", "openmetrics", "--max-block-duration=162h"]
    subprocess.run([*load_command, backfill_path, directory / "data"], check=True, capture_output=True)
    return config, backfill_path, until


def _build_scrape_config(jobs):
    return {
        "global": {"scrape_interval": "1s"},
        "scrape_configs": [
            {
                "job_name": job,
                "static_configs": [
                    {"targets": [address], "labels": {"instance": name}} for name, address in targets.items()
                ],
            }
            for job, targets in jobs.items()
        ],
    }
