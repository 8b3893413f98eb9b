"""Detection of XXL-JOB's two time zones: that of its DATETIME columns, and that of its cron expressions.

XXL-JOB stores neither.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

import sqlalchemy as sa

from healthmon.config.sources import SourceSettings
from healthmon.errors import ScheduleError, SourceError
from healthmon.model.workflows import Dialect, Schedule
from healthmon.schedules import build_timetable
from healthmon.sources.naive_times import (
    UTC_CLOCK,
    ObservedUtcOffset,
    WallClock,
    format_utc_offset,
    infer_utc_offset,
    reject_future_starts,
    resolve_timezone,
)
from healthmon.sources.xxljob.log_rows import TriggerType, cast_to_text, parse_entry
from healthmon.sources.xxljob.tables import JobRow, XxlJobTables
from healthmon.utils.units import DAY, HOUR, MINUTE

_OFFSET_SAMPLE_ROW_COUNT = 2000
_NEWEST_ROW_COUNT = 20
_MAX_CRON_SAMPLES = 20
_TOLERANCE_SECONDS = 2 * MINUTE
_CANDIDATE_OFFSETS = range(-12 * 3600, 14 * 3600 + 1, 900)


class XxlJobZones(NamedTuple):
    clock: WallClock
    schedule_zone: str
    description: str

    def parse_timestamp(self, stored_time: str | None, now: float | None = None) -> float | None:
        """Convert `stored_time` to epoch seconds, or return None if it is invalid, such as MySQL's zero date.

        If `now` is given, an ambiguous daylight saving time is resolved on the assumption that it is recent.
        """
        with suppress(ValueError):
            return self.clock.parse_timestamp(stored_time, None if now is None else now - HOUR + MINUTE)
        return None


def detect_zones(
    connection: sa.Connection, tables: XxlJobTables, settings: SourceSettings, now: float | None
) -> XxlJobZones:
    """Return the zones in `settings`, validated against the rows, or else the zones detected from the rows.

    Raise SourceError if a setting contradicts the rows or a zone cannot be determined.
    """
    jobs = tables.read_job_rows(connection)
    detected_offset = _detect_storage_offset(connection, tables, jobs, settings.timezone, now)
    storage_zone = resolve_timezone(
        settings.timezone, detected_offset, candidates=filter(None, [settings.schedule_timezone])
    )
    clock, assumed_zone = WallClock(storage_zone), settings.schedule_timezone or storage_zone
    if detected_offset is None and now is not None:
        reject_future_starts(
            storage_zone, [clock.try_parse_timestamp(_read_newest_trigger_time(connection, tables))], now
        )
    cron_offset = _detect_offset_from_report(connection, tables, clock) or _detect_offset_from_next_fire_times(
        jobs, assumed_zone
    )
    schedule_zone = assumed_zone
    if cron_offset:
        schedule_zone = resolve_timezone(
            settings.schedule_timezone, cron_offset, candidates=[storage_zone], key="schedule_timezone"
        )
    return XxlJobZones(
        clock,
        schedule_zone,
        f"times in {storage_zone} ({_describe_verification(settings.timezone, detected_offset)}), "
        f"schedules in {schedule_zone} ({_describe_verification(settings.schedule_timezone, cron_offset)})",
    )


def _describe_verification(setting: str | None, detected_offset: ObservedUtcOffset | None) -> str:
    return "not checked" if detected_offset is None else "checked" if setting else "proven"


def _detect_storage_offset(
    connection: sa.Connection, tables: XxlJobTables, jobs: Sequence[JobRow], setting: str | None, now: float | None
) -> ObservedUtcOffset | None:
    """Return the UTC offset of the DATETIME columns, or None if the rows do not determine it.

    A job's last fire time is stored both as an epoch and, in its log row, as a local time. The epoch also advances on a
    skipped misfire, and a heartbeat may be stale, so each observation can only underestimate the offset. The largest is
    correct, because an admin that skips misfires also writes heartbeats.
    """
    last_fire_offsets = _read_last_fire_offsets(connection, tables, jobs)
    observed_offsets = [*last_fire_offsets, *(() if now is None else _read_heartbeat_offsets(connection, tables, now))]
    if setting is None:
        return max(observed_offsets) if last_fire_offsets else None
    zone = WallClock(setting)
    if larger_offsets := [
        offset for offset in observed_offsets if offset.seconds > zone.get_utc_offset(offset.timestamp)
    ]:
        return max(larger_offsets)
    if matching_offsets := [offset for offset in observed_offsets if offset.is_offset_of(setting)]:
        return matching_offsets[0]
    # `setting` is wrong, unless no heartbeats were read yet or one skipped misfire explains the difference.
    misfire_matches = (
        abs(offset.seconds + interval - zone.get_utc_offset(offset.timestamp)) <= _TOLERANCE_SECONDS
        for offset, interval in last_fire_offsets.items()
    )
    return None if now is None or not last_fire_offsets or any(misfire_matches) else max(observed_offsets)


def _read_newest_trigger_time(connection: sa.Connection, tables: XxlJobTables) -> str | None:
    for line in tables.line_query.read_rows(connection, order_by=[tables.id.desc()], limit=_NEWEST_ROW_COUNT):
        with suppress(ValueError):
            if trigger_time := parse_entry(
                line, UTC_CLOCK, 0.0
            ).trigger_time:  # a row is inserted before it is dispatched
                return UTC_CLOCK.format_timestamp(trigger_time)
    return None


def _read_heartbeat_offsets(connection: sa.Connection, tables: XxlJobTables, now: float) -> Iterator[ObservedUtcOffset]:
    for heartbeat_time in (
        tables.read_admin_heartbeat(connection),
        *(heartbeat_time for _, _, heartbeat_time in tables.read_executors(connection)),
    ):
        with suppress(ValueError):
            if heartbeat_time and (offset := infer_utc_offset(heartbeat_time, now, _TOLERANCE_SECONDS)):
                yield offset


def _read_last_fire_offsets(
    connection: sa.Connection, tables: XxlJobTables, jobs: Sequence[JobRow]
) -> dict[ObservedUtcOffset, float]:
    """Return the offsets observed on the most recently fired jobs, each with the interval to its next fire time."""
    newest_trigger_times: dict[str, str] = {}
    for line in tables.line_query.read_rows(connection, order_by=[tables.id.desc()], limit=_OFFSET_SAMPLE_ROW_COUNT):
        with suppress(ValueError):
            entry = parse_entry(line, UTC_CLOCK, 0.0)
            if (
                entry.trigger_type is TriggerType.SCHEDULE
                and entry.shard_index == 0
                and entry.job not in newest_trigger_times
            ):
                newest_trigger_times[entry.job] = UTC_CLOCK.format_timestamp(entry.trigger_time)
    interval_by_offset = {
        offset: (job.trigger_next_time - job.trigger_last_time) / 1000
        for job in jobs
        if str(job.id) in newest_trigger_times
        and (
            offset := infer_utc_offset(
                newest_trigger_times[str(job.id)], job.trigger_last_time / 1000, _TOLERANCE_SECONDS
            )
        )
    }
    latest_time = max((offset.timestamp for offset in interval_by_offset), default=0.0)
    # The zone may have been changed earlier.
    return {
        offset: interval for offset, interval in interval_by_offset.items() if offset.timestamp > latest_time - HOUR
    }


def _detect_offset_from_report(
    connection: sa.Connection, tables: XxlJobTables, clock: WallClock
) -> ObservedUtcOffset | None:
    """Return the admin's UTC offset from the latest report day, which begins at the admin's midnight."""
    if tables.report is None:
        return None
    report = tables.report.c
    day = connection.scalar(sa.select(cast_to_text(report.trigger_day)).order_by(report.id.desc()).limit(1))
    with suppress(ValueError):
        if (midnight := clock.parse_timestamp(day)) is not None:
            matching_offsets = [offset for offset in _CANDIDATE_OFFSETS if (midnight + offset) % DAY == 0]
            return ObservedUtcOffset(
                min(matching_offsets, key=lambda offset: abs(offset - clock.get_utc_offset(midnight))), midnight
            )
    return None


def _detect_offset_from_next_fire_times(jobs: Sequence[JobRow], assumed_zone: str) -> ObservedUtcOffset | None:
    """Return the offset at which most crons match their stored next fire times, or None if `assumed_zone` is as good.

    Each next fire time is stored as an epoch, which matches the job's cron expression only in some zones.
    """
    cron_jobs = (job for job in jobs if job.schedule_type == "CRON" and job.trigger_status and job.trigger_next_time)
    next_fire_times = list({job.schedule_conf or "": job.trigger_next_time / 1000 for job in cron_jobs}.items())[
        :_MAX_CRON_SAMPLES
    ]

    def count_matching_crons(zone: str) -> int:
        return sum(
            _is_fire_time(Schedule(Dialect.QUARTZ, cron, zone), timestamp) for cron, timestamp in next_fire_times
        )

    assumed_score = count_matching_crons(assumed_zone)
    if assumed_score == len(next_fire_times):
        return None
    scores = {offset: count_matching_crons(format_utc_offset(offset)) for offset in _CANDIDATE_OFFSETS}
    max_score = max(scores.values())
    if max_score <= assumed_score:
        return None
    best_offsets = [offset for offset, score in scores.items() if score == max_score]
    if len({offset % DAY for offset in best_offsets}) > 1:
        raise SourceError(
            f"the jobs' next fire times do not match their cron expressions in {assumed_zone}, but match at UTC"
            f"{' or '.join(map(format_utc_offset, best_offsets[:4]))}; "
            "set `schedule_timezone` to the zone of XXL-JOB's admin"
        )
    return ObservedUtcOffset(best_offsets[-1], min(timestamp for _, timestamp in next_fire_times))


def _is_fire_time(schedule: Schedule, timestamp: float) -> bool:
    with suppress(ScheduleError):
        return build_timetable(schedule).find_latest_time(timestamp) == timestamp
    return False
