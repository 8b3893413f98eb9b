"""Detection of whether a job stopped because its cron expression expired or because a user stopped it.

After a cron's last fire time the admin sets trigger_status to 0 and, unlike a stop in the console, leaves update_time
unchanged. So a stopped job has expired if its schedule is known to have been enabled at or after its update_time.
"""

import math
from collections.abc import Iterable
from contextlib import suppress

from healthmon.errors import ScheduleError
from healthmon.model.workflows import Dialect, Schedule
from healthmon.schedules import build_timetable
from healthmon.sources.xxljob.log_rows import TriggerType, XxlJobLogEntry
from healthmon.utils.units import MINUTE

_MAX_DISPATCH_DELAY = 30.0  # a fire time that the admin has read ahead is still dispatched after a stop
_MAX_EXPIRY_LEAD = MINUTE  # the admin stops the job up to 5 s before its last fire time; the rest is for clock skew


class ExpiryDetector:
    def __init__(self) -> None:
        self._last_enabled_times: dict[str, float] = {}
        self._stop_times: dict[str, float] = {}  # of the stopped jobs that are not known to have been enabled since

    def record_enabled_job(self, job: str, update_time: float) -> None:
        self._last_enabled_times[job] = update_time
        self._stop_times.pop(job, None)

    def record_entries(self, entries: Iterable[XxlJobLogEntry]) -> bool:
        """Record the scheduled rows among `entries`, and return whether one is later than its job's apparent stop."""
        has_new_evidence = False
        for entry in entries:
            enabled_time = entry.trigger_time - _MAX_DISPATCH_DELAY
            if entry.trigger_type is TriggerType.SCHEDULE and enabled_time > self._last_enabled_times.get(
                entry.job, 0.0
            ):
                self._last_enabled_times[entry.job] = enabled_time
                if enabled_time >= self._stop_times.get(entry.job, math.inf):
                    del self._stop_times[entry.job]
                    has_new_evidence = True
        return has_new_evidence

    def find_expiry_time(self, job: str, schedule: Schedule, update_time: float, now: float) -> float | None:
        """Return the end of the stopped `job`'s enabled period if `schedule` expired, else None.

        The period includes the dispatch of the last fire time, since only runs inside a period match its fire times.
        """
        last_enabled_time = self._last_enabled_times.get(job, 0.0)
        if last_enabled_time < update_time:
            self._stop_times[job] = update_time
            return None
        with suppress(ScheduleError):
            if (
                schedule.dialect is Dialect.QUARTZ
                and build_timetable(schedule).find_next_time(now + _MAX_EXPIRY_LEAD) is None
            ):
                last_fire_time = build_timetable(schedule).find_latest_time(now + _MAX_EXPIRY_LEAD)
                if last_fire_time is not None and last_fire_time > update_time:
                    return max(last_fire_time, last_enabled_time) + 2 * _MAX_DISPATCH_DELAY
        return None
