"""Tests of the store's migrations, transactions and queries."""

import sqlite3
import stat
from contextlib import closing
from pathlib import Path

import pytest
import sqlalchemy as sa
from alembic.autogenerate import compare_metadata
from alembic.runtime.migration import MigrationContext

from dev.testing.servers import HOST, execute_sql, find_free_port
from healthmon.errors import NoStoreError, StoreError, UsageError
from healthmon.model.runs import Run, RunState
from healthmon.store import alerts, tables
from healthmon.store.database import Store
from healthmon.store.migrations import VERSION_TABLE
from healthmon.utils.units import DAY
from tests.service.harness import ServiceHarness


@pytest.fixture(params=["sqlite", "postgres"])
def url(request, tmp_path):
    if request.param == "sqlite":
        return f"sqlite:///{tmp_path / 'store.db'}"
    return request.getfixturevalue("postgres").create_database()


def read_contents(url):
    """Return the bytes of a SQLite store, or the rows by table of a PostgreSQL store."""
    engine = sa.create_engine(url, poolclass=sa.NullPool)
    if engine.name == "sqlite":
        return Path(engine.url.database).read_bytes()
    return {name: execute_sql(url, f"select * from {name}") for name in sa.inspect(engine).get_table_names()}


def count_rows(url, table):
    return execute_sql(url, f"select count(*) from {table}")[0][0]


def test_the_migrations_create_exactly_the_declared_tables(url):
    with closing(Store(url)) as store, store.begin_read() as connection:
        context = MigrationContext.configure(connection, opts={"version_table": VERSION_TABLE})
        assert compare_metadata(context, tables.metadata) == []


def test_the_signing_key_is_created_once(url):
    with closing(Store(url)) as first, closing(Store(url)) as second:
        alerts.load_signer(first)
        before = execute_sql(url, "select * from settings")
        alerts.load_signer(second)
    assert len(before) == 1
    assert execute_sql(url, "select * from settings") == before


def test_a_database_with_other_tables_is_rejected_unmodified(url):
    execute_sql(url, "create table dag_run (id integer)")
    before = read_contents(url)
    with pytest.raises(StoreError, match="contains the unknown table 'dag_run'; expected an empty database"):
        Store(url)
    assert read_contents(url) == before


def test_a_store_of_a_newer_release_is_rejected_unmodified(url):
    Store(url).close()
    execute_sql(url, f"update {VERSION_TABLE} set version_num = '9999'")
    before = read_contents(url)
    with pytest.raises(StoreError, match=r"has format 9999 from a newer healthmon; expected \d+ or earlier"):
        Store(url)
    assert read_contents(url) == before


def test_retention_deletes_expired_rows_and_keeps_open_or_unsent_ones(url):
    harness = ServiceHarness(url, retention="30d")
    try:
        harness.start_replica()
        harness.add_run("pay")
        harness.run_jobs()
        harness.add_run("pay", RunState.SUCCEEDED)
        harness.run_jobs()
        harness.pager.is_down = harness.mail.is_down = True
        harness.add_run("ship")
        harness.sources["a"].runs.append(Run("open", "logs", RunState.QUEUED, harness.now))
        harness.run_jobs()
        harness.run_jobs(DAY)
        assert (count_rows(url, "runs"), count_rows(url, "incidents")) == (4, 2)
        unsent = execute_sql(url, "select id from outbox where finished_at is null")
        harness.run_jobs(31 * DAY)
        assert execute_sql(url, "select key from runs") == [("open",)]
        assert execute_sql(url, "select workflow from incident_workflows") == [("ship",)]
        assert count_rows(url, "incidents") == 1
        assert count_rows(url, f"outbox where finished_at < {harness.now}") == 0
        assert count_rows(url, "incident_messages where message not in (select id from messages)") == 0
        assert count_rows(url, "messages where id not in (select message from outbox)") == 0
        assert set(unsent) <= set(execute_sql(url, "select id from outbox"))
    finally:
        harness.stop_replicas()


def test_an_unconfigured_source_is_deleted_after_the_retention_period(url):
    old, new = ServiceHarness(url, sources="ab"), ServiceHarness(url, retention="30d")
    old.start_replica()
    old.stop_replicas()
    for days, expected_sources in (29, ["a", "b"]), (2, ["a"]):
        new.restart_replica(downtime=days * DAY)
        assert [
            name for (name,) in execute_sql(url, "select distinct source from workflows order by 1")
        ] == expected_sources
    new.stop_replicas()


def test_only_its_owner_may_read_a_new_sqlite_store(tmp_path):
    Store(f"sqlite:///{tmp_path / 'store.db'}").close()
    assert stat.S_IMODE((tmp_path / "store.db").stat().st_mode) == 0o600


def test_an_existing_sqlite_store_and_its_journal_files_become_private(tmp_path):
    path = tmp_path / "store.db"
    Store(f"sqlite:///{path}").close()
    path.chmod(0o644)
    with closing(sqlite3.connect(path)) as other_connection:
        other_connection.execute("select * from settings")  # creates the -wal and -shm files
        assert [stat.S_IMODE(file.stat().st_mode) for file in tmp_path.glob("store.db*")] == [0o644] * 3
        Store(f"sqlite:///{path}").close()
        assert [stat.S_IMODE(file.stat().st_mode) for file in tmp_path.glob("store.db*")] == [0o600] * 3


def test_a_store_error_is_one_line_without_the_password(tmp_path):
    (tmp_path / "notes.txt").write_text("not a database, " * 100)
    reasons = {
        f"sqlite:///{tmp_path}/notes.txt": "not a database",
        f"sqlite:///{tmp_path}/no/folder.db": "No such file or directory",
        f"postgresql://monitor:hunter2@{HOST}:{find_free_port()}/store": "refused",
    }
    for url, reason in reasons.items():
        with pytest.raises(StoreError, match=reason) as error_info:
            Store(url)
        assert "\n" not in str(error_info.value)
        assert "hunter2" not in str(error_info.value)
    with pytest.raises(NoStoreError, match="run `healthmon serve` to create it"):
        Store(f"sqlite:///{tmp_path}/absent.db", create=False)
    with pytest.raises(UsageError, match="sqlite:// or postgresql://"):
        Store(f"mysql://{HOST}/store")
