"""Statistics that compare the runs of each pair."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import pandas as pd

from healthmon.indicators.runtime import compute_stuck_threshold
from healthmon.model.runs import RunState
from healthmon.reports.comparison.alignment import align_timestamps
from healthmon.reports.comparison.compared_workflows import ComparedRun, ComparedWorkflow
from healthmon.reports.comparison.pairing import WorkflowPair
from healthmon.reports.comparison.schedules import FIRE_TIME_TOLERANCE_SECONDS, has_computable_fire_times
from healthmon.utils.units import HOUR

_UNSCHEDULED_MATCH_SECONDS = HOUR


class ComparisonTolerances(NamedTuple):
    start_offset_seconds: float  # maximum difference between the start times of two runs for one fire time
    runtime_ratio: float  # maximum ratio of the median runtimes, in either direction
    min_runs: int  # runs that must have succeeded on both sources
    runtime_floor_seconds: float = 30.0  # a smaller difference is ignored regardless of its ratio


class PairStatistics(NamedTuple):
    matched_count: int = 0
    only_old_count: int = 0
    only_new_count: int = 0
    dry_run_count: int = 0
    verified_count: int = 0
    excessive_offset_count: int = 0
    old_worse_count: int = 0  # fire times with different outcomes
    new_worse_count: int = 0
    old_sample_size: int = 0
    new_sample_size: int = 0
    median_offset: float | None = None
    earliest_offset: float | None = None
    latest_offset: float | None = None
    runtime_old: float | None = None
    runtime_new: float | None = None
    last_unmatched_time: float | None = None
    last_mismatch_time: float | None = None

    @property
    def largest_offset(self) -> float | None:
        return max(self.latest_offset or 0.0, self.earliest_offset or 0.0, key=abs) if self.matched_count else None

    @property
    def runtime_ratio(self) -> float | None:
        return self.runtime_new / self.runtime_old if self.runtime_old and self.runtime_new is not None else None


class _FireTimeRow(NamedTuple):
    pair_index: int
    sequence_time: float
    is_only_old: bool = False
    is_only_new: bool = False
    offset: float | None = None
    is_dry_run: bool = False
    is_verified: bool = False
    is_old_worse: bool = False
    is_new_worse: bool = False
    runtime_old: float | None = None
    runtime_new: float | None = None


def compute_pair_statistics(
    pairs: Sequence[WorkflowPair], since: float, tolerances: ComparisonTolerances
) -> list[PairStatistics]:
    rows = [row for index, pair in enumerate(pairs) for row in _generate_rows(index, *pair, since, tolerances)]
    frame = pd.DataFrame(rows, columns=_FireTimeRow._fields, dtype=float)
    frame["is_offset_excessive"] = frame.offset.abs() > tolerances.start_offset_seconds
    frame["unmatched_time"] = frame.sequence_time.where(frame.offset.isna())
    frame["mismatch_time"] = frame.sequence_time.where(frame.is_old_worse + frame.is_new_worse > 0)
    by_pair = frame.groupby("pair_index")
    counts = by_pair.agg(
        matched_count=("offset", "count"),
        excessive_offset_count=("is_offset_excessive", "sum"),
        old_sample_size=("runtime_old", "count"),
        new_sample_size=("runtime_new", "count"),
        **{
            f"{name}_count": (f"is_{name}", "sum")
            for name in ("only_old", "only_new", "dry_run", "verified", "old_worse", "new_worse")
        },
    )
    times = by_pair.agg(
        median_offset=("offset", "median"),
        earliest_offset=("offset", "min"),
        latest_offset=("offset", "max"),
        runtime_old=("runtime_old", "median"),
        runtime_new=("runtime_new", "median"),
        last_unmatched_time=("unmatched_time", "max"),
        last_mismatch_time=("mismatch_time", "max"),
    )
    table = counts.astype(int).join(times)[list(PairStatistics._fields)]
    statistics_by_index = {
        index: PairStatistics._make(None if math.isnan(value) else value for value in values)
        for index, *values in table.itertuples()
    }
    return [statistics_by_index.get(index, PairStatistics()) for index in range(len(pairs))]


def _generate_rows(
    index: int, old: ComparedWorkflow, new: ComparedWorkflow, since: float, tolerances: ComparisonTolerances
) -> Iterator[_FireTimeRow]:
    has_fire_times = has_computable_fire_times(old.schedule) and has_computable_fire_times(new.schedule)
    until = min(old.until, new.until)

    def is_expected_on_both_sources(run: ComparedRun) -> bool:
        """Return whether both sources were active at the time of `run` and the start tolerance has elapsed."""
        return (
            not run.is_manual
            and run.sequence_time > since
            and max(old.since, new.since) <= run.sequence_time <= until - tolerances.start_offset_seconds
        )

    sequence_times = [run.sequence_time for run in old.runs], [run.sequence_time for run in new.runs]
    for i, j in align_timestamps(
        *sequence_times, FIRE_TIME_TOLERANCE_SECONDS if has_fire_times else _UNSCHEDULED_MATCH_SECONDS
    ):
        old_run, new_run = None if i is None else old.runs[i], None if j is None else new.runs[j]
        if old_run and new_run:
            if old_run.sequence_time > since:
                yield _build_matched_row(index, old_run, new_run, until)
        elif old_run and is_expected_on_both_sources(old_run):
            yield _FireTimeRow(index, old_run.sequence_time, is_only_old=True, runtime_old=old_run.runtime)
        elif new_run and is_expected_on_both_sources(new_run):
            yield _FireTimeRow(index, new_run.sequence_time, is_only_new=True, runtime_new=new_run.runtime)


def _build_matched_row(index: int, old: ComparedRun, new: ComparedRun, now: float) -> _FireTimeRow:
    offset = new.started - old.started
    if old.is_dry_run or new.is_dry_run:
        return _FireTimeRow(index, old.sequence_time, offset=offset, is_dry_run=True, is_verified=True)
    return _FireTimeRow(
        index,
        old.sequence_time,
        offset=offset,
        is_verified=old.outcome is new.outcome is RunState.SUCCEEDED,
        is_old_worse=_has_worse_outcome(old, new, now),
        is_new_worse=_has_worse_outcome(new, old, now),
        runtime_old=old.runtime,
        runtime_new=new.runtime,
    )


def _has_worse_outcome(run: ComparedRun, other: ComparedRun, now: float) -> bool:
    if other.outcome is not RunState.SUCCEEDED:
        return False
    if run.outcome is RunState.RUNNING:
        return now - run.started > compute_stuck_threshold((other.ended or other.started) - other.started)
    return run.outcome is not RunState.SUCCEEDED
