"""Conversion of the rows of the `workflows` and `links` queries to workflows."""

import re
import sys
from collections import defaultdict

import sqlalchemy as sa
from pydantic import TypeAdapter, ValidationError

from healthmon.errors import ScheduleError, SourceError
from healthmon.model.workflows import (
    Dialect,
    Link,
    LinkKind,
    Schedule,
    SchedulePeriod,
    ScheduleState,
    Workflow,
    WorkflowState,
)
from healthmon.schedules import build_timetable
from healthmon.sources.sql.query import QueryRow, UserQuery, get_text

_BOOLEAN_ADAPTER = TypeAdapter(bool)


class SqlCatalog:
    def __init__(self, workflows_query: UserQuery, links_query: UserQuery | None, zone: str | None) -> None:
        self._workflows_query, self._links_query, self._zone = workflows_query, links_query, zone

    def read_workflows(self, connection: sa.Connection, warnings: list[str]) -> list[Workflow]:
        upstreams: dict[str, set[str]] = defaultdict(set)
        for row in self._links_query.read_rows(connection) if self._links_query else ():
            if upstream := get_text(row, "upstream_id"):
                upstreams[get_text(row, "workflow_id")].add(upstream)
        workflows: dict[str, Workflow] = {}
        for row in self._workflows_query.read_rows(connection):
            key = sys.intern(get_text(row, "id"))
            if not key or key in workflows:
                warnings.append(f"queries.workflows: a row with id {key!r} is skipped; expected a unique, non-empty id")
                continue
            workflows[key] = self._build_workflow(key, row, upstreams[key], warnings)
        return list(workflows.values())

    def _build_workflow(self, key: str, row: QueryRow, upstreams: set[str], warnings: list[str]) -> Workflow:
        name = get_text(row, "name") or key
        enabled = True
        try:
            enabled = _is_enabled(row)
            periods = self._build_periods(row, enabled)
        except (ValueError, ScheduleError) as error:
            warnings.append(f"queries.workflows: misfire detection is disabled for {name!r}: {error}")
            unknown_schedule = Schedule(Dialect.UNKNOWN, get_text(row, "schedule"))
            periods = (SchedulePeriod(0, ScheduleState.ON if enabled else ScheduleState.OFF, unknown_schedule),)
        tags = row["tags"] if isinstance(row.get("tags"), list) else get_text(row, "tags").split(",")
        return Workflow(
            key,
            name,
            project=get_text(row, "project"),
            owner=get_text(row, "owner"),
            tags=tuple(filter(None, (str(tag).strip() for tag in tags))),
            priority=get_text(row, "priority").lower(),
            state=WorkflowState.ACTIVE if enabled else WorkflowState.PAUSED,
            schedule_periods=periods,
            links=tuple(Link(LinkKind.WAITS_FOR, upstream) for upstream in sorted(upstreams)),
            url=get_text(row, "url"),
            run_url=get_text(row, "run_url"),
        )

    def _build_periods(self, row: QueryRow, enabled: bool) -> tuple[SchedulePeriod, ...]:
        if not (expression := get_text(row, "schedule")):
            return ()
        changed_at = self._workflows_query.parse_timestamp(row, "changed_at")
        if not enabled:
            return (SchedulePeriod(changed_at or 0, ScheduleState.OFF),)
        schedule = self._parse_schedule(expression, get_text(row, "timezone") or self._zone)
        return (
            SchedulePeriod(changed_at, ScheduleState.ON, schedule)
            if changed_at
            else SchedulePeriod(0, ScheduleState.UNVERIFIED, schedule),
        )

    @staticmethod
    def _parse_schedule(expression: str, zone: str | None) -> Schedule:
        if re.fullmatch(r"[1-9]\d{0,8}[hms]", expression):
            return Schedule(Dialect.RATE, expression)
        if zone is None:
            raise SourceError(f"schedule {expression!r} has no timezone; set `timezone`, for example to Asia/Shanghai")
        schedule = Schedule(Dialect.QUARTZ if len(expression.split()) > 5 else Dialect.CRONTAB, expression, zone)
        build_timetable(schedule)
        return schedule


def _is_enabled(row: QueryRow) -> bool:
    try:
        return _BOOLEAN_ADAPTER.validate_python(row.get("enabled", True))
    except ValidationError:
        raise ValueError(
            f"enabled is {row['enabled']!r}; expected a boolean, as in `status = 'ON' AS enabled`"
        ) from None
