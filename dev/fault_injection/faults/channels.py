"""Faults of the receivers, and a storm that exceeds their size limits."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from dev.fault_injection.checker.alerts import MAX_PAGE_DELAY, TIME_STEP_SECONDS
from dev.fault_injection.checker.records import STORM_SEPARATOR, ChannelOutage, PlantedIncident, Symptom
from dev.fault_injection.harness import FAILURE_SECONDS, CampaignHarness
from dev.fault_injection.installations import SqlInstallation
from dev.fault_injection.receivers import CHANNEL_NAMES, Rejection
from dev.fault_injection.teams import CORE_TIER, RENAMED_GROUP, STORM_GROUP

STORM_WORKFLOW_COUNT = 300
_LONG_OUTAGE_SECONDS = MAX_PAGE_DELAY + 2 * TIME_STEP_SECONDS


def hang_pager(harness: CampaignHarness) -> None:
    with _record_channel_outage(harness, [harness.pager.name]):
        harness.pager.server.hang = True
        harness.advance_time(should_wait_for_poll=True)
        harness.pager.server.hang = False


def delay_pager(harness: CampaignHarness) -> None:
    harness.pager.server.delay = 1.0
    harness.advance_time(should_wait_for_poll=True)
    harness.pager.server.delay = 0


def reject_deliveries(harness: CampaignHarness) -> None:
    """Make the webhook, the mail server and one other receiver return a transient or a permanent error."""
    names = {harness.pager.name, "mail", harness.random.choice(CHANNEL_NAMES)}
    harness.pager.status_override = harness.random.choice([403, 429, 500, 503])
    with _reject_messages(harness, names, harness.random.choice([Rejection.TRANSIENT, Rejection.CREDENTIAL])):
        for _ in range(3):
            harness.advance_time(should_wait_for_poll=True)
    harness.pager.status_override = None


def reject_one_message(harness: CampaignHarness) -> None:
    """Make a team's only channel reject the content of one page. That channel must still get the next page."""
    receiver = harness.receivers[harness.random.choice(CHANNEL_NAMES)]
    with _record_channel_outage(harness, [receiver.name]):
        rejected_incident = harness.plant_failure(receiver.name, duration=2 * FAILURE_SECONDS)
        receiver.rejected_text, receiver.content_rejection_count = rejected_incident.subject, 0
        harness.advance_until(lambda: receiver.content_rejection_count)
        next_incident = harness.plant_failure(receiver.name)
        next_incident.required_channels = (receiver.name,)
        harness.advance_until(
            lambda: harness.has_message(next_incident, receiver.name) and harness.has_message(rejected_incident)
        )
        receiver.rejected_text = None


def revoke_one_channel(harness: CampaignHarness) -> None:
    """Revoke the credential of one of a team's two channels, between a page and its recovery."""
    paged_incident = harness.plant_failure(RENAMED_GROUP, duration=MAX_PAGE_DELAY)
    harness.wait_for_pages(paged_incident)
    with _reject_messages(harness, [harness.random.choice(harness.routing.teams[RENAMED_GROUP].channels)]):
        harness.wait_for_pages(harness.plant_failure(RENAMED_GROUP))
        harness.advance_until(lambda: harness.now > paged_incident.resolve_time + TIME_STEP_SECONDS)


def revoke_only_channel(harness: CampaignHarness) -> None:
    """Revoke the credential of a team's only channel. The incident resolves before or after that is repaired."""
    name = harness.random.choice(CHANNEL_NAMES)
    with _reject_messages(harness, [name]):
        incident = harness.plant_failure(name, duration=_LONG_OUTAGE_SECONDS)
        harness.wait_for_pages(incident)
        if harness.random.random() < 0.5:
            harness.advance_until(lambda: harness.now > incident.resolve_time + TIME_STEP_SECONDS, FAILURE_SECONDS)


def revoke_all_channels(harness: CampaignHarness) -> None:
    """Revoke every credential, then repair one channel before the others. One of two incidents is still open then."""
    groups = harness.random.sample(CHANNEL_NAMES, 2)
    first_repaired_name = harness.random.choice(CHANNEL_NAMES)
    other_names = [name for name in CHANNEL_NAMES if name != first_repaired_name]
    with _reject_messages(harness, other_names):
        with _record_channel_outage(harness, CHANNEL_NAMES), _reject_messages(harness, [first_repaired_name]):
            harness.plant_failure(groups[0], duration=MAX_PAGE_DELAY)
            open_incident = harness.plant_failure(groups[1], duration=2 * FAILURE_SECONDS)
            harness.advance_until(lambda: False, _LONG_OUTAGE_SECONDS)
        harness.wait_for_pages(open_incident)


def send_storm(harness: CampaignHarness) -> None:
    """Add a source whose core workflows all fail at once, and remove it after they have recovered."""
    number = next(harness.name_numbers)
    source = harness.add_source(f"storm{number}", "sql", harness.random.choice(harness.source_servers), harness.now)
    assert isinstance(source.installation, SqlInstallation)
    source.installation.run_url += "&column=timestamp" * 220  # so that a webhook's whole page would exceed 1 MiB
    subject = f"{CORE_TIER}_{STORM_GROUP}_{number}"
    workflows = source.add_workflows(
        [f"{subject}{STORM_SEPARATOR}{index}_华东区门店订单与退款明细每日汇总" for index in range(STORM_WORKFLOW_COUNT)]
    )
    harness.restart_with_new_config()
    harness.wait_for_steady_state()
    storm = PlantedIncident(source.name, subject, Symptom.FAILED, int(harness.now))
    storm.required_channels, storm.workflow_count = CHANNEL_NAMES, STORM_WORKFLOW_COUNT
    harness.evidence.incidents.append(storm)
    source.plan_runs(workflows, storm.start_time, is_failed=True)
    harness.advance_until(lambda: all(harness.has_message(storm, name) for name in CHANNEL_NAMES))
    harness.wait_for_steady_state()
    storm.resolve_time = int(harness.now)
    source.plan_runs(workflows, storm.resolve_time, is_failed=False)
    harness.advance_until(lambda: harness.has_message(storm, since=storm.resolve_time + 1))
    harness.wait_for_steady_state()
    harness.remove_source(source.name)
    harness.restart_with_new_config()


@contextmanager
def _reject_messages(
    harness: CampaignHarness, names: Iterable[str], rejection: Rejection = Rejection.CREDENTIAL
) -> Iterator[None]:
    receivers = [harness.receivers[name] for name in names]
    with _record_channel_outage(harness, [receiver.name for receiver in receivers]):
        for receiver in receivers:
            receiver.set_rejection(rejection)
        yield
        for receiver in receivers:
            receiver.set_rejection(None)


@contextmanager
def _record_channel_outage(harness: CampaignHarness, names: Iterable[str]) -> Iterator[None]:
    start_time = harness.now
    yield
    harness.evidence.channel_outages.append(ChannelOutage(frozenset(names), start_time, harness.now))
