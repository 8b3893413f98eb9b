"""Database servers with production memory settings, per-user work counters and reusable data directories."""

import os
import re
import shutil
import tempfile
from pathlib import Path
from typing import NamedTuple, Self

from dev.testing import servers

DATABASE = "scheduler"
READER_USER, REFERENCE_USER = "healthmon", "peer"
PASSWORD = "bench"


class StatementCost(NamedTuple):
    pages: int
    statements: int
    max_statement_seconds: float


class BenchmarkHost:
    """The storage of a scheduler's state. This base class provides only a directory."""

    def __init__(self, cached_directory: Path | None = None) -> None:
        self.cached_directory = cached_directory

    def __enter__(self) -> Self:
        self.data_directory = Path(tempfile.mkdtemp(prefix="healthmon-files-"), "data")
        self._initialize_data_directory()
        return self

    def __exit__(self, *_: object) -> None:
        shutil.rmtree(self.data_directory.parent)

    def prepare_database(self) -> None:
        """Create the empty database and its read-only users."""

    def finalize_data_directory(self) -> None:
        """Bring the data files into the state of a long-running server, so that they can be cached."""

    def collect_statement_cost(self, user: str) -> StatementCost | None:
        """Return the cost of the statements of `user` since the last call."""
        return None

    def _initialize_data_directory(self) -> None:
        if self.cached_directory:
            shutil.copytree(self.cached_directory, self.data_directory)
            owner = self.data_directory.parent.stat()
            for path in self.data_directory, *self.data_directory.rglob("*"):
                os.chown(path, owner.st_uid, owner.st_gid)
            os.sync()  # otherwise the copy is flushed to disk during the measurements
        else:
            self._create_data_directory()

    def _create_data_directory(self) -> None:
        self.data_directory.mkdir()


class BenchmarkPostgres(servers.Postgres, BenchmarkHost):
    dialect = "postgresql"
    _initialize_data_directory, _create_data_directory = (
        BenchmarkHost._initialize_data_directory,
        servers.Postgres._initialize_data_directory,
    )

    def __init__(self, cached_directory: Path | None = None) -> None:
        memory_options = "shared_buffers=2GB", "effective_cache_size=8GB", "work_mem=64MB", "maintenance_work_mem=1GB"
        disk_options = "random_page_cost=1.1", "wal_level=minimal", "max_wal_senders=0"
        statistics_options = "shared_preload_libraries=pg_stat_statements", "pg_stat_statements.track_planning=on"
        super().__init__(*memory_options, *disk_options, *statistics_options)
        self.cached_directory = cached_directory

    def prepare_database(self) -> None:
        self.execute(
            "create extension pg_stat_statements",
            f"create database {DATABASE}",
            *(
                f"create role {user} login password '{PASSWORD}' in role pg_read_all_data"
                for user in (READER_USER, REFERENCE_USER)
            ),
        )

    def finalize_data_directory(self) -> None:
        servers.execute_sql(self.build_url(DATABASE), "vacuum (freeze, analyze)", "checkpoint")
        self.stop()

    def collect_statement_cost(self, user: str) -> StatementCost:
        [(pages, statements, max_statement_ms)] = self.execute(
            "select sum(shared_blks_hit + shared_blks_read + temp_blks_read), sum(calls),"
            f" max(max_plan_time + max_exec_time) from pg_stat_statements where userid = '{user}'::regrole"
        )
        if statements:
            self.execute(f"select pg_stat_statements_reset('{user}'::regrole)")
        return StatementCost(int(pages or 0), int(statements or 0), (max_statement_ms or 0) / 1000)


class BenchmarkMariaDB(servers.MariaDB, BenchmarkHost):
    dialect = "mysql"
    _initialize_data_directory, _create_data_directory = (
        BenchmarkHost._initialize_data_directory,
        servers.MariaDB._initialize_data_directory,
    )

    def __init__(self, cached_directory: Path | None = None) -> None:
        memory_options = "innodb-buffer-pool-size=2G", "innodb-log-file-size=256M", "tmp-table-size=256M"
        # The superuser, who writes the rows, is exempt from `init-connect`: only readers log every statement.
        statistics_options = "slow-query-log=1", "slow-query-log-file=../statements", "log-slow-verbosity=engine"
        super().__init__(
            *memory_options, *statistics_options, "max-heap-table-size=256M", "init-connect=set long_query_time = 0"
        )
        self.cached_directory = cached_directory
        self._log_offsets: dict[str, int] = {}

    def prepare_database(self) -> None:
        accounts = f"{READER_USER}@'{servers.HOST}'", f"{REFERENCE_USER}@'{servers.HOST}'"
        self.execute(
            f"create database {DATABASE}",
            *(f"grant select on {DATABASE}.* to {account} identified by '{PASSWORD}'" for account in accounts),
        )

    def finalize_data_directory(self) -> None:
        tables = self.execute(f"show tables from {DATABASE}")
        self.execute(*(f"analyze table {DATABASE}.{table}" for (table,) in tables))
        self.stop()

    def collect_statement_cost(self, user: str) -> StatementCost:
        self.execute("flush slow logs")
        with (self.directory / "statements").open(errors="replace") as log:
            log.seek(self._log_offsets.get(user, 0))
            entries = "".join(entry for entry in log.read().split("# User@Host: ") if entry.startswith(f"{user}["))
            self._log_offsets[user] = log.tell()
        durations = [float(seconds) for seconds in re.findall(r"# Query_time: (\S+)", entries)]
        return StatementCost(
            sum(map(int, re.findall(r"# Pages_accessed: (\d+)", entries))), len(durations), max(durations, default=0)
        )
