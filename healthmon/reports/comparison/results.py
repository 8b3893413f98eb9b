"""The differences within each pair, and whether the pair is ready to switch."""

from collections.abc import Iterator
from enum import StrEnum
from typing import NamedTuple

from healthmon.model.workflows import Schedule, WorkflowState
from healthmon.reports.comparison.compared_workflows import ComparedWorkflow
from healthmon.reports.comparison.pairing import WorkflowPairing
from healthmon.reports.comparison.run_statistics import ComparisonTolerances, PairStatistics, compute_pair_statistics
from healthmon.reports.comparison.schedules import describe_schedule_difference
from healthmon.utils.units import format_duration, format_iso_time


class ComparisonResult(StrEnum):
    DIFFERS = "differs"
    UNPROVEN = "unproven"
    READY = "ready"
    SWITCHED = "switched"


class PairDifference(NamedTuple):
    kind: str
    text: str


class PairComparison(NamedTuple):
    old: ComparedWorkflow
    new: ComparedWorkflow
    statistics: PairStatistics
    differences: list[PairDifference]
    result: ComparisonResult


class SourceComparison(NamedTuple):
    timestamp: float
    window: float
    tolerances: ComparisonTolerances
    pairs: list[PairComparison]
    only_old: list[ComparedWorkflow]
    only_new: list[ComparedWorkflow]

    def is_in_use(self, compared_workflow: ComparedWorkflow) -> bool:
        has_recent_run = (
            bool(compared_workflow.runs) and compared_workflow.runs[-1].sequence_time > self.timestamp - self.window
        )
        return has_recent_run or compared_workflow.schedule is not None

    def list_findings(self) -> list[tuple[ComparedWorkflow, PairDifference]]:
        """Return every difference that blocks the migration, each with its old workflow."""
        unpaired_difference = PairDifference("no_partner", "no workflow on the new side mirrors it")
        return [
            *((pair.old, difference) for pair in self.pairs for difference in pair.differences),
            *(
                (compared_workflow, unpaired_difference)
                for compared_workflow in self.only_old
                if self.is_in_use(compared_workflow)
            ),
        ]


def compare_pairs(
    pairing: WorkflowPairing, timestamp: float, window: float, tolerances: ComparisonTolerances
) -> SourceComparison:
    pairs_with_statistics = zip(
        pairing.pairs, compute_pair_statistics(pairing.pairs, timestamp - window, tolerances), strict=True
    )
    pairs = [
        _evaluate_pair(old, new, statistics, timestamp, tolerances) for (old, new), statistics in pairs_with_statistics
    ]
    return SourceComparison(timestamp, window, tolerances, pairs, pairing.only_old, pairing.only_new)


def _evaluate_pair(
    old: ComparedWorkflow,
    new: ComparedWorkflow,
    statistics: PairStatistics,
    timestamp: float,
    tolerances: ComparisonTolerances,
) -> PairComparison:
    is_switched = old.workflow.state is WorkflowState.PAUSED and old.schedule is None and new.schedule is not None
    if not is_switched and (description := describe_schedule_difference(old.schedule, new.schedule, timestamp)):
        # Skip timing differences: unmatched runs and start offsets would duplicate the schedule difference.
        differences = [
            PairDifference(
                "schedule", f"{description}: {_format_schedule(old.schedule)} became {_format_schedule(new.schedule)}"
            )
        ]
    else:
        differences = list(_find_timing_differences(statistics, tolerances))
    differences += _find_outcome_and_runtime_differences(statistics, tolerances)
    if differences:
        result = ComparisonResult.DIFFERS
    elif is_switched:
        result = ComparisonResult.SWITCHED
    else:
        result = (
            ComparisonResult.READY if statistics.verified_count >= tolerances.min_runs else ComparisonResult.UNPROVEN
        )
    return PairComparison(old, new, statistics, differences, result)


def _find_timing_differences(statistics: PairStatistics, tolerances: ComparisonTolerances) -> Iterator[PairDifference]:
    if statistics.last_unmatched_time is not None:
        counts = _format_counts_by_source("ran only on", statistics.only_old_count, statistics.only_new_count)
        yield PairDifference(
            "fires", f"{counts}; the last was due at {format_iso_time(statistics.last_unmatched_time)}"
        )
    if statistics.excessive_offset_count and statistics.largest_offset:
        max_offset = format_duration(tolerances.start_offset_seconds)
        offset_summary = (
            f"{statistics.excessive_offset_count} of {statistics.matched_count} started over {max_offset} apart"
        )
        largest_offset_text = (
            f"{format_duration(statistics.largest_offset)} {'later' if statistics.largest_offset > 0 else 'earlier'}"
        )
        yield PairDifference("start", f"{offset_summary}; at worst, new was {largest_offset_text}")


def _find_outcome_and_runtime_differences(
    statistics: PairStatistics, tolerances: ComparisonTolerances
) -> Iterator[PairDifference]:
    if statistics.last_mismatch_time is not None:
        counts = _format_counts_by_source("succeeded only on", statistics.new_worse_count, statistics.old_worse_count)
        yield PairDifference(
            "outcome", f"{counts}; the last was due at {format_iso_time(statistics.last_mismatch_time)}"
        )
    if (
        statistics.runtime_old is None
        or statistics.runtime_new is None
        or min(statistics.old_sample_size, statistics.new_sample_size) < tolerances.min_runs
    ):
        return
    shorter, longer = sorted((statistics.runtime_old, statistics.runtime_new))
    if longer > max(shorter * tolerances.runtime_ratio, shorter + tolerances.runtime_floor_seconds):
        change = f"{format_duration(statistics.runtime_old)} became {format_duration(statistics.runtime_new)}"
        yield PairDifference(
            "runtime", change + (f", {statistics.runtime_ratio:.2f} times as long" if statistics.runtime_ratio else "")
        )


def _format_counts_by_source(label: str, old_count: int, new_count: int) -> str:
    return " and ".join(
        f"{count} {label} {source_label}" for source_label, count in (("old", old_count), ("new", new_count)) if count
    )


def _format_schedule(schedule: Schedule | None) -> str:
    return f"`{' '.join(schedule.expression.split())}` in {schedule.zone}" if schedule else "none"
