"""The comparison as the JSON that `diff` prints."""

from collections import Counter

from healthmon.reports.comparison.compared_workflows import ComparedSource, ComparedWorkflow
from healthmon.reports.comparison.results import ComparisonResult, PairComparison, SourceComparison
from healthmon.utils.json_types import Json
from healthmon.utils.units import format_iso_time


def serialize_comparison(old: ComparedSource, new: ComparedSource, comparison: SourceComparison) -> Json:
    tolerances = comparison.tolerances
    return {
        "at": format_iso_time(comparison.timestamp),
        "window_seconds": round(comparison.window),
        "old": _serialize_source(old),
        "new": _serialize_source(new),
        "tolerances": {
            "start_offset_seconds": tolerances.start_offset_seconds,
            "runtime_ratio": tolerances.runtime_ratio,
            "runtime_floor_seconds": tolerances.runtime_floor_seconds,
            "min_runs": tolerances.min_runs,
        },
        "totals": count_results(comparison),
        "findings": [
            _serialize_identity(compared_workflow) | difference._asdict()
            for compared_workflow, difference in comparison.list_findings()
        ],
        "pairs": [_serialize_pair(pair) for pair in comparison.pairs],
        "only_old": [
            _serialize_workflow(compared_workflow) | {"in_use": comparison.is_in_use(compared_workflow)}
            for compared_workflow in comparison.only_old
        ],
        "only_new": [
            _serialize_workflow(compared_workflow) | {"in_use": comparison.is_in_use(compared_workflow)}
            for compared_workflow in comparison.only_new
        ],
    }


def count_results(comparison: SourceComparison) -> dict[str, int]:
    result_counts = Counter(pair.result for pair in comparison.pairs)
    return {
        "pairs": len(comparison.pairs),
        **{result.value: result_counts[result] for result in ComparisonResult},
        "only_old": len(comparison.only_old),
        "only_new": len(comparison.only_new),
    }


def _serialize_source(source: ComparedSource) -> Json:
    return {"name": source.name, "kind": source.kind, "warnings": source.warnings}


def _serialize_identity(compared_workflow: ComparedWorkflow) -> Json:
    return {
        "project": compared_workflow.workflow.project,
        "workflow": compared_workflow.workflow.name,
        "key": compared_workflow.workflow.key,
    }


def _serialize_workflow(compared_workflow: ComparedWorkflow) -> Json:
    schedule = compared_workflow.schedule
    return _serialize_identity(compared_workflow) | {
        "schedule": schedule and schedule.expression,
        "timezone": schedule and schedule.zone,
    }


def _serialize_pair(pair: PairComparison) -> Json:
    statistics = pair.statistics
    return {
        "old": _serialize_workflow(pair.old),
        "new": _serialize_workflow(pair.new),
        "verdict": pair.result.value,
        "differences": [difference.kind for difference in pair.differences],
        "fires": {
            "both": statistics.matched_count,
            "only_old": statistics.only_old_count,
            "only_new": statistics.only_new_count,
            "dry": statistics.dry_run_count,
            "proven": statistics.verified_count,
        },
        "start_offset_seconds": _round_values(median=statistics.median_offset, worst=statistics.largest_offset),
        "succeeded": {"only_old": statistics.new_worse_count, "only_new": statistics.old_worse_count},
        "runtime": _round_values(
            old_seconds=statistics.runtime_old, new_seconds=statistics.runtime_new, ratio=statistics.runtime_ratio
        ),
    }


def _round_values(**values: float | None) -> Json:
    return {name: value and round(value, 3) for name, value in values.items()}
