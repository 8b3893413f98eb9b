"""A row writer for any version of a scheduler's tables."""

import copy
import json
import tempfile
from pathlib import Path

import sqlalchemy as sa

from dev.testing.catalogs import create_schema, get_catalog_path, read_catalog
from dev.testing.grants import run_grant_script
from dev.testing.servers import execute_sql

_POSTGRES_TYPES = {"int": "bigint", "datetime": "timestamp", "blob": "bytea", "": "text"}


class SchedulerRowWriter:
    """A row writer that omits values for columns that `catalog` lacks.

    A MySQL catalog is converted if `url` is a PostgreSQL URL.
    """

    def __init__(self, url, catalog):
        self.url = url
        self.engine = sa.create_engine(url, isolation_level="AUTOCOMMIT")
        catalog_data = read_catalog(get_catalog_path(catalog))
        if self.engine.name == "postgresql":
            _create_postgres_schema(url, catalog_data)
        else:
            create_schema(url, catalog)
        self.tables = {
            name: sa.table(name, *(sa.column(column["name"]) for column in spec["columns"]))
            for name, spec in catalog_data["tables"].items()
        }

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.engine.dispose()

    def insert_rows(self, table, *rows):
        with self.engine.connect() as connection:
            connection.execute(self.tables[table].insert(), [self._filter_columns(table, row) for row in rows])

    def update_rows(self, table, where, **values):
        self.execute(self.tables[table].update().filter_by(**where).values(self._filter_columns(table, values)))

    def delete_rows(self, table, **where):
        self.execute(self.tables[table].delete().filter_by(**where))

    def execute(self, statement):
        with self.engine.connect() as connection:
            connection.execute(sa.text(statement) if isinstance(statement, str) else statement)

    def _filter_columns(self, table, row):
        return {name: value for name, value in row.items() if name in self.tables[table].c}


def create_granted_user_url(server, url, grants_filename):
    """Create a MySQL user with exactly the grants of `grants_filename` in deploy/grants, and return its URL."""
    database = sa.make_url(url).database
    user = f"reader_{database}"
    execute_sql(url, f"create user {user} identified by 'secret'")
    run_grant_script(url, grants_filename.removesuffix(".sql"), user)
    return server.build_url(database, user, "secret")


def _create_postgres_schema(url, catalog_data):
    postgres_catalog = copy.deepcopy(catalog_data) | {"dialect": "postgresql"}
    for table, spec in postgres_catalog["tables"].items():
        for column in spec["columns"]:
            column["type"] = next(
                postgres_type
                for type_fragment, postgres_type in _POSTGRES_TYPES.items()
                if type_fragment in column["type"]
            )
        for index in spec["indexes"]:
            index["name"] = f"{table}_{index['name']}"
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "port.json")
        path.write_text(json.dumps(postgres_catalog))
        create_schema(url, path)
