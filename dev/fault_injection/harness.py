"""The harness of one campaign configuration, which runs the service, advances the time and plants incidents."""

import time
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path

from dev.fault_injection.checker.alerts import MAX_PAGE_DELAY, TIME_STEP_SECONDS
from dev.fault_injection.checker.records import Paging, PlantedIncident, Symptom
from dev.fault_injection.environment import POLL_SECONDS, CampaignConfig, CampaignEnvironment
from dev.fault_injection.outputs import crawl_web_server
from dev.fault_injection.process import ServeProcess
from dev.fault_injection.teams import CORE_TIER

FAILURE_SECONDS = 40 * 60  # longer than any fault of the service, so that a page is expected
_WAIT_TIMEOUT = 120.0
_SEND_INTERVAL_SECONDS = 4  # longer than any channel's pause between messages
_MAX_SEND_INTERVALS = 8  # per time step
_COUNTER_PREFIXES = ("healthmon_workflow_runs_total", "healthmon_workflow_misfires_total", "healthmon_poll")


@dataclass
class CampaignLog:
    """The faults injected during a campaign, and what the harness observed while it injected them."""

    fault_intervals: list[tuple[str, float, float]] = field(default_factory=list)  # (name, start time, end time)
    failover_durations: list[float] = field(default_factory=list)  # in real seconds
    violations: list[str] = field(default_factory=list)


class CampaignTimeoutError(Exception):
    """The service did not reach an expected state in time."""


class CampaignHarness(CampaignEnvironment):
    def __init__(self, campaign_config: CampaignConfig, directory: Path, stack: ExitStack) -> None:
        super().__init__(campaign_config, directory, stack)
        self.campaign_log = CampaignLog()
        self.is_scheduler_running = True
        self.unreadable_sources: set[str] = set()  # whose polls `wait_for_poll` does not await
        self.name_numbers = count(1)
        self._open_outages: list[PlantedIncident] = []
        self._metric_series: set[str] = set()
        self.replicas = [
            stack.enter_context(
                ServeProcess(directory, self.build_service_config(), self.host_clock, self.process_variables)
            )
            for _ in range(campaign_config.replica_count)
        ]
        self.counters: list[dict[str, float]] = [{} for _ in self.replicas]

    # Time

    def step_time(self, seconds: float = TIME_STEP_SECONDS) -> None:
        self.clock_offset += seconds
        if self.is_scheduler_running:
            self.advance_schedulers()  # before the clocks, so that no run appears to be missing
        self.set_clocks()

    def advance_time(self, *, should_wait_for_poll: bool) -> None:
        """Advance the time by one to three steps. If `should_wait_for_poll`, wait for a poll after each step."""
        for _ in range(self.random.randint(1, 3)):
            self.step_time()
            self.wait_for_messages() if should_wait_for_poll else self.sleep_with_scheduler(POLL_SECONDS)

    def advance_until(self, predicate: Callable[[], object], max_seconds: float = MAX_PAGE_DELAY + 480) -> None:
        """Advance the time in steps until `predicate` is true or `max_seconds` have passed. The checker finds which."""
        deadline = self.now + max_seconds
        while not predicate() and self.now < deadline:
            self.step_time()
            self.wait_for_messages()

    def sleep_with_scheduler(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        self.wait_until("the end of a sleep", lambda: time.monotonic() > deadline)

    def wait_until(self, description: str, predicate: Callable[[], object]) -> None:
        deadline = time.monotonic() + _WAIT_TIMEOUT
        while not predicate():
            if time.monotonic() > deadline:
                raise CampaignTimeoutError(f"timed out after {_WAIT_TIMEOUT:.0f} s waiting for {description}")
            self._keep_schedulers_alive()
            time.sleep(0.12)

    def wait_for_poll(self) -> dict[str, float]:
        """Wait until each readable source has been read up to the current time, and return the last metrics."""
        timestamp, metrics = self.now, {}

        def has_polled() -> bool:
            metrics.update(self.scrape_metrics())
            return all(
                metrics.get(f'healthmon_source_read_until_timestamp_seconds{{source="{name}"}}', 0) >= timestamp
                for name in self.source_names
                if name not in self.unreadable_sources
            )

        self.wait_until("a poll", has_polled)
        return metrics

    def wait_for_messages(self, max_depth: int = 1) -> bool:
        """Wait for a poll, and until no working channel has over `max_depth` messages or makes progress.

        Return whether the outbox is empty. A channel's pause between two messages is skipped by advancing the clock.
        """
        depths = self._get_outbox_depths(self.wait_for_poll())
        for _ in range(_MAX_SEND_INTERVALS):
            if not any(depth > max_depth and self.receivers[name].is_working for name, depth in depths.items()):
                break
            delivery_count = len(self.evidence.deliveries)
            self.step_time(_SEND_INTERVAL_SECONDS)
            depths = self._get_outbox_depths(self.wait_for_poll())
            if len(self.evidence.deliveries) == delivery_count:
                break
        return not depths

    def wait_for_steady_state(self) -> None:
        """Wait until the sources are polled, the outbox is empty, all replicas are ready and a heartbeat is sent."""
        self.set_clocks()
        heartbeat_count, deadline = len(self.evidence.heartbeat_times), self.now + MAX_PAGE_DELAY
        self.wait_until("a leader", self._has_leader)
        while not self.wait_for_messages(max_depth=0):
            if self.now > deadline:
                depths = self._get_outbox_depths(self.scrape_metrics())
                self.campaign_log.violations.append(f"blocked outbox: its depths are {depths} at {self.now:.0f}")
                break
            self.step_time()  # past a channel's back-off
        self.wait_until("readiness", lambda: all(replica.is_ready() for replica in self.replicas))
        self.wait_until("a heartbeat", lambda: len(self.evidence.heartbeat_times) > heartbeat_count)
        while self._open_outages:
            self._open_outages.pop().resolve_time = self.now

    # Planted incidents

    def plant_failure(self, group: str, tier: str = CORE_TIER, duration: float = FAILURE_SECONDS) -> PlantedIncident:
        """Add a workflow of `group` to a random source. It fails now, and succeeds after `duration` seconds."""
        source = self.random.choice(list(self.sources.values()))
        name = f"{tier}_{group}_{source.name}_{next(self.name_numbers)}"
        workflows, start_time = source.add_workflows([name]), int(self.now)
        source.plan_runs(workflows, start_time, is_failed=True)
        source.plan_runs(workflows, start_time + duration, is_failed=False)
        incident = PlantedIncident(source.name, name, Symptom.FAILED, start_time, start_time + duration)
        self.evidence.incidents.append(incident)
        return incident

    def plant_outages(
        self, sources: Iterable[str], symptom: Symptom = Symptom.SOURCE_DOWN, paging: Paging = Paging.OPTIONAL
    ) -> list[PlantedIncident]:
        """Record that `sources` have an outage from now until the next steady state."""
        outages = [PlantedIncident(name, name, symptom, self.now, paging=paging) for name in sources]
        self._open_outages += outages
        self.evidence.incidents += outages
        return outages

    def has_message(self, incident: PlantedIncident, channel: str | None = None, since: float = 0.0) -> bool:
        """Return whether `channel`, or else any receiver, has a message that names the subject of `incident`."""
        return any(
            incident.subject in f"{delivery.title} {delivery.text}" and channel in (delivery.channel, None)
            for delivery in self.evidence.deliveries
            if delivery.time >= max(since, incident.start_time) and not delivery.csv
        )

    def wait_for_pages(self, *incidents: PlantedIncident) -> None:
        self.advance_until(lambda: all(map(self.has_message, incidents)))

    # The service

    def restart_with_new_config(self) -> None:
        for replica in self.replicas:
            self.stop_replica(replica)
        for replica in self.replicas:
            replica.write_config(self.build_service_config())
            replica.start()

    def stop_replica(self, replica: ServeProcess) -> None:
        if status := replica.stop():
            self.campaign_log.violations.append(f"exit status: {status} after SIGTERM, expected 0")

    def scrape_metrics(self) -> dict[str, float]:
        """Return each series' maximum over the replicas, and record a violation for each counter that decreased."""
        merged: dict[str, float] = {}
        for replica, counters in zip(self.replicas, self.counters, strict=True):
            for series, value in replica.scrape_metrics().items():
                merged[series] = max(value, merged.get(series, value))
                if series.startswith(_COUNTER_PREFIXES):
                    if value < counters.get(series, 0):
                        self.campaign_log.violations.append(
                            f"decreased counter: {series} went from {counters[series]} to {value}"
                        )
                    counters[series] = value
        if new_series := merged.keys() - self._metric_series:
            self._metric_series |= new_series
            self.evidence.record_output("metrics", "\n".join(new_series).encode())
        return merged

    def collect_outputs(self, *, should_include_history: bool = False) -> None:
        """Record the store's bytes and the web server's responses as they are now."""
        self.evidence.record_output("store", self.dump_store())
        for name, content in crawl_web_server(self.replicas[0], should_include_history=should_include_history):
            self.evidence.record_output(name, content)
            self._keep_schedulers_alive()

    def record_crash(self) -> None:
        self.evidence.crash_delivery_counts.append(Counter(delivery.channel for delivery in self.evidence.deliveries))

    def expect_unhealthy_service(self) -> None:
        """Wait for /healthz to return 503. If no replica is ready, also check that the heartbeat has stopped."""
        self.wait_until(
            "/healthz to fail", lambda: any(replica.get_http_status("/healthz") == 503 for replica in self.replicas)
        )
        if not any(replica.is_ready() for replica in self.replicas):
            self.sleep_with_scheduler(0.5)
            heartbeat_count = len(self.evidence.heartbeat_times)
            self.sleep_with_scheduler(2 * POLL_SECONDS)
            if len(self.evidence.heartbeat_times) > heartbeat_count:
                self.campaign_log.violations.append("heartbeat continued: while the service was unhealthy")

    def _has_leader(self) -> bool:
        """Return whether a replica is the leader. Raise ChildProcessError if one has exited."""
        for replica in self.replicas:
            if (status := replica.process.poll()) is not None:
                raise ChildProcessError(f"a replica exited with status {status}: {''.join(replica.log[-1:]).strip()}")
        return any(replica.is_leader() for replica in self.replicas)

    def _keep_schedulers_alive(self) -> None:
        if self.is_scheduler_running and self.now > self.scheduler.simulation.now + 3:
            self.advance_schedulers()

    def _get_outbox_depths(self, metrics: dict[str, float]) -> dict[str, float]:
        """Return the number of unsent messages of each channel that has any."""
        depths = {name: metrics.get(f'healthmon_outbox_depth{{channel="{name}"}}', 0) for name in self.receivers}
        return {name: depth for name, depth in depths.items() if depth}
