"""Functions with which a migration rewrites stored JSON records.

A migration handles records as plain dicts and does not import `healthmon.model`, which follows the newest format.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import msgspec
import sqlalchemy as sa
from alembic import op

from healthmon.store.bulk_writes import upsert_rows

StoredRecord = dict[str, Any]

# Bounds the memory use, the duration of each statement, and the idle time of the transaction between statements.
BATCH_SIZE = 2000


def rename_fields(record: StoredRecord, new_names: Mapping[str, str]) -> StoredRecord:
    """Return a copy of `record` in which each key of `new_names` is replaced by its value."""
    return {new_names.get(name, name): value for name, value in record.items()}


def rewrite_records(table_name: str, column_name: str, convert: Callable[[Any], object], **filters: object) -> None:
    """Replace the JSON in `column_name` by the result of `convert`, in the rows whose columns equal `filters`."""
    connection = op.get_bind()
    table = sa.Table(table_name, sa.MetaData(), autoload_with=connection)
    index = table.columns.keys().index(column_name)
    for rows in _read_batches(connection, table, filters):
        converted_rows = [
            (*row[:index], msgspec.json.encode(convert(msgspec.json.decode(row[index]))), *row[index + 1 :])
            for row in rows
        ]
        upsert_rows(connection, table, converted_rows)


def _read_batches(connection: sa.Connection, table: sa.Table, filters: Mapping[str, object]) -> Iterator[list[Any]]:
    query = next_query = table.select().filter_by(**filters).order_by(*table.primary_key).limit(BATCH_SIZE)
    while rows := list(connection.execute(next_query)):
        yield rows
        last_key = tuple(getattr(rows[-1], column.name) for column in table.primary_key)
        next_query = query.where(sa.tuple_(*table.primary_key) > last_key)
