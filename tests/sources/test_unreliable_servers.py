"""Tests of reads from unreliable database servers."""

import os
import signal
import time
from contextlib import closing

import pytest
import sqlalchemy as sa

from dev.testing.servers import execute_sql
from healthmon.db.timeouts import set_query_timeout
from healthmon.sources.database import Database


@pytest.mark.parametrize("kind", ["postgres", "mariadb"])
def test_each_snapshot_reports_the_server_time(kind, request):
    url, server_times, start_time = request.getfixturevalue(kind).create_database(), [], time.time()
    with closing(Database(url, server_times.append)) as database:
        for _ in range(3):
            with database.open_snapshot():
                pass
    assert server_times
    assert all(start_time - 1 < timestamp < time.time() + 1 for timestamp in server_times)


def test_a_query_to_a_suspended_server_times_out_and_the_next_connection_works(postgres):
    engine = set_query_timeout(sa.create_engine(postgres.create_database()), 0.5)
    with engine.connect() as connection:
        backend_pid = connection.scalar(sa.text("select pg_backend_pid()"))
        os.kill(backend_pid, signal.SIGSTOP)
        try:
            with pytest.raises(sa.exc.OperationalError, match=r"no response from the server within 0\.5 s"):
                connection.scalar(sa.text("select 1"))
        finally:
            os.kill(backend_pid, signal.SIGCONT)
    with engine.connect() as connection:
        assert connection.scalar(sa.text("select 1")) == 1
    engine.dispose()


def test_a_replaced_sqlite_file_is_reopened(tmp_path):
    live, backup = tmp_path / "live.db", tmp_path / "backup.db"
    for path in live, backup:
        execute_sql(f"sqlite:///{path}", f"create table origin as select '{path.stem}' as name")
    with closing(Database(f"sqlite:///{live}")) as database:
        assert database.has_table("origin")
        backup.replace(live)
        with database.open_snapshot() as connection:
            assert connection.scalar(sa.text("select name from origin")) == "backup"
