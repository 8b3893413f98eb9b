"""The bulk upsert statement, and the batching of long parameter lists."""

from collections.abc import Collection, Iterator, Sequence
from typing import TypeVar

import sqlalchemy as sa

T = TypeVar("T")

_MAX_PARAMETER_COUNT = 10_000  # SQLite accepts 32,766 in one statement


def split_into_batches(values: Collection[T]) -> Iterator[list[T]]:
    """Yield `values` in lists that are short enough for an IN clause. Yield nothing if there are none."""
    items = list(values)
    for start in range(0, len(items), _MAX_PARAMETER_COUNT):
        yield items[start : start + _MAX_PARAMETER_COUNT]


def upsert_rows(connection: sa.Connection, table: sa.Table, rows: Sequence[tuple[object, ...]]) -> None:
    """Insert or replace `rows`, which must have a value for every column and distinct primary keys.

    SQLAlchemy's own statements cost several times as much per row, and an initial load has millions of rows.
    """
    if not rows:
        return
    column_names = [f'"{column.name}"' for column in table.columns]
    key_names = [f'"{column.name}"' for column in table.primary_key]
    assignments = ", ".join(f"{name} = excluded.{name}" for name in column_names if name not in key_names)
    conflict_clause = f"on conflict ({', '.join(key_names)}) do " + (
        f"update set {assignments}" if assignments else "nothing"
    )
    insert_clause = f"insert into {table.name} ({', '.join(column_names)})"
    if connection.dialect.name == "sqlite":
        connection.exec_driver_sql(
            f"{insert_clause} values ({', '.join('?' * len(column_names))}) {conflict_clause}", list(rows)
        )
        return
    arrays = ", ".join(f"%b::{column.type.compile(connection.dialect)}[]" for column in table.columns)
    for start in range(0, len(rows), 10_000):
        columns = tuple(map(list, zip(*rows[start : start + 10_000], strict=True)))
        connection.exec_driver_sql(f"{insert_clause} select * from unnest({arrays}) {conflict_clause}", columns)
