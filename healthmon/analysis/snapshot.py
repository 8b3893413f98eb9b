"""Functions that build the fleet at one timestamp directly from the sources."""

from collections.abc import Callable, Iterable, Iterator
from itertools import chain

from msgspec.structs import asdict, replace

from healthmon.analysis.source_reader import ProgressCallback, ignore_progress, open_source_batches
from healthmon.config.evaluation_settings import build_evaluation_settings, compute_history_start
from healthmon.config.settings import Settings
from healthmon.config.sources import SourceSettings
from healthmon.errors import SourceError
from healthmon.indicators.point_in_time import reconstruct_runs
from healthmon.model.changes import ChangeSet
from healthmon.model.sources import Batch, SourceState, TrackerState
from healthmon.topology.fleet import Fleet
from healthmon.tracking.source_tracker import EvaluationLevel, SourceTracker


def build_fleet_snapshot(settings: Settings, at: float, progress: ProgressCallback = ignore_progress) -> Fleet:
    """Return the fleet as of `at`."""
    since = compute_history_start(settings, at)

    def read_history(source_settings: SourceSettings) -> tuple[SourceState, ChangeSet]:
        with open_source_batches(source_settings, since, progress) as (source, batches):
            first_batch, description = next(batches), source.description
            evaluation_settings = build_evaluation_settings(settings, source_settings, source.kind)
            state = TrackerState(source_settings.name, first_poll_time=first_batch.read_until)
            tracker = SourceTracker(state, evaluation_settings)
            changes = tracker.apply_batches(_rewind_batches(first_batch, batches, since, at, evaluation_settings.grace))
        return SourceState(**asdict(tracker.state), kind=source.kind, description=description), changes

    return _build_fleet(settings, read_history)


def load_catalogs(settings: Settings, now: float) -> Fleet:
    """Return a fleet with each source's workflows and no run history."""

    def read_catalog(source_settings: SourceSettings) -> tuple[SourceState, ChangeSet]:
        with open_source_batches(source_settings, now) as (source, batches):
            state = SourceState(source_settings.name, kind=source.kind, description=source.description)
            evaluation_settings = build_evaluation_settings(settings, source_settings, source.kind)
            tracker = SourceTracker(TrackerState(state.name), evaluation_settings)
            changes = tracker.apply_batches(
                [replace(next(batches), runs=(), is_loading=True)], level=EvaluationLevel.NONE
            )
        return replace(state, **asdict(tracker.state)), changes

    return _build_fleet(settings, read_catalog)


def _build_fleet(settings: Settings, read_source: Callable[[SourceSettings], tuple[SourceState, ChangeSet]]) -> Fleet:
    """Return the fleet of all sources. An unreadable source has `error` set in its state."""
    fleet = Fleet(settings)
    for source in settings.sources:
        try:
            fleet.apply_changes(*read_source(source))
        except SourceError as error:
            fleet.apply_changes(SourceState(source.name, kind=source.kind or "", error=str(error)), ChangeSet())
    return fleet


def _rewind_batches(
    first_batch: Batch, batches: Iterable[Batch], since: float, at: float, grace: float
) -> Iterator[Batch]:
    """Yield the batches that a read of the history from `since` would have returned at `at`."""
    # If the database replica lags or `at` is in the future, the schedules are unknown after the read.
    catalog_time = first_batch.read_until - grace if first_batch.read_until < at else at
    yield Batch(catalog_time, first_batch.catalog, is_loading=True)
    warnings: dict[str, None] = {}
    for batch in chain([first_batch], batches):
        health = batch.health if batch is first_batch else None
        yield Batch(at, runs=reconstruct_runs(batch.runs, at), health=health, is_loading=True)
        warnings |= dict.fromkeys(batch.warnings)
    yield Batch(at, loaded_since=since, warnings=tuple(warnings))
