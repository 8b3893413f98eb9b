"""Changes of the config across a restart, each while an incident that has paged is open."""

from collections.abc import Callable

from dev.fault_injection.faults.sources import advance_without_source
from dev.fault_injection.harness import CampaignHarness
from dev.fault_injection.receivers import CHANNEL_NAMES
from dev.fault_injection.teams import RENAMED_GROUP, REROUTED_GROUP


def rename_team(harness: CampaignHarness) -> None:
    _change_routing(harness, RENAMED_GROUP, harness.routing.rename_team)


def remove_team(harness: CampaignHarness) -> None:
    _change_routing(harness, harness.routing.temporary_group, harness.routing.remove_team)


def replace_team_channels(harness: CampaignHarness) -> None:
    _change_routing(harness, REROUTED_GROUP, harness.routing.replace_channels)


def change_core_rules(harness: CampaignHarness) -> None:
    """Make one failed workflow stop being core after its page, and make another one core after its failure."""
    routing = harness.routing
    harness.wait_for_pages(harness.plant_failure(harness.random.choice(CHANNEL_NAMES), routing.temporary_tier))
    routing.change_core_rules()
    promoted_incident = harness.plant_failure(harness.random.choice(CHANNEL_NAMES), routing.temporary_tier)
    harness.step_time()
    harness.wait_for_messages()
    promoted_incident.start_time = harness.now
    harness.restart_with_new_config()


def rotate_source_password(harness: CampaignHarness) -> None:
    """Change a password on the server first, so that the service's logins fail until it restarts."""
    name, login = harness.random.choice(list(harness.logins.items()))
    harness.plant_outages([name])
    login.change_password()
    login.terminate_sessions()
    advance_without_source(harness, name)
    harness.restart_with_new_config()


def change_source_url(harness: CampaignHarness) -> None:
    """Reach the databases of an open incident and of one more source by another host name and user."""
    incident = harness.plant_failure(harness.random.choice(CHANNEL_NAMES))
    harness.wait_for_pages(incident)
    for name in {incident.source, harness.random.choice(list(harness.logins))}.intersection(harness.logins):
        harness.logins[name].replace_user()
    harness.restart_with_new_config()


def _change_routing(harness: CampaignHarness, group: str, apply_change: Callable[[], None]) -> None:
    harness.wait_for_pages(harness.plant_failure(group))
    apply_change()
    harness.evidence.routing_change_times.append(harness.now)
    harness.restart_with_new_config()
