"""The checks of pages and recoveries against the planted incidents."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator

from dev.fault_injection.checker.parsing import AlertType, ReceivedAlert, parse_alerts
from dev.fault_injection.checker.records import CampaignEvidence, Paging, PlantedIncident

TIME_STEP_SECONDS = 240
# One time step to detect an incident, and two each for the rate limit's and the fallback's five minutes, plus one.
MAX_PAGE_DELAY = 6 * TIME_STEP_SECONDS
MAX_RECOVERY_DELAY = 2 * 3600  # longer than any channel outage, and shorter than the time to a workflow's next incident


class AlertChecker:
    def __init__(self, evidence: CampaignEvidence) -> None:
        self._evidence = evidence
        self._alerts, self._other_messages = parse_alerts(evidence.deliveries)
        self._incidents_by_subject: dict[str, list[PlantedIncident]] = defaultdict(list)
        for incident in sorted(evidence.incidents, key=lambda incident: incident.start_time):
            self._incidents_by_subject[incident.subject].append(incident)
        self._alerts_by_incident: dict[PlantedIncident | None, list[ReceivedAlert]] = defaultdict(list)
        for alert in self._alerts:
            self._alerts_by_incident[self._find_incident(alert)].append(alert)

    def find_violations(self) -> Iterator[str]:
        yield from self._check_invented_messages()
        for incident in self._evidence.incidents:
            if incident.paging is Paging.REQUIRED:
                yield from self._check_page(incident)
            if incident.workflow_count > 1:
                yield from self._check_storm_counts(incident)
            elif not incident.is_outage:
                yield from self._check_duplicate_recoveries(incident)
        yield from self._check_duplicate_pages()
        yield from self._check_recoveries()
        yield from self._check_report_alerts()

    def _find_incident(self, alert: ReceivedAlert) -> PlantedIncident | None:
        """Return the latest planted incident that may page and explains `alert`, or None."""
        for incident in reversed(self._incidents_by_subject[alert.subject]):
            is_explained = incident.paging is not Paging.FORBIDDEN and alert.symptom in (incident.symptom, None)
            if is_explained and incident.start_time <= alert.delivery.time:
                # An outage's incident stays open until the workflows that it affected have run again.
                is_outage_recovery = incident.is_outage and alert.type is AlertType.RECOVERY
                is_recent = alert.delivery.time <= incident.resolve_time + MAX_RECOVERY_DELAY
                return incident if is_recent or is_outage_recovery else None
        return None

    def _check_invented_messages(self) -> Iterator[str]:
        for alert in self._alerts_by_incident[None]:
            yield f"invented message: {_format_alert(alert)} matches no planted core incident"
        for part, delivery in self._other_messages:
            is_about_channel_outage = any(
                outage.start_time <= delivery.time <= outage.end_time + MAX_RECOVERY_DELAY
                and part.failed_channel in outage.channels
                for outage in self._evidence.channel_outages
            )
            if not is_about_channel_outage:
                yield f"invented message: {delivery.channel} received {part.title!r} at {delivery.time:.0f}"
        for incident, alerts in self._alerts_by_incident.items():
            for alert in alerts if incident and not incident.is_outage else ():
                if alert.type is AlertType.RECOVERY and alert.delivery.time < incident.resolve_time:
                    yield f"false recovery: {_format_alert(alert)}, expected from {incident.resolve_time:.0f}"

    def _check_page(self, incident: PlantedIncident) -> Iterator[str]:
        evidence = self._evidence
        pages = [alert.delivery for alert in self._alerts_by_incident[incident] if alert.type is not AlertType.RECOVERY]
        page_time = min((page.time for page in pages), default=math.inf)
        open_until = min(incident.resolve_time, evidence.end_time)
        if (seconds := self._measure_heartbeat(incident, min(page_time, open_until))) > MAX_PAGE_DELAY:
            yield f"heartbeat continued: for {seconds // 60} min while no receiver had the page of {incident}"
        total_outages = [outage for outage in evidence.channel_outages if outage.channels == evidence.channels]
        for outage in total_outages:
            deadline = outage.end_time + MAX_PAGE_DELAY
            if incident.start_time <= outage.end_time and deadline < min(page_time, open_until):
                yield f"late page: {incident} was undelivered {MAX_PAGE_DELAY // 60} min after a channel worked again"
        undeliverable_seconds = sum(
            max(0.0, min(outage.end_time, open_until) - max(outage.start_time, incident.start_time))
            for outage in total_outages
        )
        is_excused = (undeliverable_seconds or open_until == evidence.end_time) and (
            open_until - incident.start_time - undeliverable_seconds <= MAX_PAGE_DELAY
        )
        if not pages and not is_excused:
            yield f"lost page: no receiver got the page of {incident}"
        for channel in incident.required_channels:
            if not any(page.channel == channel and page.time <= incident.start_time + MAX_PAGE_DELAY for page in pages):
                yield f"blocked page: {channel} did not get the page of {incident} within {MAX_PAGE_DELAY // 60} min"

    def _measure_heartbeat(self, incident: PlantedIncident, until: float) -> int:
        """Return the duration of the time steps with a heartbeat, from the start of `incident` to `until`.

        Exclude the outages of its source, which have their own pages.
        """
        outages = [] if incident.is_outage else self._incidents_by_subject[incident.source]
        step_numbers = {
            time // TIME_STEP_SECONDS
            for time in self._evidence.heartbeat_times
            if incident.start_time <= time < until
            and not any(outage.start_time <= time <= outage.resolve_time for outage in outages)
        }
        return len(step_numbers) * TIME_STEP_SECONDS

    def _check_storm_counts(self, storm: PlantedIncident) -> Iterator[str]:
        """Check that the messages on each channel name or count each workflow of `storm` once."""
        counts: Counter[tuple[str, AlertType]] = Counter()
        for alert in self._alerts_by_incident[storm]:
            counts[alert.delivery.channel, alert.type] += alert.workflow_count
        for (channel, alert_type), count in counts.items():
            if alert_type is not AlertType.UPDATE and count != storm.workflow_count:
                yield (
                    f"incomplete storm: {channel} got the {alert_type} of {count} workflows of {storm}, "
                    f"expected {storm.workflow_count}"
                )

    def _check_duplicate_pages(self) -> Iterator[str]:
        """Check that a team is paged again about a subject only for a new incident or after a routing change."""
        last_pages: dict[tuple[str, str | None, str], tuple[float, PlantedIncident]] = {}  # by channel, team, subject
        for alert in self._alerts:
            incident, key, time = (
                self._find_incident(alert),
                (alert.delivery.channel, alert.team, alert.subject),
                alert.delivery.time,
            )
            if not incident or incident.workflow_count > 1:
                continue
            if alert.type is AlertType.RECOVERY and incident.is_outage:
                last_pages.pop(key, None)  # one fault can interrupt a source twice
            elif alert.type is AlertType.PAGE:
                last_time, last_incident = last_pages.get(key, (time, None))
                is_rerouted = any(last_time <= change <= time for change in self._evidence.routing_change_times)
                if last_incident is incident and not is_rerouted:
                    yield f"duplicate page: {_format_alert(alert)} repeats the page at {last_time:.0f}"
                last_pages[key] = time, incident

    def _check_duplicate_recoveries(self, incident: PlantedIncident) -> Iterator[str]:
        """Check that no channel has more than one recovery for each team that has owned `incident`."""
        change_times = self._evidence.routing_change_times
        max_count = 1 + sum(incident.start_time <= time <= incident.resolve_time for time in change_times)
        counts = Counter((alert.delivery.channel, alert.type) for alert in self._alerts_by_incident[incident])
        for (channel, alert_type), count in counts.items():
            if alert_type is AlertType.RECOVERY and count > max_count:
                yield f"duplicate recovery: {channel} got {count} for {incident}"

    def _check_recoveries(self) -> Iterator[str]:
        """Check that, on each channel, a recovery follows the pages and updates of each resolved incident."""
        for subject, incidents in self._incidents_by_subject.items():
            if any(incident.is_outage for incident in incidents):  # consecutive outages may share a recovery
                alert_groups = [(incidents[-1], [alert for alert in self._alerts if alert.subject == subject])]
            else:
                alert_groups = [(incident, self._alerts_by_incident[incident]) for incident in incidents]
            for incident, alerts in alert_groups:
                last_types = {(alert.delivery.channel, alert.delivery.alert_key): alert.type for alert in alerts}
                open_channels = {key[0] for key, last_type in last_types.items() if last_type is not AlertType.RECOVERY}
                if incident.resolve_time < self._evidence.end_time - MAX_PAGE_DELAY:
                    for channel in sorted(open_channels):
                        yield f"lost recovery: {channel} got the page of {incident}, but no recovery after it"

    def _check_report_alerts(self) -> Iterator[str]:
        """Check that each PagerDuty alert that reported an undelivered message was resolved."""
        last_events = {delivery.alert_key: delivery for delivery in self._evidence.deliveries if delivery.alert_key}
        for part, delivery in self._other_messages:
            if last_events.get(delivery.alert_key or "") is delivery:
                yield f"lost recovery: {delivery.channel} got the alert {part.title!r}, but no resolve event"


def _format_alert(alert: ReceivedAlert) -> str:
    delivery = alert.delivery
    return f"the {alert.type} of {alert.subject} on {delivery.channel} at {delivery.time:.0f} ({delivery.title[:80]!r})"
