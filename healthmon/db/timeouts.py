"""A client-side query timeout for PostgreSQL connections.

A suspended server process enforces no timeout, and its kernel still acknowledges TCP keepalives. Neither libpq nor
psycopg has a read timeout, so a watchdog thread shuts down the socket, which makes the blocked call fail.
"""

import socket
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any

import psycopg
import sqlalchemy as sa

_WATCHDOG_INTERVAL_SECONDS = 0.5
_waiting_connections: set["_TimeoutConnection"] = set()


def set_query_timeout(engine: sa.Engine, seconds: float) -> sa.Engine:
    """Make `engine` close a connection and raise OperationalError if a request exceeds `seconds`. Return `engine`.

    The timeout does not apply to server-side cursors (`stream_results`) or to COPY.
    """

    @sa.event.listens_for(engine, "do_connect")
    def open_connection(_dialect: object, _record: object, arguments: list[Any], options: dict[str, Any]) -> Any:
        connection = _TimeoutConnection.connect(*arguments, cursor_factory=_TimeoutCursor, **options)
        connection.timeout_seconds = seconds
        return connection

    _start_watchdog()
    return engine


class _TimeoutConnection(psycopg.Connection[Any]):
    timeout_seconds: float
    deadline: float  # of the current request, in monotonic time

    def commit(self) -> None:
        with self.apply_timeout():
            super().commit()

    def rollback(self) -> None:
        with self.apply_timeout():
            super().rollback()

    @contextmanager
    def transaction(self, *arguments: Any, **options: Any) -> Iterator[psycopg.Transaction]:
        """Apply one timeout to the whole block. SQLAlchemy uses it only to look up types after it connects."""
        with self.apply_timeout(), super().transaction(*arguments, **options) as transaction:
            yield transaction

    @contextmanager
    def apply_timeout(self) -> Iterator[None]:
        self.deadline = time.monotonic() + self.timeout_seconds
        _waiting_connections.add(self)
        try:
            yield
        except psycopg.OperationalError:
            if not self.closed or time.monotonic() < self.deadline:
                raise
            reason = f"query timed out: no response from the server within {self.timeout_seconds:g} s"
            raise psycopg.OperationalError(reason) from None
        finally:
            _waiting_connections.discard(self)


class _TimeoutCursor(psycopg.Cursor[Any]):
    connection: _TimeoutConnection

    def execute(self, *arguments: Any, **options: Any) -> Any:
        with self.connection.apply_timeout():
            return super().execute(*arguments, **options)

    def executemany(self, query: Any, params_seq: Iterable[Any], **options: Any) -> None:
        """Execute `query` for each item of `params_seq`, and restart the timeout at each item."""

        def iterate_parameters() -> Iterator[Any]:
            for parameters in params_seq:
                self.connection.deadline = time.monotonic() + self.connection.timeout_seconds
                yield parameters

        with self.connection.apply_timeout():
            super().executemany(query, iterate_parameters(), **options)


@cache
def _start_watchdog() -> None:
    threading.Thread(target=_disconnect_expired_connections, name="query-timeouts", daemon=True).start()


def _disconnect_expired_connections() -> None:
    while True:
        time.sleep(_WATCHDOG_INTERVAL_SECONDS)
        for connection in _waiting_connections.copy():
            if connection.deadline < time.monotonic():
                # `fromfd` duplicates the descriptor, so libpq still owns and closes the original.
                with (
                    suppress(OSError, psycopg.OperationalError),
                    socket.fromfd(connection.fileno(), socket.AF_INET, socket.SOCK_STREAM) as duplicate,
                ):
                    duplicate.shutdown(socket.SHUT_RDWR)
