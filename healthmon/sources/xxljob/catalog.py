"""Conversion of jobs, their schedules and their child jobs to workflows."""

import re
import sys
from collections.abc import Sequence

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
from healthmon.sources.run_summary import find_descendants
from healthmon.sources.xxljob.expiry import ExpiryDetector
from healthmon.sources.xxljob.run_builder import JobMetadata
from healthmon.sources.xxljob.tables import JobRow
from healthmon.sources.xxljob.timezones import XxlJobZones

_READ_AHEAD_SECONDS = 5.0  # a job that is started or edited skips the fire times of the next five seconds


class XxlJobCatalog:
    def __init__(self, ui_url: str, expiry_detector: ExpiryDetector) -> None:
        self._expiry_detector = expiry_detector
        self._ui_url = ui_url.rstrip("/")
        self._handlers: dict[str, str] = {}
        self._children: dict[str, list[str]] = {}
        self._job_metadata: dict[str, JobMetadata] = {}

    def build_workflows(self, rows: Sequence[JobRow], zones: XxlJobZones, now: float) -> list[Workflow]:
        self._handlers = {str(row.id): row.executor_handler for row in rows}
        self._children = {str(row.id): self._parse_child_keys(row) for row in rows}
        self._job_metadata = {}
        return [self._build_workflow(row, zones, now) for row in rows]

    def get_job_metadata(self, job: str) -> JobMetadata:
        if job not in self._job_metadata:
            dependants = find_descendants(self._children, [job]) - {job}
            self._job_metadata[job] = JobMetadata(self._handlers.get(job) or JobMetadata().handler, len(dependants))
        return self._job_metadata[job]

    def _parse_child_keys(self, row: JobRow) -> list[str]:
        tokens = (token.strip() for token in (row.child_jobid or "").split(","))
        keys = dict.fromkeys(str(int(token)) for token in tokens if re.fullmatch("[0-9]{1,19}", token))
        return [key for key in keys if key in self._handlers and key != str(row.id)]

    def _build_workflow(self, row: JobRow, zones: XxlJobZones, now: float) -> Workflow:
        key = sys.intern(str(row.id))
        periods = _build_schedule_periods(row, zones, self._expiry_detector, now)
        return Workflow(
            key,
            row.name or key,
            row.app_name or "",
            owner=row.author or "",
            state=WorkflowState.PAUSED if periods and not row.trigger_status else WorkflowState.ACTIVE,
            schedule_periods=periods,
            links=tuple(Link(LinkKind.STARTS, child) for child in self._children[key]),
            url=self._ui_url and f"{self._ui_url}/joblog?jobId={key}",
            run_url=self._ui_url and f"{self._ui_url}/joblog/logDetailPage?id={{run}}",
        )


def _build_schedule_periods(
    row: JobRow, zones: XxlJobZones, expiry_detector: ExpiryDetector, now: float
) -> tuple[SchedulePeriod, ...]:
    schedule_type, expression = row.schedule_type or "NONE", (row.schedule_conf or "").strip()
    if schedule_type == "NONE" or (not expression and not row.trigger_status):
        return ()
    if schedule_type == "CRON":
        schedule = Schedule(Dialect.QUARTZ, expression, zones.schedule_zone)
    elif schedule_type == "FIX_RATE":
        schedule = Schedule(Dialect.RATE, f"{expression}s", zones.schedule_zone)
    else:
        schedule = Schedule(Dialect.UNKNOWN, f"{schedule_type} {expression}", zones.schedule_zone)
    # Starting, stopping and editing all set update_time, and scheduling does not.
    update_time = zones.parse_timestamp(row.update_time)
    if update_time is None:
        return (SchedulePeriod(0.0, ScheduleState.UNVERIFIED if row.trigger_status else ScheduleState.OFF, schedule),)
    enabled_period = SchedulePeriod(update_time + _READ_AHEAD_SECONDS, ScheduleState.ON, schedule)
    if row.trigger_status:
        expiry_detector.record_enabled_job(str(row.id), update_time)
        return (enabled_period,)
    if (expiry_time := expiry_detector.find_expiry_time(str(row.id), schedule, update_time, now)) is not None:
        return enabled_period, SchedulePeriod(expiry_time, ScheduleState.OFF, schedule)
    return (SchedulePeriod(update_time, ScheduleState.OFF, schedule),)
