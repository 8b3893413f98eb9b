"""The PagerDuty channel (Events API v2), which triggers and resolves one alert per incident and team."""

import re
from collections.abc import Sequence
from http import HTTPStatus
from typing import Any

from healthmon.channels.base import Channel
from healthmon.channels.incident_events import send_incident_events
from healthmon.channels.incident_fields import build_description, build_details, compute_alert_key, get_valid_url
from healthmon.channels.text import collapse_to_single_line
from healthmon.config.channels import PagerDutySettings
from healthmon.errors import DeliveryError, DeliveryErrorKind
from healthmon.model.messages import IncidentSummary, Message, MessageType
from healthmon.transport.http_client import HttpClient, encode_json
from healthmon.utils.units import format_iso_time

_MAX_SUMMARY_LENGTH = 1024
_RATE_LIMIT_DELAY_SECONDS = 30.0


class PagerDutyChannel(Channel):
    min_send_interval = 0.5  # about 120 events a minute per key
    tracks_incidents = True

    def __init__(self, settings: PagerDutySettings) -> None:
        self._settings = settings
        self._http_client = HttpClient(settings.timeout)

    def send_message(self, message: Message, delivered: Sequence[str] = ()) -> None:
        description = build_description(message)
        send_incident_events(
            message, delivered, lambda incident: self._enqueue_event(self._build_event(message, incident, description))
        )

    def _enqueue_event(self, event: dict[str, Any]) -> None:
        response = self._http_client.send_request("POST", self._settings.url.get_secret_value(), encode_json(event))
        if response.status == HTTPStatus.TOO_MANY_REQUESTS:
            raise DeliveryError("PagerDuty rate limit exceeded (HTTP 429)", retry_after=_RATE_LIMIT_DELAY_SECONDS)
        if response.status == HTTPStatus.BAD_REQUEST and re.search(rb"(?i)routing.key", response.body):
            raise DeliveryError(
                "PagerDuty rejected the routing key; check `routing_key`, and the region in `url`",
                DeliveryErrorKind.PERMANENT,
            )
        response.check_status()
        if response.status != HTTPStatus.ACCEPTED:
            raise DeliveryError(f"the server returned HTTP {response.status}, expected 202 from PagerDuty; check `url`")

    def _build_event(self, message: Message, incident: IncidentSummary, description: str) -> dict[str, Any]:
        key_fields = {
            "routing_key": self._settings.routing_key.get_secret_value(),
            "dedup_key": compute_alert_key(message, incident),
        }
        if message.type is MessageType.RECOVERY:
            return {**key_fields, "event_action": "resolve"}
        return {
            **key_fields,
            "event_action": "trigger",
            "client": "healthmon",
            "links": [{"href": url}] if (url := get_valid_url(incident)) else [],
            "payload": {
                "summary": collapse_to_single_line(incident.title, _MAX_SUMMARY_LENGTH),
                "source": incident.source,
                "severity": self._settings.severity,
                "timestamp": format_iso_time(incident.opened),
                "group": message.team,
                "class": incident.kind,
                "custom_details": {**build_details(incident, message.language), "message": description},
            },
        }
