"""The incidents of the simulated DolphinScheduler and the times of the digests, in the checker's terms."""

import math
from datetime import datetime, time, timedelta
from zoneinfo import ZoneInfo

from dev.fault_injection import workload
from dev.fault_injection.checker.alerts import MAX_PAGE_DELAY
from dev.fault_injection.checker.records import Paging, PlantedIncident, Symptom
from dev.fault_injection.environment import WAREHOUSE
from dev.fault_injection.harness import CampaignHarness
from dev.simulator.oracle import compute_expected_incidents


def list_warehouse_incidents(harness: CampaignHarness) -> list[PlantedIncident]:
    evidence, timeline = harness.evidence, harness.scheduler.simulation.timeline
    scheduler_outages = [incident for incident in evidence.incidents if incident.symptom is Symptom.SCHEDULER_DOWN]
    incidents = []
    for cause in compute_expected_incidents(timeline, harness.campaign_config.start_time, evidence.end_time).causes:
        assert cause.workflow and cause.detectable_time
        symptom, paging = Symptom(cause.kind.value), Paging.REQUIRED if cause.is_core else Paging.FORBIDDEN
        if cause.is_core and symptom is Symptom.MISSED:
            # A miss during a scheduler outage is part of that incident, which has its own page.
            is_during_outage = any(
                outage.start_time <= cause.detectable_time <= outage.resolve_time + MAX_PAGE_DELAY
                for outage in scheduler_outages
            )
            paging = Paging.OPTIONAL if is_during_outage else paging
        incidents.append(
            PlantedIncident(
                WAREHOUSE,
                cause.workflow,
                symptom,
                cause.detectable_time,
                cause.resolve_time or math.inf,
                paging,
                affected_workflows=frozenset(cause.affected_workflows),
            )
        )
    return incidents


def compute_digest_times(harness: CampaignHarness) -> dict[str, list[float]]:
    """Return the times of each permanent team's digests."""
    start_time, end_time = harness.campaign_config.start_time, harness.evidence.end_time
    digest_times = {}
    for team, zone in harness.routing.permanent_team_zones.items():
        start = datetime.fromtimestamp(start_time, ZoneInfo(zone))
        first = datetime.combine(start, time.fromisoformat(workload.DIGEST_AT), start.tzinfo)
        daily_times = [(first + timedelta(days)).timestamp() for days in range(harness.campaign_config.fault_count + 2)]
        digest_times[team] = [timestamp for timestamp in daily_times if start_time < timestamp <= end_time]
    return digest_times
