"""Benchmarks of the web pages, the API, and the dashboards' queries in a real Prometheus."""

import json
import re
import subprocess
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import median
from urllib.parse import urlencode

import httpx

from dev.benchmarks import commands
from dev.benchmarks.context import POLL_SECONDS, SOURCE_NAME, BenchmarkContext
from dev.benchmarks.installations.base import InstallationSpec
from dev.benchmarks.results import ResultTable, format_seconds
from dev.benchmarks.scraping import client
from dev.benchmarks.service import BenchmarkedService, is_responding, start_service
from dev.testing.dashboards import ALL_VALUES, DASHBOARDS, build_variable_request, interpolate_query, list_panels
from dev.testing.servers import HOST, find_free_port, find_program, run_process, wait_until
from healthmon.utils.units import parse_duration

_API_PREFIX = "/api/v1"
_POINTS_PER_PANEL = 1000  # the number that Grafana requests for a wide panel


def _find_hourly_workflow(service: BenchmarkedService) -> dict[str, str]:
    """Return an hourly workflow, since those have the most runs to display."""
    response = client.get(f"{service.url}{_API_PREFIX}/workflows", params={"q": "hourly"}).raise_for_status().json()
    return response["workflows"][0]


def _list_page_paths(service: BenchmarkedService) -> dict[str, str]:
    """Return the URL paths by label, including one incident and one digest if they exist."""
    list_paths = "/incidents", "/workflows", "/workflows?sort=workflow", "/workflows?q=orders", "/deadlines", "/digests"
    pages = {path: path for path in ("/", *list_paths, "/silences")}
    pages["/workflow"] = f"/workflow?{urlencode({'source': SOURCE_NAME, 'key': _find_hourly_workflow(service)['key']})}"
    for path in "/incidents", "/digests":
        if link := re.search(f'href="({path}/[^"/]+)"', client.get(service.url + path).text):
            pages[f"{path}/ID"] = link[1]
    return pages | {
        _API_PREFIX + _get_api_path(label): _API_PREFIX + _get_api_path(path) for label, path in pages.items()
    }


def _get_api_path(path: str) -> str:
    return "/overview" if path == "/" else path


def measure_web_pages(context: BenchmarkContext, table: ResultTable, spec: InstallationSpec) -> None:
    """Request every page for longer than the poll interval, since the first request after a poll is slowest."""
    installation, durations = context.get_installation(spec), defaultdict(list)
    installation.advance_to(time.time())
    installation.fail_core_workflow()
    with installation.advance_in_background(), start_service(context, installation) as service:
        pages, until = _list_page_paths(service), time.monotonic() + POLL_SECONDS + 3
        while time.monotonic() < until:
            for label, path in pages.items():
                durations[label].append(client.get(service.url + path).raise_for_status().elapsed.total_seconds())
        workflow_count = client.get(f"{service.url}{_API_PREFIX}/workflows").json()["page"]["total"]
    limit = context.get_goal(S=0.05, L=0.3)
    slowest = max(durations, key=lambda label: max(durations[label]))
    table.add_row(
        f"Slowest of {sum(map(len, durations.values())):,} requests (`{slowest}`)",
        format_seconds,
        max(durations[slowest]),
        limit=limit,
    )
    for label in sorted(durations, key=lambda label: -median(durations[label])):
        table.add_row(f"`{label}`, median", format_seconds, median(durations[label]), limit=limit)
    table.check_equal("workflows listed", workflow_count, spec.workflow_count)


@contextmanager
def _start_prometheus(context: BenchmarkContext, backfill_path: Path, service: BenchmarkedService) -> Iterator[str]:
    """Start Prometheus with the backfill imported, and yield its API URL after three scrapes of `service`."""
    directory, listen = context.temporary_directory / f"prometheus-{context.fleet}", f"{HOST}:{find_free_port()}"
    import_command = find_program("promtool"), "tsdb", "create-blocks-from", "openmetrics", "--max-block-duration=162h"
    subprocess.run([*import_command, "--quiet", backfill_path, directory], check=True)
    job = {"job_name": "healthmon", "static_configs": [{"targets": [service.url.removeprefix("http://")]}]}
    (config := directory / "prometheus.yml").write_text(
        json.dumps({"global": {"scrape_interval": "5s"}, "scrape_configs": [job]})
    )
    options = f"--config.file={config}", f"--storage.tsdb.path={directory}", f"--web.listen-address={listen}"
    with run_process([find_program("prometheus"), *options, "--storage.tsdb.retention.time=90d", "--log.level=error"]):
        wait_until(lambda: is_responding(f"http://{listen}/-/ready"), 120)
        api_url, scrape_count_query = f"http://{listen}/api/v1", {"query": "sum_over_time(up[1m]) >= 3"}
        wait_until(
            lambda: time.sleep(1) or client.get(f"{api_url}/query", params=scrape_count_query).json()["data"]["result"],
            90,
        )
        yield api_url


def _send_dashboard_queries(api_url: str, name: str, workflow: dict[str, str]) -> Iterator[tuple[str, httpx.Response]]:
    """Send every query of dashboard `name` over its default time range, and yield each title and response."""
    dashboard, now = DASHBOARDS[name], time.time()
    range_seconds = parse_duration(dashboard["time"]["from"].removeprefix("now-"))
    period, step = {"start": now - range_seconds, "end": now}, round(range_seconds / _POINTS_PER_PANEL)
    variables = [variable for variable in dashboard["templating"]["list"] if variable["type"] == "query"]
    variable_values = {
        "source": ALL_VALUES
        if any(variable["name"] == "source" and variable["includeAll"] for variable in variables)
        else SOURCE_NAME,
        "project": workflow["project"],
        "workflow": workflow["workflow"],
        "__rate_interval": f"{step + POLL_SECONDS}s",
    }
    for variable in variables:
        path, parameters = build_variable_request(variable, **variable_values)
        yield f"${variable['name']}", client.get(f"{api_url}/{path}", params=parameters | period)
    for _, panel in list_panels(name):
        for target in panel.get("targets", ()):
            path, range_parameters = (
                ("query", {}) if target.get("instant") else ("query_range", {"step": step, **period})
            )
            yield (
                panel["title"],
                client.post(
                    f"{api_url}/{path}",
                    data={"query": interpolate_query(target["expr"], **variable_values), **range_parameters},
                ),
            )


def measure_dashboards(context: BenchmarkContext, table: ResultTable, spec: InstallationSpec) -> None:
    if not (backfill_path := commands.get_backfill_path(context, spec)).exists():
        commands.measure_backfill(context, table, spec)
    installation = context.get_installation(spec)
    with (
        installation.advance_in_background(),
        start_service(context, installation) as service,
        _start_prometheus(context, backfill_path, service) as api_url,
    ):
        workflow = _find_hourly_workflow(service)
        for name in DASHBOARDS:
            responses = [
                (title, response.raise_for_status())
                for title, response in _send_dashboard_queries(api_url, name, workflow)
            ]
            title, slowest = max(responses, key=lambda pair: pair[1].elapsed)
            table.add_row(
                f"Slowest query of `{name}` ({title})",
                format_seconds,
                slowest.elapsed.total_seconds(),
                limit=context.get_goal(L=1),
            )
            results = [response.json()["data"] for _, response in responses]
            non_empty_count = sum(bool(result["result"] if isinstance(result, dict) else result) for result in results)
            table.notes.append(f"`{name}`: {non_empty_count} of {len(responses)} queries found data.")
        count_response = client.get(f"{api_url}/query", params={"query": "count(healthmon_workflow_info)"}).json()
    table.check_equal(
        "workflows in Prometheus", int(count_response["data"]["result"][0]["value"][1]), spec.workflow_count
    )
