"""A scan of the `runs` query in descending order of id, whose statements each read a bounded number of rows."""

import sqlalchemy as sa

from healthmon.sources.id_queries import Condition
from healthmon.sources.polling import RowId
from healthmon.sources.sql.query import MIN_TIMESTAMP, QueryRow, UserQuery, build_untyped_parameter, normalize_id


def scan_next_rows(
    connection: sa.Connection, runs_query: UserQuery, below_id: RowId | None, row_count: int, since: float, now: float
) -> tuple[list[QueryRow], RowId | None]:
    """Scan `row_count` rows below `below_id`, or from the highest id if it is None.

    Return the rows that are open or were active after `since`, and the next `below_id`, which is None at the end.
    """
    id_column = runs_query["id"]
    range_conditions = [id_column.is_not(None) if below_id is None else id_column < build_untyped_parameter(below_id)]
    last_id = connection.scalar(
        sa.select(id_column).where(*range_conditions).order_by(id_column.desc()).offset(row_count - 1).limit(1)
    )
    if last_id is not None:
        last_id = normalize_id(last_id)
        range_conditions.append(id_column >= build_untyped_parameter(last_id))
    is_active = build_activity_condition(connection, runs_query, since, now)
    return runs_query.read_rows(connection, *range_conditions, is_active), last_id


def build_activity_condition(connection: sa.Connection, runs_query: UserQuery, since: float, now: float) -> Condition:
    """Return the condition for the rows that are open, or that started or ended after `since`."""
    return sa.or_(
        runs_query["ended_at"].is_(None),
        ~runs_query.build_since_condition(connection, "ended_at", MIN_TIMESTAMP, now),
        *(runs_query.build_since_condition(connection, column, since, now) for column in ("ended_at", "started_at")),
    )
