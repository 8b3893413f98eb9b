"""The rows of Quartz's check-ins and of the JDBC registry."""

from collections import Counter

from healthmon.demo.dolphinscheduler.definitions import (
    MASTERS,
    SCHEDULER_NAME,
    WORKERS,
    DefinitionRows,
    dump_compact_json,
)
from healthmon.demo.tables import RowValues

_CHECK_IN_SECONDS = 5


def get_heartbeat_time(timestamp: int) -> int:
    """Return the time of the latest heartbeat at or before `timestamp`."""
    return timestamp - timestamp % _CHECK_IN_SECONDS


def build_check_in_rows(check_in_time: int) -> list[RowValues]:
    check_in = {"sched_name": SCHEDULER_NAME, "last_checkin_time": check_in_time * 1000, "checkin_interval": 5000}
    return [{"instance_name": host, **check_in} for host in MASTERS]


def build_registry_rows(definitions: DefinitionRows, running_counts: Counter[str], timestamp: int) -> list[RowValues]:
    """Return each server's registry row. `running_counts` maps each host to its number of running tasks."""
    return [
        {
            "id": server_id,
            "create_time": definitions.local_times[definitions.online_time],
            "last_update_time": definitions.local_times[timestamp],
            "data_key": f"/nodes/{'worker' if host in WORKERS else 'master'}/{host}",
            "data_value": _format_heartbeat(definitions, server_id, host, running_counts[host], timestamp),
            "data_type": 1,
            "last_term": timestamp * 1000,
        }
        for server_id, host in enumerate(MASTERS + WORKERS, 1)
    ]


def compute_thread_count(definitions: DefinitionRows) -> int:
    return max(100, len(definitions.workflow_ids) // 4)


def _format_heartbeat(
    definitions: DefinitionRows, server_id: int, host: str, running_count: int, timestamp: int
) -> str:
    load = min(1.0, running_count / compute_thread_count(definitions))
    address, port = host.split(":")
    payload = {
        "startupTime": definitions.online_time * 1000,
        "reportTime": timestamp * 1000,
        "processId": 4000 + server_id,
        "cpuUsage": round(0.08 + 0.5 * load, 3),
        "memoryUsage": round(0.35 + 0.3 * load, 3),
        "diskUsage": 0.0,
        "serverStatus": "NORMAL",
        "host": address,
        "port": int(port),
    }
    return dump_compact_json(payload | ({"threadPoolUsage": running_count} if host in WORKERS else {}))
