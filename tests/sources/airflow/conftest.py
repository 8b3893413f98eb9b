"""Fixtures of Airflow metadata databases."""

import pytest

from tests.sources.airflow.metadata import AirflowTestDatabase, AirflowTestPoller

SCHEMAS = {
    "2.6": ("postgres", "airflow-2.6.3-postgresql"),
    "2.10-mariadb": ("mariadb", "airflow-2.10.5-mysql"),
    "3.0": ("postgres", "airflow-3.0.6-postgresql"),
    "3.3-mariadb": ("mariadb", "airflow-3.3.2-mysql"),
    "3.3-sqlite": (None, "airflow-3.3.2-postgresql"),
    "3.4": ("postgres", "airflow-3.4.1-postgresql"),
}
OPT_IN_SCHEMAS = {"3.3-mysql8": ("mysql8", "airflow-3.3.2-mysql")}


@pytest.fixture(scope="session")
def database_cache():
    databases = {}
    yield databases
    for database in databases.values():
        database.engine.dispose()


@pytest.fixture(params=SCHEMAS)
def database(request, database_cache, tmp_path_factory):
    """A database with empty tables, for each schema in `SCHEMAS`. Parametrize it indirectly to select schemas."""
    if request.param not in database_cache:
        server, catalog = (SCHEMAS | OPT_IN_SCHEMAS)[request.param]
        url = request.getfixturevalue(server).create_database() if server else None
        database_cache[request.param] = AirflowTestDatabase(
            url or f"sqlite:///{tmp_path_factory.mktemp('airflow')}/airflow.db", catalog
        )
    database_cache[request.param].clear_tables()
    return database_cache[request.param]


@pytest.fixture
def poller(database):
    poller = AirflowTestPoller(database.url)
    yield poller
    poller.close()
