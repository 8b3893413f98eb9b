"""Detection of a `timezone` setting east of the actual zone, in which new rows appear to be hours old."""

import msgspec
import sqlalchemy as sa

from healthmon.errors import SourceError
from healthmon.sources.naive_times import round_utc_offset
from healthmon.sources.sql.query import UserQuery
from healthmon.utils.units import HOUR, MINUTE

_MIN_OBSERVATIONS = 3  # a single late import is not sufficient evidence
_MAX_POLL_INTERVAL_SECONDS = 5 * MINUTE  # beyond this, a poll cannot determine when a row changed


class TimezoneLagDetector(msgspec.Struct):
    """The state of the lag check, stored in the cursor so that the error persists when the source is reopened."""

    zone: str
    last_check_time: float = 0
    newest_row_time: float = 0
    lag_seconds: float = 0
    observation_count: int = 0

    def check_timezone(self, connection: sa.Connection, runs_query: UserQuery, now: float) -> None:
        """Raise SourceError once `_MIN_OBSERVATIONS` consecutive new rows lag `now` by the same timezone offset."""
        newest_time, poll_interval = _read_newest_timestamp(connection, runs_query), now - self.last_check_time
        if newest_time > self.newest_row_time:
            age = now - newest_time
            if not (self.observation_count and -MINUTE <= age - self.lag_seconds <= poll_interval + MINUTE):
                self.lag_seconds, self.observation_count = round_utc_offset(age), 0
            is_offset = (
                HOUR / 2 <= self.lag_seconds <= 26 * HOUR
                and -MINUTE <= age - self.lag_seconds <= poll_interval + MINUTE
            )
            if is_offset and (self.observation_count or poll_interval <= _MAX_POLL_INTERVAL_SECONDS):
                self.observation_count += 1
        self.last_check_time, self.newest_row_time = now, max(newest_time, self.newest_row_time)
        if self.observation_count >= _MIN_OBSERVATIONS:
            raise SourceError(
                f"`timezone` is {self.zone}, in which new runs are {self.lag_seconds / HOUR:g} hours old "
                "when they are written; set `timezone` to the zone of the stored times"
            )


def _read_newest_timestamp(connection: sa.Connection, runs_query: UserQuery) -> float:
    time_columns = [name for name in ("updated_at", "submitted_at", "started_at", "ended_at") if name in runs_query]
    query = sa.select(*(runs_query[name] for name in time_columns)).limit(1)
    if "updated_at" in runs_query:
        query = query.where(runs_query["updated_at"].is_not(None)).order_by(runs_query["updated_at"].desc())
    else:
        query = query.order_by(runs_query["id"].desc())
    row = dict(zip(time_columns, connection.execute(query).first() or (), strict=False))
    try:
        return max(runs_query.parse_timestamp(row, name) or 0.0 for name in time_columns)
    except ValueError:
        return 0.0
