"""A row writer for any version of a scheduler's tables, on SQLite, PostgreSQL or MySQL."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import sqlalchemy as sa

from healthmon.demo.tables import QuotedTable, RowValues, TableWriter


class VersionedTableWriter(TableWriter):
    """A writer that skips the tables that the database lacks.

    `normalize_name` maps the database's table and column names to those that the caller uses.
    """

    def __init__(self, engine: sa.Engine, normalize_name: Callable[[str], str] = str) -> None:
        super().__init__(engine)
        self._normalize_name = normalize_name
        self._placeholder = "?" if engine.dialect.paramstyle == "qmark" else "%s"
        self._table_names = {normalize_name(name): name for name in sa.inspect(engine).get_table_names()}

    def insert_rows(self, table: str, rows: Iterable[RowValues]) -> None:
        if table in self._table_names:
            super().insert_rows(table, rows)

    def update_rows(self, table: str, rows: Sequence[RowValues], key_columns: Sequence[str] = ("id",)) -> None:
        if table in self._table_names:
            super().update_rows(table, rows, key_columns)

    def delete_rows(self, table: str, ids: Sequence[int]) -> None:
        if table in self._table_names:
            super().delete_rows(table, ids)

    def replace_rows(self, table: str, rows: Iterable[RowValues]) -> None:
        if table in self._table_names:
            super().replace_rows(table, rows)

    def _insert_tuples(self, table: str, columns: Sequence[str], tuples: Iterator[tuple[Any, ...]]) -> None:
        if self._engine.dialect.name != "postgresql":
            super()._insert_tuples(table, columns, tuples)
            return
        driver: Any = self._connection.connection.driver_connection
        with driver.cursor() as cursor, cursor.copy(f"COPY {table} ({', '.join(columns)}) FROM STDIN") as copy:
            for row in tuples:
                copy.write_row(row)

    def _describe_table(self, table: str) -> QuotedTable:
        name = self._quote(self._table_names[table])
        columns = self._connection.exec_driver_sql(f"SELECT * FROM {name} WHERE 1 = 0").keys()
        return QuotedTable(name, {self._normalize_name(column): self._quote(column) for column in columns})


class NullTableWriter(VersionedTableWriter):
    """A writer that discards all rows without evaluating them."""

    def __init__(self) -> None:
        self._table_names = {}
