"""Extraction of pages, updates, recoveries and digests from the English text of delivered messages."""

import re
from collections.abc import Iterable, Iterator
from enum import StrEnum
from typing import NamedTuple

from dev.fault_injection.checker.records import STORM_SEPARATOR, Delivery, Symptom

_SYMPTOM_PATTERNS = {
    symptom: re.compile(pattern)
    for symptom, pattern in {
        Symptom.FAILED: r"(?:a backfill of |a manual run of )?(\S+) failed\b",
        Symptom.MISSED: r"(\S+) did not start at ",
        Symptom.DISABLED: r"(\S+) (?:stopped importing|was switched off|was deleted|is no longer core)",
        Symptom.SLOW: r"(\S+) is (?:slow|stuck)",
        Symptom.BLOCKED: r"(\S+) (?:still waits|is blocked)",
        Symptom.SOURCE_DOWN: r"(\S+) (?:cannot be read|is a replica|has not been polled)",
        Symptom.SCHEDULER_DOWN: r"the scheduler of (\S+) has ",
        None: r"(\S+) is back, but ",
    }.items()
}
_RECOVERY_LINE = re.compile(r"(?:Recovered|Closed without a successful run): (\S+)")
_UPDATE_PREFIX = re.compile(r"Update: |Not acknowledged: |Update on |(?=\d+ incidents not acknowledged)")
_BATCH_TITLE = re.compile(r"(\d+) incidents( are over| not acknowledged)?: (.*?)(?: and \d+ more)?$")
_BACKLOG_TITLE = re.compile(r"\d+ messages that could not be delivered")
_BACKLOG_LINE = re.compile(r"^\d{4}-\d\d-\d\d \d\d:\d\d  (.*)\n?", re.MULTILINE)
_UNDELIVERED_TITLE = re.compile(r"Not delivered to (\S+): ")
_FORWARDED_LINE = re.compile(r"This message for the team (\S+) could not be delivered")
_DIGEST_TITLE = re.compile(r"healthmon digest for (\S+), ")


class AlertType(StrEnum):
    PAGE = "page"
    UPDATE = "update"
    RECOVERY = "recovery"


class ReceivedAlert(NamedTuple):
    """One statement about one subject in a delivered message."""

    type: AlertType
    subject: str
    symptom: Symptom | None  # None if the text names only the subject
    workflow_count: int  # the number of incidents that the statement stands for
    delivery: Delivery
    team: str | None  # None if the message does not say


class MessagePart(NamedTuple):
    title: str
    text: str

    @property
    def digest_team(self) -> str | None:
        return match[1] if (match := _DIGEST_TITLE.match(self.title)) else None

    @property
    def failed_channel(self) -> str | None:
        """The channel to which this report says that another message was not delivered."""
        return match[1] if (match := _UNDELIVERED_TITLE.match(self.title)) else None


def split_backlog(delivery: Delivery) -> list[MessagePart]:
    """Return the messages that `delivery` summarizes, oldest first, or `delivery` itself if it is no summary."""
    if not _BACKLOG_TITLE.match(delivery.title):
        return [MessagePart(delivery.title, delivery.text)]
    _, *titles_and_texts = _BACKLOG_LINE.split(delivery.text)
    entries = list(map(MessagePart, titles_and_texts[::2], titles_and_texts[1::2]))
    # A summary lists all titles, newest first, then repeats the first few with their texts.
    message_count = int(delivery.title.split()[0])
    detailed_entries = entries[message_count:]
    return [*detailed_entries, *entries[len(detailed_entries) : message_count]][::-1]


def parse_symptom(line: str) -> tuple[str, Symptom | None] | None:
    """Return the subject and the symptom that `line` starts with, or None."""
    for symptom, pattern in _SYMPTOM_PATTERNS.items():
        if match := pattern.match(line):
            return get_subject(match[1]), symptom
    return None


def get_subject(name: str) -> str:
    return name.partition(STORM_SEPARATOR)[0]


def list_first_deliveries(deliveries: Iterable[Delivery]) -> list[Delivery]:
    """Return `deliveries` without those that repeat a message id on a channel."""
    first_deliveries: dict[object, Delivery] = {}
    for index, delivery in enumerate(deliveries):
        first_deliveries.setdefault((delivery.channel, delivery.message_id or index), delivery)
    return list(first_deliveries.values())


def parse_alerts(deliveries: Iterable[Delivery]) -> tuple[list[ReceivedAlert], list[tuple[MessagePart, Delivery]]]:
    """Return the alerts of `deliveries` in order, and the messages that are neither an alert nor a digest."""
    alerts: list[ReceivedAlert] = []
    other_messages = []
    open_alerts: dict[tuple[str, str | None], ReceivedAlert] = {}  # by channel and alert key
    for delivery in list_first_deliveries(deliveries):
        key = delivery.channel, delivery.alert_key
        if delivery.is_resolve:
            if open_alert := open_alerts.pop(key, None):  # PagerDuty ignores any other resolve event
                alerts.append(open_alert._replace(type=AlertType.RECOVERY, symptom=None, delivery=delivery))
            continue
        for part in split_backlog(delivery):
            if part.digest_team:
                continue
            part_alerts = [] if part.failed_channel else list(_parse_message(part, delivery))
            if not part_alerts:
                other_messages.append((part, delivery))
            elif key in open_alerts:  # a trigger event joins the open alert
                part_alerts = [alert._replace(type=AlertType.UPDATE) for alert in part_alerts]
            elif delivery.alert_key:
                open_alerts[key] = part_alerts[0]
            alerts += part_alerts
    return alerts, other_messages


def _parse_message(part: MessagePart, delivery: Delivery) -> Iterator[ReceivedAlert]:
    update_prefix = _UPDATE_PREFIX.match(part.title)
    title = part.title[update_prefix.end() :] if update_prefix else part.title
    open_type = AlertType.UPDATE if update_prefix else AlertType.PAGE
    statements: dict[str, tuple[AlertType, Symptom | None]] = {}  # by subject
    if batch := _BATCH_TITLE.match(title):
        batch_type = AlertType.RECOVERY if batch[2] == " are over" else open_type
        statements = dict.fromkeys(map(get_subject, batch[3].split(", ")), (batch_type, None))
    for line in (title, *part.text.splitlines()):
        if recovery := _RECOVERY_LINE.match(line.removeprefix("- ")):
            statements[get_subject(recovery[1])] = AlertType.RECOVERY, None
        elif statement := parse_symptom(line.removeprefix("- ")):
            statements[statement[0]] = open_type, statement[1]
    workflow_count = (delivery.incident_count or int(batch[1])) if batch and len(statements) == 1 else 1
    team = forwarded[1] if (forwarded := _FORWARDED_LINE.search(part.text)) else delivery.team
    for subject, (alert_type, symptom) in statements.items():
        yield ReceivedAlert(alert_type, subject, symptom, workflow_count, delivery, team)
