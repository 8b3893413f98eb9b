"""A client of Alertmanager's API v2 that sends each request to every peer of a cluster."""

import logging
import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from urllib.parse import urlencode

import msgspec

from healthmon.config.channels import AlertmanagerSettings
from healthmon.errors import DeliveryError
from healthmon.transport.failures import merge_errors
from healthmon.transport.http_client import HttpClient, encode_json

logger = logging.getLogger(__name__)

ALERT_NAME = "HealthmonIncident"
_ALERTS_PATH = "/api/v2/alerts"
_MAX_IDS_PER_QUERY = 100

AlertKey = tuple[str, str]  # team and incident id


class _FiringAlert(msgspec.Struct, rename="camel"):
    labels: dict[str, str]
    annotations: dict[str, str]
    updated_at: str


class AlertmanagerCluster:
    def __init__(self, settings: AlertmanagerSettings) -> None:
        self._peer_urls = [
            url.get_secret_value().rstrip("/").removesuffix(_ALERTS_PATH) + _ALERTS_PATH for url in settings.url
        ]
        self._http_client = HttpClient(settings.timeout, settings.headers)

    def post_alerts(self, encoded_alerts: Sequence[bytes], resolved_keys: Sequence[AlertKey]) -> bool:
        """Post `encoded_alerts` to every peer, and return whether all accepted them. Raises DeliveryError if none did.

        `resolved_keys` are the keys of those that are resolved.
        """
        body = b"[" + b",".join(encoded_alerts) + b"]"
        with ThreadPoolExecutor(len(self._peer_urls)) as pool:
            futures = [pool.submit(self._post_to_peer, url, body, resolved_keys) for url in self._peer_urls]
        errors = {}
        for peer_number, future in enumerate(futures, 1):
            try:
                future.result()
            except DeliveryError as error:
                errors[peer_number] = error
        reason = "; ".join(f"peer {peer_number}: {error}" for peer_number, error in errors.items())
        if len(errors) == len(futures):
            raise merge_errors(reason, errors.values())
        if errors:
            logger.warning("Delivery failed for some Alertmanager peers: %s", reason)
        return not errors

    def _post_to_peer(self, url: str, body: bytes, resolved_keys: Sequence[AlertKey]) -> None:
        self._http_client.post_body(url, body)
        # The recovery has been delivered, and a proxy in front of the peer may allow no query.
        with suppress(DeliveryError, msgspec.DecodeError):
            for start in range(0, len(resolved_keys), _MAX_IDS_PER_QUERY):
                self._resolve_remaining_alerts(url, set(resolved_keys[start : start + _MAX_IDS_PER_QUERY]))

    def _resolve_remaining_alerts(self, url: str, keys: set[AlertKey]) -> None:
        """Resolve the alerts of `keys` that still fire on the peer at `url`.

        An alert still fires if `labels` changed since its page, or if the peer's clock has not reached its `endsAt`.
        """
        id_pattern = "|".join(re.sub(r"\W", ".", incident_id) for _, incident_id in keys)
        query = urlencode([("filter", f'alertname="{ALERT_NAME}"'), ("filter", f'incident=~"{id_pattern}"')])
        response = self._http_client.send_request("GET", f"{url}?{query}")
        response.check_status()
        resolved_alerts = [
            {"labels": alert.labels, "annotations": alert.annotations, "endsAt": alert.updated_at}
            for alert in msgspec.json.decode(response.body, type=list[_FiringAlert])
            if (alert.labels.get("team"), alert.labels.get("incident")) in keys
        ]
        if resolved_alerts:
            self._http_client.post_body(url, encode_json(resolved_alerts))
