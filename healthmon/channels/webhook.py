"""The webhook channel, which posts the message as JSON or through the user's `body` template."""

from collections.abc import Sequence
from http import HTTPStatus
from typing import Any

from healthmon.channels.base import Channel
from healthmon.channels.size_limits import generate_bodies
from healthmon.channels.webhook_payload import truncate_payload
from healthmon.channels.webhook_response import check_response_body
from healthmon.config.body_template import BodyTemplate
from healthmon.config.channels import WebhookSettings
from healthmon.errors import DeliveryError, DeliveryErrorKind
from healthmon.model.messages import Message
from healthmon.transport.http_client import HttpClient, encode_json

_MAX_PART_COUNT = 50


class WebhookChannel(Channel):
    def __init__(self, settings: WebhookSettings) -> None:
        self._settings = settings
        self._http_client = HttpClient(settings.timeout, settings.headers)
        self._template = BodyTemplate(settings.body.get_secret_value(), settings.format) if settings.body else None

    def send_message(self, message: Message, delivered: Sequence[str] = ()) -> None:
        """Post `message`. The incidents that do not fit follow in more requests, since a receiver may track them.

        A template or a voice channel gets one request, because each request would notify a person.
        """
        payload, max_bytes = message.build_payload(), self._settings.max_bytes
        sent_ids = dict.fromkeys(delivered)
        for _ in range(1 if self._template or self._settings.voice else _MAX_PART_COUNT):
            incidents = [incident for incident in payload["incidents"] if incident["id"] not in sent_ids]
            if sent_ids and not incidents:
                return
            part = payload | {"incidents": incidents}
            if sent_ids:  # a receiver may deduplicate by `id`
                part |= {"id": f"{message.id}-{len(sent_ids)}", "text": message.title}
            try:
                sent_incident_count, max_bytes = self._post_part(part, max_bytes, message.language)
            except DeliveryError as error:
                error.delivered = tuple(sent_ids)
                raise
            if sent_incident_count in (0, len(incidents)):
                return
            sent_ids |= dict.fromkeys(incident["id"] for incident in incidents[:sent_incident_count])

    def _post_part(self, payload: dict[str, Any], max_bytes: int, language: str) -> tuple[int, int]:
        """Post as much of `payload` as the receiver accepts. Return the incident count, and the updated `max_bytes`."""
        settings, response, incident_count = self._settings, None, 0
        content_type = self._template.content_type if self._template else "application/json"

        def render_truncated_body(content_bytes: int) -> bytes:
            nonlocal incident_count
            truncated_payload = truncate_payload(payload, content_bytes, language)
            incident_count = len(truncated_payload["incidents"])
            return self._render_body(truncated_payload)

        for body in generate_bodies(render_truncated_body, max_bytes):
            is_retry = response is not None
            response = self._http_client.send_request("POST", settings.url.get_secret_value(), body, content_type)
            if response.status != HTTPStatus.REQUEST_ENTITY_TOO_LARGE:
                max_bytes = len(body) if is_retry else max_bytes
                break
        if response is None:
            raise DeliveryError(
                f"the request exceeds `max_bytes` ({max_bytes}) even with a truncated message; "
                "raise `max_bytes` or shorten `body`",
                DeliveryErrorKind.REJECTED,
            )
        response.check_status()
        check_response_body(response.body, settings.success)
        return incident_count, max_bytes

    def _render_body(self, payload: dict[str, Any]) -> bytes:
        if self._template is None:
            return encode_json(payload)
        try:
            return self._template.render_body(payload)
        except ValueError as error:
            raise DeliveryError(str(error), DeliveryErrorKind.REJECTED) from None
