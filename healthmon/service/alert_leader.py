"""The jobs of the replica that holds the alerts lease: incidents, the outbox and retention."""

import time
from collections.abc import Sequence

from healthmon.service.alerter import Alerter
from healthmon.service.context import ServiceContext
from healthmon.service.outbox_supervisor import OutboxSupervisor
from healthmon.service.sender import Sender
from healthmon.store.leases import Lease
from healthmon.store.retention import delete_expired_rows
from healthmon.utils.units import HOUR


class AlertLeader:
    def __init__(self, context: ServiceContext, lease: Lease, senders: Sequence[Sender]) -> None:
        self._context, self.lease = context, lease
        self.alerter = Alerter(context, lease)
        self.supervisor = OutboxSupervisor(context, lease)
        self.supervisor.run_step()  # so that a restart sends no heartbeat while a page is undelivered
        self.senders = senders
        self._pruned_at = 0.0
        for sender in senders:
            sender.set_lease(lease)

    def start_senders(self) -> None:
        for sender in self.senders:
            sender.start_thread()

    def run_alert_step(self) -> None:
        self.alerter.run_step()
        self.supervisor.run_step()
        now = self._context.clock()
        due_channels = {
            delivery.channel
            for delivery in self.supervisor.pending_deliveries
            if delivery.retry_at <= now or delivery.is_obsolete
        }
        for sender in self.senders:
            if sender.name in due_channels:
                sender.wake_event.set()

    def prune_store(self) -> None:
        context, now = self._context, self._context.clock()
        if abs(now - self._pruned_at) >= HOUR:
            with self.lease.begin_write() as connection:
                if not delete_expired_rows(connection, now - context.settings.retention_seconds, context.fleet.sources):
                    self._pruned_at = now

    def close(self, timeout: float) -> None:
        """Wait up to `timeout` seconds for the senders, then release the lease.

        A send that is not recorded within the timeout may be repeated.
        """
        deadline = time.monotonic() + timeout
        for sender in self.senders:
            sender.join_thread(deadline)
        self.lease.release_lock()
