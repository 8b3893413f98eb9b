"""Tests of the client-side query timeout against a suspended PostgreSQL backend."""

import os
import signal
from contextlib import contextmanager

import psycopg
import pytest
import sqlalchemy as sa

from healthmon.db.timeouts import set_query_timeout

TIMEOUT_PATTERN = r"no response from the server within 0\.5 s"
GET_BACKEND_PID = sa.text("select pg_backend_pid()")


@pytest.fixture
def engine(postgres):
    engine = set_query_timeout(sa.create_engine(postgres.create_database(), pool_pre_ping=True), 0.5)
    yield engine
    engine.dispose()


@contextmanager
def suspend_process(pid):
    os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        os.kill(pid, signal.SIGCONT)


@pytest.mark.parametrize(
    "send_request",
    [
        pytest.param(sa.Connection.commit, id="commit"),
        pytest.param(sa.Connection.rollback, id="rollback"),
        pytest.param(lambda connection: connection.execute(sa.text("select :n"), [{"n": 1}] * 3), id="executemany"),
    ],
)
def test_a_request_times_out_and_invalidates_the_connection(engine, send_request):
    with engine.connect() as connection, suspend_process(connection.scalar(GET_BACKEND_PID)):
        with pytest.raises(sa.exc.OperationalError, match=TIMEOUT_PATTERN) as error_info:
            send_request(connection)
        assert error_info.value.connection_invalidated


def test_the_type_lookup_after_connecting_times_out(engine):
    with engine.connect() as connection:
        driver_connection = connection.connection.driver_connection
        with (
            suspend_process(driver_connection.info.backend_pid),
            pytest.raises(psycopg.OperationalError, match=TIMEOUT_PATTERN),
        ):
            psycopg.types.TypeInfo.fetch(driver_connection, "hstore")
        connection.invalidate()


def test_the_pool_replaces_a_connection_whose_ping_times_out(engine):
    with engine.connect() as connection:
        suspended_pid = connection.scalar(GET_BACKEND_PID)
    with suspend_process(suspended_pid), engine.connect() as connection:
        assert connection.scalar(GET_BACKEND_PID) != suspended_pid


def test_a_batch_that_makes_progress_may_exceed_the_timeout(engine):
    with engine.connect() as connection:
        backend_pid = connection.scalar(GET_BACKEND_PID)
        # The padding fills the socket buffers, so the client sends rows only as fast as the server executes them.
        query = sa.text("select pg_sleep(0.01), length(:padding)")
        connection.execute(query, [{"padding": "x" * 1_000_000}] * 110)
        assert connection.scalar(GET_BACKEND_PID) == backend_pid
