"""One service process: the leases that it holds, and one iteration of each job.

It starts no timers.
"""

import logging
import math
import threading
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager

from healthmon.channels import create_channels
from healthmon.channels.base import Channel
from healthmon.channels.log import LogChannel
from healthmon.config.settings import LOG_CHANNEL, Settings
from healthmon.errors import StoreError
from healthmon.export.exposition import MetricsExposition
from healthmon.export.metrics import ServiceMetrics
from healthmon.notifications.i18n import MessageFormatter
from healthmon.service.alert_leader import AlertLeader
from healthmon.service.context import ServiceContext
from healthmon.service.poller import Poller, SourceFactory
from healthmon.service.sender import Sender
from healthmon.sources import open_source
from healthmon.store.alerts import load_signer
from healthmon.store.database import Store
from healthmon.store.leases import LeaseManager
from healthmon.store.replicas import ReplicaGroup
from healthmon.store.source_state import sync_fleet
from healthmon.topology.config_checks import find_config_warnings
from healthmon.topology.fleet import Fleet

logger = logging.getLogger(__name__)

# Alerting waits for the first polls so that startup sends one summary. The timeout bounds the delay that an unreachable
# source adds to pages.
_FIRST_POLLS_TIMEOUT = 12.0
_POLL_LOCK_TIMEOUT = 1.0  # the timers start together, so a poll is often in progress during a lease rebalance
_SEND_SHUTDOWN_TIMEOUT = 5.0  # Docker sends SIGKILL 10 s after SIGTERM
MIN_STALL_SECONDS = 120.0


class Replica:
    def __init__(
        self,
        settings: Settings,
        clock: Callable[[], float] = time.time,
        source_factory: SourceFactory = open_source,
        channels: dict[str, Channel] | None = None,
    ) -> None:
        opened_channels = channels or create_channels(settings.channels)
        self._channels: dict[str, Channel] = {LOG_CHANNEL: LogChannel(), **opened_channels}
        with ExitStack() as cleanup_stack:
            store = Store(settings.store)
            cleanup_stack.callback(store.close)
            self._leases = LeaseManager(store)
            cleanup_stack.callback(self._leases.close)
            self.context = ServiceContext(settings, store, load_signer(store), Fleet(settings), clock)
            cleanup_stack.pop_all()
        self._senders = [Sender(self.context, name, channel) for name, channel in self._channels.items()]
        self.exposition = MetricsExposition(self.context.fleet)
        self.pollers: dict[str, Poller] = {}
        self.alert_leader: AlertLeader | None = None
        self._group = ReplicaGroup()
        self._source_factory = source_factory
        self._poll_locks = {source.name: threading.Lock() for source in settings.sources}
        self._started_at = time.monotonic()
        self._polled_sources: set[str] = set()
        self._job_end_times: dict[str, float] = {}  # by job name, in monotonic time
        self._job_errors: dict[str, str] = {}
        self._has_logged_config_warnings = False

    def rebalance_leases(self) -> list[str]:
        """Renew the held leases, acquire this replica's share of the free ones, and return the new sources' names."""
        acquired_sources = []
        with self._monitor_job("leases"):
            for name, poller in list(self.pollers.items()):
                poller.lease.renew_lock()
                if poller.lease.is_lost:
                    self._release_source(name, _POLL_LOCK_TIMEOUT)
            if self.alert_leader:
                self.alert_leader.lease.renew_lock()
                if self.alert_leader.lease.is_lost:
                    self.alert_leader = None
            sources = self.context.settings.sources
            self._join_replica_group()
            max_sources = math.ceil(len(sources) / self._group.size)
            if len(self.pollers) > max_sources:
                self._release_source(next(reversed(self.pollers)), _POLL_LOCK_TIMEOUT)
            for source in sources:
                should_acquire = len(self.pollers) < max_sources and source.name not in self.pollers
                if should_acquire and (lease := self._leases.acquire_lease(f"source {source.name}")):
                    self.pollers[source.name] = Poller(self.context, source, lease, self._source_factory)
                    self._job_end_times[f"poll of {source.name}"] = time.monotonic()
                    acquired_sources.append(source.name)
            if self.alert_leader is None and self._group.can_lead and (lease := self._leases.acquire_lease("alerts")):
                try:
                    self.alert_leader = AlertLeader(self.context, lease, self._senders)
                except StoreError:
                    lease.release_lock()
                    raise
        return acquired_sources

    def poll_source(self, name: str) -> None:
        """Read all new data of source `name`, if this replica has its lease, and evaluate alerts after each chunk."""
        has_more = True
        while has_more and not self.context.stop_event.is_set():
            has_more = False
            with self._poll_locks[name]:
                if (poller := self.pollers.get(name)) is None:
                    return
                with self._monitor_job(f"poll of {name}"):
                    has_more = poller.poll_source()
            self._polled_sources.add(name)
            self.evaluate_alerts()

    def evaluate_alerts(self) -> None:
        """Apply the alert rules, and then render the metrics without holding the lock that polls and actions need."""
        self.apply_alert_rules()
        self.exposition.render_body()

    def apply_alert_rules(self) -> None:
        """Load the other replicas' source state, run the alert step, and capture the state for the metrics."""
        context = self.context
        with context.lock:
            with self._monitor_job("alerts"):
                if len(self.pollers) < len(context.settings.sources):
                    sync_fleet(context.store, context.fleet, skip=set(self.pollers))
                can_evaluate = (
                    self._polled_sources >= self.pollers.keys()
                    or time.monotonic() > self._started_at + _FIRST_POLLS_TIMEOUT
                )
                if (leader := self.alert_leader) and can_evaluate:
                    if not self._polled_sources >= self.pollers.keys():
                        sync_fleet(context.store, context.fleet, skip=self._polled_sources)
                    leader.run_alert_step()
            self._capture_metrics()

    def prune_store(self) -> None:
        # Until a source has been read, the clock has not been checked against a server's time.
        if (leader := self.alert_leader) and self._polled_sources >= self.pollers.keys():
            with self._monitor_job("retention"):
                leader.prune_store()

    def get_health_error(self, ignored_stalls: Collection[str] = ()) -> str:
        """Return the error that prevents this process from paging reliably, or "" if it is healthy."""
        stall_threshold = max(MIN_STALL_SECONDS, 4 * self.context.settings.poll)
        for job, ended_at in list(self._job_end_times.items()):
            if job not in ("retention", *ignored_stalls) and time.monotonic() - ended_at > stall_threshold:
                return f"the {job} job has not completed within {stall_threshold:g} s"
        return next((error for job, error in list(self._job_errors.items()) if job != "retention"), "")

    def is_alerting(self) -> bool:
        """Return whether this replica evaluates alerts for every replica's sources. A stalled poll pages by itself."""
        poll_jobs = [f"poll of {source.name}" for source in self.context.settings.sources]
        return self.alert_leader is not None and self._group.has_all_sources and not self.get_health_error(poll_jobs)

    def is_heartbeat_allowed(self) -> bool:
        """Return whether this replica is the healthy leader, and no page has failed on every channel."""
        leader = self.alert_leader
        is_delivering = leader is not None and not leader.supervisor.undelivered_page_count
        return is_delivering and self.is_alerting() and not self.get_health_error()

    def is_ready(self) -> bool:
        """Return whether the process is healthy and every reachable source's history is loaded and exported."""
        return (
            self.exposition.is_complete and self._polled_sources >= self.pollers.keys() and not self.get_health_error()
        )

    def close(self) -> None:
        self.context.stop_event.set()
        if self.alert_leader:
            self.alert_leader.close(_SEND_SHUTDOWN_TIMEOUT)
        for name, poller in list(self.pollers.items()):
            poller.lease.release_lock()  # the next lease holder repeats a poll that is in progress
            self._release_source(name)
        self._leases.close()
        self.context.store.close()

    def _join_replica_group(self) -> None:
        """Compare this replica's sources with the other replicas', and yield the alerts lease to one that has more."""
        had_all_sources = self._group.has_all_sources
        self._group = self._leases.renew_membership(self.context.fleet.sources)
        if had_all_sources and not self._group.has_all_sources:
            logger.warning("another replica has a source that is not in this replica's `sources`; give both one config")
        if (leader := self.alert_leader) and not self._group.can_lead:
            self.alert_leader = None
            with self.context.lock:  # a step in progress would fail without the lease
                leader.lease.release_lock()

    def _release_source(self, name: str, timeout: float = 0.0) -> None:
        """Release source `name` and its lease, unless its current poll lasts more than `timeout` further seconds."""
        if self._poll_locks[name].acquire(timeout=timeout):
            poller = self.pollers.pop(name, None)
            self._poll_locks[name].release()
            if poller:
                poller.close()
                poller.lease.release_lock()
            self._job_end_times.pop(f"poll of {name}", None)
            self._job_errors.pop(f"poll of {name}", None)

    def _capture_metrics(self) -> None:
        leader, fleet = self.alert_leader, self.context.fleet
        queue_times: dict[str, list[float]] = {name: [] for name in self._channels} if leader else {}
        for delivery in leader.supervisor.pending_deliveries if leader else ():
            queue_times.get(delivery.channel, []).append(delivery.queued_at)
        service_metrics = ServiceMetrics(
            incidents=leader.alerter.paging_incidents if leader else [],
            outbox={name: (len(times), min(times, default=None)) for name, times in queue_times.items()},
            undelivered_page_count=leader.supervisor.undelivered_page_count if leader else None,
            is_alerting=self.is_alerting(),
            is_leader=leader is not None,
            is_healthy=not self.get_health_error(),
            now=self.context.clock(),
        )
        # Until its stored state has been read, a source's counters would be exported as reset to zero.
        self.exposition.update_subjects(
            [name for name in list(self.pollers) if fleet.sources[name].revision], service_metrics
        )
        if self.exposition.has_all_sources and not self._has_logged_config_warnings:
            self._has_logged_config_warnings = True
            formatter = MessageFormatter("en", fleet.settings.zone)
            for warning in find_config_warnings(fleet):
                logger.warning("%s", formatter.format_config_warning(warning.code, warning.subject, warning.detail))

    @contextmanager
    def _monitor_job(self, job: str) -> Iterator[None]:
        """Record the end time of `job`, and catch and record its error.

        A failed job is retried at its next interval. Until then the process reports itself unhealthy.
        """
        try:
            yield
        except StoreError as error:
            if str(error) not in list(self._job_errors.values()) and not self.context.stop_event.is_set():
                logger.error("%s", error)
            self._job_errors[job] = str(error)
        except Exception as error:
            logger.exception("the %s job failed", job)
            self._job_errors[job] = f"the {job} job failed with {type(error).__name__}"
        else:
            self._job_errors.pop(job, None)
        self._job_end_times[job] = time.monotonic()
