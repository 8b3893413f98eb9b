"""The parser of the schedules in the blobs of the `triggers` table."""

from collections.abc import Sequence
from typing import NamedTuple

from healthmon.model.workflows import Dialect, Schedule, SchedulePeriod, ScheduleState
from healthmon.sources.azkaban.blobs import AzkabanDocument, BlobDecodeError, to_epoch_seconds
from healthmon.sources.azkaban.executions import build_workflow_key

_DEFAULT_END_TIME = 2524608000.0  # 2050


class TimeCheckerData(AzkabanDocument):
    id: str = ""
    cron_expression: str | None = None
    period: str | None = None
    timezone: str = "UTC"
    first_check_time: int | None = None
    next_check_time: int | None = None


class TriggerChecker(AzkabanDocument):
    checker_json: TimeCheckerData


class TriggerCondition(AzkabanDocument):
    expression: str = ""
    checkers: Sequence[TriggerChecker] = ()


class ActionTarget(AzkabanDocument):
    project_id: int | None = None
    flow_name: str | None = None


class TriggerAction(AzkabanDocument):
    action_json: ActionTarget


class TriggerData(AzkabanDocument):
    trigger_condition: TriggerCondition
    actions: Sequence[TriggerAction]
    expire_condition: TriggerCondition | None = None
    status: str = "READY"
    submit_user: str | None = None
    submit_time: int | None = None
    last_modify_time: int | None = None


class AzkabanTrigger(NamedTuple):
    workflow: str
    owner: str
    is_ready: bool
    periods: tuple[SchedulePeriod, ...]  # empty for a one-time trigger
    last_modify_time: float | None  # its latest fire time or save time


def parse_trigger(data: TriggerData) -> AzkabanTrigger:
    target = data.actions[0].action_json if data.actions else ActionTarget()
    if target.project_id is None or target.flow_name is None or not data.trigger_condition.checkers:
        raise BlobDecodeError(
            f"trigger has projectId {target.project_id!r}, flowName {target.flow_name!r} and "
            f"{len(data.trigger_condition.checkers)} time checkers; expected both values and at least one checker"
        )
    return AzkabanTrigger(
        build_workflow_key(target.project_id, target.flow_name),
        data.submit_user or "",
        data.status == "READY",
        _build_schedule_periods(data),
        to_epoch_seconds(data.last_modify_time),
    )


def _build_schedule_periods(data: TriggerData) -> tuple[SchedulePeriod, ...]:
    time_checker = data.trigger_condition.checkers[0].checker_json
    first_check_time, end_time = (
        to_epoch_seconds(time_checker.first_check_time) or 0.0,
        _get_end_time(data.expire_condition),
    )
    if time_checker.cron_expression:
        # For a cron, `first_check_time` is the save time. Pausing requires deleting the trigger, so the schedule has
        # been enabled since then.
        schedule = Schedule(
            Dialect.QUARTZ, time_checker.cron_expression.strip(), _get_cron_zone(time_checker.timezone), end=end_time
        )
        period = SchedulePeriod(
            first_check_time, ScheduleState.ON if first_check_time else ScheduleState.UNVERIFIED, schedule
        )
    elif time_checker.period and time_checker.period != "null":
        # For a period, `first_check_time` is the first fire time, which a user may set in the past.
        schedule = Schedule(
            Dialect.PERIOD, time_checker.period, time_checker.timezone, start=first_check_time or None, end=end_time
        )
        period = SchedulePeriod(
            max(first_check_time, to_epoch_seconds(data.submit_time) or 0.0), ScheduleState.UNVERIFIED, schedule
        )
    else:
        return ()
    if data.status == "READY":
        return (period,)
    if end_time is not None and end_time > period.since:
        return period, SchedulePeriod(end_time, ScheduleState.OFF, schedule)
    return (SchedulePeriod(period.since, ScheduleState.OFF, schedule),)


def _get_cron_zone(zone_id: str) -> str:
    """Return the zone in which Azkaban evaluates a cron expression whose trigger names `zone_id`.

    A server set to `GMT+8` stores Joda's id `+08:00`. Quartz gets it through java.util.TimeZone, which returns GMT for
    an id in that form. Periods are computed by Joda and keep the offset.
    """
    return "UTC" if zone_id.startswith(("+", "-")) else zone_id


def _get_end_time(condition: TriggerCondition | None) -> float | None:
    if condition is None or "EndTimeChecker" not in condition.expression:
        return None
    end_times = (to_epoch_seconds(checker.checker_json.next_check_time) for checker in condition.checkers)
    return min((end_time for end_time in end_times if end_time and end_time < _DEFAULT_END_TIME), default=None)
