"""Conversion of Airflow's timetables to schedules whose bounds are fire times."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from datetime import datetime, timedelta
from itertools import pairwise, takewhile
from typing import Any

from msgspec.structs import replace

from healthmon.errors import ScheduleError
from healthmon.model.base import Record
from healthmon.model.workflows import Dialect, Schedule, SchedulePeriod, ScheduleState
from healthmon.schedules import add_period, build_timetable
from healthmon.utils.units import WEEK

_NON_RECURRING_TIMETABLES = ("NullTimetable", "OnceTimetable", "ContinuousTimetable", "PartitionedAssetTimetable")
_UNIT_SECONDS = {"days": 86400, "hours": 3600, "minutes": 60, "seconds": 1}
_EPSILON_SECONDS = 0.001


class DagTimetable(Record, frozen=True):
    schedule: Schedule
    is_data_interval: bool = False  # the fire time is the interval's end, one period after the logical date
    lookback_seconds: float = 0.0  # otherwise, the offset from the logical date to the fire time

    def compute_fire_time(self, logical_date: float) -> float | None:
        """Return the fire time of the scheduled run with `logical_date`, or None if there is no such run."""
        fire_time = logical_date + self.lookback_seconds
        with suppress(ScheduleError):
            fire_timetable = build_timetable(replace(self.schedule, start=None, end=None))
            if fire_timetable.find_latest_time(fire_time) == fire_time:
                return fire_timetable.find_next_time(fire_time) if self.is_data_interval else fire_time
        return None

    def apply_bounds(self, start: float | None, end: float | None) -> "DagTimetable":
        """Return a copy limited by the DAG's `start` and `end` dates, which are bounds on logical dates."""
        if self.is_data_interval:
            with suppress(ScheduleError):
                start, end = self._compute_first_interval_end(start), self._compute_next_fire_time(end)
        return replace(self, schedule=replace(self.schedule, start=start, end=end))

    def _compute_first_interval_end(self, start: float | None) -> float | None:
        if start is not None and self.schedule.dialect is not Dialect.RATE:
            start = self._compute_next_fire_time(start - _EPSILON_SECONDS)
        return self._compute_next_fire_time(start)

    def _compute_next_fire_time(self, timestamp: float | None) -> float | None:
        if timestamp is None:
            return None
        if self.schedule.dialect is Dialect.RATE:
            return add_period(self.schedule, timestamp)
        return build_timetable(self.schedule).find_next_time(timestamp)


def build_unknown_timetable(description: str) -> DagTimetable:
    return DagTimetable(Schedule(Dialect.UNKNOWN, description))


def parse_timetable(encoded: Mapping[str, Any]) -> DagTimetable | None:
    """Parse a serialized timetable. Return None if it has no recurring fire times."""
    path, fields = encoded["__type"], encoded.get("__var") or {}
    name = path.rpartition(".")[2] if path.startswith("airflow.") else path
    is_data_interval = name.endswith("DataIntervalTimetable")
    match name:
        case "CronDataIntervalTimetable" | "CronTriggerTimetable" | "CronPartitionTimetable":
            schedule = Schedule(Dialect.AIRFLOW, fields["expression"].strip(), decode_timezone(fields["timezone"]))
        case "MultipleCronTriggerTimetable":
            schedule = Schedule(Dialect.AIRFLOW, "\n".join(fields["expressions"]), decode_timezone(fields["timezone"]))
        case "DeltaDataIntervalTimetable" | "DeltaTriggerTimetable":
            schedule = _build_rate_schedule(fields["delta"])
        case "EventsTimetable":
            timestamps = sorted(datetime.fromisoformat(date).timestamp() for date in fields["event_dates"])
            schedule = Schedule(Dialect.EVENTS, " ".join(map(str, timestamps)))
        case "AssetOrTimeSchedule" | "DatasetOrTimeSchedule":
            return parse_timetable(fields["timetable"])
        case _ if name in (*_NON_RECURRING_TIMETABLES, "AssetTriggeredTimetable", "DatasetTriggeredTimetable"):
            return None
        case _:
            return build_unknown_timetable(name)
    interval = fields.get("interval")
    return DagTimetable(schedule, is_data_interval, interval if isinstance(interval, float | int) else 0.0)


def parse_schedule_interval(interval: Any, zone: str) -> DagTimetable | None:
    """Parse Airflow 2's `schedule_interval`, as the serialized DAG or the `dag` table encodes it."""
    if interval in (None, "@once", "@continuous", "Dataset"):
        return None
    if isinstance(interval, str):
        return DagTimetable(Schedule(Dialect.AIRFLOW, interval.strip(), zone), is_data_interval=True)
    return DagTimetable(
        _build_rate_schedule(interval["__var"] if "__var" in interval else interval["attrs"]), is_data_interval=True
    )


def decode_timezone(encoded: str | int) -> str:
    if isinstance(encoded, str):
        return encoded
    hours, minutes = divmod(abs(encoded) // 60, 60)
    return f"{'-' if encoded < 0 else '+'}{hours:02}:{minutes:02}"


def infer_schedule_period(
    dag_timetable: DagTimetable, zones: Iterable[str], fire_times: Sequence[float]
) -> SchedulePeriod | None:
    """Infer the timezone and start time of a schedule from `fire_times` (newest first), and return its period.

    Return None if the schedule is invalid or `fire_times` do not identify one of `zones`.
    """
    schedule = dag_timetable.schedule
    try:
        if schedule.dialect is Dialect.RATE:
            matching_times = list(fire_times)
            consecutive_times = [
                older
                for newer, older in pairwise(matching_times)
                if abs(add_period(schedule, older) - newer) < _EPSILON_SECONDS
            ]
        else:
            if not (
                zoned_schedule := _select_unique_match([replace(schedule, zone=zone) for zone in zones], fire_times)
            ):
                return None
            schedule, fire_timetable = zoned_schedule, build_timetable(zoned_schedule)
            matching_times = list(
                takewhile(lambda fire_time: fire_timetable.find_latest_time(fire_time) == fire_time, fire_times)
            )
            consecutive_times = [
                older for newer, older in pairwise(matching_times) if fire_timetable.find_next_time(older) == newer
            ]
    except ScheduleError:
        return None
    # Runs of an earlier, sparser schedule may also match. Only two consecutive fire times confirm this schedule.
    return SchedulePeriod(min(consecutive_times, default=matching_times[0]), ScheduleState.ON, schedule)


def _select_unique_match(candidates: Iterable[Schedule], fire_times: Sequence[float]) -> Schedule | None:
    """Return the candidate that matches the newest fire time, or None if none does or matches diverge within a year."""
    matches = [
        schedule
        for schedule in candidates
        if build_timetable(schedule).find_latest_time(fire_times[0]) == fire_times[0]
    ]
    samples = [fire_times[0] + month * 4.3 * WEEK for month in range(12)]
    future_fire_times = {tuple(map(build_timetable(schedule).find_next_time, samples)) for schedule in matches}
    return matches[0] if len(future_fire_times) == 1 else None


def _build_rate_schedule(delta: float | Mapping[str, Any]) -> Schedule:
    """Build a rate schedule from `delta`: a number of seconds, or the fields of a timedelta or a relativedelta."""
    fields = (
        {unit: count for unit, count in delta.items() if count} if isinstance(delta, Mapping) else {"seconds": delta}
    )
    if fields and fields.keys() <= {"years", "months"}:
        return Schedule(Dialect.RATE, f"{12 * fields.get('years', 0) + fields.get('months', 0)}M")
    if not fields.keys() <= _UNIT_SECONDS.keys():
        return Schedule(Dialect.UNKNOWN, ", ".join(f"{unit}={count}" for unit, count in fields.items()))
    seconds = timedelta(**fields).total_seconds()
    for unit, unit_seconds in _UNIT_SECONDS.items():
        if seconds > 0 and seconds % unit_seconds == 0:
            return Schedule(Dialect.RATE, f"{int(seconds // unit_seconds)}{unit[0]}")
    return Schedule(Dialect.UNKNOWN, f"every {seconds} seconds")
