"""The connection to a scheduler's database: read-only, in short transactions, with timeouts, PgBouncer-safe."""

import re
import sqlite3
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import sqlalchemy as sa

from healthmon.db.mysql import create_mysql_engine
from healthmon.db.server_time import ServerTimeCallback, query_server_time
from healthmon.db.timeouts import set_query_timeout
from healthmon.db.url_options import SCHEMA_OPTION, get_option
from healthmon.db.urls import format_redacted_url, parse_database_url
from healthmon.errors import SourceError
from healthmon.utils.redaction import redact_text

CONNECT_TIMEOUT = 10
STATEMENT_TIMEOUT = 30
_MYSQL_NOT_SUPPORTED_ERROR = 1235

_URL_OPTIONS_HINT = "check the options after ? in the URL"
_ERROR_PATTERNS_BY_HINT = {  # the first match wins
    "check the database name, and GRANT SELECT on it to this user": "access denied .* to database",
    "GRANT SELECT on it to this user": "permission denied|command denied",
    "if the scheduler was just upgraded, the next read detects the new schema": (
        "(relation|column) .* does not exist|unknown column"
    ),
    "check the TLS options in the URL against the server's certificate": (
        "certificate|ssl is required|support ssl|no encryption|insecure transport"
    ),
    "check the user name and password": "password|access denied for user|role .* does not exist",
    "check the database name": "database .* does not exist|unknown database",
    "check the host and port": "refused|resolve|can't connect|timeout expired|not known",
    "check the server's load and locks": "statement timeout|lock timeout|query timed out|interrupted|is locked",
    "give the path of a SQLite database": "not a database",
    _URL_OPTIONS_HINT: r"connection option|invalid \w+ value",
}


class Database:
    def __init__(self, url: str, on_server_time: ServerTimeCallback | None = None) -> None:
        self._url, self._on_server_time = parse_database_url(url), on_server_time
        self.backend = self._url.get_backend_name()  # postgresql, mysql or sqlite
        self.address = format_redacted_url(self._url._replace(username=None))
        self.server_time = 0.0  # at the start of the latest snapshot; 0 for SQLite
        self._schema = get_option(self._url, SCHEMA_OPTION)
        try:
            self._engine = self._create_engine()
        except (TypeError, ValueError, sa.exc.ArgumentError) as error:
            raise self._build_source_error(error, _URL_OPTIONS_HINT) from None
        self._columns_by_table: dict[str, dict[str, str]] = {}

    def __str__(self) -> str:
        return format_redacted_url(self._url)

    @contextmanager
    def open_snapshot(self) -> Iterator[sa.Connection]:
        """Open a consistent read-only transaction. A database error inside it is raised as a SourceError."""
        try:
            with self._open_connection() as connection, connection.begin():
                self._configure_transaction(connection)
                yield connection
        except sa.exc.DBAPIError as error:
            raise self._build_source_error(error.orig or error) from None

    def select_schema(self, table_names: Iterable[str]) -> None:
        """Use the PostgreSQL schema that has any of `table_names`, if the URL names none and the search path has none.

        Raise SourceError if several schemas have them, or if this user may not use that schema.
        """
        table_names = list(table_names)
        if self.backend != "postgresql" or any(map(self.has_table, table_names)):
            return
        query = sa.text(
            "select distinct quote_ident(nspname), has_schema_privilege(relnamespace, 'USAGE') from pg_class "
            "join pg_namespace on pg_namespace.oid = relnamespace where relname = any(:names) order by 1"
        )
        with self.open_snapshot() as connection:
            is_usable_by_schema = {row[0]: row[1] for row in connection.execute(query, {"names": table_names})}
        if not is_usable_by_schema:
            return
        if not (schema := self._schema) and len(is_usable_by_schema) == 1:
            (schema,) = is_usable_by_schema
        if schema not in is_usable_by_schema:
            raise SourceError(
                f"{self} has the scheduler's tables in the schema {' and in '.join(is_usable_by_schema)}; "
                f"select one with the URL option {SCHEMA_OPTION}=NAME"
            )
        if not is_usable_by_schema[schema]:
            raise SourceError(
                f"{self}: this user may not use the schema {schema}; GRANT USAGE ON SCHEMA {schema} to it"
            )
        self._schema = schema
        del self._table_names

    def has_table(self, name: str) -> bool:
        return name in self._table_names

    def get_column_names(self, table: str) -> frozenset[str]:
        """Return the lower-case names of the columns that this user may read; empty if `table` does not exist."""
        return frozenset(self._load_column_names(table))

    def get_table(self, name: str) -> sa.TableClause:
        """Return table `name` with untyped columns, keyed by lower-case name regardless of their case on the server."""
        if not (columns := self._load_column_names(name)):
            raise SourceError(f"{self} has no table {name} that this user may read; GRANT SELECT on it")
        column_objects: list[sa.Column[Any]] = [
            sa.Column(actual_name, key=lower_name) for lower_name, actual_name in columns.items()
        ]
        return sa.Table(self._table_names[name], sa.MetaData(), *column_objects)

    def close(self) -> None:
        self._engine.dispose()

    @cached_property
    def _table_names(self) -> dict[str, str]:
        query = {
            "postgresql": "select relname from pg_class where relkind in ('r', 'p', 'v', 'm', 'f') "
            "and relnamespace <> 'pg_catalog'::regnamespace and pg_table_is_visible(oid)",
            "mysql": "select table_name from information_schema.tables where table_schema = database()",
            "sqlite": "select name from sqlite_master where type in ('table', 'view')",
        }[self.backend]
        with self.open_snapshot() as connection:
            return {name.lower(): name for name in connection.scalars(sa.text(query))}

    def _load_column_names(self, table: str) -> dict[str, str]:
        if table not in self._columns_by_table and self.has_table(table):
            query = {
                "postgresql": "select attname from pg_attribute where attrelid = to_regclass(quote_ident(:table)) and "
                "attnum > 0 and not attisdropped and has_column_privilege(attrelid, attnum, 'SELECT') order by attnum",
                "mysql": "select column_name from information_schema.columns "
                "where table_schema = database() and table_name = :table order by ordinal_position",
                "sqlite": "select name from pragma_table_info(:table)",
            }[self.backend]
            with self.open_snapshot() as connection:
                names = connection.scalars(sa.text(query), {"table": self._table_names[table]})
                self._columns_by_table[table] = {name.lower(): name for name in names}
        return self._columns_by_table.get(table, {})

    def _create_engine(self) -> sa.Engine:
        if self.backend == "sqlite":
            path = Path(self._url.database or "").resolve()
            if not path.is_file():
                raise SourceError(f"{self}: file {path} does not exist; an absolute path needs four slashes")
            return sa.create_engine(
                self._url.set(query={}),
                creator=lambda: sqlite3.connect(
                    f"{path.as_uri()}?mode=ro", uri=True, isolation_level=None, check_same_thread=False
                ),
                poolclass=sa.NullPool,  # a pooled connection would keep reading a file that has been replaced
            )
        pool_options: dict[str, Any] = {"pool_size": 1, "pool_pre_ping": True, "isolation_level": "REPEATABLE READ"}
        if self.backend == "postgresql":
            # Prepared statements and session settings, even application_name, would leak to a PgBouncer's clients.
            engine = sa.create_engine(
                self._url.difference_update_query([SCHEMA_OPTION]),
                execution_options={"postgresql_readonly": True},
                connect_args={
                    "connect_timeout": CONNECT_TIMEOUT,
                    "prepare_threshold": None,
                    "client_encoding": "utf8",
                    "keepalives_idle": 30,
                    "keepalives_interval": 5,
                    "tcp_user_timeout": 60_000,
                },
                **pool_options,
            )
            return set_query_timeout(engine, STATEMENT_TIMEOUT + 5)
        return create_mysql_engine(
            self._url,
            connect_args={
                "connect_timeout": CONNECT_TIMEOUT,
                "read_timeout": STATEMENT_TIMEOUT + 5,
                "write_timeout": STATEMENT_TIMEOUT,
                "charset": "utf8mb4",
            },
            **pool_options,
        )

    def _open_connection(self) -> sa.Connection:
        try:
            return self._engine.connect()
        except (TypeError, ValueError, AttributeError, OSError) as error:  # raised by drivers for an invalid URL option
            raise self._build_source_error(error, _URL_OPTIONS_HINT) from None

    def _configure_transaction(self, connection: sa.Connection) -> None:
        if self.backend == "postgresql":
            query_server_time(
                connection,
                "select extract(epoch from clock_timestamp()), "
                f"set_config('statement_timeout', '{STATEMENT_TIMEOUT}s', true), "
                "set_config('application_name', 'healthmon', true), "
                "set_config('lock_timeout', '5s', true), set_config('timezone', 'UTC', true), "
                "set_config('max_parallel_workers_per_gather', '0', true), set_config('jit', 'off', true), "
                f"set_config('idle_in_transaction_session_timeout', '{2 * STATEMENT_TIMEOUT}s', true)",
                self._record_server_time,
            )
            if self._schema:
                connection.execute(sa.select(sa.func.set_config("search_path", self._schema, True)))
        elif self.backend == "mysql":
            if not connection.info.get("limited"):
                is_mariadb = getattr(connection.dialect, "is_mariadb", False)
                timeout_setting = (
                    f"max_statement_time = {STATEMENT_TIMEOUT}"
                    if is_mariadb
                    else f"max_execution_time = {1000 * STATEMENT_TIMEOUT:.0f}"
                )
                connection.exec_driver_sql(f"set session {timeout_setting}, time_zone = '+00:00'")
                try:
                    connection.exec_driver_sql("set session transaction read only")
                except sa.exc.DBAPIError as error:  # TiDB has no read-only transactions
                    if not error.orig or error.orig.args[0] != _MYSQL_NOT_SUPPORTED_ERROR:
                        raise
                connection.info["limited"] = True
            query_server_time(connection, "select unix_timestamp(now(3))", self._record_server_time)
        else:
            deadline = time.monotonic() + 2 * STATEMENT_TIMEOUT
            driver: Any = connection.connection.driver_connection
            driver.set_progress_handler(lambda: time.monotonic() > deadline, 1_000_000)
            connection.exec_driver_sql("begin")

    def _record_server_time(self, server_time: float) -> None:
        self.server_time = server_time
        if self._on_server_time:
            self._on_server_time(server_time)

    def _build_source_error(self, error: BaseException, hint: str = "") -> SourceError:
        reason = (str(error.args[-1] if error.args else error).strip() or type(error).__name__).splitlines()[0]
        hint = hint or next(
            (hint for hint, pattern in _ERROR_PATTERNS_BY_HINT.items() if re.search(pattern, reason.lower())), ""
        )
        return SourceError(f"{self}: {redact_text(reason).rstrip('.')}" + (f"; {hint}" if hint else ""))
