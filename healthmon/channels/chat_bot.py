"""The base class of the DingTalk, WeCom and Feishu group bot channels.

They send plain text, the message type with the least markup.
"""

import hmac
import json
import re
from base64 import b64encode
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from healthmon.channels.base import Channel
from healthmon.channels.text import join_title_and_text, truncate_text
from healthmon.config.channels import ChatBotSettings
from healthmon.errors import DeliveryError, DeliveryErrorKind
from healthmon.model.messages import Message, MessageType
from healthmon.transport.http_client import HttpClient, HttpResponse, encode_json

MENTION_ALL = "all"
_BUSY_CODE = -1


class ChatBotChannel(Channel):
    service_name: ClassVar[str]
    max_size_bytes: ClassVar[int]  # as returned by `measure_size`
    code_fields: ClassVar[tuple[str, ...]] = ("errcode",)
    rate_limit_delays: ClassVar[Mapping[int, float]]  # error code: retry delay in seconds
    permanent_errors: ClassVar[Mapping[int, str]]  # error code: cause and remedy
    rejections: ClassVar[Mapping[int, str]] = {}  # the same, for the codes that concern one message

    def __init__(self, settings: ChatBotSettings) -> None:
        self._settings = settings
        self._http_client = HttpClient(settings.timeout)

    def build_body(self, text: str, mentions: Sequence[str]) -> dict[str, Any]:
        raise NotImplementedError

    def build_url(self) -> str:
        return self._settings.url.get_secret_value()

    def measure_size(self, text: str, mentions: Sequence[str]) -> int:
        return len(encode_json(self.build_body(text, mentions)))

    def send_message(self, message: Message, delivered: Sequence[str] = ()) -> None:
        mentions = self._settings.mention if message.type in (MessageType.PAGE, MessageType.UPDATE) else ()
        text = _escape_markup(join_title_and_text(message))
        if self._settings.keyword:
            text = f"[{self._settings.keyword}] {text}"
        text = truncate_text(
            text, self.max_size_bytes, message.language, lambda text: self.measure_size(text, mentions)
        )
        body = encode_json(self.build_body(text, mentions))
        self._check_response(self._http_client.send_request("POST", self.build_url(), body))

    def _check_response(self, response: HttpResponse) -> None:
        """Raise DeliveryError unless `response` has a 2xx status and error code 0.

        A known code takes precedence over the status: errors come with HTTP 200, and some of Feishu's with 400.
        """
        code = self._parse_error_code(response.body)
        if code is None:
            response.check_status()
            raise DeliveryError(f"the response has no {self.service_name} error code; check `url` and any proxy")
        reason = f"{self.service_name} rejected the message (code {code})"
        if code in self.rate_limit_delays:
            raise DeliveryError(
                f"{self.service_name} rate limit exceeded (code {code})", retry_after=self.rate_limit_delays[code]
            )
        if code in self.permanent_errors:
            raise DeliveryError(f"{reason}: {self.permanent_errors[code]}", DeliveryErrorKind.PERMANENT)
        if code in self.rejections:
            raise DeliveryError(f"{reason}: {self.rejections[code]}", DeliveryErrorKind.REJECTED)
        response.check_status()
        if code == _BUSY_CODE:
            raise DeliveryError(f"{self.service_name} is busy (code {code})")
        if code:
            raise DeliveryError(
                f"{reason}: look the code up in {self.service_name}'s documentation", DeliveryErrorKind.REJECTED
            )

    def _parse_error_code(self, response_body: bytes) -> int | None:
        try:
            fields = json.loads(response_body)
            return int(next(fields[name] for name in self.code_fields if name in fields))
        except (ValueError, TypeError, StopIteration):
            return None


def compute_signature(key: str, text: str) -> str:
    return b64encode(hmac.digest(key.encode(), text.encode(), "sha256")).decode()


def is_mobile_number(mention: str) -> bool:
    return bool(re.fullmatch(r"1\d{10}|\+[\d-]+", mention))


def _escape_markup(text: str) -> str:
    """Escape mention and link markup, which works even in plain text.

    The forms are `<at ...>`, `<@user>`, `<a href>` and `[text](url)`.
    """
    return re.sub(r"<(?=\s*[@/A-Za-z])", "＜", text).replace("](", "] (")
