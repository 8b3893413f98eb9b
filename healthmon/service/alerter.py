"""One step of the alert engine against the store, which commits findings, incidents and messages together."""

import msgspec

from healthmon.alerting.engine import AlertEngine
from healthmon.detection.fleet_wide.source_down import FAILED_POLL_THRESHOLD, compute_stall_timeout
from healthmon.model.incidents import Incident
from healthmon.service.context import ServiceContext
from healthmon.service.message_router import MessageRouter
from healthmon.store import alerts, outbox
from healthmon.store.leases import Lease
from healthmon.topology.config_checks import ConfigWarning


class Alerter:
    def __init__(self, context: ServiceContext, lease: Lease) -> None:
        self._context, self._lease = context, lease
        self._engine: AlertEngine | None = None
        self._saved_state = b""
        self._last_step_at = 0.0
        self.paging_incidents: list[Incident] = []  # as of the last step

    def run_step(self) -> bool:
        """Run one engine step and return whether any state changed. The caller must hold the context's lock."""
        previous_step_at, self._last_step_at = self._last_step_at, self._context.clock()
        if abs(self._last_step_at - previous_step_at) > compute_stall_timeout(self._context.settings):
            # The process was suspended or the clock stepped. Reset as at startup, so no source is reported as down.
            self._engine = None
        try:
            return self._run_engine_step(self._engine or self._restore_engine())
        except BaseException:
            self._engine = None  # its state has uncommitted changes
            raise

    def _restore_engine(self) -> AlertEngine:
        context, now = self._context, self._context.clock()
        with context.store.begin_read() as connection:
            engine_state = alerts.load_engine_state(connection)
            incidents = alerts.load_incidents_since(
                connection, min(engine_state.digest_start_times.values(), default=now)
            )
        self._engine, self._saved_state = AlertEngine(context.fleet, incidents, engine_state, context.signer, now), b""
        return self._engine

    def _run_engine_step(self, engine: AlertEngine) -> bool:
        context, now = self._context, self._context.clock()
        sources = context.fleet.sources.values()
        # Defer a source's findings during catch-up, because the next chunk may resolve them. Stop deferring after
        # `FAILED_POLLS` failed polls, because that chunk may never be read.
        revisions = {
            source.name: source.revision
            for source in sources
            if not source.catching_up or source.failed_polls >= FAILED_POLL_THRESHOLD
        }
        with context.store.begin_read() as connection:
            queued_findings = alerts.load_queued_findings(connection, revisions)
            acknowledgements = alerts.load_queued_acknowledgements(connection)
            silences = alerts.load_active_silences(connection, now)
            is_digest_due = engine.is_digest_due(now) and len(revisions) == len(sources)
            backlogs = outbox.load_backlogs(connection) if is_digest_due else {}
        findings = [finding for source_findings in queued_findings.values() for finding in source_findings]
        result = engine.run_step(findings, now, silences, acknowledgements.values())
        if is_digest_due:
            config_warnings = [
                ConfigWarning("undelivered", name, backlog.error) for name, backlog in backlogs.items() if backlog.error
            ]
            result.messages += engine.build_due_digests(now, config_warnings)
        engine_state = msgspec.json.encode(engine.state)
        if not (
            queued_findings
            or acknowledgements
            or result.incidents
            or result.messages
            or engine_state != self._saved_state
        ):
            return False
        with self._lease.begin_write() as connection:
            alerts.delete_queued_rows(connection, queued_findings, acknowledgements)
            alerts.save_incidents(connection, result.incidents.values())
            alerts.save_engine_state(connection, engine_state)
            MessageRouter(context, connection, now).enqueue_messages(result)
        self._saved_state = engine_state
        self.paging_incidents = [
            incident
            for incident in engine.incidents.open.values()
            if incident.notifications and incident.recovered_at is None
        ]
        return True
