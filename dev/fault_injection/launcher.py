"""A launcher of `healthmon serve` with an offset clock: `python -m dev.fault_injection.launcher CLOCK_FILE CONFIG`."""

import mmap
import re
import struct
import sys
import time
from collections.abc import Callable
from datetime import datetime, tzinfo
from pathlib import Path
from typing import Self

import pymysql

_CLOCK_FUNCTION = re.compile(r"\b(now|utc_timestamp|current_timestamp)\b|unix_timestamp\(\)", re.IGNORECASE)
_OFFSET_STRUCT = struct.Struct("dd")
_STALL_SECONDS = 5.0  # overrides `MIN_STALL_SECONDS`, which is 120


class SharedClockOffset:
    """The offsets in seconds of the host's and MariaDB's clocks, shared through a memory-mapped file."""

    def __init__(self, path: Path) -> None:
        self.path = path
        if not path.exists():
            path.write_bytes(_OFFSET_STRUCT.pack(0.0, 0.0))
        with path.open("r+b") as file:
            self._shared_memory = memoryview(mmap.mmap(file.fileno(), _OFFSET_STRUCT.size)).cast("d")

    @property
    def offset(self) -> float:
        return self._shared_memory[0]

    @offset.setter
    def offset(self, seconds: float) -> None:
        self._shared_memory[0] = seconds

    @property
    def mariadb_offset(self) -> float:
        return self._shared_memory[1]

    @mariadb_offset.setter
    def mariadb_offset(self, seconds: float) -> None:
        self._shared_memory[1] = seconds


def _shift_mariadb_clock(get_server_time: Callable[[], float]) -> None:
    """Make the driver set the session's time before each statement that reads it. MariaDB has no global offset."""
    send_query = pymysql.Connection.query

    def send_query_at_server_time(connection: pymysql.Connection, sql: str, unbuffered: bool = False) -> int:
        if _CLOCK_FUNCTION.search(sql):
            sql = f"set statement timestamp = {get_server_time():.3f} for {sql}"
        return send_query(connection, sql, unbuffered)

    pymysql.Connection.query = send_query_at_server_time


def main(clock_file: str, config: str) -> None:
    clock, get_system_time = SharedClockOffset(Path(clock_file)), time.time
    time.time = lambda: get_system_time() + clock.offset
    _shift_mariadb_clock(lambda: get_system_time() + clock.mariadb_offset)

    class OffsetDatetime(datetime):
        @classmethod
        def now(cls, tz: tzinfo | None = None) -> Self:
            return cls.fromtimestamp(time.time(), tz)

    from apscheduler.schedulers import base

    from healthmon import cli
    from healthmon.service import replica

    base.datetime = OffsetDatetime
    replica.MIN_STALL_SECONDS = _STALL_SECONDS
    sys.argv[1:] = ["serve", "--config", config]
    cli.main()


if __name__ == "__main__":
    main(*sys.argv[1:])
