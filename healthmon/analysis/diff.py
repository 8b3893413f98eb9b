"""The function that reads one source for `healthmon diff`."""

from healthmon.analysis.source_reader import ProgressCallback, ignore_progress, open_source_batches
from healthmon.config.sources import SourceSettings
from healthmon.errors import SourceError
from healthmon.reports.comparison.compared_workflows import ComparedSource, build_compared_source
from healthmon.utils.units import DAY

# History read before the window, to pair runs at its boundary and to confirm that an undated schedule was enabled.
_LOOKBACK_SECONDS = DAY


def read_compared_source(
    settings: SourceSettings, at: float, window: float, progress: ProgressCallback = ignore_progress
) -> ComparedSource:
    try:
        with open_source_batches(settings, at - window - _LOOKBACK_SECONDS, progress) as (source, batches):
            return build_compared_source(settings.name, source.kind, batches, at)
    except SourceError as error:
        raise SourceError(f"{settings.name}: {error}") from None
