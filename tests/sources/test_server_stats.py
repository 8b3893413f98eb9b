"""Tests of the replication lag and load queries."""

import time
from contextlib import closing

import pytest
import sqlalchemy as sa

from dev.testing.servers import HOST, MariaDB, MySQL8, Postgres, PostgresStandby, execute_sql, wait_until
from healthmon.errors import SourceError
from healthmon.model.health import DatabaseLoad
from healthmon.sources.database import Database
from healthmon.sources.server_stats import read_database_load, read_replication_time
from tests.support.fixtures import start_or_skip

FUTURE_TIME = time.time() + 86400


def call_in_snapshot(url, read_function, *arguments):
    with closing(Database(url)) as database, database.open_snapshot() as connection:
        result = read_function(database, connection, *arguments)
        assert connection.scalar(sa.text("select 1")) == 1, "the transaction must remain usable"
        return result


def get_replication_time(url):
    return call_in_snapshot(url, read_replication_time, FUTURE_TIME)


def create_unprivileged_user(server):
    """Create a database and a user without privileges on statistics, and return that user's URL."""
    name = sa.make_url(server.create_database()).database
    if isinstance(server, Postgres):
        server.execute(f"create user {name} password 'pw'")
    else:
        server.execute(f"create user {name} identified by 'pw'", f"grant select on {name}.* to {name}")
    return server.build_url(name, name, "pw")


@pytest.mark.parametrize("kind", ["postgres", "mariadb", "mysql8"])
def test_an_unprivileged_user_reads_zero_lag_and_the_load_of_a_primary(kind, request):
    server = request.getfixturevalue(kind)
    url = create_unprivileged_user(server)
    assert get_replication_time(url) == get_replication_time(server.build_url()) == FUTURE_TIME
    load = call_in_snapshot(url, read_database_load)
    assert 1 <= load.connections < load.max_connections
    assert load.read_bytes > 0
    assert load.written_bytes is not None


def test_sqlite_is_current_and_has_no_load(tmp_path):
    url = f"sqlite:///{tmp_path}/scheduler.db"
    execute_sql(url, "create table runs (id integer)")
    assert (get_replication_time(url), call_in_snapshot(url, read_database_load)) == (FUTURE_TIME, None)


def test_statistics_that_were_revoked_are_unknown(postgres):
    url = create_unprivileged_user(postgres)
    views = "select relname from pg_class where relname in ('pg_stat_database', 'pg_stat_bgwriter', 'pg_stat_io')"
    owner_url = postgres.build_url(sa.make_url(url).database)
    execute_sql(owner_url, *(f"revoke select on {view} from public" for (view,) in execute_sql(owner_url, views)))
    assert call_in_snapshot(url, read_database_load) == DatabaseLoad()


def test_a_standby_is_read_until_its_replay_time_unless_it_has_caught_up():
    with start_or_skip(Postgres("autovacuum=off")) as primary:
        user = sa.make_url(create_unprivileged_user(primary))
        with PostgresStandby(primary) as standby:
            url = standby.build_url(user.database, user.username, user.password)
            wait_until(lambda: get_replication_time(url) == FUTURE_TIME)  # an idle primary causes no lag

            before = time.time()
            primary.execute("create table runs (id integer)")
            after = time.time()
            wait_until(lambda: standby.execute("select 1 from pg_tables where tablename = 'runs'"))
            standby.execute("select pg_wal_replay_pause()")
            wait_until(lambda: standby.execute("select pg_get_wal_replay_pause_state()") == [("paused",)])
            primary.execute("insert into runs values (1)")
            wait_until(lambda: get_replication_time(url) != FUTURE_TIME)
            assert before <= get_replication_time(url) <= after

            standby.execute("select pg_wal_replay_resume()")
            wait_until(lambda: get_replication_time(url) == FUTURE_TIME)

            primary.stop()  # all received WAL is replayed, but streaming has stopped
            wait_until(lambda: get_replication_time(url) != FUTURE_TIME)
            assert after <= get_replication_time(url) <= time.time()


def test_a_standby_that_has_replayed_no_commit_is_read_until_its_checkpoint():
    before = time.time()
    with start_or_skip(Postgres()) as primary, PostgresStandby(primary, "primary_conninfo=") as standby:
        assert before - 1 <= get_replication_time(standby.build_url()) <= time.time()


@pytest.mark.parametrize("kind", [MariaDB, MySQL8])
def test_a_mysql_replica_reports_its_lag_and_is_rejected_once_it_stops(kind):
    with start_or_skip(kind("log-bin=binlog", "server-id=1")) as primary, kind("server-id=2") as replica:
        command, prefix = ("master", "master") if kind is MariaDB else ("replication source", "source")
        options = [f"host='{HOST}'", f"port={primary.port}", "user='root'", "delay=7200"]
        change_source_statement = f"change {command} to " + ", ".join(f"{prefix}_{option}" for option in options)
        replica.execute(change_source_statement, "set global read_only = 1", "start replica")
        primary.execute("set timestamp = unix_timestamp() - 600", "create database late")
        wait_until(lambda: get_replication_time(replica.build_url()) <= FUTURE_TIME - 599)
        assert get_replication_time(replica.build_url()) > FUTURE_TIME - 700

        replica.execute("stop replica")
        with pytest.raises(SourceError, match="not replicating"):
            get_replication_time(replica.build_url())

        replica.execute("set global read_only = 0")  # promoted
        assert get_replication_time(replica.build_url()) == FUTURE_TIME
