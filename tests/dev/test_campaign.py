"""One short configuration of the fault campaign. `make campaign` runs all of it."""

import pytest

from dev.fault_injection.environment import CampaignConfig
from dev.fault_injection.faults import config_changes, host, leaks, store
from dev.fault_injection.runner import AUTUMN_START_TIME, run_campaign


@pytest.mark.usefixtures("postgres")  # skips the test if PostgreSQL is not installed
def test_a_short_fault_campaign_on_two_replicas_violates_no_guarantee():
    selected_faults = [
        host.kill_leader_while_sending,
        config_changes.rename_team,
        leaks.raise_driver_error,
        store.stop_store,
    ]
    config = CampaignConfig(
        "short", AUTUMN_START_TIME, ("sql",), has_postgres_store=True, replica_count=2, fault_count=len(selected_faults)
    )
    result = run_campaign(config, selected_faults)
    assert result.violations == []
    assert result.failover_durations
    assert result.event_counts["core_incidents"]
