"""Tests of restarts with a changed config and the same store."""

import pytest

from healthmon.config.settings import Settings
from healthmon.model.runs import RunState
from healthmon.model.workflows import Workflow
from healthmon.reports.indicators import build_report
from healthmon.service.replica import Replica
from healthmon.utils.units import HOUR
from tests.service.harness import build_fake_channel_config

PAGE, RECOVERY = ("page", ["pay"]), ("recovery", ["pay"])


def restart_with_config(harness, **overrides):
    """Restart `bench` with top-level keys replaced by `overrides`. Only the channels in the new config are opened."""
    harness.stop_replicas()
    harness.settings = Settings.model_validate(harness.settings.model_dump(exclude_unset=True) | overrides)
    channels = {name: getattr(harness, name) for name in harness.settings.channels}
    replica = Replica(harness.settings, lambda: harness.now, lambda source: harness.sources[source.name], channels)
    harness.replicas.append(replica)
    harness.run_jobs()
    return replica


def add_run_and_poll(harness, workflow, state):
    harness.add_run(workflow, state)
    harness.run_jobs()


@pytest.fixture
def paged_harness(harness):
    """A service that has sent a page for `pay` to the channel `pager` of the team `data`."""
    harness.start_replica()
    add_run_and_poll(harness, "pay", RunState.FAILED)
    assert harness.pager.notifications == [PAGE]
    return harness


def test_a_new_core_rule_pages_for_an_existing_failure(harness):
    harness.start_replica()
    add_run_and_poll(harness, "logs", RunState.FAILED)
    assert harness.pager.notifications == []
    restart_with_config(harness, core=[{"tag": "core"}, {"workflow": "logs"}])
    assert harness.pager.notifications == [("page", ["logs"])]


def test_a_changed_window_applies_to_stored_runs(harness):
    def count_failed_runs(replica):
        return build_report(replica.context.fleet, harness.now)["totals"]["runs"]["failed"]

    # More workflows than the first polls after a restart evaluate anyway.
    names = [f"job_{index}" for index in range(1000)]
    harness.sources["a"].catalog = tuple(Workflow(name, name) for name in names)
    for name in names:
        harness.add_run(name)
    replica = harness.start_replica()
    harness.run_jobs(2 * HOUR)
    assert count_failed_runs(replica) == len(names)
    assert count_failed_runs(restart_with_config(harness, window="1h")) == 0
    assert count_failed_runs(restart_with_config(harness, window="7d")) == len(names)


def test_an_unrelated_change_repeats_no_page_and_keeps_the_recovery(paged_harness):
    restart_with_config(paged_harness, window="3d", alerts={"missed_after": "10m"})
    add_run_and_poll(paged_harness, "pay", RunState.SUCCEEDED)
    assert paged_harness.pager.notifications == [PAGE, RECOVERY]


def test_the_queue_of_a_removed_channel_goes_to_the_catch_all_team(harness):
    harness.start_replica()
    harness.pager.is_down = True
    add_run_and_poll(harness, "pay", RunState.FAILED)
    assert harness.pager.notifications == harness.mail.notifications == []
    channels = {"mail": build_fake_channel_config("mail")}
    restart_with_config(harness, channels=channels, teams=[{"name": "data", "page": "mail"}])
    assert harness.mail.notifications == [PAGE]


def test_a_page_is_resolved_after_its_team_is_renamed(paged_harness):
    restart_with_config(paged_harness, teams=[{"name": "platform", "page": "pager", "digest": "mail"}])
    add_run_and_poll(paged_harness, "pay", RunState.SUCCEEDED)
    # Alertmanager and PagerDuty identify an alert by its team and incident.
    last_types = {(message.team, message.incidents[0].id): message.type for message in paged_harness.pager.messages}
    assert set(last_types.values()) == {"recovery"}


def test_a_page_is_resolved_on_its_channel_after_the_team_changes_channels(paged_harness):
    restart_with_config(paged_harness, teams=[{"name": "data", "page": "mail", "digest": "mail"}])
    add_run_and_poll(paged_harness, "pay", RunState.SUCCEEDED)
    assert paged_harness.pager.notifications == [PAGE, RECOVERY]
