"""One notification through an Apprise plugin: its size limit, its result for each target, and its errors."""

import json
import logging
import sys
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from hashlib import sha256
from typing import Any

from apprise import Apprise, AppriseAsset, NotifyBase, NotifyFormat, NotifyType
from apprise.conversion import convert_between

from healthmon.channels.apprise_requests import request_errors
from healthmon.channels.text import collapse_to_single_line, count_utf8_bytes, join_title_and_text, truncate_text
from healthmon.errors import DeliveryError, UsageError
from healthmon.model.messages import Message
from healthmon.transport.failures import merge_errors
from healthmon.transport.http_client import encode_json
from healthmon.transport.timeouts import call_with_timeout

_REQUEST_ENVELOPE_BYTES = 1000
# By plugin class, for the services whose `body_maxlen` is not in characters of the converted text.
_SIZE_FUNCTIONS: dict[str, Callable[[str], int]] = {
    "NotifyDingTalk": lambda text: len(json.dumps(text)) + _REQUEST_ENVELOPE_BYTES,
    "NotifyFeishu": lambda text: len(encode_json(text)) + _REQUEST_ENVELOPE_BYTES,
    "NotifyLark": lambda text: len(encode_json(text)) + _REQUEST_ENVELOPE_BYTES,
}

# The log records of these libraries can contain URLs and headers, which can contain tokens.
for name in "apprise", "urllib3", "oauthlib", "requests_oauthlib":
    logging.getLogger(name).setLevel(logging.CRITICAL)
    logging.getLogger(name).propagate = False


@dataclass
class _TargetResults:
    """The hashes of the targets that have received a message. A target itself can be a secret."""

    earlier: Sequence[str]
    current: list[str] = field(default_factory=list)


_target_results: ContextVar[_TargetResults] = ContextVar("target_results")


def create_service(url: str) -> NotifyBase:
    """Return the Apprise plugin for `url`. Raises UsageError if Apprise rejects it."""
    # A 301 or 302 would repeat the request as a GET without the message, whose success would count as a delivery.
    service: Any = Apprise.instantiate(url, AppriseAsset(http_redirects=False, service_timeout=0))
    if service is None or not service.enabled:
        raise UsageError("Apprise rejected the channel's `url`; run `apprise --dry-run -vv -b test URL` for details")
    service.retry, service.optional = 0, False  # the outbox retries, and must see every failure

    def hash_target(target: object) -> str:
        return sha256(repr((url, target)).encode()).hexdigest()[:16]

    def is_delivered(target: object, per_message: bool = False) -> bool:
        return not per_message and hash_target(target) in _target_results.get().earlier

    def mark_delivered(target: object, per_message: bool = False) -> None:
        if not per_message:  # which marks an icon, not the text
            _target_results.get().current.append(hash_target(target))

    # Plugins call these for each target, but Apprise's own versions keep the results only within one call.
    service.is_delivered, service.mark_delivered = is_delivered, mark_delivered
    plugin: NotifyBase = service
    return plugin


def send_notification(
    service: NotifyBase, title: str, body: str, notify_type: NotifyType, timeout: float, delivered: Sequence[str] = ()
) -> None:
    """Notify the targets of `service` that are not in `delivered`. Raises DeliveryError if any of them fails."""
    targets = _TargetResults(delivered)
    errors: list[DeliveryError] = []

    def notify_targets() -> bool:
        _target_results.set(targets)
        request_errors.set(errors)
        # Without NotifyFormat.TEXT, Apprise does not escape markup and mentions.
        return bool(Apprise(service).notify(body, title, notify_type, NotifyFormat.TEXT))

    try:
        if call_with_timeout(timeout, notify_targets):
            return
    except TimeoutError:
        errors.append(DeliveryError(f"no response within the timeout of {timeout:g} s", may_have_arrived=True))
    if not errors:  # the service does not use HTTP, or reported the failure in a 2xx response
        errors.append(DeliveryError("run `apprise -vv -b test URL` for the cause", may_have_arrived=True))
    causes = "; ".join(dict.fromkeys(map(str, errors)))
    error = merge_errors(
        f"{service.service_name} did not accept the message: {causes}", errors, [*delivered, *targets.current]
    )
    error.may_have_arrived |= len(service) > 1
    raise error


def build_title_and_body(service: NotifyBase, message: Message, max_body_size: int = sys.maxsize) -> tuple[str, str]:
    """Return the title and body of `message`, truncated to the limits of `service` and to `max_body_size`."""
    has_shared_limit = service.overflow_amalgamate_title or type(service).__name__ in _SIZE_FUNCTIONS
    if service.title_maxlen > 0 and not has_shared_limit and message.text:
        bytes_per_character = 4 if service.maxlen_in_bytes and not message.title.isascii() else 1
        title, body = collapse_to_single_line(message.title, service.title_maxlen // bytes_per_character), message.text
    else:
        title, body = "", join_title_and_text(message)
    max_size = min(service.body_maxlen, max_body_size)
    return title, truncate_text(
        body,
        max_size,
        message.language,
        lambda text: len(text) if len(text) > max_size else _measure_size(service, text),
    )


def _measure_size(service: NotifyBase, text: str) -> int:
    """Return the size of `text` as the service counts it, or a size above any limit if it has too many lines."""
    if 0 < service.body_max_line_count <= text.count("\n"):
        return sys.maxsize
    if type(service).__name__ != "NotifyTelegram":  # which counts the text without its markup
        text = convert_between(NotifyFormat.TEXT, service.resolve_format(NotifyFormat.TEXT), text)  # type: ignore[no-untyped-call]
    default_function = count_utf8_bytes if service.maxlen_in_bytes else _count_utf16_units
    crlf_text = text.replace("\n", "\r\n")  # as Apprise rewrites it for several services
    return _SIZE_FUNCTIONS.get(type(service).__name__, default_function)(crlf_text)


def _count_utf16_units(text: str) -> int:
    """Return the length of `text` in UTF-16 code units, in which many services and SMS count characters."""
    return len(text.encode("utf-16-le")) // 2
