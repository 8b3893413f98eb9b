"""The rules that decide what to do about messages that their channels have not accepted."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from healthmon.config.settings import LOG_CHANNEL, Settings
from healthmon.model.messages import Delivery, DeliveryOutcome, MessageType
from healthmon.notifications.routing import (
    find_team_by_name,
    is_log_channel,
    list_fallback_groups,
)
from healthmon.utils.units import HOUR, MINUTE

REMOVED_CHANNEL_ERROR = "the config no longer has this channel"
FAILOVER_DELAY = MINUTE  # for transient errors
REPORT_DELAY = HOUR  # for transient errors
_MAX_QUEUE_SECONDS = 5 * MINUTE  # for a channel that is slow but reports no error


@dataclass
class FailoverPlan:
    unroutable: list[Delivery] = field(default_factory=list)  # to mark as refused, because their channel was removed
    cancellations: list[Delivery] = field(default_factory=list)
    forwards: list[tuple[Delivery, str, tuple[str, ...]]] = field(default_factory=list)  # failed and fallback channels
    new_reports: list[Delivery] = field(default_factory=list)  # the deliveries to report
    ended_reports: list[Delivery] = field(default_factory=list)  # the reported deliveries that have finished
    undelivered_page_count: int = 0  # pages that have failed on every channel

    @property
    def has_actions(self) -> bool:
        return any((self.unroutable, self.cancellations, self.forwards, self.new_reports, self.ended_reports))


@dataclass(frozen=True)
class FailoverPlanner:
    settings: Settings
    text_channels: Collection[str]  # the current and removed channels that are known not to track incidents
    started_at: float  # when this replica began to send

    def build_plan(self, deliveries: Sequence[Delivery], now: float) -> FailoverPlan:
        """Return the actions that are due at `now`. `deliveries` has every row of each message that is not finished."""
        plan = FailoverPlan(ended_reports=[item for item in deliveries if item.report_id and item.outcome])
        failing_channels = {item.channel for item in deliveries if not item.outcome and item.error}
        deliveries_by_message = defaultdict(list)
        for delivery in deliveries:
            deliveries_by_message[delivery.message_id].append(delivery)
        for message_deliveries in deliveries_by_message.values():
            self._plan_message(plan, message_deliveries, failing_channels, now)
        return plan

    def _plan_message(
        self, plan: FailoverPlan, deliveries: list[Delivery], failing_channels: set[str], now: float
    ) -> None:
        is_delivered = self._is_delivered(deliveries)
        pending = [delivery for delivery in deliveries if not delivery.outcome]
        for delivery in pending:
            if self._is_removed(delivery.channel) and delivery.error != REMOVED_CHANNEL_ERROR:
                plan.unroutable.append(delivery)
            elif self._is_unnecessary(delivery, is_delivered):
                plan.cancellations.append(delivery)
            elif self._is_report_due(delivery, now):
                plan.new_reports.append(delivery)
        pending = [delivery for delivery in pending if not delivery.is_obsolete]
        if is_delivered or not pending or not all(self._has_failed(item, failing_channels, now) for item in pending):
            return
        first = pending[0]
        if first.type is MessageType.DIGEST and not self._is_removed(first.channel):
            return  # its failure is reported instead
        tried_channels = {delivery.channel for delivery in deliveries}
        for group in list_fallback_groups(self.settings, find_team_by_name(self.settings, first.team), first.type):
            if channels := tuple(name for name in group if name not in tried_channels):
                failed_channels = first.fallback_for or ", ".join(i.channel for i in pending if not i.fallback_for)
                plan.forwards.append((first, failed_channels, channels))
                return
        plan.undelivered_page_count += first.type is MessageType.PAGE

    def _is_delivered(self, deliveries: list[Delivery]) -> bool:
        """Return whether the message has reached a person. The log counts only if the message has no other channel."""
        settings = self.settings
        current = [delivery for delivery in deliveries if not self._is_removed(delivery.channel) or delivery.outcome]
        return any(
            delivery.outcome is DeliveryOutcome.DELIVERED or delivery.has_recipient
            for delivery in [item for item in current if not is_log_channel(settings, item.channel)] or current
        )

    def _has_failed(self, delivery: Delivery, failing_channels: set[str], now: float) -> bool:
        if delivery.is_refused or (delivery.fallback_for and delivery.attempt_count):
            return True
        # After a restart, a message that has not been attempted yet gets the full delay again.
        waiting_since = delivery.queued_at if delivery.attempt_count else max(delivery.queued_at, self.started_at)
        return now - waiting_since >= (FAILOVER_DELAY if delivery.channel in failing_channels else _MAX_QUEUE_SECONDS)

    def _is_unnecessary(self, delivery: Delivery, is_delivered: bool) -> bool:
        if self._is_removed(delivery.channel):
            # A resolve event stays pending, because an operator must resolve the alert by hand.
            return delivery.is_obsolete or (is_delivered and not self._is_resolve_event(delivery))
        return is_delivered and bool(delivery.fallback_for and delivery.attempt_count)

    def _is_report_due(self, delivery: Delivery, now: float) -> bool:
        """Return whether `delivery` has failed, and no copy on another channel can replace it."""
        is_digest = delivery.type is MessageType.DIGEST and not self._is_removed(delivery.channel)
        return (
            not (delivery.report_id or delivery.fallback_for)
            and (is_digest or self._is_resolve_event(delivery))
            and (delivery.is_refused or (delivery.attempt_count > 0 and now - delivery.queued_at >= REPORT_DELAY))
        )

    def _is_resolve_event(self, delivery: Delivery) -> bool:
        return delivery.type is MessageType.RECOVERY and delivery.channel not in self.text_channels

    def _is_removed(self, channel: str) -> bool:
        return channel not in self.settings.channels and channel != LOG_CHANNEL
