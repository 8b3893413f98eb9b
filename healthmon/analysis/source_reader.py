"""A context manager that reads a source's batches once, from a start time to the present."""

import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager

from healthmon.config.sources import SourceSettings
from healthmon.model.sources import Batch
from healthmon.sources import open_source
from healthmon.sources.base import Source

ProgressCallback = Callable[[str, float], None]  # arguments: a description, and the completed fraction


def ignore_progress(description: str, fraction: float) -> None:
    """Discard the progress update. This is the default callback."""


@contextmanager
def open_source_batches(
    settings: SourceSettings, since: float, progress: ProgressCallback = ignore_progress
) -> Iterator[tuple[Source, Iterator[Batch]]]:
    """Yield the open source and an iterator of its batches. The first batch has the catalog. Raises SourceError."""
    with closing(open_source(settings)) as source:
        yield source, _read_batches(source, f"Reading {settings.name}", since, progress)


def _read_batches(source: Source, description: str, since: float, progress: ProgressCallback) -> Iterator[Batch]:
    cursor, has_more, now = None, True, time.time()
    while has_more:
        batch, cursor = source.read_batch(cursor, now, since)
        yield batch
        has_more = batch.has_more
        progress(
            description,
            min(1.0, (now - (batch.loaded_since or now)) / max(now - since, 1.0)) if batch.is_loading else 1.0,
        )
