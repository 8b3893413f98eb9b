"""The query helper that reads a database server's time and passes it to a callback."""

import time
from collections.abc import Callable

import sqlalchemy as sa

ServerTimeCallback = Callable[[float], None]  # receives the server time in epoch seconds


def query_server_time(connection: sa.Connection, query: str, on_server_time: ServerTimeCallback | None) -> None:
    """Execute `query`, whose first column is the server time, and pass that value to `on_server_time`."""
    start_time = time.monotonic()
    server_time = float(connection.exec_driver_sql(query).scalar_one())
    if on_server_time and time.monotonic() - start_time < 1:  # the value in a slow response is stale
        on_server_time(server_time)
