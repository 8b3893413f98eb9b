"""Benchmarks of `healthmon serve` as a real process on the real clock, while the scheduler's tables change."""

import re
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import httpx

from dev.benchmarks import reference_exporters
from dev.benchmarks.context import POLL_SECONDS, BenchmarkContext
from dev.benchmarks.installations.base import BenchmarkInstallation, InstallationSpec
from dev.benchmarks.installations.dolphinscheduler import DolphinSchedulerBenchmarkInstallation
from dev.benchmarks.results import ResultTable, format_count, format_megabytes, format_seconds
from dev.benchmarks.scraping import TOKEN, client, scrape_metrics
from dev.benchmarks.servers import READER_USER
from dev.testing.receivers import WebhookRequest, WebhookResponse, start_webhook_receiver
from dev.testing.servers import HOST, find_free_port, run_process, wait_until

HEALTHMON_EXECUTABLE = Path(sys.executable).with_name("healthmon")
SHARED_STORE_NAME = "served"  # the store that the parts of one run share
_READY_TIMEOUT_SECONDS = 900


class BenchmarkedService(NamedTuple):
    url: str
    pid: int
    start_time: float
    startup_seconds: float

    @property
    def peak_memory(self) -> int:
        return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{self.pid}/status").read_text())[0])


class PageRecorder:
    def __init__(self) -> None:
        self._pages: list[tuple[float, str]] = []

    def handle_request(self, request: WebhookRequest) -> WebhookResponse:
        if request.json["type"] == "page":
            self._pages += [(time.monotonic(), incident["workflow"]) for incident in request.json["incidents"]]
        return WebhookResponse()

    def wait_for_first_page(self, workflow: str) -> float:
        """Wait for the first page about `workflow`, and return its monotonic arrival time."""
        return wait_until(lambda: [timestamp for timestamp, name in self._pages if name == workflow], 4 * POLL_SECONDS)[
            0
        ]


def is_responding(url: str) -> bool:
    with suppress(httpx.TransportError):
        return client.get(url).is_success
    return False


@contextmanager
def start_service(
    context: BenchmarkContext, installation: BenchmarkInstallation, **settings: Any
) -> Iterator[BenchmarkedService]:
    """Start `healthmon serve`, and yield it once /readyz succeeds."""
    listen, log_path = f"{HOST}:{find_free_port()}", context.temporary_directory / "serve.log"
    config = context.write_config(installation, SHARED_STORE_NAME, listen=listen, token=TOKEN, **settings)
    start_time = time.monotonic()
    with (
        log_path.open("w") as output,
        run_process([HEALTHMON_EXECUTABLE, "serve", "--config", config], stderr=output) as process,
    ):
        while not is_responding(f"http://{listen}/readyz"):
            if process.poll() is not None or time.monotonic() > start_time + _READY_TIMEOUT_SECONDS:
                raise RuntimeError(
                    f"healthmon serve exited or was not ready within {_READY_TIMEOUT_SECONDS} s "
                    f"(exit status {process.returncode}):\n{log_path.read_text()[-2000:]}"
                )
            time.sleep(0.1)
        yield BenchmarkedService(f"http://{listen}", process.pid, start_time, time.monotonic() - start_time)


def measure_service(context: BenchmarkContext, table: ResultTable, spec: InstallationSpec) -> None:
    installation, recorder = context.get_installation(spec), PageRecorder()
    installation.advance_to(time.time())
    failed_workflow, canary = installation.fail_core_workflow(), installation.start_canary()
    with start_webhook_receiver(recorder.handle_request) as webhook, installation.advance_in_background():
        # The canaries have their own team, so that their pages are not batched with those of other workflows.
        teams = [
            {"name": "canary", "match": {"workflow": [failed_workflow, canary]}, "page": ["hook"]},
            {"name": "all", "page": ["hook"]},
        ]
        routes = {"channels": {"hook": {"type": "webhook", "url": webhook.url}}, "teams": teams}
        reference_seconds, reference_series_count = (
            _measure_reference_scrape(context, installation)
            if isinstance(installation, DolphinSchedulerBenchmarkInstallation)
            else (None, None)
        )
        installation.host.collect_statement_cost(READER_USER)
        with start_service(context, installation, **routes) as service:
            table.add_row(
                "First start to a page",
                format_seconds,
                recorder.wait_for_first_page(failed_workflow) - service.start_time,
                limit=context.get_goal(L=20),
            )
            table.add_row(
                "First start to /readyz", format_seconds, service.startup_seconds, limit=context.get_goal(L=90)
            )
            table.add_row(
                "Longest statement until then",
                format_seconds,
                installation.host.collect_statement_cost(READER_USER).max_statement_seconds,
                limit=1,
            )
            _measure_scrapes(context, table, service, reference_seconds, reference_series_count)
            table.add_row(
                "Last retry fails to page received",
                format_seconds,
                _measure_page_delay(installation, canary, recorder),
                limit=POLL_SECONDS + 2,
            )
            table.add_row("Peak memory", format_megabytes, service.peak_memory, limit=context.get_goal(S=200e6, L=1e9))
        with start_service(context, installation, **routes) as service:
            table.add_row("Restart to /readyz", format_seconds, service.startup_seconds, limit=context.get_goal(L=10))
            _check_metrics(table, installation, service)


def _measure_reference_scrape(
    context: BenchmarkContext, installation: DolphinSchedulerBenchmarkInstallation
) -> tuple[float, int]:
    with reference_exporters.start_sql_exporter(context, installation) as (address, _):
        responses = [scrape_metrics(address) for _ in range(5)]
    return median(response.seconds for response in responses), responses[-1].series_count


def _measure_scrapes(
    context: BenchmarkContext,
    table: ResultTable,
    service: BenchmarkedService,
    reference_seconds: float | None,
    reference_series_count: int | None,
) -> None:
    """Scrape ten times per second for longer than the poll interval, so that some scrapes overlap a poll."""
    durations, until = [], time.monotonic() + POLL_SECONDS + 3
    while time.monotonic() < until:
        durations.append((response := scrape_metrics(f"{service.url}/metrics")).seconds)
        time.sleep(0.1)
    table.add_row(
        "Scrape with gzip, median",
        format_seconds,
        median(durations),
        reference_seconds,
        max_ratio=context.get_goal(L=0.1),
    )
    table.add_row(
        "Scrape with gzip, slowest around a poll",
        format_seconds,
        max(durations),
        reference_seconds,
        max_ratio=context.get_goal(L=0.1),
    )
    table.add_row("Series", format_count, response.series_count, reference_series_count)


def _measure_page_delay(installation: BenchmarkInstallation, canary: str, recorder: PageRecorder) -> float:
    """Return the worst-case delay from failure to page: `canary` fails just after a poll has started."""
    installation.host.collect_statement_cost(READER_USER)
    wait_until(lambda: time.sleep(1) or not installation.host.collect_statement_cost(READER_USER).statements)
    wait_until(lambda: installation.host.collect_statement_cost(READER_USER).statements > 1)
    installation.fail_last_retry(canary)
    failure_time = time.monotonic()
    if (page_time := recorder.wait_for_first_page(canary)) < failure_time:
        raise RuntimeError(f"canary {canary!r} paged {failure_time - page_time:.1f} s before its failure was injected")
    return page_time - failure_time


def _check_metrics(table: ResultTable, installation: BenchmarkInstallation, service: BenchmarkedService) -> None:
    text = scrape_metrics(f"{service.url}/metrics").text
    table.check_equal(
        "workflows in /metrics", text.count("\nhealthmon_workflow_info{"), installation.spec.workflow_count
    )
