"""The store's connection pool and its read and write transactions."""

import sqlite3
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

import sqlalchemy as sa

from healthmon.db.server_time import ServerTimeCallback, query_server_time
from healthmon.db.timeouts import set_query_timeout
from healthmon.db.url_options import SCHEMA_OPTION, get_option
from healthmon.db.urls import format_redacted_url, list_addresses, parse_database_url
from healthmon.errors import NoStoreError, StoreError, UsageError
from healthmon.store.migrations import migrate_store
from healthmon.utils.redaction import redact_text

_BUSY_TIMEOUT_SECONDS = 10
_STATEMENT_TIMEOUT_SECONDS = 60


class Store:
    def __init__(self, url: str, *, create: bool = True, migrate: bool = True) -> None:
        """Connect to `url`, and apply the migrations if `migrate` is set.

        Unless `create` is set, a missing SQLite file raises NoStoreError.
        """
        self._url = parse_database_url(url)
        backend = self._url.get_backend_name()
        if backend not in ("sqlite", "postgresql"):
            raise UsageError(f"store: expected a sqlite:// or postgresql:// URL, got the scheme {backend!r}")
        self.path = Path(self._url.database or "") if backend == "sqlite" else None
        # SQLite's busy handler polls for the write lock, which can starve a small write behind many large ones.
        self._write_lock = threading.Lock() if self.path else nullcontext()
        with self.translate_errors():
            self.engine = (
                self._create_sqlite_engine(self.path, create) if self.path else self._create_postgresql_engine()
            )
        try:
            if not self.path:
                self._check_session_pooling()
            with self.begin_write() as connection:
                migrate_store(connection, str(self), is_dry_run=not migrate)
            if self.path and migrate:
                with self.translate_errors(), self.engine.connect() as connection:
                    _restrict_file_modes(self.path)
                    connection.exec_driver_sql("pragma journal_mode = wal")
        except BaseException:
            self.close()
            raise

    def __str__(self) -> str:
        return format_redacted_url(self._url)

    @contextmanager
    def begin_read(self) -> Iterator[sa.Connection]:
        """Yield a connection whose reads see one consistent snapshot."""
        with self.translate_errors(), self.engine.connect() as connection:
            if self.path:
                connection.exec_driver_sql("begin")
            else:
                connection.execution_options(isolation_level="REPEATABLE READ")
            yield connection

    @contextmanager
    def begin_write(self) -> Iterator[sa.Connection]:
        with self._write_lock, self.translate_errors(), self.engine.begin() as connection:
            if self.path:
                connection.exec_driver_sql("begin immediate")
            yield connection

    @contextmanager
    def translate_errors(self) -> Iterator[None]:
        try:
            yield
        except (sa.exc.SQLAlchemyError, OSError) as error:
            cause = str(getattr(error, "orig", None) or error).strip().partition("\n")[0]
            raise StoreError(f"the store {self} cannot be used: {redact_text(cause)}") from None

    def report_server_time(self, record_server_time: ServerTimeCallback) -> None:
        """Pass the database server's time to `record_server_time`. Do nothing on SQLite, which has no server."""
        if not self.path:
            with self.begin_read() as connection:
                query_server_time(connection, "select extract(epoch from clock_timestamp())", record_server_time)

    def close(self) -> None:
        self.engine.dispose()

    def _check_session_pooling(self) -> None:
        """Raise StoreError if a pooler moves connections between server sessions, which would void the leases."""
        with self.translate_errors(), self.engine.connect() as first, self.engine.connect() as second:
            process_ids = []
            for connection in first, first, second:
                with connection.begin():
                    process_ids.append(connection.scalar(sa.select(sa.func.pg_backend_pid())))
        if not process_ids[0] == process_ids[1] != process_ids[2]:
            raise StoreError(
                f"the store {self} is behind a pooler in transaction mode, but its locks require sessions; "
                "connect directly, or set pool_mode = session for this database"
            )

    def _create_sqlite_engine(self, path: Path, create: bool) -> sa.Engine:
        if not path.exists():
            if not create:
                raise NoStoreError(f"store: the file {path} does not exist; run `healthmon serve` to create it")
            path.touch(0o600)  # the file contains the link signing key

        def open_connection() -> Any:
            connection = sqlite3.connect(path, _BUSY_TIMEOUT_SECONDS, isolation_level=None, check_same_thread=False)
            connection.execute("pragma cache_size = -32000")
            connection.execute("pragma journal_size_limit = 64000000")
            return connection

        return sa.create_engine(self._url, creator=open_connection, max_overflow=-1, pool_use_lifo=True)

    def _create_postgresql_engine(self) -> sa.Engine:
        default_target = "read-write" if len(list_addresses(self._url)) > 1 else "any"
        engine = sa.create_engine(
            self._url.difference_update_query([SCHEMA_OPTION]),
            pool_pre_ping=True,
            max_overflow=-1,
            connect_args={
                "connect_timeout": _BUSY_TIMEOUT_SECONDS,
                "application_name": "healthmon",
                "target_session_attrs": get_option(self._url, "target_session_attrs") or default_target,
                "keepalives_idle": 10,
                "keepalives_interval": 5,
                "tcp_user_timeout": 30_000,
            },
        )
        # The timeouts release a suspended replica's row locks, and unblock threads that wait for a dead server.
        session_settings = {
            "idle_in_transaction_session_timeout": "20s",
            "statement_timeout": f"{_STATEMENT_TIMEOUT_SECONDS}s",
            "search_path": get_option(self._url, SCHEMA_OPTION),
        }

        @sa.event.listens_for(engine, "connect", insert=True)
        def configure_session(connection: Any, _record: object) -> None:
            """Apply `session_settings` by statement, since PgBouncer rejects them as startup parameters."""
            for name, value in session_settings.items():
                if value:
                    connection.execute("select set_config(%s, %s, false)", (name, value))
            connection.commit()

        return set_query_timeout(engine, _STATEMENT_TIMEOUT_SECONDS + 5)


def _restrict_file_modes(path: Path) -> None:
    """Make the SQLite store at `path` private to its owner. SQLite gives a new -wal or -shm file the store's mode."""
    for suffix in "", "-wal", "-shm":
        # Only the owner can change the mode. Another user, who was granted access, leaves that to `healthmon serve`.
        with suppress(FileNotFoundError, PermissionError):
            Path(f"{path.resolve()}{suffix}").chmod(0o600)
