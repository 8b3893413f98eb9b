"""A row writer that omits the values of columns that the table lacks."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import datetime
from functools import cache
from itertools import chain, islice
from operator import itemgetter
from typing import Any

import sqlalchemy as sa

from healthmon.utils.timezones import parse_zone

RowValues = dict[str, Any]
BATCH_SIZE = 5000


class LocalTimeCache(dict[int, str]):
    """A cache of timestamps formatted for a column without time zone. Most timestamps are requested many times."""

    def __init__(self, zone: str) -> None:
        self._zone = parse_zone(zone)

    def __missing__(self, timestamp: int) -> str:
        self[timestamp] = text = datetime.fromtimestamp(timestamp, self._zone).isoformat(" ")[:19]
        return text


@dataclass(frozen=True)
class QuotedTable:
    name: str  # names are quoted
    columns: dict[str, str]


class TableWriter:
    """A writer of rows to SQLite."""

    _placeholder = "?"

    def __init__(self, engine: sa.Engine) -> None:
        self._engine = engine
        self._quote = engine.dialect.identifier_preparer.quote
        self._get_table = cache(self._describe_table)

    @contextmanager
    def begin_transaction(self) -> Iterator[sa.Connection]:
        with self._engine.begin() as self._connection:
            yield self._connection

    def insert_rows(self, table: str, rows: Iterable[RowValues]) -> None:
        rows = iter(rows)
        if first_row := next(rows, None):
            target = self._get_table(table)
            keys = [key for key in first_row if key in target.columns]
            tuples = map(itemgetter(*keys), chain([first_row], rows))
            self._insert_tuples(target.name, [target.columns[key] for key in keys], tuples)

    def update_rows(self, table: str, rows: Sequence[RowValues], key_columns: Sequence[str] = ("id",)) -> None:
        if rows:
            target = self._get_table(table)
            keys = [key for key in rows[0] if key in target.columns and key not in key_columns]
            assignments = self._format_assignments(target, keys, ", ")
            condition = self._format_assignments(target, key_columns, " AND ")
            statement = f"UPDATE {target.name} SET {assignments} WHERE {condition}"
            self._connection.exec_driver_sql(statement, list(map(itemgetter(*keys, *key_columns), rows)))

    def delete_rows(self, table: str, ids: Sequence[int]) -> None:
        if ids:
            statement = f"DELETE FROM {self._get_table(table).name} WHERE id = {self._placeholder}"
            self._connection.exec_driver_sql(statement, [(row_id,) for row_id in ids])

    def replace_rows(self, table: str, rows: Iterable[RowValues]) -> None:
        self._connection.exec_driver_sql(f"DELETE FROM {self._get_table(table).name}")
        self.insert_rows(table, rows)

    def _insert_tuples(self, table: str, columns: Sequence[str], tuples: Iterator[tuple[Any, ...]]) -> None:
        placeholders = ", ".join([self._placeholder] * len(columns))
        while batch := list(islice(tuples, BATCH_SIZE)):
            self._connection.exec_driver_sql(
                f"INSERT INTO {table} ({', '.join(columns)}) VALUES ({placeholders})", batch
            )

    def _format_assignments(self, table: QuotedTable, keys: Sequence[str], separator: str) -> str:
        return separator.join(f"{table.columns[key]} = {self._placeholder}" for key in keys)

    def _describe_table(self, table: str) -> QuotedTable:
        name = self._quote(table)
        columns = self._connection.exec_driver_sql(f"SELECT * FROM {name} WHERE 1 = 0").keys()
        return QuotedTable(name, {column.lower(): self._quote(column) for column in columns})
