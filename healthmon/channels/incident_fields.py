"""Alert fields shared by the channels that open and resolve each incident in another system."""

import re
from collections.abc import Sequence
from hashlib import sha256

from healthmon.channels.text import join_title_and_text, truncate_text
from healthmon.errors import DeliveryError, DeliveryErrorKind
from healthmon.model.messages import IncidentSummary, Message, MessageType
from healthmon.transport.http_client import encode_json

_MAX_FIELD_BYTES = 4000
# The text is repeated in each incident's alert. That of a large batch is mostly a list of the other incidents.
_LARGE_BATCH_LINE_COUNT = 100
_MAX_BATCH_TEXT_BYTES = 600
_MAX_URL_LENGTH = 2000
_URL_PATTERN = re.compile(r"https?://([\w.-]+|\[[0-9a-fA-F:.]+\])(:\d+)?([/?]([^\x00-\x20\x7f%]|%[0-9a-fA-F]{2})*)?")


def get_incidents(message: Message) -> Sequence[IncidentSummary]:
    """Return the incidents to open or resolve, or one placeholder if `message` has none."""
    if message.type is MessageType.DIGEST:
        raise DeliveryError(
            "this channel tracks incidents and does not support digests; remove it from the team's `digest`",
            DeliveryErrorKind.REJECTED,
        )
    placeholder = IncidentSummary(
        message.id, "notice", "healthmon", None, None, None, False, (), None, message.title, message.at
    )
    return message.incidents or (placeholder,)


def compute_alert_key(message: Message, incident: IncidentSummary) -> str:
    """Return the key by which the other system deduplicates and resolves the alert of `incident`."""
    return "healthmon-" + sha256(encode_json([message.team, incident.id])).hexdigest()


def compute_description_limit(message: Message) -> int:
    return _MAX_BATCH_TEXT_BYTES if message.text.count("\n") > _LARGE_BATCH_LINE_COUNT else _MAX_FIELD_BYTES


def build_description(message: Message) -> str:
    return truncate_text(join_title_and_text(message), compute_description_limit(message), message.language)


def build_details(incident: IncidentSummary, language: str) -> dict[str, str]:
    fields = {
        "kind": incident.kind,
        "project": incident.project,
        "workflow": incident.workflow,
        "task": incident.task,
        "affected": "\n".join(incident.affected),
    }
    return {name: truncate_text(value, _MAX_FIELD_BYTES, language) for name, value in fields.items() if value}


def get_valid_url(incident: IncidentSummary) -> str | None:
    """Return the URL of `incident` if it is a valid HTTP URL. Alertmanager rejects a whole batch for an invalid one."""
    url = incident.url
    return url if url and len(url) <= _MAX_URL_LENGTH and _URL_PATTERN.fullmatch(url) else None
