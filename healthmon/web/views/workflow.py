"""The view of one workflow: its indicators, its runs, and why it did or did not page."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence

from starlette.exceptions import HTTPException

from healthmon.indicators import runs, runtime
from healthmon.indicators.misfires import FireOutcome
from healthmon.model.indicators import IndicatorCounts, WorkflowIndicators
from healthmon.model.runs import Run
from healthmon.model.status import WorkflowSnapshot, WorkflowStatus
from healthmon.notifications import formatting
from healthmon.notifications.explanation import NON_INCIDENT_NOTE, format_core_reason
from healthmon.store import alerts
from healthmon.store.source_state import SourceStore
from healthmon.utils.json_types import Json
from healthmon.web.request_context import RequestContext, format_timestamp
from healthmon.web.views.graphs import build_neighbor_graph
from healthmon.web.views.incidents import IncidentPresenter
from healthmon.web.views.workflow_history import IndicatorHistory, load_indicator_history
from healthmon.web.views.workflows import build_workflow_row, sanitize_url

_RUN_LIST_FILTERS: dict[str, Callable[[IndicatorCounts], int]] = {
    "runs": lambda counts: counts.run_count,
    "failures": lambda counts: counts.failed + counts.recovered,
    "blocked": lambda counts: counts.blocked_runs,
}
_RUN_LIST_PAGE_SIZE = 20
_TIMELINE_SLOT_COUNTS = (28, 56, 168)
# If several events share a timeline slot, the marker shows the state that comes first in this tuple.
_STATES_BY_SEVERITY = ("failed", "missed", "failed_upstream", "recovered", "late", "discarded", "killed", "unknown")


def build_workflow_view(context: RequestContext) -> Json:
    fleet = context.fleet
    source, key = context.get_parameter("source"), context.get_parameter("key")
    snapshot = fleet.snapshots.get((source, key))
    if snapshot is None:
        raise HTTPException(404, f"no workflow has `source` {source[:100]!r} and `key` {key[:100]!r}")
    with context.backend.store.begin_read() as connection:
        incidents = alerts.load_workflow_incidents(connection, snapshot.ref, 5)
        presenter = IncidentPresenter(context, connection, incidents)
    history = load_indicator_history(
        SourceStore(context.backend.store, snapshot.source), fleet.sources[snapshot.source], snapshot
    )
    definition, schedule = snapshot.workflow, snapshot.workflow.active_schedule
    silence_end_times = [
        silence.until for silence in presenter.active_silences if silence.is_match(fleet, snapshot.ref)
    ]
    return {
        "window_seconds": round(context.backend.settings.window),
        "workflow": {
            **build_workflow_row(context, snapshot),
            "owner": definition.owner or None,
            "problem": definition.import_error or None,
            "url": sanitize_url(definition.url),
            "schedule": schedule and {"expression": schedule.expression, "zone": schedule.zone},
            "next_due": format_timestamp((snapshot.status or WorkflowStatus()).next_fire_time),
            "done_by": [
                f"{time_of_day:%H:%M}" for time_of_day in context.fleet_summary.graph.get_deadline_times(snapshot.ref)
            ],
            "silenced_until": format_timestamp(max(silence_end_times, default=None)),
            "failing_tasks": dict(Counter((snapshot.indicators or WorkflowIndicators()).task_failures).most_common(5)),
        },
        "paging": {
            "reason": format_core_reason(fleet, snapshot.ref, context.formatter),
            "note": context.formatter.format_message(NON_INCIDENT_NOTE),
            "incidents": list(map(presenter.build_row, incidents)),
        },
        "graph": build_neighbor_graph(context, snapshot.ref),
        "strip": _build_timeline(history),
        "runtimes": _build_runtime_chart(history),
        "behind": _build_run_lists(context, snapshot, history),
    }


def _build_run_lists(context: RequestContext, snapshot: WorkflowSnapshot, history: IndicatorHistory) -> Json:
    run_lists = {name: [row for row in history.runs if counts(row[1])] for name, counts in _RUN_LIST_FILTERS.items()}
    misfires = [fire for fire in history.fire_outcomes if fire[1] in (FireOutcome.LATE, FireOutcome.MISSED)]
    counts = {**{name: len(rows) for name, rows in run_lists.items()}, "misfires": len(misfires)}
    selected_list = context.parse_choice("show", counts)
    page = context.parse_pagination(counts[selected_list], _RUN_LIST_PAGE_SIZE)
    if selected_list == "misfires":
        rows = [
            {"due": format_timestamp(fire_time), "verdict": outcome.name.lower()}
            for fire_time, outcome in page.slice_items(misfires)
        ]
    else:
        rows = [
            _serialize_run(context, snapshot, run, run_counts, history.until)
            for run, run_counts in page.slice_items(run_lists[selected_list])
        ]
    seconds = round(history.until - history.since)
    return {"seconds": seconds, "show": selected_list, "counts": counts, "page": page.to_json(), "rows": rows}


def _serialize_run(
    context: RequestContext, snapshot: WorkflowSnapshot, run: Run, run_counts: IndicatorCounts, now: float
) -> Json:
    failures = runs.list_failures(run)
    task = failures[-1].task if failures else runs.find_current_task(run)
    link = formatting.build_run_url(context.fleet, snapshot.ref, run.key)
    return {
        "key": run.key,
        "outcome": _get_run_outcome(run, run_counts),
        "origin": run.origin.value,
        "due": format_timestamp(run.fire_time),
        "started": format_timestamp(run.started),
        "ended": format_timestamp(run.ended),
        "runtime_seconds": round(runs.compute_runtime(run, now), 3)
        if run.started and (run.ended or run.is_open)
        else None,
        "wait_seconds": round(run_counts.wait_seconds, 3),
        "blocked": bool(run_counts.blocked_runs),
        "tasks_blocked": run.tasks_blocked,
        "tasks_retried": run.tasks_retried,
        "task": task.name if task else None,
        "url": sanitize_url(link) if snapshot.workflow.run_url else None,
    }


def _get_run_outcome(run: Run, run_counts: IndicatorCounts) -> str:
    return "recovered" if run_counts.recovered else "failed_upstream" if run_counts.failed_upstream else run.state.value


def _build_timeline(history: IndicatorHistory) -> Json:
    fires = [(fire_time, outcome.name.lower()) for fire_time, outcome in history.fire_outcomes]
    outcomes = [(run.sequence_time, _get_run_outcome(run, run_counts)) for run, run_counts in history.runs]
    slot_count = next(
        (count for count in _TIMELINE_SLOT_COUNTS if count >= len(fires or outcomes)), _TIMELINE_SLOT_COUNTS[-1]
    )
    return {
        "since": format_timestamp(history.since),
        "middle": format_timestamp((history.since + history.until) / 2),
        "until": format_timestamp(history.until),
        "slots": slot_count,
        "fires": _build_timeline_markers(fires, history, slot_count),
        "outcomes": _build_timeline_markers(outcomes, history, slot_count),
    }


def _build_timeline_markers(
    events: Sequence[tuple[float, str]], history: IndicatorHistory, slot_count: int
) -> list[Json]:
    by_slot = defaultdict(list)
    for timestamp, state in events:
        fraction = (timestamp - history.since) / (history.until - history.since)
        by_slot[min(max(int(fraction * slot_count), 0), slot_count - 1)].append((timestamp, state))
    markers = []
    for slot, slot_events in sorted(by_slot.items()):
        counts = Counter(state for _, state in slot_events)
        displayed_state = next((state for state in _STATES_BY_SEVERITY if state in counts), slot_events[0][1])
        markers.append(
            {"slot": slot, "at": format_timestamp(slot_events[-1][0]), "state": displayed_state, "counts": dict(counts)}
        )
    return markers


def _build_runtime_chart(history: IndicatorHistory) -> Json:
    runtime_baseline = runtime.compute_runtime_baseline([seconds for _, seconds in history.runtime_sample])
    return {
        "baseline_seconds": runtime_baseline and round(runtime_baseline.median, 3),
        "slow_after_seconds": runtime_baseline
        and round(runtime_baseline.compute_slow_threshold(runtime_baseline.median), 3),
        "runs": [
            {"ended": format_timestamp(ended), "seconds": round(seconds, 3)}
            for ended, seconds in history.runtime_sample
        ],
    }
