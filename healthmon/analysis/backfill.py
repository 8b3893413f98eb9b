"""Computation of the metrics that the service would have exported in a past interval."""

import math
from typing import NamedTuple

from healthmon.analysis.playback import Playback
from healthmon.analysis.source_reader import ProgressCallback, ignore_progress
from healthmon.config.settings import Settings
from healthmon.export import metrics
from healthmon.export.fleet_series import FleetSeries
from healthmon.export.openmetrics import OpenMetricsBuffer
from healthmon.export.samples import generate_samples
from healthmon.topology.fleet import Fleet
from healthmon.tracking.source_tracker import EvaluationLevel
from healthmon.utils.units import DAY, HOUR

# Pairs of (maximum workflow count, step). Each step re-evaluates every workflow that ran in it, which is the main cost.
_DEFAULT_STEPS = ((500, 3 * HOUR), (5000, 6 * HOUR), (math.inf, DAY))


class BackfillResult(NamedTuple):
    timeline: OpenMetricsBuffer
    step: float


def compute_backfill(
    settings: Settings,
    since: float,
    until: float,
    job: str,
    step: float | None = None,
    progress: ProgressCallback = ignore_progress,
) -> BackfillResult:
    """Compute roll-up samples every `step` seconds and workflow samples once a day, ending at `until`.

    Raises SourceError.
    """
    playbacks = [Playback(settings, source, since, until, progress) for source in settings.sources]
    workflow_count = sum(playback.workflow_count for playback in playbacks)
    step = step or next(
        default_step for max_workflows, default_step in _DEFAULT_STEPS if workflow_count <= max_workflows
    )
    until = min(playback.until for playback in playbacks)
    fleet, timeline = Fleet(settings), OpenMetricsBuffer(job)
    series, source_names = FleetSeries(fleet), list(fleet.sources)
    steps_per_day = max(1, math.floor(DAY / step))
    for playback in playbacks:
        playback.advance_to(since, fleet, EvaluationLevel.INDICATORS)  # counters start here
    for remaining_steps in range(math.floor((until - since) / step), -1, -1):
        timestamp = until - remaining_steps * step
        for playback in playbacks:
            playback.advance_to(timestamp, fleet, EvaluationLevel.INDICATORS)
        series.update_series(source_names)
        daily_groups = (metrics.WORKFLOW, metrics.TASK) if remaining_steps % steps_per_day == 0 else ()
        selected_groups = (
            metrics.SOURCE_WINDOWS,
            metrics.SOURCE,
            metrics.PROJECT_WINDOWS,
            metrics.PROJECT,
            *daily_groups,
        )
        for group, subjects in series.get_groups():
            if group in selected_groups:
                timeline.add_samples(timestamp, generate_samples(group, subjects))
        progress("Computing", 1 - remaining_steps * step / (until - since + step))
    return BackfillResult(timeline, step)
