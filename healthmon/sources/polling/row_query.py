"""A SELECT on a table with an integer id, and the conversion of its rows."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from itertools import starmap
from operator import attrgetter
from typing import Any, Generic, TypeVar

import sqlalchemy as sa

from healthmon.sources.id_queries import Column, Condition, build_id_filter, split_into_chunks

RowId = int | str
RowT = TypeVar("RowT")


@dataclass(frozen=True, eq=False)
class RowQuery(Generic[RowT]):
    name: str  # the key of the table's high-water mark in the cursor
    select: sa.Select[*tuple[Any, ...]]
    build_row: Callable[..., RowT]  # takes the selected values as positional arguments
    id_column: Column
    fingerprint_columns: Sequence[Column] = ()  # immutable columns that reveal the reuse of an id after a restore
    get_id: Callable[[RowT], int] = attrgetter("id")
    ids_per_statement: int = 5000

    def read_rows(
        self,
        connection: sa.Connection,
        *conditions: Condition,
        order_by: Sequence[Column] = (),
        limit: int | None = None,
    ) -> list[RowT]:
        query = self.select.where(*conditions).order_by(*order_by).limit(limit)
        return list(starmap(self.build_row, connection.execute(query).all()))

    def read_by_id(self, connection: sa.Connection, ids: Collection[Any]) -> list[RowT]:
        return [
            row
            for chunk in split_into_chunks(sorted(ids), self.ids_per_statement)
            for row in self.read_rows(connection, build_id_filter(self.id_column, chunk))
        ]
