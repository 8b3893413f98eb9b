"""The heartbeat rows of any DolphinScheduler version, during and after outages."""

import json
from collections import Counter
from collections.abc import Sequence

from dev.simulator.dolphinscheduler.definitions import VersionedDefinitionRows
from dev.simulator.faults import OutageFault
from healthmon.demo.dolphinscheduler.definitions import WORKERS, dump_compact_json
from healthmon.demo.dolphinscheduler.heartbeats import (
    build_check_in_rows,
    build_registry_rows,
    compute_thread_count,
    get_heartbeat_time,
)
from healthmon.demo.tables import RowValues, TableWriter

_LEGACY_KEYS = ("startupTime", "reportTime", "processId", "cpuUsage", "memoryUsage")  # 3.1 stores 200 characters


def write_heartbeats(
    tables: TableWriter,
    definitions: VersionedDefinitionRows,
    outages: Sequence[OutageFault],
    running_counts: Counter[str],
    timestamp: int,
) -> None:
    """Replace the check-in and registry rows as of `timestamp`."""
    heartbeat_time = max(
        [get_heartbeat_time(timestamp), *(outage.end for outage in outages if outage.end <= timestamp)]
    )
    down_since = min((outage.start for outage in outages if outage.start <= timestamp < outage.end), default=None)
    tables.replace_rows("qrtz_scheduler_state", build_check_in_rows(down_since or heartbeat_time))
    rows = [
        _add_version_columns(definitions, row)
        for row in build_registry_rows(definitions, running_counts, heartbeat_time)
    ]
    live_rows = [row for row in rows if not down_since or row["client_name"] in WORKERS]
    for table in ("t_ds_mysql_registry_data", "t_ds_jdbc_registry_data", "t_ds_jdbc_registry_client_heartbeat"):
        tables.replace_rows(table, live_rows)


def _add_version_columns(definitions: VersionedDefinitionRows, row: RowValues) -> RowValues:
    """Return the 3.2 registry `row` with the columns of every version."""
    payload, host = json.loads(row["data_value"]), row["data_key"].rpartition("/")[2]
    thread_count = compute_thread_count(definitions)
    legacy_payload = {key: payload[key] for key in _LEGACY_KEYS}
    if host in WORKERS:
        legacy_payload |= {"serverStatus": 0, "workerExecThreadCount": thread_count, "workerWaitingTaskCount": 0}
    if definitions.version.has_new_engine:
        payload["diskUsage"] = 0.38
        if host in WORKERS:
            payload |= {
                "threadPoolUsage": min(1.0, payload["threadPoolUsage"] / thread_count),
                "workerGroup": "default",
            }
        row = row | {"data_value": dump_compact_json(payload), "data_type": "EPHEMERAL"}
    return row | {
        # 3.1
        "key": row["data_key"],
        "data": dump_compact_json(legacy_payload),
        "type": 1,
        # From 3.3
        "client_id": row["id"],
        "client_name": host,
        "last_heartbeat_time": row["last_term"],
        "connection_config": '{"sessionTimeout":60000}',
    }
