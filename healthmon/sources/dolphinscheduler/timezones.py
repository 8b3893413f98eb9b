"""Detection of the time zone of stored timestamps.

Quartz stores each trigger's last fire time as an epoch timestamp, which is compared with its run's `schedule_time`.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import sqlalchemy as sa

from healthmon.errors import ScheduleError
from healthmon.model.workflows import Dialect, Schedule
from healthmon.schedules import build_timetable
from healthmon.sources.dolphinscheduler.schema import DolphinSchedulerSchema
from healthmon.sources.id_queries import build_in_filter
from healthmon.sources.naive_times import (
    UTC_CLOCK,
    ObservedUtcOffset,
    StoredTimestamp,
    WallClock,
    infer_utc_offset,
    reject_future_starts,
    resolve_timezone,
)
from healthmon.utils.timezones import parse_zone
from healthmon.utils.units import DAY

_MAX_SAMPLES = 24
_RECENT_RUN_COUNT = 20
_MAX_MISFIRES = 3  # the number of a trigger's latest fire times that may have no run without invalidating a named zone
_SCHEDULER_COMMAND_TYPE = 6  # a value of `command_type`


class _TriggerSample(NamedTuple):
    last_fire_time: float
    latest_schedule_time: StoredTimestamp  # the latest `schedule_time` of its workflow
    crontab: str
    zone: str | None

    def is_explained_by_misfires(self, zone: str) -> bool:
        """Return whether, in `zone`, the newest run's fire time is one of the `_MAX_MISFIRES` before the last."""
        fire_time = WallClock(zone).parse_timestamp(self.latest_schedule_time)
        if not 0 < self.last_fire_time - fire_time < 2 * DAY:
            return False
        try:
            fire_times = build_timetable(Schedule(Dialect.QUARTZ, self.crontab, self.zone or zone)).list_times(
                fire_time - 1, self.last_fire_time
            )
        except ScheduleError:
            return False
        return fire_times[:1] == [fire_time] and len(fire_times) <= _MAX_MISFIRES + 1


def detect_timezone(
    connection: sa.Connection, schema: DolphinSchedulerSchema, configured_zone: str | None
) -> tuple[str, bool]:
    """Return the zone, and whether the data confirms it. Raise SourceError if it is undetectable or conflicting."""
    samples = _read_trigger_samples(connection, schema)
    observations = [
        (sample, offset)
        for sample in samples
        if (offset := infer_utc_offset(sample.latest_schedule_time, sample.last_fire_time))
    ]
    zone_counts = Counter(sample.zone for sample, _ in observations if sample.zone and _is_valid_zone(sample.zone))
    candidates = [zone for zone, _ in zone_counts.most_common()]
    plausible_zone = None
    for zone in [configured_zone] if configured_zone else candidates:
        matching_count = sum(offset.is_offset_of(zone) for _, offset in observations)
        conflicts = [
            (sample, offset)
            for sample, offset in observations
            if not offset.is_offset_of(zone) and not sample.is_explained_by_misfires(zone)
        ]
        if len(conflicts) <= matching_count:
            if matching_count or configured_zone:
                return zone, matching_count > 0
            plausible_zone = zone
        elif configured_zone:
            return resolve_timezone(configured_zone, _find_most_common_offset(conflicts), candidates=candidates), True
    most_common_offset = _find_most_common_offset(observations)
    has_majority = most_common_offset and 2 * sum(
        offset.seconds == most_common_offset.seconds for _, offset in observations
    ) > len(observations)
    return resolve_timezone(
        None, most_common_offset if has_majority and not plausible_zone else None, candidates=candidates
    ), True


def reject_future_runs(connection: sa.Connection, schema: DolphinSchedulerSchema, clock: WallClock, now: float) -> None:
    """Raise SourceError if the newest run starts in the future. Used if Quartz data does not confirm the zone."""
    runs = schema.runs
    newest_start_time = connection.scalar(sa.select(runs["start_time"]).order_by(runs["id"].desc()).limit(1))
    reject_future_starts(clock.zone, [clock.try_parse_timestamp(newest_start_time)], now)


def _read_trigger_samples(connection: sa.Connection, schema: DolphinSchedulerSchema) -> Iterator[_TriggerSample]:
    triggers, schedules = schema.triggers, schema.schedules
    last_fire_time = triggers["prev_fire_time"]
    # Sample distinct fire times: they cannot all be pending, or all be missed in one outage.
    distinct_times_query = (
        sa.select(sa.func.min(triggers["trigger_name"]), last_fire_time)
        .where(last_fire_time > 0)
        .group_by(last_fire_time)
    )
    sampled_triggers = [*connection.execute(distinct_times_query.order_by(last_fire_time.desc())).all()]
    sampled_triggers = sampled_triggers[:: len(sampled_triggers) // _MAX_SAMPLES + 1]
    sampled_triggers += connection.execute(
        sa.select(triggers["trigger_name"], last_fire_time).where(last_fire_time > 0).limit(_MAX_SAMPLES // 3)
    )
    fire_times = {
        int(name[4:]): epoch_millis / 1000
        for name, epoch_millis in sampled_triggers
        if name.startswith("job_") and name[4:].isdecimal()
    }
    code = schedules["process_definition_code"]
    query = sa.select(schedules["id"], code, schedules["crontab"], schedules["timezone_id"])
    schedule_rows = connection.execute(query.where(build_in_filter(schedules["id"], fire_times))).all()
    times = _read_schedule_times(connection, schema, {schedule_row[1] for schedule_row in schedule_rows})
    for schedule_id, workflow, crontab, zone in schedule_rows:
        if valid_times := list(filter(UTC_CLOCK.try_parse_timestamp, times[workflow])):
            yield _TriggerSample(
                fire_times[schedule_id], max(valid_times, key=UTC_CLOCK.parse_timestamp), crontab, zone
            )


def _read_schedule_times(
    connection: sa.Connection, schema: DolphinSchedulerSchema, codes: set[int]
) -> dict[int, list[StoredTimestamp]]:
    """Return the recent fire times of each workflow in `codes`, from its runs and its queued or failed commands."""
    runs = schema.runs
    run_query = sa.select(runs["schedule_time"], runs["history_cmd"], runs["is_sub_process"])
    times = {}
    for code in codes:
        query = (
            run_query.where(runs["process_definition_code"] == code)
            .order_by(runs["id"].desc())
            .limit(_RECENT_RUN_COUNT)
        )
        rows = connection.execute(query).all()
        times[code] = [
            time for time, commands, is_child in rows if (commands or "").startswith("SCHEDULER") and not is_child
        ]
    for table in filter(None, (schema.commands, schema.error_commands)):
        workflow = table["process_definition_code"]
        latest_time_query = sa.select(workflow, sa.func.max(table["schedule_time"])).group_by(workflow)
        for code, time in connection.execute(
            latest_time_query.where(build_in_filter(workflow, codes), table["command_type"] == _SCHEDULER_COMMAND_TYPE)
        ):
            times[code].append(time)
    return times


def _find_most_common_offset(
    observations: Sequence[tuple[_TriggerSample, ObservedUtcOffset]],
) -> ObservedUtcOffset | None:
    counts = Counter(offset.seconds for _, offset in observations)
    return max(
        (offset for _, offset in observations), key=lambda offset: (counts[offset.seconds], offset), default=None
    )


def _is_valid_zone(name: str) -> bool:
    try:
        return parse_zone(name) is not None
    except ValueError:
        return False
