"""Detection of `source_down`: a source's polls fail, stall or lag."""

from msgspec.structs import replace

from healthmon.config.settings import Settings
from healthmon.model.findings import SourceDownFinding, SourceSymptom
from healthmon.model.sources import SourceState
from healthmon.utils.units import MINUTE

FAILED_POLL_THRESHOLD = 3


def detect_source_down(
    state: SourceState, existing: SourceDownFinding | None, settings: Settings, start_time: float, now: float
) -> SourceDownFinding | None:
    """Return the `source_down` finding if it opens or resolves at `now`. `start_time` is when monitoring began."""
    last_poll_time = max(state.polled_at or start_time, start_time)
    lag = (state.succeeded_at or state.read_until) - state.read_until
    if state.failed_polls >= FAILED_POLL_THRESHOLD:
        symptom, since = SourceSymptom.POLL_ERROR, state.failing_since or now
    elif now - last_poll_time > compute_stall_timeout(settings):
        symptom, since = SourceSymptom.POLL_STALL, last_poll_time
    elif state.loaded and not state.catching_up and lag > max(settings.alerts.missed_after, settings.debounce_seconds):
        symptom, since = SourceSymptom.REPLICA_LAG, state.read_until
    else:
        is_healthy = not state.error and (state.succeeded_at or 0.0) >= start_time
        return replace(existing, resolved_at=now) if existing and is_healthy else None
    return None if existing else SourceDownFinding(state.name, "", since, now, symptom=symptom, error=state.error)


def compute_stall_timeout(settings: Settings) -> float:
    return max(10 * settings.poll, 5 * MINUTE)
