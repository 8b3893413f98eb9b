"""Settings classes of the `channels` section."""

import re
from email.utils import parseaddr
from typing import Annotated, Any, Literal, Self
from urllib.parse import parse_qs, urlsplit

from pydantic import AfterValidator, Field, SecretStr, StrictBool, model_validator

from healthmon.config.fields import ConfigSection, Duration, OneOrMany

_SMTP_PORTS = {"starttls": 587, "ssl": 465, "none": 25}
_RESERVED_LABELS = ("alertname", "incident", "team", "source")
# The URLs of Apprise's services that open and resolve alerts: their schemes, then the hosts of their native URLs.
_APPRISE_INCIDENT_URL = re.compile(
    r"(amonit|firehydrant|goalerts?|ilert|incidentio|jira|opsgenie|opsimates?|pagerduty|pagertree|signl4|splunk"
    r"|squadcast|teampager|victorops)://"
    r"|https?://[\w.-]+\.(amonit\.dev|firehydrant\.com|incident\.io|squadcast\.com|victorops\.com)/",
    re.IGNORECASE,
)


def _validate_http_url(secret: SecretStr) -> SecretStr:
    url = secret.get_secret_value().strip()
    if not re.fullmatch(r"(?i)https?://([^\s/]*@)?([\w.-]+|\[[0-9a-f:.]+\])(:\d{1,5})?([/?]\S*)?", url):
        raise ValueError("invalid HTTP URL; expected a value like https://HOST/PATH")
    return SecretStr(url)


def _validate_header_value(secret: SecretStr) -> SecretStr:
    value = secret.get_secret_value().strip()
    if not (value.isascii() and value.isprintable()):
        raise ValueError("invalid header value; expected one line of printable ASCII")
    return SecretStr(value)


def _validate_mailbox(text: str) -> str:
    address = parseaddr(text)[1]
    if text.count("@") != 1 or not text.isprintable() or not re.fullmatch(r"[!-~]+@[\w.-]+", address, re.ASCII):
        raise ValueError(
            f"{text!r} is not one e-mail address; expected a value like a@example.com, or several as a list"
        )
    return text


def _build_pattern_validator(pattern: str, error_message: str) -> AfterValidator:
    def validate_text(text: str) -> str:
        if not re.fullmatch(pattern, text):
            raise ValueError(error_message)
        return text

    return AfterValidator(validate_text)


Host = Annotated[
    str,
    _build_pattern_validator(
        r"[\w-]{1,63}(\.[\w-]{1,63})*\.?|([0-9a-fA-F]*:){2,7}[0-9a-fA-F]*",
        "invalid host name; expected a value like smtp.example.com, with the port in `port`",
    ),
]
HeaderName = Annotated[
    str, _build_pattern_validator(r"[A-Za-z0-9_-]+", "invalid header name; expected only letters, digits, - and _")
]
LabelName = Annotated[
    str, _build_pattern_validator(r"[A-Za-z_][A-Za-z0-9_]*", "invalid label name; expected only letters, digits and _")
]
HttpUrlSecret = Annotated[SecretStr, AfterValidator(_validate_http_url)]
Headers = dict[HeaderName, Annotated[SecretStr, AfterValidator(_validate_header_value)]]
Mailbox = Annotated[str, AfterValidator(_validate_mailbox)]
Mention = Annotated[
    str,
    _build_pattern_validator(
        r"[A-Za-z0-9_+-][A-Za-z0-9_.@+-]{0,63}", "expected all, a user id or a mobile number, without a leading @"
    ),
]
TimeoutSeconds = Annotated[Duration, Field(gt=0, le=300)]
BodyFormat = Literal["json", "form", "xml", "text"]


class BaseChannelSettings(ConfigSection):
    type: str
    voice: bool = False  # a voice channel makes phone calls: it has a call budget, and does not ring for a recovery
    calls_per_hour: Annotated[int, Field(ge=1)] = 5
    calls_per_day: Annotated[int, Field(ge=1)] = 20
    timeout: TimeoutSeconds = 10.0  # total for one request and its response, even if data arrives slowly

    @property
    def tracks_incidents(self) -> bool:
        """Whether the channel opens an alert for each incident in another system, and needs its recovery."""
        return False

    @property
    def is_digest_supported(self) -> bool:
        return not self.tracks_incidents


class LogSettings(BaseChannelSettings):
    type: Literal["log"]


class SuccessSettings(ConfigSection):
    """The conditions that the body of a successful response meets."""

    fields: dict[str, Annotated[OneOrMany[StrictBool | str], Field(min_length=1)]] = Field(default_factory=dict)
    regex: re.Pattern[str] | None = None

    @model_validator(mode="after")
    def _check_conditions(self) -> Self:
        if not self.fields and self.regex is None:
            raise ValueError("expected `fields`, like {code: 0}, or `regex`")
        return self


class WebhookSettings(BaseChannelSettings):
    type: Literal["webhook"]
    url: HttpUrlSecret
    headers: Headers = Field(default_factory=dict)
    body: SecretStr | None = None
    format: BodyFormat = "json"
    max_bytes: Annotated[int, Field(ge=1000)] = 2**20  # of a request's body; nginx's default limit
    success: SuccessSettings | None = None

    @model_validator(mode="after")
    def _check_body(self) -> Self:
        if self.body is not None:
            from healthmon.config.body_template import BodyTemplate  # deferred, since it imports Jinja2

            BodyTemplate(self.body.get_secret_value(), self.format).validate_template()
        elif self.format != "json":
            raise ValueError(f"`format: {self.format}` requires a `body` template")
        return self


class EmailSettings(BaseChannelSettings):
    type: Literal["email"]
    host: Host
    port: Annotated[int, Field(ge=1, le=65535)] | None = None
    tls: Literal["starttls", "ssl", "none"] | None = None
    sender: Mailbox = Field(alias="from")
    to: Annotated[OneOrMany[Mailbox], Field(min_length=1)]
    username: str | None = None
    password: SecretStr | None = None
    timeout: TimeoutSeconds = 30.0

    @model_validator(mode="after")
    def _check_login(self) -> Self:
        if self.username and self.password is None:
            raise ValueError("`username` requires a `password`")
        if self.password and not f"{self.username}{self.password.get_secret_value()}".isascii():
            raise ValueError("`username` and `password` must be ASCII")
        return self

    @property
    def encryption(self) -> str:
        return self.tls or ("ssl" if self.port == _SMTP_PORTS["ssl"] else "starttls")

    @property
    def address(self) -> tuple[str, int]:
        return self.host, self.port or _SMTP_PORTS[self.encryption]


class AlertmanagerSettings(BaseChannelSettings):
    type: Literal["alertmanager"]
    url: Annotated[OneOrMany[HttpUrlSecret], Field(min_length=1)]  # every peer of the cluster
    headers: Headers = Field(default_factory=dict)
    labels: dict[LabelName, str] = Field(default_factory=dict)

    @property
    def tracks_incidents(self) -> bool:
        return True

    @model_validator(mode="after")
    def _check_labels(self) -> Self:
        if reserved_labels := [name for name in self.labels if name in _RESERVED_LABELS]:
            raise ValueError(
                f"labels: {reserved_labels[0]!r} is reserved; expected none of {', '.join(_RESERVED_LABELS)}"
            )
        return self


class PagerDutySettings(BaseChannelSettings):
    type: Literal["pagerduty"]
    routing_key: Annotated[SecretStr, Field(min_length=32, max_length=32)]
    url: HttpUrlSecret = SecretStr("https://events.pagerduty.com/v2/enqueue")
    severity: Literal["critical", "error", "warning", "info"] = "critical"

    @property
    def tracks_incidents(self) -> bool:
        return True


class ChatBotSettings(BaseChannelSettings):
    url: HttpUrlSecret
    keyword: Annotated[str, Field(max_length=50)] = ""
    mention: Annotated[OneOrMany[Mention], Field(max_length=50)] = ()


class DingTalkSettings(ChatBotSettings):
    type: Literal["dingtalk"]
    secret: SecretStr | None = None


class WeComSettings(ChatBotSettings):
    type: Literal["wecom"]


class FeishuSettings(ChatBotSettings):
    type: Literal["feishu"]
    secret: SecretStr | None = None


class AppriseSettings(BaseChannelSettings):
    type: Literal["apprise"]
    url: SecretStr
    timeout: TimeoutSeconds = 30.0

    @model_validator(mode="before")
    @classmethod
    def _set_voice_default(cls, values: Any) -> Any:
        if isinstance(values, dict) and isinstance(values.get("url"), str) and _is_twilio_call(values["url"]):
            return {"voice": True, **values}
        return values

    @property
    def tracks_incidents(self) -> bool:
        return bool(_APPRISE_INCIDENT_URL.match(self.url.get_secret_value().strip()))


def _is_twilio_call(url: str) -> bool:
    scheme, _, remainder = url.strip().lower().partition("://")
    # Apprise accepts any prefix of "call" as the method.
    methods = parse_qs(urlsplit("?" + remainder.partition("?")[2]).query).get("method", [])
    return scheme == "twilio" and any("call".startswith(method) for method in methods)


ChannelSettings = Annotated[
    LogSettings
    | WebhookSettings
    | EmailSettings
    | AlertmanagerSettings
    | PagerDutySettings
    | DingTalkSettings
    | WeComSettings
    | FeishuSettings
    | AppriseSettings,
    Field(discriminator="type"),
]
