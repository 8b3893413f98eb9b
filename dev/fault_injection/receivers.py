"""Loopback receivers that apply each service's credentials and size limit, and record what they accept."""

import email
import email.policy
import hmac
import json
import logging
import ssl
from base64 import b64encode
from collections.abc import Callable
from contextlib import ExitStack
from enum import Enum, auto
from pathlib import Path
from typing import Any, ClassVar
from urllib.parse import parse_qsl, urlsplit

import trustme

from dev.fault_injection.checker.records import CampaignEvidence, Delivery
from dev.fault_injection.secret_generator import SecretGenerator
from dev.testing.receivers import WebhookRequest, WebhookResponse, start_mail_server, start_webhook_receiver
from dev.testing.servers import HOST

_MAILBOX = "data@example.com"


class Rejection(Enum):
    TRANSIENT = auto()
    CREDENTIAL = auto()  # the token or the recipient no longer exists
    CONTENT = auto()
    SIZE = auto()


class ChannelReceiver:
    """The service behind one channel."""

    name: ClassVar[str]
    max_size_bytes: ClassVar[int]

    def __init__(self, evidence: CampaignEvidence, secrets: SecretGenerator, get_time: Callable[[], float]) -> None:
        self._evidence, self._get_time = evidence, get_time
        self.token = secrets.create_secret(f"the token of the channel {self.name}")
        self._signing_key = secrets.create_secret(f"the second credential of the channel {self.name}")
        self._rejection: Rejection | None = None
        self.rejected_text: str | None = None  # a message that contains it is rejected for its content
        self.content_rejection_count = 0

    @property
    def is_working(self) -> bool:
        return self._rejection is None

    def set_rejection(self, rejection: Rejection | None) -> None:
        """Reject every message from now on, or accept messages again if `rejection` is None."""
        self._rejection = rejection

    def start(self, stack: ExitStack, directory: Path) -> dict[str, object]:
        """Start the server, and return the channel's config."""
        raise NotImplementedError

    def _receive_message(self, content: str, size: int, is_authorized: bool, **fields: Any) -> Rejection | None:
        """Record a message and return None, or return why it is rejected. `content` excludes the credentials."""
        self._evidence.record_output("messages", content.encode())
        if self._rejection or not is_authorized:
            return self._rejection or Rejection.CREDENTIAL
        if size > self.max_size_bytes:
            self._evidence.oversized_messages.append((self.name, size))
            return Rejection.SIZE
        if self.rejected_text and self.rejected_text in content:
            self.content_rejection_count += 1
            return Rejection.CONTENT
        self._evidence.deliveries.append(Delivery(self.name, self._get_time(), **fields))
        return None


class HttpReceiver(ChannelReceiver):
    @property
    def is_working(self) -> bool:
        return super().is_working and not self.server.hang

    def start(self, stack: ExitStack, directory: Path) -> dict[str, object]:
        self.server = stack.enter_context(start_webhook_receiver(self._handle_request))
        return self._build_config(self.server.url)

    def _build_config(self, url: str) -> dict[str, object]:
        raise NotImplementedError

    def _handle_request(self, request: WebhookRequest) -> WebhookResponse:
        raise NotImplementedError

    def _format_error(self, rejection: Rejection | None) -> str:
        """Return the text of a response. An error quotes the token, as some services do."""
        return f"request with {self.token} rejected" if rejection else "ok"


class NginxWebhookReceiver(HttpReceiver):
    name = "pager"
    max_size_bytes = 2**20  # nginx's default `client_max_body_size`
    status_override: int | None = None  # replaces the status of a rejection
    _STATUS_CODES: ClassVar = {
        None: 200,
        Rejection.TRANSIENT: 503,
        Rejection.CREDENTIAL: 404,
        Rejection.CONTENT: 422,
        Rejection.SIZE: 413,
    }

    def _build_config(self, url: str) -> dict[str, object]:
        headers = {"Authorization": f"Bearer {self._signing_key}"}
        return {"type": "webhook", "url": f"{url}/{self.token}", "headers": headers}

    def _handle_request(self, request: WebhookRequest) -> WebhookResponse:
        body = request.json
        rejection = self._receive_message(
            json.dumps(body, ensure_ascii=False),
            len(request.body),
            request.path.endswith(self.token) and request.headers["Authorization"] == f"Bearer {self._signing_key}",
            title=body["title"],
            text=body["text"],
            message_id=body["id"],
            team=body["team"],
            incident_count=len(body["incidents"]),
        )
        status = (rejection and self.status_override) or self._STATUS_CODES[rejection]
        return WebhookResponse(status, self._format_error(rejection).encode())


class PagerDutyReceiver(HttpReceiver):
    name = "duty"
    max_size_bytes = 512_000
    _STATUS_CODES: ClassVar = {None: 202, Rejection.TRANSIENT: 429}
    _MAX_SUMMARY_LENGTH, _MAX_KEY_LENGTH = 1024, 255

    def _build_config(self, url: str) -> dict[str, object]:
        return {"type": "pagerduty", "url": url, "routing_key": self.token}

    def _handle_request(self, request: WebhookRequest) -> WebhookResponse:
        event = request.json
        is_authorized = event.pop("routing_key") == self.token
        summary = event.get("payload", {}).get("summary", "")
        has_long_field = len(summary) > self._MAX_SUMMARY_LENGTH or len(event["dedup_key"]) > self._MAX_KEY_LENGTH
        rejection = self._receive_message(
            json.dumps(event, ensure_ascii=False),
            len(request.body) + self.max_size_bytes * has_long_field,
            is_authorized,
            title=summary,
            team=event.get("payload", {}).get("group"),
            alert_key=event["dedup_key"],
            is_resolve=event["event_action"] == "resolve",
        )
        return WebhookResponse(self._STATUS_CODES.get(rejection, 400), {"message": self._format_error(rejection)})


class ChatRobotReceiver(HttpReceiver):
    """A group robot, which reports errors inside HTTP 200."""

    _CODE_FIELD: ClassVar[str] = "errcode"
    _ERROR_CODES: ClassVar[dict[Rejection | None, int]]

    def _handle_request(self, request: WebhookRequest) -> WebhookResponse:
        text = self._get_text(request.json)
        title, _, remainder = text.partition("\n")
        size, is_authorized = self._measure_size(request), self._is_authorized(request)
        # The protocols have no message id, so a repeat is recognized by its text.
        rejection = self._receive_message(text, size, is_authorized, title=title, text=remainder, message_id=text)
        code = self._ERROR_CODES.get(rejection, 0)
        return WebhookResponse(200, {self._CODE_FIELD: code, "errmsg": self._format_error(rejection)})

    def _get_text(self, body: Any) -> str:
        return str(body["text"]["content"])

    def _measure_size(self, request: WebhookRequest) -> int:
        return len(request.body)

    def _is_authorized(self, request: WebhookRequest) -> bool:
        return self.token in request.path


class DingTalkReceiver(ChatRobotReceiver):
    name = "dingtalk"
    max_size_bytes = 20_000
    _ERROR_CODES: ClassVar = dict(zip(Rejection, (-1, 300001, 430102, 460101), strict=True))

    def _build_config(self, url: str) -> dict[str, object]:
        return {"type": "dingtalk", "url": f"{url}?access_token={self.token}", "secret": self._signing_key}

    def _is_authorized(self, request: WebhookRequest) -> bool:
        query = dict(parse_qsl(urlsplit(request.path).query))
        signature = _compute_signature(self._signing_key, f"{query['timestamp']}\n{self._signing_key}")
        return (query["access_token"], query["sign"]) == (self.token, signature)


class WeComReceiver(ChatRobotReceiver):
    name = "wecom"
    max_size_bytes = 2048
    _ERROR_CODES: ClassVar = dict(zip(Rejection, (45009, 93000, 40035, 40058), strict=True))

    def _build_config(self, url: str) -> dict[str, object]:
        return {"type": "wecom", "url": f"{url}?key={self.token}"}

    def _measure_size(self, request: WebhookRequest) -> int:
        return len(self._get_text(request.json).encode())


class FeishuReceiver(ChatRobotReceiver):
    name = "feishu"
    max_size_bytes = 20_000
    _CODE_FIELD = "code"
    _ERROR_CODES: ClassVar = dict(zip(Rejection, (11232, 19001, 11312, 9499), strict=True))

    def _build_config(self, url: str) -> dict[str, object]:
        return {"type": "feishu", "url": f"{url}/{self.token}", "secret": self._signing_key}

    def _get_text(self, body: Any) -> str:
        return str(body["content"]["text"])

    def _is_authorized(self, request: WebhookRequest) -> bool:
        signature = _compute_signature(f"{request.json['timestamp']}\n{self._signing_key}", "")
        return self.token in request.path and request.json["sign"] == signature


class SmtpReceiver(ChannelReceiver):
    """A mail server that requires STARTTLS and a login."""

    name = "mail"
    max_size_bytes = 10_240_000  # Postfix's default `message_size_limit`
    _REPLIES: ClassVar = {
        Rejection.TRANSIENT: "450 try later",
        Rejection.CREDENTIAL: "550 no such user",
        Rejection.CONTENT: "554 message content rejected",
        Rejection.SIZE: "552 message size exceeds the limit",
    }

    def start(self, stack: ExitStack, directory: Path) -> dict[str, object]:
        logging.getLogger("mail.log").disabled = True  # aiosmtpd logs each login, and each client that is killed
        authority, tls_context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        authority.issue_cert(HOST).configure_cert(tls_context)
        self.certificate_path = directory / "authority.pem"
        authority.cert_pem.write_to_path(self.certificate_path)
        server = stack.enter_context(start_mail_server(starttls=tls_context, login=("healthmon", self.token)))
        server.check_content, self._recipient_rejections = self._handle_mail, server.rejections
        login = {"username": "healthmon", "password": self.token}
        return {"type": "email", "host": HOST, "port": server.port, "from": "hm@example.com", "to": _MAILBOX} | login

    def set_rejection(self, rejection: Rejection | None) -> None:
        super().set_rejection(rejection)
        self._recipient_rejections.clear()
        if rejection:
            self._recipient_rejections[_MAILBOX] = self._REPLIES[rejection]

    def _handle_mail(self, content: bytes) -> str | None:
        mail: Any = email.message_from_bytes(content, policy=email.policy.default)
        parts = {part.get_content_type(): part.get_content() for part in mail.walk() if not part.is_multipart()}
        rejection = self._receive_message(
            "\n".join([*mail.values(), *parts.values()]),
            len(content),
            is_authorized=True,
            title=str(mail["Subject"]),
            text=parts["text/plain"].replace("\r\n", "\n"),
            message_id=str(mail["Message-ID"]),
            csv=parts.get("text/csv", "").removeprefix("\ufeff"),
        )
        return rejection and self._REPLIES[rejection]


RECEIVER_TYPES = NginxWebhookReceiver, PagerDutyReceiver, DingTalkReceiver, WeComReceiver, FeishuReceiver, SmtpReceiver
CHANNEL_NAMES = tuple(receiver_type.name for receiver_type in RECEIVER_TYPES)


def _compute_signature(key: str, text: str) -> str:
    return b64encode(hmac.digest(key.encode(), text.encode(), "sha256")).decode()
