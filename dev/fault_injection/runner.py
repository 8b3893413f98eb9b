"""The runner of one campaign configuration, from its first start to its verification."""

import tempfile
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

import httpx
import sqlalchemy as sa

from dev.fault_injection import checker, workload
from dev.fault_injection.checker.alerts import MAX_PAGE_DELAY
from dev.fault_injection.checker.records import Paging
from dev.fault_injection.environment import CampaignConfig
from dev.fault_injection.expectations import compute_digest_times, list_warehouse_incidents
from dev.fault_injection.faults import FaultInjector, sample_faults
from dev.fault_injection.harness import CampaignHarness, CampaignTimeoutError
from dev.fault_injection.receivers import CHANNEL_NAMES
from dev.fault_injection.verification import ApiVerifier, fetch_all_items

# A few hours before New York's DST transitions. No run starts or ends within seconds of these times.
SPRING_START_TIME = int(datetime.fromisoformat("2026-03-08T00:00:30-05:00").timestamp())
AUTUMN_START_TIME = int(datetime.fromisoformat("2026-11-01T00:00:30-04:00").timestamp())


@dataclass
class CampaignResult:
    campaign_config: CampaignConfig
    fault_counts: Counter[str]
    event_counts: Counter[str]
    simulated_hours: float
    failover_durations: list[float]
    violations: list[str]
    log: str


def run_campaign(config: CampaignConfig, faults: Sequence[FaultInjector] | None = None) -> CampaignResult:
    deadline = time.monotonic() + config.max_seconds
    with tempfile.TemporaryDirectory(prefix="healthmon-campaign-") as directory, ExitStack() as stack:
        harness = CampaignHarness(config, Path(directory), stack)
        campaign_log, name, durations = harness.campaign_log, "the first start", []
        try:
            harness.wait_for_steady_state()
            for fault in faults or sample_faults(config):
                if durations and time.monotonic() > deadline:
                    break
                name, since, started_at = fault.__name__, harness.now, time.monotonic()
                harness.plant_failure(harness.random.choice(CHANNEL_NAMES))
                fault(harness)
                harness.wait_for_steady_state()
                campaign_log.fault_intervals.append((name, since, harness.now))
                harness.step_time()
                harness.wait_for_messages()
                durations.append(time.monotonic() - started_at)
            name = "the verification"
            _verify_campaign(harness)
        except (CampaignTimeoutError, OSError, sa.exc.DBAPIError, httpx.HTTPError) as error:
            campaign_log.violations.append(f"aborted campaign: {name}: {error}")
        return CampaignResult(
            config,
            Counter(name for name, _, _ in campaign_log.fault_intervals),
            _count_events(harness),
            (harness.now - config.start_time) / 3600,
            campaign_log.failover_durations,
            campaign_log.violations,
            _format_log(harness, durations),
        )


def _verify_campaign(harness: CampaignHarness) -> None:
    evidence, violations = harness.evidence, harness.campaign_log.violations
    _wait_for_recoveries(harness)
    harness.collect_outputs(should_include_history=True)
    # Stop the schedulers at second 30 of a minute, when no fire time or digest is imminent.
    harness.step_time(60 + (30 - harness.now) % 60)
    harness.is_scheduler_running = False
    harness.wait_for_poll()
    harness.sleep_with_scheduler(2.0)  # a replica that does not poll loads the new state one second later
    harness.wait_for_poll()
    evidence.end_time = harness.scheduler.simulation.now
    verifier = ApiVerifier(harness)
    for replica in harness.replicas:
        harness.stop_replica(replica)
        evidence.record_output("log", "".join(replica.log).encode())
        if any(line.startswith("Traceback") for line in replica.log):
            violations.append("traceback: the log has one")
    evidence.incidents = [incident for incident in evidence.incidents if incident.start_time <= evidence.end_time]
    evidence.incidents += list_warehouse_incidents(harness)
    evidence.digest_times = compute_digest_times(harness)
    violations += [*checker.find_violations(evidence), *verifier.find_violations()]


def _wait_for_recoveries(harness: CampaignHarness) -> None:
    """Advance the time until the recovery of each incident that a fault planted is due."""

    def has_open_outage() -> bool:
        return any(not row["workflow"] for row in fetch_all_items(harness.replicas[0], "incidents", state="open"))

    harness.advance_until(lambda: not has_open_outage(), 2 * workload.HOUR)
    incidents = [incident for incident in harness.evidence.incidents if not incident.subject.endswith("_hourly")]
    due_time = max(incident.resolve_time for incident in incidents) + MAX_PAGE_DELAY
    harness.advance_until(lambda: harness.now > due_time, 2 * workload.HOUR)
    harness.wait_for_steady_state()


def _count_events(harness: CampaignHarness) -> Counter[str]:
    evidence = harness.evidence
    workflow_incidents = [incident for incident in evidence.incidents if not incident.is_outage]
    message_ids = [(delivery.channel, delivery.message_id) for delivery in evidence.deliveries if delivery.message_id]
    return Counter(
        core_incidents=sum(incident.paging is not Paging.FORBIDDEN for incident in workflow_incidents),
        other_incidents=sum(incident.paging is Paging.FORBIDDEN for incident in workflow_incidents),
        messages=len(message_ids),
        pagerduty_events=len(evidence.deliveries) - len(message_ids),
        repeats_after_a_crash=len(message_ids) - len(set(message_ids)),
        digests=sum(map(len, evidence.digest_times.values())),
        secrets=len(evidence.secrets),
    )


def _format_log(harness: CampaignHarness, durations: list[float]) -> str:
    """Return the replicas' logs, then the faults, planted incidents and deliveries in order of simulated time."""
    evidence = harness.evidence
    events = [
        (since, f"fault {name} until {until:.0f}, {seconds:.1f} s of real time")
        for (name, since, until), seconds in zip(harness.campaign_log.fault_intervals, durations, strict=False)
    ]
    events += [(item.start_time, f"planted {item} until {item.resolve_time:.0f}") for item in evidence.incidents]
    events += [
        (item.time, f"{item.channel} received {item.title!r} {item.alert_key or ''} {item.text[:2000]!r}")
        for item in evidence.deliveries
    ]
    replica_logs = "".join(line for replica in harness.replicas for line in replica.log)
    return replica_logs + "".join(f"{timestamp:.0f} {text}\n" for timestamp, text in sorted(events))
