"""Conversion of source states, workflows, statuses and runs from format 0001 to format 0002."""

from healthmon.store.migrations.alert_records_0002 import convert_findings
from healthmon.store.migrations.rewriting import StoredRecord, rename_fields

_RUN_FIELDS = {
    "due": "fire_time",
    "business_time": "logical_date",
    "stops": "manual_stops",
    "idle": "wait_intervals",
    "dry": "is_dry_run",
}
_STATUS_FIELDS = {
    "success_order": "success_sequence_time",
    "next_due": "next_fire_time",
    "overdue": "overdue_fire_time",
    "off_since": "inactive_since",
    "wake": "next_evaluation_time",
    "timings": "task_durations",
    "stages": "task_progress_ranges",
}
_SOURCE_FIELDS = {
    "limits": "settings",
    "first_look": "first_poll_time",
    "piled_since": "backlog_stall_time",
    "silent": "has_start_stall",
}
# Format 0001 stored counts as an array in this order.
_COUNT_FIELDS = (
    *("succeeded", "failed", "killed", "open", "recovered", "failed_upstream"),
    *("tasks_succeeded", "tasks_failed", "tasks_retried", "tasks_blocked", "blocked_runs", "wait_seconds"),
    *("on_time", "late", "missed", "unknown"),
)
# Format 0001 omitted the settings that had these values.
_DEFAULT_SETTINGS = {
    "grace": 60.0,
    "window": 604_800.0,
    "history": 2_592_000.0,
    "retention": 8_640_000.0,
    "missed_after": 300.0,
    "blocked_after": 300.0,
    "disabled_after": 45.0,
}


def convert_source_state(state: StoredRecord) -> StoredRecord:
    if "limits" in state:
        state["limits"] = _DEFAULT_SETTINGS | state["limits"]
    if health := state.get("health"):
        health["servers"] = [rename_fields(server, {"at": "last_seen_time"}) for server in health.get("servers", ())]
        state["health"] = rename_fields(health, {"last_beat": "last_seen_time", "beat_timeout": "heartbeat_timeout"})
    return rename_fields(state, _SOURCE_FIELDS)


def convert_workflow(workflow: StoredRecord) -> StoredRecord:
    for period in workflow.get("spans", ()):
        period["state"] = period.pop("switch").replace("unproven", "unverified")
    return rename_fields(workflow, {"presence": "state", "problem": "import_error", "spans": "schedule_periods"})


def convert_run(run: StoredRecord) -> StoredRecord:
    return rename_fields(run, _RUN_FIELDS)


def convert_status_and_indicators(pair: list[StoredRecord | None]) -> list[StoredRecord | None]:
    status, indicators = pair
    if status and "findings" in status:
        status["findings"] = convert_findings(status["findings"])
    if status and "open_runs" in status:
        status["open_runs"] = list(map(convert_run, status["open_runs"]))
    for window in "window", "day", "hour", "last_week":
        if indicators and window in indicators:
            counts = zip(_COUNT_FIELDS, indicators[window], strict=True)
            indicators[window] = {name: count for name, count in counts if count}
    return [status and rename_fields(status, _STATUS_FIELDS), indicators]
