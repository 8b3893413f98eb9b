"""The correction of runs with times in the future, which would otherwise mask every later run of their workflow."""

from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

from msgspec.structs import replace

from healthmon.model.base import Record
from healthmon.model.runs import Origin, Run
from healthmon.sources.polling.poll import Poll
from healthmon.sources.polling.tracked_runs import TrackedRun
from healthmon.utils.units import MINUTE

FUTURE_TOLERANCE_SECONDS = 5 * MINUTE
_REQUESTED_ORIGINS = (Origin.MANUAL, Origin.TRIGGERED)

RecordT = TypeVar("RecordT", bound=Record)


def correct_future_times(poll: Poll[Any], updates: Iterable[TrackedRun], server_time: float) -> Iterator[TrackedRun]:
    """Yield `updates`, with each time that is ahead of both `poll.now` and `server_time` replaced, and warn of it.

    A run that has not started may have future times, because some schedulers create their rows in advance.
    """
    limit = max(poll.now, server_time) + FUTURE_TOLERANCE_SECONDS
    for update in updates:
        if (run := update.run) and _get_latest_time(run, limit) > limit and (run.started or not run.is_open):
            update.run = _replace_future_times(poll, run, limit)
            poll.row_warnings.append(
                f"run {run.key} of workflow {run.workflow} has a time in the future, so its success resolves no "
                "incident; correct the row, or the clock of the host that wrote it"
            )
        yield update


def _get_latest_time(run: Run, limit: float) -> float:
    # A run on request for a data interval that has started replaces the run that is due at the end of that interval.
    is_early_run = run.origin in _REQUESTED_ORIGINS and run.logical_date is not None and run.logical_date <= limit
    fire_time = None if is_early_run or run.origin is Origin.BACKFILL else run.fire_time
    latest_time = max(run.submitted, run.started or 0, run.restarted or 0, run.ended or 0, fire_time or 0)
    for task in run.tasks:
        latest_time = max(latest_time, task.started or 0, task.ended or 0)
    return latest_time


def _replace_future_times(poll: Poll[Any], run: Run, limit: float) -> Run:
    """Return `run` with its future times set to its latest valid time, or else to the time of its first report."""
    valid_times = [time for time in (run.submitted, run.started, run.restarted, run.ended) if time and time <= limit]
    substitute = max(valid_times, default=None) or poll.assume_time(run.workflow, run.key)

    def correct_fields(record: RecordT, *names: str) -> RecordT:
        return replace(record, **{name: substitute for name in names if (getattr(record, name) or 0) > limit})

    return replace(
        correct_fields(run, "submitted", "started", "restarted", "ended"),
        fire_time=None if (run.fire_time or 0) > limit else run.fire_time,
        logical_date=run.logical_date or run.fire_time,
        tasks=tuple(correct_fields(task, "started", "ended") for task in run.tasks),
        failures=tuple(correct_fields(failure, "ended", "replaced") for failure in run.failures),
        wait_intervals=tuple(interval for interval in run.wait_intervals if (interval[1] or interval[0]) <= limit),
        partial=True,
        has_future_times=True,
    )
