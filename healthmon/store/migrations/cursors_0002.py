"""Conversion of the sources' cursors from format 0001, in which each scheduler kind had its own, to format 0002."""

from typing import Any

from healthmon.store.migrations.rewriting import StoredRecord, rename_fields

_HIGH_WATER_MARK_FIELDS = {"high": "max_id", "witness": "row_fingerprint"}
_AIRFLOW_STATE_FIELDS = {
    "sweep_below": "scan_below_id",
    "sweep_count": "scanned_row_count",
    "sweep_began": "scan_start_time",
    "swept_until": "scanned_until",
}
_SQL_RESCAN_FIELDS = {"began": "start_time", "below": "below_id"}
_SQL_LAG_FIELDS = {
    "looked": "last_check_time",
    "newest": "newest_row_time",
    "seconds": "lag_seconds",
    "sightings": "observation_count",
}


def convert_cursor(kind: str, old: StoredRecord) -> StoredRecord:
    """Return the cursor `old` of a source of `kind` in format 0002."""
    high_water_marks = {"runs": old.get("runs", old.get("mark")), "tasks": old.get("tasks"), "log": old.get("log")}
    return {
        "kind": kind,
        "read_until": old.get("read_until", 0.0),
        "high_water_marks": {
            name: rename_fields(value, _HIGH_WATER_MARK_FIELDS)
            for name, value in high_water_marks.items()
            if value is not None
        },
        **_CONVERTERS[kind](old),
    }


def _build_history(
    since: float, loaded_since: float, position: list[Any], *, is_reload: bool = False, is_exclusive: bool = False
) -> StoredRecord:
    return {
        "since": since,
        "loaded_since": loaded_since,
        "position": position,
        "is_reload": is_reload,
        "is_exclusive": is_exclusive,
    }


def _convert_dolphinscheduler_cursor(old: StoredRecord) -> StoredRecord:
    load, open_runs = old.get("load"), old.get("open_runs", {})
    return {
        "state": {
            "task_id_ranges": old.get("open_tasks", []),
            "unsuccessful_run_ids": old.get("unsuccessful_runs", []),
            "failed_task_ids": old.get("failed_tasks", []),
        },
        "history": load
        and _build_history(
            load["since"],
            old["read_until"],
            [load["below"]],
            is_reload=load.get("again", False),
            is_exclusive=load.get("urgent", True),
        ),
        "tracked_runs": [
            [int(run_id), [str(code), run_id], run_id in open_runs]
            for run_id, code in (old.get("awaited_runs", {}) | open_runs).items()
        ],
    }


def _convert_airflow_cursor(old: StoredRecord) -> StoredRecord:
    below_id = old.get("unloaded_below")
    return {
        "state": {new_name: old[name] for name, new_name in _AIRFLOW_STATE_FIELDS.items() if name in old},
        # Format 0001 has no start time of the load, and the Airflow reader takes it from each poll.
        "history": None if below_id is None else _build_history(0.0, old.get("loaded_since", 0.0), [below_id - 1]),
        "tracked_runs": [[int(row_id), key, None] for row_id, key in old.get("open", {}).items()],
    }


def _convert_azkaban_cursor(old: StoredRecord) -> StoredRecord:
    history = old["history"]
    return {
        "state": {"newest_submit_time": old["newest"]},
        "history": history and _build_history(history["since"], history["before"][0] / 1000, history["before"]),
        "tracked_runs": [
            [int(exec_id), [workflow, exec_id] if is_open else None, {workflow: origin}]
            for exec_id, (workflow, origin, is_open) in old["watched"].items()
        ],
    }


def _convert_xxljob_cursor(old: StoredRecord) -> StoredRecord:
    history, tracked = old["history"], old["tracked"]
    return {
        "state": {"newest_trigger_time": old["newest"], "unassigned_row_ids": tracked.get("loose", [])},
        "history": history
        and _build_history(
            history["since"], history["frontier"]["triggered"], [history["lowest"], history["frontier"]["id"]]
        ),
        "tracked_runs": [
            [
                first_id,
                [job, str(first_id)] if status == "open" else None,
                [job, later_ids, first_id in tracked.get("undescribed", ())],
            ]
            for status in ("open", "finished")
            for job, groups in tracked.get(status, {}).items()
            for first_id, *later_ids in groups
        ],
    }


def _convert_sql_cursor(old: StoredRecord) -> StoredRecord:
    scan, change_column = old["walk"], "updated_at" if old["mark"] is None else "id"
    return {
        "state": {
            "change_column": change_column if old["has_rows"] else None,
            "changes_since": old["changes_since"],
            "rescan": old["patrol"] and rename_fields(old["patrol"], _SQL_RESCAN_FIELDS),
            "failed_run_ids": old["failed"],
            "timezone_lag": old["lag"] and rename_fields(old["lag"], _SQL_LAG_FIELDS),
        },
        "history": scan
        and _build_history(scan["since"], old["loaded_since"], [scan["below"]], is_reload=not old["loading"]),
        "tracked_runs": [[row_id, [workflow, str(row_id)], None] for row_id, workflow in old["open"]],
    }


def _convert_cron_cursor(old: StoredRecord) -> StoredRecord:
    files = old["places"]
    return {
        "state": {
            "spool_files": files,
            "last_start_times": old["last_run"],
            "listed_jobs": old["listed"],
            "removal_times": old["removed"],
        },
        # The load resumes at the oldest date that it has read, whose files have no unread lines.
        "history": _build_history(0.0, old["read_until"], [min(files)[:10]]) if old["loading"] else None,
        "tracked_runs": [
            [f"{name}/{record['id']:x}", [record["name"], f"{record['id']:x}"], None]
            for name, file in files.items()
            for record in file.get("running", {}).values()
        ],
    }


_CONVERTERS = {
    "dolphinscheduler": _convert_dolphinscheduler_cursor,
    "airflow": _convert_airflow_cursor,
    "azkaban": _convert_azkaban_cursor,
    "xxljob": _convert_xxljob_cursor,
    "sql": _convert_sql_cursor,
    "cron": _convert_cron_cursor,
}
