"""Faults of the service's processes and of their host's clock."""

import signal
import time

from dev.fault_injection.environment import POLL_SECONDS
from dev.fault_injection.harness import CampaignHarness
from dev.fault_injection.process import ServeProcess
from dev.fault_injection.workload import HOUR

MAX_FAILOVER_SECONDS = 30
_MAX_STEPS_TO_NEXT_MESSAGE = 8


def kill_leader(harness: CampaignHarness) -> None:
    target = _find_leader(harness)
    interrupt_next_step(harness)
    _kill_replica(harness, target)
    harness.advance_time(should_wait_for_poll=len(harness.replicas) > 1)
    target.start()


def kill_leader_while_sending(harness: CampaignHarness) -> None:
    target, server = _find_leader(harness), harness.pager.server
    attempt_count, server.delay = len(server.requests), 1.5
    harness.plant_failure(harness.pager.name)
    for _ in range(_MAX_STEPS_TO_NEXT_MESSAGE):
        if len(server.requests) == attempt_count:
            harness.step_time()
            harness.wait_for_poll()
    _kill_replica(harness, target)
    server.delay = 0
    target.start()


def kill_leader_while_starting(harness: CampaignHarness) -> None:
    target = _find_leader(harness)
    _kill_replica(harness, target)
    harness.advance_time(should_wait_for_poll=len(harness.replicas) > 1)
    target.start()
    harness.wait_until("a response from /healthz", lambda: target.get_http_status("/healthz"))
    time.sleep(harness.random.uniform(0, 0.3))
    _kill_replica(harness, target)
    target.start()


def restart_leader(harness: CampaignHarness) -> None:
    target = _find_leader(harness)
    interrupt_next_step(harness)
    harness.stop_replica(target)
    target.start()


def suspend_leader(harness: CampaignHarness) -> None:
    target = _find_leader(harness)
    harness.plant_outages(harness.source_names)
    interrupt_next_step(harness)
    target.process.send_signal(signal.SIGSTOP)
    if len(harness.replicas) > 1:
        harness.record_crash()
        _wait_for_failover(harness, target)
    harness.advance_time(should_wait_for_poll=False)
    target.process.send_signal(signal.SIGCONT)


def step_clock_forward(harness: CampaignHarness) -> None:
    _run_with_clock_skew(harness, 1)


def step_clock_backward(harness: CampaignHarness) -> None:
    _run_with_clock_skew(harness, -1)


def interrupt_next_step(harness: CampaignHarness) -> None:
    """Advance the time by one step, and return at a random point of the poll that reads it."""
    harness.step_time()
    time.sleep(harness.random.uniform(0, POLL_SECONDS))


def _find_leader(harness: CampaignHarness) -> ServeProcess:
    return next((replica for replica in harness.replicas if replica.is_leader()), harness.replicas[0])


def _kill_replica(harness: CampaignHarness, target: ServeProcess) -> None:
    target.stop(signal.SIGKILL)
    harness.record_crash()
    if len(harness.replicas) > 1:
        _wait_for_failover(harness, target)


def _wait_for_failover(harness: CampaignHarness, target: ServeProcess) -> None:
    lease_series = ["healthmon_on_duty", *(f'healthmon_source_up{{source="{name}"}}' for name in harness.source_names)]

    def has_acquired_leases(replica: ServeProcess) -> bool:
        metrics = replica.scrape_metrics()
        return all(metrics.get(series) == 1 for series in lease_series)

    started_at = time.monotonic()
    harness.wait_until(
        "a failover", lambda: any(has_acquired_leases(replica) for replica in harness.replicas if replica is not target)
    )
    harness.campaign_log.failover_durations.append(seconds := time.monotonic() - started_at)
    if seconds > MAX_FAILOVER_SECONDS:
        harness.campaign_log.violations.append(
            f"slow failover: it took {seconds:.0f} s, expected at most {MAX_FAILOVER_SECONDS} s"
        )


def _run_with_clock_skew(harness: CampaignHarness, direction: int) -> None:
    harness.clock_skew = direction * harness.random.choice([90, 600, HOUR, 50 * HOUR])
    harness.set_clocks()
    harness.advance_time(should_wait_for_poll=True)
    if harness.random.random() < 0.3:
        restart_leader(harness)
        harness.advance_time(should_wait_for_poll=True)
    harness.clock_skew = 0.0
