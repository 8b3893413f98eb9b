"""Classification of a run's origin.

Azkaban records it only from 4.0. For older rows it is inferred from the flow's schedule.
"""

import sqlalchemy as sa

from healthmon.errors import ScheduleError
from healthmon.model.runs import Origin
from healthmon.schedules import build_timetable
from healthmon.sources.azkaban.blobs import to_epoch_seconds
from healthmon.sources.azkaban.executions import ExecutionRow
from healthmon.sources.azkaban.tables import AzkabanTables
from healthmon.sources.azkaban.triggers import AzkabanTrigger
from healthmon.utils.units import MINUTE

_ORIGIN_BY_EXECUTION_SOURCE = {"schedule": Origin.SCHEDULED, "adhoc": Origin.MANUAL}
_SCAN_INTERVAL_SECONDS = 65.0  # triggers are scanned once a minute
_MAX_SUBMISSION_DELAY_SECONDS = 30 * MINUTE
_MODIFY_TIME_TOLERANCE_SECONDS = 5.0
_EARLY_TOLERANCE_SECONDS = 1.0


def classify_origin(
    run: ExecutionRow, trigger: AzkabanTrigger | None, tables: AzkabanTables, connection: sa.Connection
) -> Origin:
    if run.execution_source:
        return _ORIGIN_BY_EXECUTION_SOURCE.get(run.execution_source, Origin.TRIGGERED)
    if trigger is None or not trigger.periods or run.submit_user != trigger.owner:
        return Origin.MANUAL
    period, submission_time = trigger.periods[0], run.submission_time
    try:
        fire_time = (
            build_timetable(period.schedule).find_latest_time(submission_time + _EARLY_TOLERANCE_SECONDS)
            if period.schedule
            else None
        )
    except ScheduleError:
        return Origin.SCHEDULED  # so that a failure of the run pages
    if fire_time is None or fire_time < period.since:
        return Origin.MANUAL
    # Azkaban updates a trigger's row whenever it fires, regardless of the delay.
    if submission_time - fire_time <= _SCAN_INTERVAL_SECONDS or (
        trigger.last_modify_time and abs(trigger.last_modify_time - submission_time) <= _MODIFY_TIME_TOLERANCE_SECONDS
    ):
        return Origin.SCHEDULED
    if submission_time - fire_time > _MAX_SUBMISSION_DELAY_SECONDS:
        return Origin.MANUAL
    previous_submission_time = to_epoch_seconds(tables.read_previous_submit_time(connection, run))
    return (
        Origin.MANUAL
        if previous_submission_time and previous_submission_time + _EARLY_TOLERANCE_SECONDS >= fire_time
        else Origin.SCHEDULED
    )
