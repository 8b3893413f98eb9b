"""Queueing of an alert step's messages, in which each recovery is addressed to the channels that were notified."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import sqlalchemy as sa

from healthmon.alerting.engine import AlertStepResult
from healthmon.incidents.impact import IncidentImpact
from healthmon.model.incidents import Incident
from healthmon.model.messages import Message, MessageType
from healthmon.notifications.message_builder import build_message
from healthmon.notifications.policy import OutgoingNotification
from healthmon.notifications.routing import find_team_by_name, select_recovery_channels, select_text_channels
from healthmon.service.context import ServiceContext
from healthmon.store import open_alerts, outbox


class MessageRouter:
    def __init__(self, context: ServiceContext, connection: sa.Connection, now: float) -> None:
        self._context, self._connection, self._now = context, connection, now

    def enqueue_messages(self, result: AlertStepResult) -> None:
        for message, channels in result.messages:
            if message.type is MessageType.RECOVERY:
                incident_ids = [incident.id for incident in message.incidents]
                alerts = open_alerts.resolve_alerts(self._connection, incident_ids, message.team, self._now)
                notified_channels = {item: alerts.get((message.team, item)) for item in incident_ids}
                self._enqueue_recoveries(message.team, notified_channels, channels, result.incidents, message)
            else:
                outbox.enqueue_message(self._connection, message, channels, self._now)
        self._resolve_remaining_alerts(result.incidents)

    def _resolve_remaining_alerts(self, incidents: Mapping[str, Incident]) -> None:
        """Queue recoveries for the alerts that the policy no longer knows of, such as those of a renamed team."""
        finished_ids = [
            incident.id
            for incident in incidents.values()
            if incident.is_core
            and incident.recovered_at is not None
            and all(notification.is_recovery_sent for notification in incident.notifications.values())
        ]
        alerts_by_team: defaultdict[str, dict[str, set[str]]] = defaultdict(dict)
        alerts = open_alerts.resolve_alerts(self._connection, finished_ids, None, self._now)
        for (team_name, incident_id), channels in alerts.items():
            alerts_by_team[team_name][incident_id] = channels
        settings = self._context.settings
        for team_name, notified_channels in alerts_by_team.items():
            team_channels = select_text_channels(settings, find_team_by_name(settings, team_name), escalated=False)
            self._enqueue_recoveries(team_name, notified_channels, team_channels, incidents)

    def _enqueue_recoveries(
        self,
        team_name: str,
        notified_channels: Mapping[str, set[str] | None],
        team_channels: Sequence[str],
        incidents: Mapping[str, Incident],
        whole_message: Message | None = None,
    ) -> None:
        """Queue one recovery for each group of incidents that have the same channels.

        `notified_channels` is keyed by incident id. `whole_message` is the recovery of all of them, if already built.
        """
        context, team = self._context, find_team_by_name(self._context.settings, team_name)
        ids_by_channels = defaultdict(list)
        for incident_id, names in notified_channels.items():
            ids_by_channels[select_recovery_channels(context.settings, team, names, team_channels)].append(incident_id)
        for channels, incident_ids in ids_by_channels.items():
            message = whole_message
            if message is None or len(ids_by_channels) > 1:
                impacts = [IncidentImpact(incidents[incident_id], context.fleet) for incident_id in incident_ids]
                notification = OutgoingNotification(team, MessageType.RECOVERY, impacts, channels, False)
                message = build_message(context.fleet, notification, context.signer, self._now)
            outbox.enqueue_message(self._connection, message, channels, self._now)
