"""Queries for a database server's replication lag and load."""

from collections.abc import Sequence
from contextlib import nullcontext

import sqlalchemy as sa

from healthmon.errors import SourceError
from healthmon.model.health import DatabaseLoad
from healthmon.sources.database import Database

# Without pg_read_all_stats, the row in pg_stat_wal_receiver is visible but its status is NULL.
_STANDBY_QUERY = """
select pg_last_wal_receive_lsn() <= pg_last_wal_replay_lsn()
           and exists (select from pg_stat_wal_receiver where coalesce(status, 'streaming') = 'streaming') as caught_up,
       extract(epoch from pg_last_xact_replay_timestamp()) as replayed"""
_LAST_CHECKPOINT_QUERY = "select extract(epoch from checkpoint_time) as replayed from pg_control_checkpoint()"

_POSTGRES_LOAD_QUERY = """
select sum(numbackends) as connections, current_setting('max_connections') as max_connections,
       sum(blks_read) * current_setting('block_size')::int as read_bytes
from pg_stat_database"""
_WRITTEN_BYTES_QUERY_BY_MIN_VERSION = {
    18: "select sum(write_bytes) as written_bytes from pg_stat_io where object <> 'wal'",
    16: "select sum(writes * op_bytes) as written_bytes from pg_stat_io",
    0: "select (buffers_checkpoint + buffers_clean + buffers_backend) * current_setting('block_size')::int "
    "as written_bytes from pg_stat_bgwriter",
}
_MYSQL_LOAD_FIELDS = {
    "Threads_connected": "connections",
    "Innodb_data_read": "read_bytes",
    "Innodb_data_written": "written_bytes",
}
_MYSQL_ACCESS_DENIED_CODES = (1142, 1227)


def read_replication_time(database: Database, connection: sa.Connection, now: float) -> float:
    """Return the time up to which this server has the primary's commits: `now`, unless it is a lagging replica.

    Call it first in a snapshot, because replay continues while the snapshot is fixed. Raise SourceError for a
    stopped MySQL replica, whose lag is unknown.
    """
    if database.backend == "postgresql" and connection.scalar(sa.text("select pg_is_in_recovery()")):
        return _read_standby_time(connection, now)
    if database.backend == "mysql":
        return now - _read_replica_lag(database, connection)
    return now


def read_database_load(database: Database, connection: sa.Connection) -> DatabaseLoad | None:
    """Return server-wide load statistics, or None for SQLite. The byte counters are monotonic until a restart."""
    if database.backend == "postgresql":
        written_bytes_query = next(
            query
            for min_version, query in _WRITTEN_BYTES_QUERY_BY_MIN_VERSION.items()
            if _get_server_version(connection) >= (min_version,)
        )
        rows = [
            *_query_if_permitted(connection, _POSTGRES_LOAD_QUERY),
            *_query_if_permitted(connection, written_bytes_query),
        ]
        statistics = {name: value for row in rows for name, value in row.items()}
    elif database.backend == "mysql":
        status = _query_if_permitted(
            connection, f"show global status where variable_name in {tuple(_MYSQL_LOAD_FIELDS)}"
        )
        statistics = {_MYSQL_LOAD_FIELDS[row["Variable_name"]]: row["Value"] for row in status}
        statistics["max_connections"] = connection.scalar(sa.text("select @@max_connections"))
    else:
        return None
    return DatabaseLoad(**{name: int(value) for name, value in statistics.items() if value is not None})


def _read_standby_time(connection: sa.Connection, now: float) -> float:
    standby = _query_if_permitted(connection, _STANDBY_QUERY)
    if not standby or standby[0]["caught_up"]:
        return now
    if standby[0]["replayed"] is None:  # until the first commit after a restart
        standby = _query_if_permitted(connection, _LAST_CHECKPOINT_QUERY)
    return min(now, float(standby[0]["replayed"])) if standby else now


def _read_replica_lag(database: Database, connection: sa.Connection) -> float:
    if getattr(connection.dialect, "is_mariadb", False):
        query = "show all slaves status"
    else:
        query = "show replica status" if _get_server_version(connection) >= (8, 0, 22) else "show slave status"
    lag = 0.0
    for row in _query_if_permitted(connection, query):
        status = {name.replace("Slave", "Replica").replace("Master", "Source"): value for name, value in row.items()}
        if status["Seconds_Behind_Source"] is not None:
            lag = max(lag, float(status["Seconds_Behind_Source"]))
            continue
        # A promoted replica often keeps its replication settings, with both threads stopped.
        are_threads_stopped = status["Replica_IO_Running"] == status["Replica_SQL_Running"] == "No"
        if not are_threads_stopped or connection.scalar(sa.text("select @@read_only")) not in (0, "OFF"):
            raise SourceError(
                f"{database} is a replica that is not replicating; restart replication, or set `url` to the primary"
            )
    return lag


def _get_server_version(connection: sa.Connection) -> tuple[int, ...]:
    return tuple(part for part in connection.dialect.server_version_info or () if isinstance(part, int))


def _query_if_permitted(connection: sa.Connection, query: str) -> Sequence[sa.RowMapping]:
    """Return the rows of `query`, or no rows if it is denied or unsupported.

    Such a query is not repeated on this connection, to avoid repeated errors in the server log.
    """
    denied_queries = connection.info.setdefault("refused", set())
    if query in denied_queries:
        return ()
    try:
        # Only on PostgreSQL does an error abort the transaction.
        with connection.begin_nested() if connection.dialect.name == "postgresql" else nullcontext():
            return connection.exec_driver_sql(query).mappings().all()
    except sa.exc.DBAPIError as error:
        if not _is_denied_or_unsupported(error):
            raise
        denied_queries.add(query)
        return ()


def _is_denied_or_unsupported(error: sa.exc.DBAPIError) -> bool:
    """Return whether `error` is a missing privilege or feature. A timeout is neither, and must not imply zero lag."""
    if isinstance(error, sa.exc.ProgrammingError | sa.exc.NotSupportedError):
        return True
    return error.orig is not None and error.orig.args[0] in _MYSQL_ACCESS_DENIED_CODES
