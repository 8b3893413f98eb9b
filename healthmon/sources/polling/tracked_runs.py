"""The set of runs that can still change, from which changed and vanished runs are derived."""

from collections.abc import Iterable
from typing import Any

import msgspec

from healthmon.model.runs import Run
from healthmon.sources.polling.row_query import RowId

RunKey = tuple[str, str]  # the workflow's key and the run's key


class TrackedRun(msgspec.Struct, gc=False):
    """A run that a reader has built. It is rechecked at later polls if it is open or `is_changeable`."""

    row_id: RowId  # the id that `SchedulerReader.read_rows_by_id` receives
    run: Run | None = None  # None if the row exists but there is nothing to report: the previous report stays valid
    is_changeable: bool = False
    details: Any = None  # a JSON value for the reader, which is stored in the cursor
    cache: Any = None  # an object for the reader, which is lost at a restart
    open_key: RunKey | None = None  # the key under which the run was reported as open; readers do not set it


_UNTRACKED = TrackedRun(0)


def apply_updates(
    tracked_runs: dict[RowId, TrackedRun], rechecked_ids: Iterable[RowId], updates: Iterable[TrackedRun]
) -> tuple[tuple[Run, ...], tuple[RunKey, ...]]:
    """Apply `updates` to `tracked_runs`, and return the runs that changed and the keys of the open runs that vanished.

    A run has vanished if its row is in `rechecked_ids` and has no update, or now holds another run.
    """
    updates_by_id = {update.row_id: update for update in updates}
    previous = {row_id: tracked_runs.pop(row_id) for row_id in {*rechecked_ids, *(tracked_runs.keys() & updates_by_id)}}
    changed_runs = []
    for row_id, update in updates_by_id.items():
        run, previous_update = update.run, previous.get(row_id, _UNTRACKED)
        if run is None:
            update.run, update.open_key = previous_update.run, previous_update.open_key
        else:
            update.open_key = (run.workflow, run.key) if run.is_open else None
            if run != previous_update.run:
                changed_runs.append(run)
        if update.open_key or update.is_changeable:
            tracked_runs[row_id] = update
    # Compare keys and not ids, because a run may be deleted and created again in a new row.
    vanished_keys = {tracked.open_key for tracked in previous.values() if tracked.open_key}
    vanished_keys.difference_update(tracked.open_key for tracked in tracked_runs.values())
    if vanished_keys:
        vanished_keys.difference_update((run.workflow, run.key) for run in changed_runs)
    return tuple(changed_runs), tuple(sorted(vanished_keys))
