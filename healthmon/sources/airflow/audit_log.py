"""The reader of pauses and manual state changes, whose times only the `log` table records."""

import re
from bisect import insort
from collections.abc import Sequence
from typing import NamedTuple

import sqlalchemy as sa

from healthmon.model.runs import RunState
from healthmon.sources.airflow.schema import AirflowSchema, build_timestamp_literal, get_optional_column
from healthmon.sources.id_queries import Column, build_in_filter

_EVENT_PREFIXES = ("", "api.", "ui.")
_PAUSED_BY_EVENT = {"cli_dag_pause": True, "cli_dag_unpause": False, "drain_completed": True}
_PAUSE_EVENTS = (*_PAUSED_BY_EVENT, "paused", *(f"{route}patch_dag" for route in _EVENT_PREFIXES))
_MARKED_STATE_BY_EVENT = {"dagrun_success": RunState.SUCCEEDED, "dagrun_failed": RunState.FAILED}
_MARK_EVENTS = (
    *_MARKED_STATE_BY_EVENT,
    "patch_dag_run",
    *(f"{route}update_dag_run_state" for route in _EVENT_PREFIXES),
)

# `extra` is JSON in some rows and a Python repr in others, so regular expressions extract its fields.
_LEGACY_UI_TOGGLE = re.compile(r"\('is_paused', '(true|false)'\)")
_IS_PAUSED = re.compile(r'"is_paused": *"?(true|false)', re.IGNORECASE)
_SCHEDULING_STATE = re.compile(r'"scheduling_state": *"(\w+)"')
_MARKED_STATE = re.compile(r'"state": *"(success|failed)"')
_LEGACY_UI_RUN_ID = re.compile(r"\('dag_run_id', '([^']+)'\)")
_UNCONFIRMED = re.compile(r"""confirmed['"][,:] *['"]?false""", re.IGNORECASE)


class DagPauseEvent(NamedTuple):
    timestamp: float
    is_paused: bool


class RunMarkEvent(NamedTuple):
    timestamp: float
    state: RunState


class AirflowAuditLog:
    def __init__(self, schema: AirflowSchema) -> None:
        self._schema, self.is_loaded = schema, False
        self._pauses: dict[str, list[DagPauseEvent]] = {}
        self._marks: dict[tuple[str, str], list[RunMarkEvent]] = {}
        self.pause_coverage_start: float | None = None  # None if the REST API can pause without a log row

    def get_pauses(self, dag_id: str) -> Sequence[DagPauseEvent]:
        return self._pauses.get(dag_id, ())

    def get_marks(self, dag_id: str, run_id: str) -> Sequence[RunMarkEvent]:
        return self._marks.get((dag_id, run_id), ())

    def load_events(self, connection: sa.Connection, since: float) -> None:
        log, self.is_loaded = self._schema.log_table, True
        self._read_events(connection, log.c.event.in_(_PAUSE_EVENTS))
        self._read_events(connection, log.c.event.in_(_MARK_EVENTS) & (log.c.dttm > build_timestamp_literal(since)))
        if "run_id" in log.c:
            oldest_row_query = (
                sa.select(log.c.id, self._schema.build_epoch_expression(log.c.dttm)).order_by(log.c.id).limit(1)
            )
            first_id, first_timestamp = connection.execute(oldest_row_query).first() or (1, 0.0)
            is_truncated = first_id > 1
            self.pause_coverage_start = first_timestamp if is_truncated else 0.0

    def read_new_events(self, connection: sa.Connection, entries: Sequence[tuple[int, str]]) -> set[tuple[str, str]]:
        """Read the pause and mark events among `entries`, the (id, event) pairs of new log rows.

        Return the (dag_id, run_id) of each marked run.
        """
        ids = [row_id for row_id, event in entries if event in _PAUSE_EVENTS or event in _MARK_EVENTS]
        return self._read_events(connection, build_in_filter(self._schema.log_table.c.id, ids)) if ids else set()

    def _read_events(self, connection: sa.Connection, condition: Column) -> set[tuple[str, str]]:
        log = self._schema.log_table
        query = sa.select(
            self._schema.build_epoch_expression(log.c.dttm),
            log.c.event,
            log.c.dag_id,
            get_optional_column(log, "run_id"),
            log.c.extra,
        )
        marked_runs = set()
        for timestamp, event, dag_id, run_id, extra in connection.execute(query.where(condition)):
            if timestamp is None or dag_id is None:
                continue
            if event in _PAUSE_EVENTS:
                if (is_paused := _parse_paused_flag(event, extra or "")) is not None:
                    _insert_event(self._pauses.setdefault(dag_id, []), DagPauseEvent(timestamp, is_paused))
            elif (state := _parse_marked_state(event, extra or "")) and (
                run_id := run_id or _search_first_group(_LEGACY_UI_RUN_ID, extra or "")
            ):
                _insert_event(self._marks.setdefault((dag_id, run_id), []), RunMarkEvent(timestamp, state))
                marked_runs.add((dag_id, run_id))
        return marked_runs


def _insert_event(events: list[DagPauseEvent] | list[RunMarkEvent], event: DagPauseEvent | RunMarkEvent) -> None:
    if event not in events:
        insort(events, event)  # type: ignore[misc]


def _parse_paused_flag(event: str, extra: str) -> bool | None:
    if event in _PAUSED_BY_EVENT:
        return _PAUSED_BY_EVENT[event]
    if toggle := _search_first_group(_LEGACY_UI_TOGGLE, extra):
        return toggle == "false"  # the value is the UI toggle's state, which is off for a paused DAG
    if state := _search_first_group(_SCHEDULING_STATE, extra):
        return state != "active"
    if flag := _search_first_group(_IS_PAUSED, extra):
        return flag.lower() == "true"
    return True if event == "paused" else None  # the scheduler pauses a DAG after repeated failures


def _parse_marked_state(event: str, extra: str) -> RunState | None:
    if _UNCONFIRMED.search(extra):
        return None
    return _MARKED_STATE_BY_EVENT.get(event) or _MARKED_STATE_BY_EVENT.get(
        f"dagrun_{_search_first_group(_MARKED_STATE, extra)}"
    )


def _search_first_group(pattern: re.Pattern[str], text: str) -> str:
    return match[1] if (match := pattern.search(text)) else ""
