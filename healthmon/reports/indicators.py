"""The indicator report as JSON, which `report` prints and the API serves."""

from healthmon.indicators.totals import AggregateIndicators
from healthmon.model.indicators import IndicatorCounts, WorkflowIndicators
from healthmon.model.status import WorkflowSnapshot
from healthmon.topology.fleet import Fleet
from healthmon.utils.json_types import Json
from healthmon.utils.units import format_iso_time


def build_report(fleet: Fleet, timestamp: float) -> Json:
    snapshots = sorted(
        fleet.list_visible_snapshots(),
        key=lambda snapshot: (
            snapshot.source,
            snapshot.workflow.project,
            snapshot.workflow.name,
            snapshot.workflow.key,
        ),
    )
    return {
        "at": format_iso_time(timestamp),
        "window_seconds": round(fleet.settings.window),
        "sources": [
            {
                "name": source.name,
                "kind": source.kind or None,
                "ok": not source.error,
                "error": source.error or None,
                "warnings": source.warnings,
            }
            for source in fleet.sources.values()
        ],
        "totals": serialize_totals(AggregateIndicators.aggregate_snapshots(snapshots)),
        "workflows": [serialize_workflow(fleet, snapshot) for snapshot in snapshots],
    }


def serialize_totals(totals: AggregateIndicators) -> Json:
    return _serialize_indicators(totals.window, {"fluctuation": _round_value(totals.fluctuation)})


def serialize_workflow(fleet: Fleet, snapshot: WorkflowSnapshot) -> Json:
    workflow, indicators = snapshot.workflow, snapshot.indicators or WorkflowIndicators()
    runtime = {
        "last_seconds": _round_value(indicators.last_runtime, 3),
        "baseline_seconds": _round_value(indicators.baseline, 3),
        "fluctuation": _round_value(indicators.fluctuation),
    }
    return {
        "source": snapshot.source,
        "project": workflow.project,
        "workflow": workflow.name,
        "key": workflow.key,
        "core": fleet.is_core(snapshot.ref),
        "state": workflow.state.value,
        **_serialize_indicators(indicators.window, runtime),
        "schedule_error": indicators.schedule_error or None,
    }


def compute_ranking_key(snapshot: WorkflowSnapshot) -> tuple[float, ...]:
    """Return a sort key that is greater for less healthy workflows. Failures inherited from upstreams are excluded."""
    counts = (snapshot.indicators or WorkflowIndicators()).window
    own_failure_count = counts.own_failure_count + counts.missed
    return (
        own_failure_count / max(counts.run_count + counts.missed, 1),
        own_failure_count,
        counts.late,
        counts.blocked_runs,
        counts.tasks_failed,
    )


def _serialize_indicators(counts: IndicatorCounts, runtime: Json) -> Json:
    return {
        "runs": {
            "succeeded": counts.succeeded,
            "failed": counts.failed,
            "killed": counts.killed,
            "open": counts.open,
            "recovered": counts.recovered,
            "failed_upstream": counts.failed_upstream,
        },
        "failure_rate": _round_value(counts.failure_rate),
        "tasks": {
            "succeeded": counts.tasks_succeeded,
            "failed": counts.tasks_failed,
            "retried": counts.tasks_retried,
            "blocked": counts.tasks_blocked,
        },
        "task_failure_rate": _round_value(counts.task_failure_rate),
        "runtime": runtime,
        "blocking": {
            "runs": counts.blocked_runs,
            "rate": _round_value(counts.blocked_rate),
            "wait_seconds": round(counts.wait_seconds, 3),
        },
        "fires": {
            "due": counts.fire_time_count,
            "on_time": counts.on_time,
            "late": counts.late,
            "missed": counts.missed,
            "unknown": counts.unknown,
        },
        "misfire_rate": _round_value(counts.misfire_rate),
    }


def _round_value(value: float | None, digits: int = 4) -> float | None:
    """Round `value` to `digits` decimals, or to two significant digits if a non-zero value would become zero."""
    return value and (round(value, digits) or float(f"{value:.2g}"))
