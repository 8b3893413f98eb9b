"""The poller of one source, which reads a batch, evaluates it, stores it and publishes it to the fleet."""

import logging
import time
from collections.abc import Callable, Iterator

from msgspec.structs import asdict, replace

from healthmon.config.evaluation_settings import build_evaluation_settings, compute_history_start
from healthmon.config.sources import SourceSettings
from healthmon.errors import SourceError, StoreError
from healthmon.model.changes import ChangeSet
from healthmon.model.sources import Batch, SourceState
from healthmon.service.context import ServiceContext
from healthmon.sources import open_source
from healthmon.sources.base import Source
from healthmon.store.leases import Lease
from healthmon.store.source_state import SourceStore
from healthmon.tracking.source_tracker import SourceTracker

logger = logging.getLogger(__name__)

# A long read is committed in chunks, so that loading old history does not delay pages. Each commit rewrites much of
# a database index. These are the seconds of reading per chunk.
_FIRST_CHUNK_SECONDS = 3.0
_CHUNK_SECONDS = 8.0

SourceFactory = Callable[[SourceSettings], Source]


class Poller:
    def __init__(
        self,
        context: ServiceContext,
        settings: SourceSettings,
        lease: Lease,
        source_factory: SourceFactory = open_source,
        source_store: SourceStore | None = None,
    ) -> None:
        self._context, self._settings, self._source_factory = context, settings, source_factory
        self.lease = lease
        self._store = source_store or SourceStore(context.store, settings.name)
        self._state = SourceState(settings.name)
        self._source: Source | None = None
        self._tracker: SourceTracker | None = None
        self._cursor: str | None = None
        self._read_started_at = 0.0  # when the latest read began

    def poll_source(self) -> bool:
        """Read, evaluate and commit one chunk, and return whether more data is available immediately.

        Raises StoreError, after which the poll can be retried.
        """
        started_at = time.perf_counter()
        try:
            try:
                changes, has_more, error = self._poll_chunk()
            except StoreError:
                raise
            except Exception as exception:
                logger.exception("source %r: the poll raised an unexpected exception", self._settings.name)
                error = f"unexpected {type(exception).__name__} in healthmon while reading the source; see the log"
                changes, has_more = ChangeSet(), False
                self.close()
            self._commit_poll(changes, error, started_at)
        except BaseException:
            self.close()  # the in-memory state has uncommitted changes
            raise
        return has_more

    def close(self) -> None:
        self._close_source()
        self._tracker = None

    def _close_source(self) -> None:
        source, self._source = self._source, None
        if source:
            source.close()

    def _load_tracker(self, kind: str = "") -> SourceTracker:
        """Return the tracker. Restore it from the store if there is none, or if `kind` is the first to be detected."""
        context = self._context
        if self._tracker is None or (kind and not self._state.kind):
            state, self._cursor, changes = self._store.load_source()
            self._state = state = replace(state, kind=state.kind or kind)
            evaluation_settings = build_evaluation_settings(context.settings, self._settings, state.kind)
            self._tracker = SourceTracker(
                state.extract_tracker_state(), evaluation_settings, changes.snapshots.values()
            )
            with context.lock:
                fleet_keys = {snapshot.workflow.key for snapshot in context.fleet.list_snapshots(state.name)}
                changes.removed = fleet_keys - changes.snapshots.keys()
                context.fleet.apply_changes(state, changes)
        return self._tracker

    def _poll_chunk(self) -> tuple[ChangeSet, bool, str]:
        """Read and apply one chunk. Return its changes, whether more data is available, and the source's error."""
        batches, error = [], ""
        try:
            for batch in self._read_batches():
                batches.append(batch)
        except SourceError as exception:
            error = str(exception)
            self._close_source()
        if not batches:
            return ChangeSet(), False, error
        for warning in {warning for batch in batches for warning in batch.warnings}.difference(self._state.warnings):
            logger.warning("%s: %s", self._settings.name, warning)
        tracker = self._load_tracker()
        changes = tracker.apply_batches(batches, self._store.load_stored_runs(tracker.build_stored_run_query(batches)))
        self._state = replace(self._state, **asdict(tracker.state))
        return changes, batches[-1].has_more and not error, error

    def _read_batches(self) -> Iterator[Batch]:
        """Yield the batches of one chunk, and advance the cursor past each."""
        context = self._context
        if self._source is None:
            self._source = self._source_factory(self._settings)
            logger.info("%s: %s, %s", self._settings.name, self._source.kind, self._source.description)
        source, state = self._source, self._load_tracker(self._source.kind).state
        if self._state.kind != source.kind:
            raise SourceError(
                f"source {self._settings.name!r}: detected kind {source.kind!r} differs from stored kind "
                f"{self._state.kind!r}; set a new name to start a new history"
            )
        first_poll_time = state.first_poll_time
        deadline = time.monotonic() + (_CHUNK_SECONDS if first_poll_time else _FIRST_CHUNK_SECONDS)
        while True:
            now = self._read_started_at = context.clock()
            since = compute_history_start(context.settings, now if state.loaded else first_poll_time or now)
            batch, self._cursor = source.read_batch(self._cursor, now, since)
            yield batch if batch.is_loading else replace(batch, loaded_since=since)
            if not batch.has_more or time.monotonic() > deadline or context.stop_event.is_set():
                break
            first_poll_time = first_poll_time or batch.read_until
        self._state = replace(self._state, description=source.description)

    def _commit_poll(self, changes: ChangeSet, error: str, started_at: float) -> None:
        self._load_tracker()  # after an error, the stored state may not be loaded yet
        context, state, now = self._context, self._state, self._context.clock()
        if error != state.error:
            logger.log(logging.ERROR if error else logging.INFO, "%s: %s", state.name, error or "readable again")
        self._state = state = replace(
            state,
            error=error,
            failed_polls=state.failed_polls + 1 if error else 0,
            failing_since=(state.failing_since or now) if error else None,
            polled_at=now,
            # Use the read's start time: with `now`, a slow read would be reported as replication lag.
            succeeded_at=state.succeeded_at if error else self._read_started_at,
            poll_seconds=time.perf_counter() - started_at,
            polls_total=state.polls_total + 1,
            errors_total=state.errors_total + bool(error),
            revision=state.revision + 1,
        )
        self._store.save_poll(self.lease, state, self._cursor, changes)
        with context.lock:
            context.fleet.apply_changes(state, changes)
