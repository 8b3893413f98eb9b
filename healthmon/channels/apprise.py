"""The Apprise channel, for Slack, Telegram, Twilio, Opsgenie and every other service that Apprise supports."""

from collections.abc import Sequence
from copy import copy
from functools import partial
from typing import Any

from apprise import NotifyType
from apprise.plugins.jira import JIRA_API_LOOKUP
from apprise.plugins.opsgenie import OPSGENIE_API_LOOKUP
from msgspec.structs import replace
from pydantic import SecretStr

from healthmon.channels.apprise_service import build_title_and_body, create_service, send_notification
from healthmon.channels.base import Channel
from healthmon.channels.incident_events import send_incident_events
from healthmon.channels.incident_fields import compute_alert_key, compute_description_limit
from healthmon.channels.text import collapse_to_single_line
from healthmon.config.channels import AppriseSettings
from healthmon.errors import UsageError
from healthmon.model.messages import IncidentSummary, Message, MessageType
from healthmon.transport.http_client import HttpClient, encode_json

_NOTIFY_TYPES = {
    MessageType.PAGE: NotifyType.FAILURE,
    MessageType.RECOVERY: NotifyType.SUCCESS,
    MessageType.DIGEST: NotifyType.INFO,
}
_MAX_SPEECH_LENGTH = 300
# By plugin class: the attribute that holds the alert's key, where it is not `dedup`.
_KEY_ATTRIBUTES = {
    "NotifyAmonit": "alias",
    "NotifyJira": "alias",
    "NotifyOpsgenie": "alias",
    "NotifyPagerTree": "thirdparty",
    "NotifySIGNL4": "external_id",
    "NotifySplunk": "entity_id",
}
# By plugin class and region. These plugins close only the alerts whose request ids they hold in memory.
_OPSGENIE_API_URLS = {"NotifyOpsgenie": OPSGENIE_API_LOOKUP, "NotifyJira": JIRA_API_LOOKUP}


class AppriseChannel(Channel):
    min_send_interval = 3.2  # Telegram allows 20 messages a minute per group, the lowest common limit

    def __init__(self, settings: AppriseSettings) -> None:
        self.service = create_service(settings.url.get_secret_value().strip())
        self.tracks_incidents = settings.tracks_incidents
        self._settings, self._plugin_name = settings, type(self.service).__name__
        if self._plugin_name in ("NotifySpike", "NotifyXMatters") or (
            self._plugin_name == "NotifyBetterStack" and vars(self.service)["mode"] == "incident"
        ):
            raise UsageError(
                f"Apprise cannot resolve an alert in {self.service.service_name}, so each recovery would open another; "
                "use a channel of `type: alertmanager` with that service as Alertmanager's receiver, or `type: webhook`"
            )

    def send_message(self, message: Message, delivered: Sequence[str] = ()) -> None:
        if self.tracks_incidents:
            send_incident_events(message, delivered, partial(self._send_event, message))
            return
        if self._settings.voice:
            # Omit the text, whose links cannot be spoken. Without the prefix, Twilio runs a leading `<` as TwiML.
            speech = f"healthmon: {message.title}"
            title, body = "", collapse_to_single_line(speech, min(_MAX_SPEECH_LENGTH, self.service.body_maxlen))
        else:
            title, body = build_title_and_body(self.service, message)
        notify_type = _NOTIFY_TYPES.get(message.type, NotifyType.WARNING)
        send_notification(self.service, title, body, notify_type, self._settings.timeout, delivered)

    def _send_event(self, message: Message, incident: IncidentSummary) -> None:
        """Open or resolve the alert of `incident`."""
        alert_key, is_recovery = compute_alert_key(message, incident), message.type is MessageType.RECOVERY
        service: Any = copy(self.service)
        setattr(service, _KEY_ATTRIBUTES.get(self._plugin_name, "dedup"), alert_key)
        title, body = build_title_and_body(
            service, replace(message, title=incident.title), compute_description_limit(message)
        )
        if api_urls := _OPSGENIE_API_URLS.get(self._plugin_name):
            if is_recovery:
                http_client = HttpClient(
                    self._settings.timeout, {"Authorization": SecretStr(f"GenieKey {service.apikey}")}
                )
                url = f"{api_urls[service.region_name]}/{alert_key}/close?identifierType=alias"
                http_client.post_body(url, encode_json({"source": "healthmon", "note": body}))
                return
            # A second request with the same alias would be deduplicated, and its responders would be ignored.
            service.batch_size = service.default_batch_size
        if is_recovery:
            service.action, service.status = "map", None  # the URL's `action` and `status` apply to pages
        # An update is also a failure: an escalation is the first message that its channel receives.
        notify_type = NotifyType.SUCCESS if is_recovery else NotifyType.FAILURE
        send_notification(service, title, body, notify_type, self._settings.timeout)
