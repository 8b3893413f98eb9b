"""The policy that decides when each team receives pages, updates, escalations, reminders and recoveries."""

from collections import defaultdict
from collections.abc import Iterator
from datetime import datetime
from typing import NamedTuple

from healthmon.config.settings import Team
from healthmon.detection.per_source.detector import FLAP_WINDOW_SECONDS
from healthmon.incidents.grouping import IncidentRegistry
from healthmon.incidents.impact import IncidentImpact
from healthmon.incidents.silences import ActiveSilence
from healthmon.model.alert_state import AlertEngineState, RateLimitState
from healthmon.model.findings import DeadlineFinding, FailedFinding, FindingKind, RunFinding, has_import_error
from healthmon.model.incidents import Acknowledgement, DecisionReason, Incident, NotificationState
from healthmon.model.messages import MessageType
from healthmon.notifications.routing import get_next_send_time, record_notification, select_alert_channels
from healthmon.topology.fleet import Fleet
from healthmon.utils.timer_queue import TimerQueue
from healthmon.utils.units import DAY, MINUTE

MIN_UPDATE_INTERVAL = 15 * MINUTE


class OutgoingNotification(NamedTuple):
    """The team, type, incidents and channels of one message, before its text is built."""

    team: Team
    type: MessageType
    impacts: list[IncidentImpact]
    channels: tuple[str, ...]
    escalated: bool


class NotificationPolicy:
    def __init__(self, fleet: Fleet, incidents: IncidentRegistry, engine_state: AlertEngineState) -> None:
        self._fleet, self._settings = fleet, fleet.settings
        self._incidents, self._engine_state = incidents, engine_state
        self._teams = {team.name: team for team in fleet.settings.routed_teams}
        self._pending: defaultdict[tuple[str, MessageType], dict[str, Incident]] = defaultdict(dict)
        self.timer_queue: TimerQueue[str] = TimerQueue()

    def acknowledge_incident(self, incident: Incident, acknowledgement: Acknowledgement) -> None:
        sequence_times = [
            finding.sequence_time for finding in IncidentImpact(incident, self._fleet).root_cause_run_findings
        ]
        incident.acknowledgement, primary_finding = acknowledgement, incident.primary_finding
        incident.acknowledged_sequence_time = max(
            sequence_times,
            default=primary_finding.sequence_time if isinstance(primary_finding, RunFinding | DeadlineFinding) else 0.0,
        )
        incident.record_decision(acknowledgement.acknowledged_at, DecisionReason.ACKNOWLEDGED, acknowledgement.author)

    def evaluate_incident(self, incident: Incident, silences: list[ActiveSilence], now: float) -> None:
        """Update the pending notifications of `incident` for each team, and schedule its next evaluation."""
        impact = IncidentImpact(incident, self._fleet)
        incident.is_core = incident.is_core or any(map(impact.is_core, incident.findings.values()))
        for team in list(incident.notifications):
            for message_type in MessageType:
                if (team, message_type) in self._pending:
                    self._pending[team, message_type].pop(incident.id, None)
            if team not in self._teams:
                del incident.notifications[team]
        self._expire_acknowledgement(impact, now)
        wakeup_times = [self._evaluate_recovery(impact, now)]
        silence = impact.find_matching_silence(silences) if impact.paging_findings else None
        if silence:
            incident.notifications = {
                team: notification for team, notification in incident.notifications.items() if notification.paged_at
            }
            incident.record_decision(now, DecisionReason.SILENCED, silence.reason)
            wakeup_times.append(silence.until)
        elif impact.paging_findings and incident.recovered_at is None:
            self._reset_for_new_outage(impact, now)
            for team in impact.list_teams():
                incident.notifications.setdefault(team, NotificationState(now))
        elif not incident.notifications and (not incident.decisions or impact.open_findings):
            reasons = map(impact.get_suppression_reason, impact.open_findings or incident.findings.values())
            incident.record_decision(now, next(filter(None, reasons), DecisionReason.RESOLVED))
        for team, notification in incident.notifications.items():
            if notification.paged_at is None:
                self._pending[team, MessageType.PAGE][incident.id] = incident
            elif incident.recovered_at is not None:
                if not notification.is_recovery_sent:
                    # A finding in another incident would make this recovery false, so re-evaluate until it is sent.
                    wakeup_times.append(now)
                    if not self._incidents.is_down(incident.ref):
                        self._pending[team, MessageType.RECOVERY][incident.id] = incident
            elif (
                not silence
                and (update_time := self._compute_update_time(impact, self._teams[team], notification)) is not None
            ):
                if update_time <= now:
                    self._pending[team, MessageType.UPDATE][incident.id] = incident
                else:
                    wakeup_times.append(update_time)
        self.timer_queue.set_timer(incident.id, min(filter(None, wakeup_times), default=None))
        if (
            incident.recovered_at
            and not impact.open_findings
            and all(notification.is_recovery_sent for notification in incident.notifications.values())
        ):
            self._incidents.close_incident(incident, now)

    def dispatch_notifications(self, now: float) -> Iterator[OutgoingNotification]:
        """Yield the pending notifications, batched by team and message type, that the rate limits allow at `now`."""
        for (team_name, message_type), pending in list(self._pending.items()):
            if not pending:
                del self._pending[team_name, message_type]
                continue
            rate_limit = self._get_rate_limit(team_name, message_type)
            if get_next_send_time(rate_limit) > now:
                for incident in pending.values():
                    if message_type is MessageType.PAGE and incident.notifications[team_name].requested_at == now:
                        incident.record_decision(now, DecisionReason.BATCHED, team_name)
                continue
            del self._pending[team_name, message_type]
            record_notification(rate_limit, now)
            yield from self._build_notifications(self._teams[team_name], message_type, list(pending.values()), now)

    def get_next_wakeup_time(self) -> float:
        send_times = [
            get_next_send_time(self._get_rate_limit(team_name, message_type))
            for (team_name, message_type), pending in self._pending.items()
            if pending
        ]
        return min([self.timer_queue.get_next_time(), *send_times])

    def _get_rate_limit(self, team_name: str, message_type: MessageType) -> RateLimitState:
        return self._engine_state.rate_limits.setdefault(team_name, {}).setdefault(message_type, RateLimitState())

    def _build_notifications(
        self, team: Team, message_type: MessageType, incidents: list[Incident], now: float
    ) -> Iterator[OutgoingNotification]:
        groups: defaultdict[bool, list[IncidentImpact]] = defaultdict(list)
        for incident in incidents:
            impact, notification = IncidentImpact(incident, self._fleet), incident.notifications[team.name]
            if message_type is MessageType.PAGE:
                notification.paged_at = now
                incident.record_decision(now, DecisionReason.PAGED, team.name)
            elif message_type is MessageType.RECOVERY:
                notification.is_recovery_sent = True
                incident.record_decision(now, DecisionReason.RECOVERED, team.name)
            else:
                is_escalation = (self._compute_escalation_time(incident, team, notification) or float("inf")) <= now
                notification.updated_at, notification.is_escalated = now, notification.is_escalated or is_escalation
                incident.record_decision(
                    now, DecisionReason.ESCALATED if is_escalation else DecisionReason.UPDATED, team.name
                )
            notification.notified_facts = impact.collect_facts().merge_facts(notification.notified_facts)
            groups[notification.is_escalated].append(impact)
        for escalated, impacts in groups.items():
            is_batched = message_type is MessageType.PAGE and any(
                i.incident.notifications[team.name].requested_at < now for i in impacts
            )
            suppress_calls = is_batched or all(impact.incident.acknowledgement for impact in impacts)
            channels = select_alert_channels(
                self._settings,
                self._engine_state,
                team,
                message_type,
                escalated=escalated,
                suppress_calls=suppress_calls,
                now=now,
            )
            yield OutgoingNotification(team, message_type, impacts, channels, escalated)

    def _reset_for_new_outage(self, impact: IncidentImpact, now: float) -> None:
        """Reset the notification state and the acknowledgement when a new outage starts, so that it pages again.

        The incident of the previous outage may stay open for days, until all affected workflows are rerun.
        """
        incident = impact.incident
        for team, notification in incident.notifications.items():
            if (
                notification.paged_at is not None
                and impact.outage_start_times - notification.notified_facts.outage_start_times
            ):
                incident.notifications[team], incident.acknowledgement = NotificationState(now), None

    def _expire_acknowledgement(self, impact: IncidentImpact, now: float) -> None:
        incident = impact.incident
        if not incident.acknowledgement:
            return
        sequence_times = [
            finding.sequence_time
            for finding in impact.root_cause_run_findings
            if finding.occurred_at > incident.acknowledgement.acknowledged_at
        ]
        acknowledged_date, latest_date = (
            datetime.fromtimestamp(timestamp, self._settings.zone).date()
            for timestamp in (
                incident.acknowledged_sequence_time or incident.acknowledgement.acknowledged_at,
                max(sequence_times, default=0.0),
            )
        )
        if latest_date > acknowledged_date:
            incident.acknowledgement, incident.acknowledgement_expired_at = None, now
            incident.record_decision(now, DecisionReason.ACKNOWLEDGEMENT_EXPIRED)
            for notification in incident.notifications.values():
                notification.is_escalated = False

    def _evaluate_recovery(self, impact: IncidentImpact, now: float) -> float | None:
        """Mark the incident recovered if its blocking findings are resolved.

        If flapping delays the recovery, return the time of the next evaluation instead.
        """
        incident = impact.incident
        if incident.recovered_at is not None or impact.unresolved_findings:
            return None
        findings = incident.findings.values()
        flapping_resolve_times = [
            f.resolved_at
            for f in findings
            if isinstance(f, FailedFinding)
            and f.is_flapping
            and f.resolved_at
            and not f.is_abandoned
            and incident.is_root_cause(f)
        ]
        if flapping_resolve_times and incident.notifications:
            source = self._fleet.sources.get(incident.source)
            stable_time = max(flapping_resolve_times) + FLAP_WINDOW_SECONDS
            if source and source.read_until < stable_time:
                incident.record_decision(now, DecisionReason.FLAPPING)
                return max(stable_time, now + self._settings.poll)
        self._incidents.mark_recovered(incident, now)
        return None

    def _compute_update_time(self, impact: IncidentImpact, team: Team, notification: NotificationState) -> float | None:
        incident = impact.incident
        if not impact.paging_findings:
            return None
        last_sent_time = notification.updated_at or notification.paged_at or 0.0
        candidate_times = [self._compute_escalation_time(incident, team, notification)]
        has_failed_again = notification.notified_facts.needs_rerun and not incident.is_root_cause_resolved
        if has_failed_again or impact.collect_facts().has_new_facts(notification.notified_facts):
            candidate_times.append(last_sent_time)
        # Stop reminders for a deliberately paused workflow after one day, instead of repeating them for a week.
        needs_reminder = any(
            f.kind is not FindingKind.DISABLED or has_import_error(f) or last_sent_time < f.started_at + DAY
            for f in impact.paging_findings
        )
        if incident.acknowledgement is None and needs_reminder:
            candidate_times.append(last_sent_time + self._settings.alerts.repeat)
        update_time = min(filter(None, candidate_times), default=None)
        return update_time and max(update_time, (notification.updated_at or 0.0) + MIN_UPDATE_INTERVAL)

    def _compute_escalation_time(self, incident: Incident, team: Team, notification: NotificationState) -> float | None:
        if (
            team.escalate is None
            or notification.is_escalated
            or incident.acknowledgement
            or notification.paged_at is None
        ):
            return None
        return max(notification.paged_at, incident.acknowledgement_expired_at or 0.0) + team.escalate.after
