"""Functions that derive a source's evaluation settings and history start time from the config."""

from healthmon.config.settings import Settings
from healthmon.config.sources import SourceSettings
from healthmon.model.evaluation_settings import EvaluationSettings


def build_evaluation_settings(settings: Settings, source: SourceSettings, kind: str) -> EvaluationSettings:
    return EvaluationSettings(
        grace=source.get_grace_seconds(kind),
        window=settings.window,
        history=settings.history,
        retention=settings.retention_seconds,
        missed_after=settings.alerts.missed_after,
        blocked_after=settings.alerts.blocked_after,
        disabled_after=max(settings.alerts.disabled_after, settings.debounce_seconds),
    )


def compute_history_start(settings: Settings, timestamp: float) -> float:
    """Return the earliest time from which to read history, as of `timestamp`.

    It precedes the window, because a misfire at the start of the window can be verified only by an earlier run.
    """
    return timestamp - max(settings.history, settings.window + min(settings.window, settings.history))
