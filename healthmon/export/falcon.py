"""The exporter that pushes samples in Open-Falcon's format, which Nightingale also accepts."""

import hashlib
import logging
import re
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from itertools import islice, starmap

import msgspec

from healthmon.config.settings import FalconSettings
from healthmon.errors import DeliveryError
from healthmon.export.samples import Labels, Sample
from healthmon.export.text_format import SURROGATE_HANDLER
from healthmon.transport.http_client import HttpClient

logger = logging.getLogger(__name__)

_BATCH_SIZE = 1000
_TIMEOUT_SECONDS = 10.0
_MAX_SERIES_BYTES = 510  # metric name plus tags; Open-Falcon silently discards a longer series
_MAX_METRIC_NAME_BYTES = 70
_PROCESS_METRIC_PREFIXES = ("healthmon_healthy", "healthmon_on_duty", "process_")
_UNSAFE_TAG_CHARACTERS = re.compile(
    r"[,\s\x00-\x1f]"
)  # tags have no escapes: commas split them, and spaces are deleted


class FalconPoint(msgspec.Struct, rename="camel", gc=False):
    endpoint: str
    metric: str
    timestamp: int
    step: int
    value: float
    tags: str
    counter_type: str = "GAUGE"  # also for counters, so that their values equal those in Prometheus


class _TransferCounts(msgspec.Struct, rename="pascal"):
    invalid: int


class _FalconPushResponse(msgspec.Struct):
    fail: int | None = None  # Nightingale
    data: _TransferCounts | None = None  # Open-Falcon's transfer


class FalconPusher:
    def __init__(
        self,
        settings: FalconSettings,
        get_samples: Callable[[], Iterable[Sample]],
        clock: Callable[[], float],
        replica_name: str = "",
    ) -> None:
        """Set `replica_name` to tag the series that describe this process, which other replicas also push."""
        self._replica_labels = (("replica", replica_name),)
        self._settings, self._get_samples, self._clock = settings, get_samples, clock
        self._http_client = HttpClient(_TIMEOUT_SECONDS)
        self._last_error = ""

    def push_samples(self) -> None:
        """Push all current samples, and log an error only if it differs from the previous push's.

        A failed push is not retried, because the next one has newer values.
        """
        try:
            rejected_count = sum(map(self._send_batch, self._generate_batches()))
            error_message = f"the receiver rejected {rejected_count:,} points" if rejected_count else ""
        except DeliveryError as error:
            error_message = str(error)
        if error_message and error_message != self._last_error:
            logger.warning("falcon: %s", error_message)
        elif self._last_error and not error_message:
            logger.info("falcon: push succeeded after an earlier error")
        self._last_error = error_message

    def _generate_batches(self) -> Iterator[list[FalconPoint]]:
        endpoint, now, step = self._settings.endpoint, int(self._clock()), int(self._settings.step)
        format_tags = cache(_format_tags)  # most label sets recur in a dozen metrics

        def build_point(name: str, labels: Labels, value: float) -> FalconPoint:
            if name.startswith(_PROCESS_METRIC_PREFIXES):
                labels = (*labels, *self._replica_labels)
            return FalconPoint(endpoint, name, now, step, float(value), format_tags(labels))

        points = starmap(build_point, self._get_samples())
        while batch := list(islice(points, _BATCH_SIZE)):
            yield batch

    def _send_batch(self, batch: list[FalconPoint]) -> int:
        """Post `batch` and return the number of rejected points."""
        response_body = self._http_client.post_body(
            self._settings.url.get_secret_value(), msgspec.json.encode(batch)
        ).body
        if response_body.strip() == b"success":  # falcon-agent's only response
            return 0
        try:
            response = msgspec.json.decode(response_body, type=_FalconPushResponse)
        except msgspec.DecodeError:
            response = _FalconPushResponse()
        rejected_count = response.data.invalid if response.data else response.fail
        if rejected_count is None:
            raise DeliveryError(
                "the response body is not a Falcon push result; "
                "expected `falcon.url` to end in /v1/push, /api/push or /openfalcon/push"
            )
        return rejected_count


def _format_tags(labels: Labels) -> str:
    """Format `labels` as Falcon tags, truncating the longest values only if the size limit is exceeded."""
    labels = tuple(
        (name, value.encode("utf-8", SURROGATE_HANDLER).decode()) for name, value in labels if value and name != "url"
    )
    max_tags_bytes = max_value_bytes = _MAX_SERIES_BYTES - _MAX_METRIC_NAME_BYTES
    while (
        len((tags := ",".join(f"{k}={_sanitize_tag_value(v, max_value_bytes)}" for k, v in labels)).encode())
        > max_tags_bytes
    ):
        max_value_bytes //= 2
    return tags


def _sanitize_tag_value(value: str, max_value_bytes: int) -> str:
    """Return `value` with unsafe characters replaced, truncated to `max_value_bytes`.

    A modified value gets a hash of the original as a suffix, so that distinct names remain distinct.
    """
    original = value.encode()
    if len(original) <= max_value_bytes and not _UNSAFE_TAG_CHARACTERS.search(value):
        return value
    prefix = _UNSAFE_TAG_CHARACTERS.sub("_", value).encode()[:max_value_bytes].decode(errors="ignore")
    return f"{prefix}~{hashlib.sha256(original).hexdigest()[:8]}"
