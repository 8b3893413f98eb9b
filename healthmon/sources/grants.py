"""The check of required and optional columns, whose SELECT privilege may have been granted per column.

`columns` is a list of names, separated by spaces.
"""

import sqlalchemy as sa

from healthmon.errors import SourceError
from healthmon.sources.database import Database


def require_columns(database: Database, table: sa.TableClause, columns: str) -> sa.TableClause:
    """Return `table`. Raise SourceError if the user may not read one of `columns`."""
    if missing := [f"{table.name}.{column}" for column in columns.split() if column not in table.c]:
        raise SourceError(
            f"{database} has no column {', '.join(missing)} that this user may read; "
            "GRANT SELECT on it, or check that the scheduler's version is supported"
        )
    return table


def get_required_table(database: Database, name: str, columns: str) -> sa.TableClause:
    return require_columns(database, database.get_table(name), columns)


def get_optional_table(database: Database, name: str, columns: str) -> sa.TableClause | None:
    """Return table `name`, or None if the user may not read one of `columns`."""
    return database.get_table(name) if database.get_column_names(name).issuperset(columns.split()) else None
