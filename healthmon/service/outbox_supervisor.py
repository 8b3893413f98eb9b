"""The job that applies the failover rules to the outbox."""

import logging

import sqlalchemy as sa

from healthmon.model.messages import Delivery, DeliveryOutcome, MessageType
from healthmon.notifications.delivery_messages import build_delivery_report, build_report_recovery
from healthmon.notifications.failover import REMOVED_CHANNEL_ERROR, FailoverPlan, FailoverPlanner
from healthmon.notifications.routing import find_team_by_name, list_fallback_groups
from healthmon.service.channel_registry import sync_channel_registry
from healthmon.service.context import ServiceContext
from healthmon.store import open_alerts, outbox
from healthmon.store.leases import Lease

logger = logging.getLogger(__name__)


class OutboxSupervisor:
    def __init__(self, context: ServiceContext, lease: Lease) -> None:
        self._context, self._lease = context, lease
        with lease.begin_write() as connection:
            outbox.reset_retry_times(connection)  # a restart often follows a config fix
            text_channels = sync_channel_registry(connection, context.settings, context.signer)
        self._planner = FailoverPlanner(context.settings, text_channels, context.clock())
        self.undelivered_page_count = 0
        self.pending_deliveries: list[Delivery] = []  # as of the last step

    def run_step(self) -> None:
        now = self._context.clock()
        with self._context.store.begin_read() as connection:
            deliveries = outbox.load_unfinished_deliveries(connection)
        if (plan := self._planner.build_plan(deliveries, now)).has_actions:
            with self._lease.begin_write() as connection:
                # Plan again, because a sender may have written since the read, and an action may make another due.
                while True:
                    deliveries = outbox.load_unfinished_deliveries(connection)
                    if not (plan := self._planner.build_plan(deliveries, now)).has_actions:
                        break
                    self._apply_plan(connection, plan, now)
        if plan.undelivered_page_count > self.undelivered_page_count:
            logger.error("no channel accepts a page, so the heartbeat has stopped; run `healthmon outbox`")
        self.undelivered_page_count = plan.undelivered_page_count
        self.pending_deliveries = [delivery for delivery in deliveries if not delivery.outcome]

    def _apply_plan(self, connection: sa.Connection, plan: FailoverPlan, now: float) -> None:
        outbox.mark_failed(connection, plan.unroutable, REMOVED_CHANNEL_ERROR, now, is_refused=True, retry_at=now)
        outbox.finish_deliveries(connection, plan.cancellations, DeliveryOutcome.CANCELLED, now)
        for delivery, failed_channels, channels in plan.forwards:
            logger.warning(
                "forwarding the %s for %s from %s to %s",
                delivery.type.value,
                delivery.team,
                failed_channels,
                ", ".join(channels),
            )
            outbox.add_deliveries(
                connection, delivery.message_id, channels, now, failed_channels, delivery.resolved_ids
            )
        for delivery in plan.new_reports:
            self._enqueue_report(connection, delivery, now)
        for delivery in plan.ended_reports:
            self._resolve_report(connection, delivery, now)

    def _enqueue_report(self, connection: sa.Connection, delivery: Delivery, now: float) -> None:
        settings = self._context.settings
        message = outbox.load_messages(connection, [delivery.message_id])[delivery.message_id]
        report = build_delivery_report(delivery, message, settings, now)
        groups = list_fallback_groups(settings, find_team_by_name(settings, delivery.team), MessageType.DELIVERY_REPORT)
        channels = min(groups, key=lambda group: delivery.channel in group)
        outbox.enqueue_message(connection, report, channels, now, fallback_for=delivery.channel)
        outbox.set_report_id(connection, delivery, report.id)

    def _resolve_report(self, connection: sa.Connection, delivery: Delivery, now: float) -> None:
        """Withdraw the report about `delivery` if it is pending, and resolve any alert that was opened for it."""
        report_id = delivery.report_id or ""
        notified_channels = open_alerts.resolve_alerts(connection, [report_id], delivery.team, now)
        channels = notified_channels.get((delivery.team, report_id), set()).difference(self._planner.text_channels)
        if channels and (report := outbox.find_message(connection, report_id)):
            outbox.enqueue_message(connection, build_report_recovery(report, now), sorted(channels), now)
        outbox.set_report_id(connection, delivery, None)
