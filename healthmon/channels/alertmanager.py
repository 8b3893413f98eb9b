"""The Prometheus Alertmanager channel, which keeps one alert firing for each open incident and team."""

import time
from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import dataclass

from healthmon.channels.alertmanager_cluster import ALERT_NAME, AlertKey, AlertmanagerCluster
from healthmon.channels.base import Channel
from healthmon.channels.incident_fields import build_description, build_details, get_incidents, get_valid_url
from healthmon.channels.text import collapse_to_single_line
from healthmon.config.channels import AlertmanagerSettings
from healthmon.errors import DeliveryError
from healthmon.model.messages import IncidentSummary, Message, MessageType
from healthmon.transport.http_client import encode_json
from healthmon.utils.units import DAY, MINUTE, format_iso_time

# Alertmanager reports an expired alert as resolved, so the TTL must exceed any healthmon outage.
_ALERT_TTL_SECONDS = 30 * DAY
# For an alert that gets no recovery. Alertmanager notifies only of one that outlasts `group_wait` or `group_interval`.
_NOTICE_TTL_SECONDS = 15 * MINUTE
# The API requires resending resolved alerts, so that a peer that was unavailable also receives them.
_RESOLVED_RESEND_SECONDS = 5 * MINUTE
_MAX_REQUEST_BYTES = 1_000_000  # nginx's default limit is 1 MiB
_MAX_SUMMARY_LENGTH = 1024


@dataclass
class _Resolution:
    encoded_alert: bytes
    resolve_time: float
    is_confirmed: bool = False  # every peer has accepted it in a refresh


class AlertmanagerChannel(Channel):
    tracks_incidents = True
    refresh_interval = MINUTE

    def __init__(self, settings: AlertmanagerSettings) -> None:
        self._cluster = AlertmanagerCluster(settings)
        self._labels = {"severity": "critical", **settings.labels}
        self._resolutions: dict[AlertKey, _Resolution] = {}
        self._refresh_queue: list[AlertKey] = []

    def send_message(self, message: Message, delivered: Sequence[str] = ()) -> None:
        if message.type is MessageType.RECOVERY:
            self._send_alerts(message, delivered, ttl_seconds=0)
        else:
            self._send_alerts(message, delivered, _ALERT_TTL_SECONDS if message.incidents else _NOTICE_TTL_SECONDS)

    def send_test_message(self, page: Message) -> None:
        self._send_alerts(page, (), _NOTICE_TTL_SECONDS)

    def _send_alerts(self, message: Message, delivered: Sequence[str], ttl_seconds: float) -> None:
        sent_ids, description, now = dict.fromkeys(delivered), build_description(message), time.time()
        alerts = (
            ((message.team, incident.id), self._encode_alert(message, incident, description, ttl_seconds))
            for incident in get_incidents(message)
            if incident.id not in sent_ids
        )
        for batch in _split_into_batches(alerts):
            for key, encoded_alert in batch.items():
                if message.type is MessageType.RECOVERY:
                    self._resolutions[key] = _Resolution(encoded_alert, now)
                else:
                    self._resolutions.pop(key, None)
            try:
                self._post_batch(batch)
            except DeliveryError as error:
                error.delivered = tuple(sent_ids)
                raise
            sent_ids |= dict.fromkeys(incident_id for _, incident_id in batch)

    def refresh_alerts(self, open_pages: Sequence[Message]) -> None:
        """Resend one request's worth of the open and recently resolved alerts, in round-robin order."""
        open_incidents = {(page.team, item.id): (page, item) for page in open_pages for item in page.incidents}
        self._prune_resolutions(open_incidents)
        current_keys = dict.fromkeys((*self._resolutions, *open_incidents))
        queue = list(dict.fromkeys((*(key for key in self._refresh_queue if key in current_keys), *current_keys)))
        descriptions: dict[str, str] = {}  # by message id; thousands of alerts can share one long text

        def encode_alert(key: AlertKey) -> bytes:
            if key in self._resolutions:
                return self._resolutions[key].encoded_alert
            page, incident = open_incidents[key]
            if page.id not in descriptions:
                descriptions[page.id] = build_description(page)
            return self._encode_alert(page, incident, descriptions[page.id], _ALERT_TTL_SECONDS)

        batch = next(_split_into_batches((key, encode_alert(key)) for key in queue), {})
        self._refresh_queue = queue[len(batch) :] + queue[: len(batch)]
        if batch and self._post_batch(batch):
            for key in batch.keys() & self._resolutions.keys():
                self._resolutions[key].is_confirmed = True

    def _prune_resolutions(self, open_keys: Container[AlertKey]) -> None:
        """Remove the resolutions that need no resending. One that a peer has missed is kept until its alert expires."""
        now = time.time()
        for key, resolution in list(self._resolutions.items()):
            is_obsolete = resolution.is_confirmed or key in open_keys
            if now - resolution.resolve_time > (_RESOLVED_RESEND_SECONDS if is_obsolete else _ALERT_TTL_SECONDS):
                del self._resolutions[key]

    def _post_batch(self, batch: dict[AlertKey, bytes]) -> bool:
        return self._cluster.post_alerts(list(batch.values()), [key for key in batch if key in self._resolutions])

    def _encode_alert(self, message: Message, incident: IncidentSummary, description: str, ttl_seconds: float) -> bytes:
        now = time.time()
        return encode_json(
            {
                # Labels are the alert's identity. The kind and the names can change while an incident is open.
                "labels": {
                    **self._labels,
                    "alertname": ALERT_NAME,
                    "incident": incident.id,
                    "team": message.team,
                    "source": incident.source,
                },
                "annotations": {
                    "summary": collapse_to_single_line(incident.title, _MAX_SUMMARY_LENGTH),
                    "description": description,
                    **build_details(incident, message.language),
                },
                "startsAt": format_iso_time(min(incident.opened, now)),
                "endsAt": format_iso_time(now + ttl_seconds),
                **({"generatorURL": url} if (url := get_valid_url(incident)) else {}),
            }
        )


def _split_into_batches(alerts: Iterable[tuple[AlertKey, bytes]]) -> Iterator[dict[AlertKey, bytes]]:
    """Yield `alerts` in batches whose JSON array has at most `_MAX_REQUEST_BYTES`."""
    batch: dict[AlertKey, bytes] = {}
    batch_bytes = len("[]")
    for key, encoded_alert in alerts:
        if batch and batch_bytes + len(encoded_alert) > _MAX_REQUEST_BYTES:
            yield batch
            batch, batch_bytes = {}, len("[]")
        batch[key] = encoded_alert
        batch_bytes += len(encoded_alert) + len(",")
    if batch:
        yield batch
