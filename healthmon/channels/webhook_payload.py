"""Truncation of a webhook's payload, with counts of what it omits."""

from collections.abc import Iterable
from typing import Any, TypeVar

from healthmon.channels.text import collapse_to_single_line, count_utf8_bytes, truncate_text
from healthmon.transport.http_client import encode_json

T = TypeVar("T")

_MAX_NAME_LENGTH = 500
_MIN_AFFECTED_BYTES = 200


def truncate_payload(payload: dict[str, Any], max_bytes: int, language: str) -> dict[str, Any]:
    """Return `payload` with its text and incidents reduced to about `max_bytes`. The most urgent ones are first."""
    if len(encode_json(payload)) <= max_bytes:
        return payload
    incidents = payload["incidents"]
    incident_bytes = max(max_bytes // 2, max_bytes - count_utf8_bytes(payload["text"]))
    affected_bytes = max(_MIN_AFFECTED_BYTES, incident_bytes // (2 * len(incidents) or 1))
    kept_incidents = _take_prefix((_truncate_incident(item, affected_bytes) for item in incidents), incident_bytes)
    text_bytes = max(max_bytes // 2, max_bytes - len(encode_json(kept_incidents)))
    return payload | {
        "title": _truncate_name(payload["title"]),
        "text": truncate_text(payload["text"], text_bytes, language),
        "incidents": kept_incidents,
        "omitted_incident_count": len(incidents) - len(kept_incidents),
    }


def _truncate_incident(incident: dict[str, Any], affected_bytes: int) -> dict[str, Any]:
    affected = _take_prefix(map(_truncate_name, incident["affected"]), affected_bytes)
    names = {field: _truncate_name(incident[field]) for field in ("project", "workflow", "task") if incident[field]}
    return (
        incident | names | {"affected": affected, "omitted_affected_count": len(incident["affected"]) - len(affected)}
    )


def _truncate_name(name: str) -> str:
    return name if len(name) <= _MAX_NAME_LENGTH else collapse_to_single_line(name, _MAX_NAME_LENGTH)


def _take_prefix(items: Iterable[T], max_bytes: int) -> list[T]:
    """Return the leading `items` that fit in a JSON array of `max_bytes`."""
    prefix = []
    for item in items:
        if (max_bytes := max_bytes - len(encode_json(item)) - len(", ")) < 0:
            break
        prefix.append(item)
    return prefix
