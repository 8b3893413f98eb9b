"""The sender that delivers one channel's pending messages from the outbox.

Each channel has its own thread, so a failing channel delays no other.
"""

import logging
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import sqlalchemy as sa
from msgspec.structs import replace

from healthmon.channels.base import Channel
from healthmon.errors import DeliveryError, DeliveryErrorKind, StoreError
from healthmon.model.messages import Delivery, DeliveryOutcome, Message, MessageType
from healthmon.notifications.delivery_messages import adapt_message, create_team_formatter
from healthmon.notifications.delivery_queue import merge_messages, select_next_deliveries
from healthmon.service.context import ServiceContext
from healthmon.store import open_alerts, outbox
from healthmon.store.leases import Lease
from healthmon.utils.redaction import redact_text
from healthmon.utils.text import sanitize_line
from healthmon.utils.units import MINUTE

logger = logging.getLogger(__name__)

_MAX_BACKOFF = MINUTE
_REFUSAL_BACKOFF = 5 * MINUTE  # still retried, because the receiver may be fixed
_IDLE_WAIT = 30.0
_MAX_ERROR_LENGTH = 1000


class DeliveryAttempt(NamedTuple):
    parts: list[tuple[Delivery, Message]]  # each delivery as it was before the attempt, and the message sent for it
    error: DeliveryError | None
    ended_at: float

    def list_progress(self, delivery: Delivery, message: Message) -> tuple[list[str], list[str]]:
        """Return the recipients, and the ids of the incidents of `message`, that a failed attempt newly delivered."""
        previous = set(delivery.delivered_recipients)
        names = [name for name in (self.error.delivered if self.error else ()) if name not in previous]
        own_ids = {incident.id for incident in message.incidents}
        merged_ids = {incident.id for _, part in self.parts for incident in part.incidents} if names else set()
        return [name for name in names if name not in merged_ids], [name for name in names if name in own_ids]


class Sender:
    """Deliver one channel's pending messages.

    The sender persists across leases, so an attempt made during a store outage is recorded later and not repeated.
    """

    def __init__(self, context: ServiceContext, name: str, channel: Channel) -> None:
        self._context, self.name, self.channel = context, name, channel
        self._lease: Lease | None = None
        self._thread: threading.Thread | None = None
        self.wake_event = threading.Event()
        self._unrecorded_attempt: DeliveryAttempt | None = None
        self._messages: dict[str, Message] = {}  # cache of the pending messages, by id
        self._is_merge_suspended = False
        self._last_iteration_at = 0.0
        self._not_before = 0.0
        self._refreshed_at = 0.0

    def set_lease(self, lease: Lease) -> None:
        self._lease = lease
        self.wake_event.set()

    def start_thread(self) -> None:
        if self._thread is None:
            self._thread = threading.Thread(target=self._run_loop, name=f"channel {self.name}", daemon=True)
            self._thread.start()

    def join_thread(self, deadline: float) -> None:
        """Wait for the thread to exit until the monotonic time `deadline`. Set the context's `stop_event` first."""
        self.wake_event.set()
        if self._thread:
            self._thread.join(max(0.0, deadline - time.monotonic()))

    def _run_loop(self) -> None:
        while self._unrecorded_attempt or not self._context.stop_event.is_set():
            try:
                delay = self.send_next_message()
            except StoreError:
                delay = 1.0  # the replica's jobs report store errors
            except Exception:
                logger.exception("channel %s: processing the outbox failed", self.name)
                delay = _IDLE_WAIT
            self.wake_event.wait(delay)
            self.wake_event.clear()

    def send_next_message(self) -> float:
        """Make at most one delivery attempt, and return the delay in seconds until the next call."""
        if self._unrecorded_attempt:
            self._record_attempt(self._unrecorded_attempt)
            return 0.0
        now = self._context.clock()
        if now < self._last_iteration_at - 1:  # a backward clock step would lengthen every retry delay
            with self._open_transaction() as connection:
                outbox.reset_retry_times(connection)
            self._not_before = 0.0
        self._last_iteration_at = now
        if now < self._not_before:
            return min(_IDLE_WAIT, self._not_before - now)
        # Reading in the lease's transaction verifies that this replica still holds the lease.
        with self._open_transaction() as connection:
            queue = self._load_queue(connection, now)
            allow_merge = not (self.channel.tracks_incidents or self._is_merge_suspended)
            deliveries = select_next_deliveries(queue, self._messages, now, allow_merge=allow_merge)
            outbox.mark_in_flight(connection, deliveries)
        if deliveries:
            self._record_attempt(self._attempt_delivery(deliveries, now))
            return 0.0
        self._refresh_alerts(now)
        return min([_IDLE_WAIT, *(delivery.retry_at - now for delivery in queue)])

    @contextmanager
    def _open_transaction(self) -> Iterator[sa.Connection]:
        if self._lease is None:
            raise StoreError(f"channel {self.name!r}: cannot send, because this replica does not hold the alerts lease")
        with self._lease.begin_write() as connection:
            yield connection

    def _load_queue(self, connection: sa.Connection, now: float) -> list[Delivery]:
        """Return the pending deliveries and cache their messages. End the late ones whose incidents have recovered."""
        queue: list[Delivery] = []
        superseded: list[Delivery] = []
        for delivery in outbox.load_pending_deliveries(connection, self.name):
            (superseded if delivery.is_obsolete and delivery.is_late(now) else queue).append(delivery)
        outbox.finish_deliveries(connection, superseded, DeliveryOutcome.SUPERSEDED, now)
        message_ids = {delivery.message_id for delivery in queue}
        cached = {message_id: self._messages[message_id] for message_id in message_ids & self._messages.keys()}
        self._messages = cached | outbox.load_messages(connection, message_ids - cached.keys())
        return queue

    def _attempt_delivery(self, deliveries: list[Delivery], now: float) -> DeliveryAttempt:
        context, first = self._context, deliveries[0]
        messages = [
            adapt_message(self._messages[delivery.message_id], delivery, context.settings, context.signer, now)
            for delivery in deliveries
        ]
        error = None
        try:
            message = merge_messages(messages, create_team_formatter(context.settings, first.team))
            self.channel.send_message(message, first.delivered_recipients)
        except DeliveryError as delivery_error:
            error = delivery_error
        except Exception as exception:  # its text may contain the URL
            error = DeliveryError(
                f"delivery raised an unexpected {type(exception).__name__}", DeliveryErrorKind.REJECTED
            )
        if error:
            logger.warning("channel %s: delivery failed: %s", self.name, error)
            # One message in a merged backlog may be the cause, so send single messages until one of those fails.
            self._is_merge_suspended = len(deliveries) > 1
        ended_at = context.clock()
        self._not_before = ended_at + max(self.channel.min_send_interval, error.retry_after if error else 0.0)
        return DeliveryAttempt(list(zip(deliveries, messages, strict=True)), error, ended_at)

    def _record_attempt(self, attempt: DeliveryAttempt) -> None:
        """Store the result of `attempt`. If the write fails, keep it so that only the write is retried."""
        self._unrecorded_attempt, deliveries = attempt, [delivery for delivery, _ in attempt.parts]
        with self._open_transaction() as connection:
            # A recovery may have been queued during the attempt, or another leader may have repeated it.
            current = {delivery.id: delivery for delivery in outbox.load_in_flight_deliveries(connection, deliveries)}
            for delivery, message in attempt.parts:
                if delivery.id in current:
                    self._save_open_alerts(connection, current[delivery.id], message, attempt, delivery.is_in_flight)
                    self._save_result(connection, delivery, message, attempt)
            if attempt.error and len(deliveries) > 1:  # try one alone, which gives the next turn to another
                outbox.retry_deliveries(connection, [min(deliveries, key=lambda delivery: delivery.attempt_count)])
        self._unrecorded_attempt = None

    def _save_open_alerts(
        self,
        connection: sa.Connection,
        delivery: Delivery,
        message: Message,
        attempt: DeliveryAttempt,
        is_resent: bool,
    ) -> None:
        """Record the incidents of `message` whose recovery this channel must receive after `attempt`."""
        error, is_tracking = attempt.error, self.channel.tracks_incidents
        is_alert = message.type in (MessageType.PAGE, MessageType.UPDATE)
        if not (is_alert or (is_tracking and message.type is MessageType.DELIVERY_REPORT)):
            return
        incident_ids = {incident.id for incident in message.incidents}
        recipients, delivered_ids = attempt.list_progress(delivery, message)
        if error is None or recipients:
            confirmed_ids = incident_ids
        else:
            confirmed_ids = set(delivered_ids)
            # An unnecessary resolve event is harmless, so any transient error counts on a tracking channel.
            if is_resent or error.may_have_arrived or (is_tracking and error.kind is DeliveryErrorKind.TRANSIENT):
                open_alerts.save_open_alerts(connection, delivery, incident_ids - confirmed_ids, is_confirmed=False)
        open_alerts.save_open_alerts(connection, delivery, confirmed_ids, is_confirmed=True)

    def _save_result(
        self, connection: sa.Connection, delivery: Delivery, message: Message, attempt: DeliveryAttempt
    ) -> None:
        error, now = attempt.error, attempt.ended_at
        omitted_ids = delivery.resolved_ids.difference(incident.id for incident in message.incidents)
        if error is None:
            outbox.mark_delivered(connection, delivery, omitted_ids, "", now)
            return
        recipients, delivered_ids = attempt.list_progress(delivery, message)
        has_recipient = delivery.has_recipient or bool(recipients)
        reason = sanitize_line(redact_text(str(error)), _MAX_ERROR_LENGTH)  # PostgreSQL rejects a NUL character
        is_refused = error.kind is not DeliveryErrorKind.TRANSIENT
        if is_refused and has_recipient:
            outbox.mark_delivered(connection, delivery, omitted_ids, reason, now)  # to every valid recipient
            return
        backoff = min(2.0 ** min(0 if recipients or delivered_ids else delivery.attempt_count, 10), _MAX_BACKOFF)
        outbox.mark_failed(
            connection,
            [delivery],
            reason,
            now,
            is_refused=is_refused,
            retry_at=now + (_REFUSAL_BACKOFF if is_refused else backoff),
            delivered_recipients=(*delivery.delivered_recipients, *recipients, *delivered_ids),
            has_recipient=has_recipient,
        )

    def _refresh_alerts(self, now: float) -> None:
        if not (interval := self.channel.refresh_interval) or abs(now - self._refreshed_at) < interval:
            return
        self._refreshed_at = now
        with self._context.store.begin_read() as connection:
            ids_by_message = open_alerts.load_confirmed_alerts(connection, self.name)
            messages = outbox.load_messages(connection, ids_by_message)
        open_pages = [
            replace(message, incidents=(incident,))
            for message in messages.values()
            for incident in message.incidents
            if incident.id in ids_by_message[message.id]
        ]
        try:
            self.channel.refresh_alerts(open_pages)
        except DeliveryError as error:
            logger.warning("channel %s: renewing the open alerts failed: %s", self.name, error)
