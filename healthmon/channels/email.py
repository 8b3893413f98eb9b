"""The SMTP channel, which sends one e-mail to all recipients, with text, HTML and the digest's CSV."""

import re
import smtplib
import ssl
import time
from collections.abc import Sequence
from contextlib import closing, suppress
from datetime import UTC, datetime
from email import policy
from email.header import Header
from email.message import EmailMessage
from email.utils import formatdate, parseaddr
from functools import partial
from hashlib import sha256

from healthmon.channels.base import Channel
from healthmon.channels.size_limits import generate_bodies
from healthmon.channels.text import collapse_to_single_line, count_utf8_bytes, truncate_text
from healthmon.config.channels import EmailSettings
from healthmon.errors import DeliveryError, DeliveryErrorKind
from healthmon.model.messages import Message
from healthmon.transport.failures import build_connection_error
from healthmon.transport.smtp_client import open_smtp_connection
from healthmon.transport.timeouts import call_with_timeout

# Some relays reject 8-bit text, and refolding the subject would undo its encoding.
_EMAIL_POLICY = policy.SMTP.clone(cte_type="7bit", refold_source="none")
_MAX_SUBJECT_LENGTH = 200
_MAX_EMAIL_BYTES = 10_000_000  # within Postfix's default limit, which may apply at a later relay
_TOO_LARGE_CODE = 552
_LOGIN_MECHANISMS = ("PLAIN", "LOGIN", "CRAM-MD5")  # those that smtplib implements

RefusedRecipients = dict[str, tuple[int, bytes]]


class EmailChannel(Channel):
    def __init__(self, settings: EmailSettings) -> None:
        self._settings = settings
        self._sender = parseaddr(settings.sender)[1]
        self._recipients = list(dict.fromkeys(parseaddr(mailbox)[1] for mailbox in settings.to))
        # By default smtplib verifies no certificate.
        self._tls_context = ssl.create_default_context()

    def send_message(self, message: Message, delivered: Sequence[str] = ()) -> None:
        recipients = [address for address in self._recipients if address not in delivered]
        if not recipients:
            return
        refused = self._deliver_email(message, recipients)
        if refused:
            is_deferred = any(code < 500 for code, _ in refused.values())
            raise DeliveryError(
                "the mail server rejected the recipients "
                + ", ".join(f"{recipient} ({_format_smtp_reply(*reply)})" for recipient, reply in refused.items())
                + ("" if is_deferred else "; check `to`, and whether the server needs a `password` to relay"),
                DeliveryErrorKind.TRANSIENT if is_deferred else DeliveryErrorKind.PERMANENT,
                delivered=[address for address in self._recipients if address not in refused],
            )

    def _render_email(self, message: Message, max_part_bytes: int) -> bytes:
        """Return the e-mail, with its text and CSV truncated to `max_part_bytes`, and no HTML that exceeds it."""
        mail = EmailMessage(_EMAIL_POLICY)
        mail["From"] = self._settings.sender
        mail["To"] = ", ".join(self._settings.to)
        mail["Date"] = formatdate(message.at)
        # The Message-ID is identical on every attempt, so that a mailbox can detect duplicates.
        message_hash = sha256(f"{message.id} {message.team} {message.at}".encode()).hexdigest()[:32]
        mail["Message-ID"] = f"<{message_hash}@{self._sender.rpartition('@')[2]}>"
        mail["Auto-Submitted"] = "auto-generated"
        mail.set_raw("Subject", _encode_subject(message.title))
        mail.set_content(truncate_text(message.text, max_part_bytes, message.language))
        if message.html and count_utf8_bytes(message.html) <= max_part_bytes:
            mail.add_alternative(message.html, subtype="html")
        if message.csv:
            # Excel needs the byte-order mark to read UTF-8.
            csv_bytes = truncate_text(message.csv.removeprefix("\ufeff"), max_part_bytes, message.language).encode(
                "utf-8-sig"
            )
            filename = f"healthmon-{datetime.fromtimestamp(message.at, UTC):%Y-%m-%d}.csv"
            mail.add_attachment(csv_bytes, "text", "csv", filename=filename, params={"charset": "utf-8"})
        return mail.as_bytes()

    def _deliver_email(self, message: Message, recipients: list[str]) -> RefusedRecipients:
        settings = self._settings
        deadline = time.monotonic() + settings.timeout
        tls_context = self._tls_context if settings.encryption == "ssl" else None
        open_connection = partial(open_smtp_connection, *settings.address, settings.timeout, tls_context)
        is_sending = False
        try:
            with closing(call_with_timeout(settings.timeout, open_connection)) as smtp:
                call_with_timeout(deadline - time.monotonic(), partial(self._start_session, smtp))
                is_sending = True
                refused = call_with_timeout(
                    deadline - time.monotonic(), partial(self._send_email, smtp, message, recipients)
                )
                # The server has accepted the message, so a failed QUIT must not cause a retry.
                with suppress(OSError):
                    call_with_timeout(deadline - time.monotonic(), smtp.quit)
        except OSError as error:  # SMTPException is a subclass of OSError
            raise self._classify_error(error, is_sending=is_sending) from None
        return refused

    def _start_session(self, smtp: smtplib.SMTP) -> None:
        settings = self._settings
        if settings.encryption == "starttls":
            smtp.starttls(context=self._tls_context)
        smtp.ehlo_or_helo_if_needed()
        if not settings.password:
            return
        mechanisms = dict.fromkeys(re.findall(r"[\w-]+", smtp.esmtp_features.get("auth", "")))
        if mechanisms and mechanisms.keys().isdisjoint(_LOGIN_MECHANISMS):
            raise DeliveryError(
                f"the mail server offers only the login mechanisms {', '.join(mechanisms)[:200]}, expected one of "
                f"{', '.join(_LOGIN_MECHANISMS)}; check `tls`, since a server may offer those only after STARTTLS, "
                "or have one enabled, or send through a relay",
                DeliveryErrorKind.PERMANENT,
            )
        smtp.login(settings.username or self._sender, settings.password.get_secret_value())

    def _send_email(self, smtp: smtplib.SMTP, message: Message, recipients: list[str]) -> RefusedRecipients:
        """Send `message` at the largest size that the server accepts, and return the refused recipients."""
        advertised_size = smtp.esmtp_features.get("size", "")
        server_limit = int(advertised_size) if advertised_size.isdecimal() else 0  # 0 means no limit
        max_bytes = min(server_limit or _MAX_EMAIL_BYTES, _MAX_EMAIL_BYTES)
        reason = f"its limit is {max_bytes} bytes"
        for mail in generate_bodies(partial(self._render_email, message), max_bytes):
            try:
                return smtp.sendmail(self._sender, recipients, mail)
            except smtplib.SMTPRecipientsRefused as error:
                # No recipient received the message. After a 421, smtplib lists only the recipients it had tried.
                return dict.fromkeys(recipients, (421, b"closing")) | error.recipients
            except smtplib.SMTPResponseException as error:
                if error.smtp_code != _TOO_LARGE_CODE:
                    raise
                reason = _format_smtp_reply(error.smtp_code, error.smtp_error)
        raise DeliveryError(
            f"the mail server does not accept even a truncated message: {reason}", DeliveryErrorKind.REJECTED
        )

    def _classify_error(self, error: OSError, *, is_sending: bool) -> DeliveryError:
        match error:
            case smtplib.SMTPResponseException(smtp_code=code, smtp_error=text) if code < 500:
                is_login = isinstance(error, smtplib.SMTPAuthenticationError)
                return DeliveryError(f"the mail server returned {code if is_login else _format_smtp_reply(code, text)}")
            case smtplib.SMTPAuthenticationError(smtp_code=code):  # its text may repeat the credentials
                return DeliveryError(
                    f"the mail server rejected the login ({code}); check `username` and `password`, "
                    "and that the account may use SMTP with a password",
                    DeliveryErrorKind.PERMANENT,
                )
            case smtplib.SMTPDataError(smtp_code=code, smtp_error=text):
                return DeliveryError(
                    f"the mail server rejected the message ({_format_smtp_reply(code, text)}); check its filters",
                    DeliveryErrorKind.REJECTED,
                )
            case smtplib.SMTPResponseException(smtp_code=code, smtp_error=text):
                return DeliveryError(
                    f"the mail server returned {_format_smtp_reply(code, text)}; check `from`, `tls` and `password`",
                    DeliveryErrorKind.PERMANENT,
                )
            case smtplib.SMTPNotSupportedError():
                return DeliveryError(f"{error} Check `tls`, `port` and `password`", DeliveryErrorKind.PERMANENT)
            case _ if isinstance(error, TimeoutError) or isinstance(error.__context__, TimeoutError):
                return DeliveryError(
                    f"no response within the timeout of {self._settings.timeout:g} s; "
                    "if this persists, check `tls` and `port`",
                    may_have_arrived=is_sending,
                )
            case _:
                return build_connection_error(error, is_proxied=False, may_have_arrived=is_sending)


def _encode_subject(title: str) -> str:
    line = collapse_to_single_line(title, _MAX_SUBJECT_LENGTH)
    # A mail client would decode a name that resembles an RFC 2047 encoded word, unless it is itself encoded.
    return Header(line, "utf-8" if "=?" in line else None, header_name="Subject").encode()


def _format_smtp_reply(code: int, text: bytes | str) -> str:
    return collapse_to_single_line(f"{code} {text.decode(errors='replace') if isinstance(text, bytes) else text}", 200)
