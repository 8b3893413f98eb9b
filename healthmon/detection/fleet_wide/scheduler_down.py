"""Detection of `scheduler_down`: a source is readable, but its scheduler has stopped working."""

from collections.abc import Sequence

from msgspec.structs import replace

from healthmon.config.settings import Settings
from healthmon.model.findings import Finding, MissedFinding, SchedulerDownFinding, SchedulerSymptom
from healthmon.model.sources import SourceState


def detect_scheduler_down(
    state: SourceState, existing: SchedulerDownFinding | None, settings: Settings, changed_findings: Sequence[Finding]
) -> SchedulerDownFinding | None:
    """Return the `scheduler_down` finding if it opens, changes or resolves, and otherwise None.

    Use `state.read_until` as the current time, so that replica lag is not reported as a scheduler outage.
    """
    if state.error or state.catching_up:
        return None
    now = state.read_until
    misses = [
        f.sequence_time
        for f in changed_findings
        if isinstance(f, MissedFinding) and f.source == state.name and f.resolved_at is None
    ]
    symptom = _detect_symptom(state, existing, settings, misses)
    if existing is None:
        return symptom and SchedulerDownFinding(state.name, "", symptom[1], now, symptom=symptom[0])
    if symptom:
        return replace(existing, ended_at=None, symptom=symptom[0]) if existing.ended_at else None
    if existing.ended_at is None:
        return replace(existing, ended_at=now)
    return replace(existing, resolved_at=now) if now >= compute_outage_resolve_time(existing, settings) else None


def compute_outage_resolve_time(outage: SchedulerDownFinding, settings: Settings) -> float:
    """Return the time at which `outage` resolves: late enough to detect the misses of its last fire times."""
    return (outage.ended_at or float("inf")) + settings.alerts.missed_after + settings.poll


def _detect_symptom(
    state: SourceState, existing: SchedulerDownFinding | None, settings: Settings, misses: list[float]
) -> tuple[SchedulerSymptom, float] | None:
    """Return the current symptom of an outage and its start time, or None if there is none."""
    now, health = state.read_until, state.health
    # Shorten the detection delay if `misses` is non-empty or the outage is still active, so that `scheduler_down` opens
    # before any `missed` notification and does not flap.
    use_short_delay = bool(misses) or (existing is not None and existing.ended_at is None)
    if (
        health
        and health.last_seen_time
        and now - health.last_seen_time
        > health.heartbeat_timeout + (0 if use_short_delay else settings.debounce_seconds)
    ):
        return SchedulerSymptom.HEARTBEAT_TIMEOUT, health.last_seen_time
    backlog_timeout = max(settings.alerts.missed_after, settings.debounce_seconds) / (2 if use_short_delay else 1)
    if state.backlog_stall_time and now - state.backlog_stall_time > backlog_timeout:
        return SchedulerSymptom.BACKLOG_STALL, state.backlog_stall_time
    if existing and existing.symptom is SchedulerSymptom.START_STALL and state.last_start < existing.started_at:
        return SchedulerSymptom.START_STALL, existing.started_at
    last_healthy_time = max(state.last_start, (existing and existing.ended_at) or 0.0)
    if state.has_start_stall and (
        recent_misses := [fire_time for fire_time in misses if fire_time > last_healthy_time]
    ):
        return SchedulerSymptom.START_STALL, min(recent_misses)
    return None
