"""A wrapper that makes a user's SELECT filterable, and converts its timestamp columns."""

import re
from collections.abc import Collection, Iterator
from datetime import date, datetime, time
from decimal import Decimal
from functools import cached_property
from operator import itemgetter
from typing import Any

import sqlalchemy as sa
from pymysql.constants import FIELD_TYPE

from healthmon.errors import SourceError
from healthmon.sources.database import Database
from healthmon.sources.id_queries import Column, Condition, build_id_filter, split_into_chunks
from healthmon.sources.naive_times import UTC_CLOCK, WallClock, resolve_timezone
from healthmon.sources.polling import RowId, RowQuery
from healthmon.utils.units import DAY

QueryRow = dict[str, Any]

_COLUMNS = {  # required, and optional
    "workflows": ("id name", "project owner tags priority schedule timezone enabled changed_at url run_url"),
    "runs": ("id workflow_id state started_at ended_at", "submitted_at due_at origin updated_at"),
    "tasks": ("run_id name state", "started_at ended_at attempt waits_for"),
    "links": ("workflow_id upstream_id", ""),
}
_NAIVE_TIMESTAMP_PATTERN = re.compile(r"[\d-]{10}[ T][\d:.]{8,}")
_IDS_PER_STATEMENT = 2000
_MILLISECONDS_THRESHOLD = 1e11  # as seconds this is the year 5138, and as milliseconds 1973
MIN_TIMESTAMP = 2 * DAY  # earlier timestamps are zero values that mean "unset"
_MAX_TIMESTAMP, _MAX_YEAR = 2**33, 2241
# Clauses that can stop the database from applying a filter before it evaluates the whole query.
_BLOCKING_CLAUSE_PATTERN = re.compile(r"\b(group\s+by|select\s+distinct|over(?=\s*\())\b", re.IGNORECASE)


class UserQuery:
    def __init__(self, database: Database, name: str, select: str, timezone: str | None) -> None:
        self.name = name
        self.blocking_clauses = sorted({clause.upper() for clause in _BLOCKING_CLAUSE_PATTERN.findall(select)})
        self._clock = WallClock(timezone) if timezone else None
        # Escape colons, which start bind parameters. The newline ends a trailing comment before the closing bracket.
        text = sa.text(select.strip().rstrip(";").replace(":", r"\:") + "\n")
        try:
            with database.open_snapshot() as connection:
                result = connection.execute(sa.select(sa.text("*")).select_from(text.columns().subquery()).limit(0))
                types = {column[0]: column[1] for column in result.cursor.description}
        except SourceError as error:
            raise SourceError(f"queries.{name}: {error}") from None
        required, optional = (names.split() for names in _COLUMNS[name])
        actual_names = {column.lower(): column for column in types}
        if missing := [column for column in required if column not in actual_names]:
            raise SourceError(
                f"queries.{name} returns no column {' or '.join(missing)}; it returns {', '.join(actual_names)}. "
                f"Alias a column with `AS {missing[0]}`"
            )
        used_columns = {column: actual_names[column] for column in required + optional if column in actual_names}
        self.unused_columns = [column for column in actual_names if column not in used_columns]
        self.optional_columns = optional
        table = text.columns(*map(sa.column, used_columns.values())).subquery(name)
        self._columns = {column: table.c[actual_name] for column, actual_name in used_columns.items()}
        # MySQL returns TIMESTAMP, unlike DATETIME, in the session's timezone, which is UTC.
        is_mysql = database.backend == "mysql"
        self._utc_columns = {
            column for column in used_columns if is_mysql and types[used_columns[column]] == FIELD_TYPE.TIMESTAMP
        }
        self._samples: QueryRow = {}

    def __contains__(self, column: str) -> bool:
        return column in self._columns

    def __getitem__(self, column: str) -> Column:
        return self._columns[column]

    @cached_property
    def row_query(self) -> RowQuery[QueryRow]:
        """The `runs` query in the form that a high-water mark needs."""
        return RowQuery(
            self.name,
            sa.select(*self._columns.values()),
            lambda *values: dict(zip(self._columns, values, strict=True)),
            self["id"],
            [self["workflow_id"]],
            itemgetter("id"),
        )

    def read_rows(self, connection: sa.Connection, *conditions: Condition, limit: int | None = None) -> list[QueryRow]:
        result = connection.execute(sa.select(*self._columns.values()).where(*conditions).limit(limit))
        return [dict(zip(self._columns, row, strict=True)) for row in result]

    def build_id_conditions(self, column: str, ids: Collection[RowId]) -> Iterator[Condition]:
        """Yield conditions that together select the rows whose `column` is in `ids`."""
        for chunk in split_into_chunks(sorted(ids), _IDS_PER_STATEMENT):
            integer_ids = [value for value in chunk if isinstance(value, int)]
            yield (
                build_id_filter(self[column], integer_ids)
                if integer_ids
                else self[column].in_(list(map(build_untyped_parameter, chunk)))
            )

    def parse_timestamp(self, row: QueryRow, column: str, not_before: float | None = None) -> float | None:
        """Return `row[column]` in epoch seconds, or None if it is unset.

        Raise ValueError if the value is not a timestamp, and SourceError if its timezone is unknown.
        """
        value: Any = row.get(column)
        if is_unset(value):
            return None
        try:
            if isinstance(value, int | float | Decimal):
                timestamp = float(value) / _detect_units_per_second(value)
            else:
                value = _convert_to_datetime(value)
                if value.year > _MAX_YEAR:  # a placeholder such as 9999-12-31, which no zone conversion may overflow
                    return _MAX_TIMESTAMP
                timestamp = (
                    value.timestamp()
                    if value.tzinfo
                    else self._get_column_clock(column).parse_timestamp(value, not_before)
                )
        except (ValueError, TypeError, OverflowError):
            timestamp = None
        if timestamp is None or not timestamp < _MAX_TIMESTAMP:
            raise ValueError(
                f"{column} has an invalid value of type {type(row[column]).__name__}; "
                "expected a timestamp, ISO 8601 text, or epoch seconds or milliseconds"
            )
        return timestamp if timestamp > MIN_TIMESTAMP else None

    def build_since_condition(self, connection: sa.Connection, column: str, timestamp: float, now: float) -> Condition:
        """Return an indexable condition for all `column` values from `timestamp` on, and possibly earlier ones."""
        sample = self._read_sample_value(connection, column)
        if sample is None:
            return self[column].is_not(None)
        if isinstance(sample, int | float | Decimal):
            return self[column] >= build_untyped_parameter(int(timestamp * _detect_units_per_second(sample)))
        if isinstance(sample, datetime) or _NAIVE_TIMESTAMP_PATTERN.fullmatch(str(sample)):
            clock = UTC_CLOCK if getattr(sample, "tzinfo", None) else self._get_column_clock(column)
            # After a backward DST transition, later rows have earlier local times.
            return self[column] >= build_untyped_parameter(
                UTC_CLOCK.format_timestamp(timestamp + min(clock.get_utc_offset(timestamp), clock.get_utc_offset(now)))
            )
        # Text with a UTC offset starts with the date, so compare only the date.
        return self[column] >= build_untyped_parameter(UTC_CLOCK.format_timestamp(timestamp - DAY / 2)[:10])

    def _read_sample_value(self, connection: sa.Connection, column: str) -> Any:
        if column not in self._samples:
            values = connection.scalars(sa.select(self[column]).where(self[column].is_not(None)).limit(100))
            if not (set_values := [value for value in values if not is_unset(value)]):
                return None
            self._samples[column] = set_values[0]
        return self._samples[column]

    def _get_column_clock(self, column: str) -> WallClock:
        return UTC_CLOCK if column in self._utc_columns else self._clock or WallClock(resolve_timezone(None, None))


def normalize_id(value: Any) -> RowId:
    return int(value) if isinstance(value, int | Decimal) else str(value)


def build_untyped_parameter(value: RowId) -> Column:
    """Return a bind parameter that takes the type of the compared column, such as UUID or timestamp."""
    return sa.type_coerce(value, sa.types.NullType())


def get_text(row: QueryRow, column: str) -> str:
    return "" if row.get(column) is None else str(row[column]).strip()


def is_unset(value: Any) -> bool:
    """Return whether `value` is a scheduler's placeholder for no timestamp: NULL, 0, -1 or MySQL's zero date."""
    return not value or value == -1 or (isinstance(value, str) and value.startswith("0000-"))


def _detect_units_per_second(value: float | Decimal) -> int:
    return 1000 if value >= _MILLISECONDS_THRESHOLD else 1


def _convert_to_datetime(value: datetime | date | str) -> datetime:
    if isinstance(value, datetime):
        return value
    return datetime.combine(value, time()) if isinstance(value, date) else datetime.fromisoformat(value)
