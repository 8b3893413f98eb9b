"""Conversion of crontab entries to workflows, with one workflow for all lines that share a job name."""

import pwd
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from msgspec.structs import replace

from healthmon.errors import ScheduleError
from healthmon.model.workflows import Dialect, Schedule, SchedulePeriod, ScheduleState, Workflow, WorkflowState
from healthmon.schedules import build_timetable
from healthmon.sources.cron.crontab import CrontabEntry
from healthmon.sources.cron.files import CrontabFile


@dataclass(frozen=True)
class CronJob:
    workflow: Workflow
    users: frozenset[str] | None  # the accounts that run the job; None if any account may
    spool: str | None  # the spool directory that its crontab line sets

    def find_fire_time(self, after: float) -> float | None:
        """Return the first fire time after `after` and the crontab's last edit, or None if it is unknown."""
        schedule = self.workflow.active_schedule
        if schedule is None or schedule.dialect is Dialect.UNKNOWN:
            return None
        return build_timetable(schedule).find_next_time(max(after, self.workflow.schedule_periods[-1].since))

    def build_unrecorded_workflow(self, since: float, write_error: str) -> Workflow:
        """Return the workflow as BROKEN by `write_error`, with no fire time after `since` counted as missed."""
        periods = (*self.workflow.schedule_periods, SchedulePeriod(since, ScheduleState.OFF))
        return replace(self.workflow, state=WorkflowState.BROKEN, import_error=write_error, schedule_periods=periods)


class _CrontabLine(NamedTuple):
    file: CrontabFile
    entry: CrontabEntry

    def __str__(self) -> str:
        return f"{self.file.path}:{self.entry.line_number}"

    @property
    def user(self) -> str:
        return self.entry.user or self.file.user

    @property
    def is_enabled(self) -> bool:
        return self.entry.is_active and not self.file.is_ignored


class CronJobReader:
    def __init__(self, zone: str, daemon: str, warnings: list[str]) -> None:
        self._zone = zone
        self._daemon = daemon
        self._warnings = warnings

    def read_jobs(self, files: Iterable[CrontabFile]) -> dict[str, CronJob]:
        lines: dict[str, list[_CrontabLine]] = defaultdict(list)
        for file in files:
            self._warnings += (f"{file.path}:{line_number}: {message}" for line_number, message in file.content.errors)
            for entry in file.content.entries:
                lines[entry.name].append(_CrontabLine(file, entry))
        return {name: self._build_job(name, job_lines) for name, job_lines in lines.items()}

    def _build_job(self, name: str, all_lines: list[_CrontabLine]) -> CronJob:
        enabled_lines = [line for line in all_lines if line.is_enabled]
        lines = enabled_lines or all_lines
        first_line = lines[0]
        if not enabled_lines and first_line.entry.is_active:
            self._warnings.append(
                f"{first_line}: Debian's cron ignores the file name {first_line.file.path.name!r}; "
                "expected only letters, digits, - and _"
            )
        if len(user_names := {line.user for line in enabled_lines}) > 1:
            self._warnings.append(
                f"{first_line}: job name {name!r} is used by the users {', '.join(sorted(user_names))}; "
                "expected a unique name, unless their lines run the same job"
            )
        annotations = [annotation for line in lines for annotation in line.entry.annotations]
        attributes = dict(annotation.split("=", 1) for annotation in annotations if "=" in annotation)
        modified_at = max(line.file.modified_at for line in lines)
        if not enabled_lines:
            periods: tuple[SchedulePeriod, ...] = (SchedulePeriod(modified_at, ScheduleState.OFF),)
        else:
            schedule = self._build_schedule([line for line in enabled_lines if line.entry.expression])
            periods = (SchedulePeriod(modified_at, ScheduleState.ON, schedule),) if schedule else ()
        workflow = Workflow(
            key=name,
            name=name,
            project=attributes.get("project", first_line.file.path.name),
            owner=attributes.get("owner", first_line.user),
            tags=tuple(dict.fromkeys(annotation for annotation in annotations if "=" not in annotation)),
            state=WorkflowState.ACTIVE if enabled_lines else WorkflowState.PAUSED,
            schedule_periods=periods,
        )
        users = None if any(line.entry.has_user_switch for line in lines) else frozenset(line.user for line in lines)
        return CronJob(workflow, users, first_line.entry.spool)

    def _build_schedule(self, lines: list[_CrontabLine]) -> Schedule | None:
        if not lines:
            return None
        expression = "\n".join(dict.fromkeys(line.entry.expression or "" for line in lines))
        zones = {self._resolve_timezone(line) for line in lines}
        schedule = Schedule(Dialect.CRONTAB, expression, min(zones))
        try:
            if len(zones) > 1:
                raise ScheduleError(
                    f"the job's lines have the time zones {', '.join(sorted(zones))}; expected one for each job name"
                )
            if any(line.entry.is_guarded for line in lines):
                raise ScheduleError("a condition or a sleep precedes `healthmon wrap`; expected it after the --")
            build_timetable(schedule)
        except ScheduleError as error:
            self._warnings.append(f"{lines[0]}: misfire detection is disabled: {error}")
            return Schedule(Dialect.UNKNOWN, expression)
        return schedule

    def _resolve_timezone(self, line: _CrontabLine) -> str:
        requested_zone = line.entry.cron_tz or self._zone
        if requested_zone == self._zone or self._daemon == "cronie":
            return requested_zone
        self._warnings.append(
            f"{line.file.path}: Debian's cron ignores CRON_TZ={requested_zone}, so fire times are in {self._zone}; "
            "if cronie runs this file, set `daemon: cronie`"
        )
        return self._zone


def resolve_uids(users: frozenset[str] | None) -> frozenset[int] | None:
    try:
        return None if users is None else frozenset(pwd.getpwnam(user).pw_uid for user in users)
    except (KeyError, ValueError):  # the line has no user, or the user does not exist on this host or container
        return None
