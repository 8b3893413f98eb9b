"""The reader of DolphinScheduler's own health: its servers, backlog and task groups."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import msgspec
import sqlalchemy as sa
from msgspec.structs import replace

from healthmon.model.health import Heartbeat, Pool, SchedulerHealth
from healthmon.sources.dolphinscheduler import rows as db
from healthmon.sources.dolphinscheduler.rows import ROLES_BY_TASK_TYPE, WorkflowInstance
from healthmon.sources.dolphinscheduler.run_reader import DolphinSchedulerRunReader
from healthmon.sources.id_queries import read_max_id
from healthmon.sources.naive_times import StoredTimestamp
from healthmon.sources.polling import Poll
from healthmon.utils.units import HOUR

_CHECK_IN_TIMEOUT = 30.0
_REGISTRY_TIMEOUT = 60.0
DEAD_SERVER_TTL_SECONDS = HOUR  # how long a server removed from the registry is reported as dead
_NODE_KEY_PATTERN = re.compile(r"/nodes/(master|worker)/(?:.+/)?([^/]+:\d+)")
_START_TIMESTAMP_SUFFIX = re.compile(r"\d{13}$")  # Quartz appends it to the host name
_WAITING_FOR_SLOT = -1
_RECENT_QUEUE_ROW_COUNT = 20_000


class _RegistryHeartbeatPayload(msgspec.Struct, rename="camel"):
    report_time: float | None = None
    server_status: str | int | None = None
    cpu_usage: float | None = None
    memory_usage: float | None = None
    disk_usage: float | None = None
    thread_pool_usage: float | None = None
    worker_waiting_task_count: int | None = None


class DolphinSchedulerHealthReader:
    def __init__(self, reader: DolphinSchedulerRunReader) -> None:
        self._reader, self._schema = reader, reader.schema
        self._known_servers: dict[tuple[str, str], Heartbeat] = {}

    def read_health(self, poll: Poll[Any], instances: Sequence[WorkflowInstance] | None) -> SchedulerHealth:
        """Return the scheduler's health. `instances` are the tracked runs, or None until all open runs are loaded."""
        connection, timestamp = poll.connection, poll.visible_until
        masters, timeout = self._read_check_ins(connection, timestamp)
        servers = self._read_registered_servers(connection, timestamp, poll.row_warnings)
        if not any(server.role == "master" for server in servers):
            servers = masters + servers
        backlog, backlog_since = self._read_backlog(connection, instances or ())
        pools, waiting_tasks = self._read_task_groups(connection)
        health = SchedulerHealth(
            last_seen_time=max((master.last_seen_time for master in masters if master.last_seen_time), default=None),
            heartbeat_timeout=timeout,
            servers=tuple(servers),
            pools=pools,
            backlog=backlog,
            backlog_since=backlog_since,
        )
        if instances is None:
            return health
        tasks = [
            task
            for instance in instances
            if instance.row.state not in db.FINISHED_RUN_STATES
            for task in instance.unfinished_tasks
            if task.type not in ROLES_BY_TASK_TYPE
        ]
        queued = [task for task in tasks if task.state in (db.SUBMITTED, db.DISPATCHED)]
        return replace(
            health,
            tasks_running=sum(task.state == db.RUNNING for task in tasks),
            tasks_queued=len(queued),
            queued_since=self._find_earliest_time(
                [task.submit_time for task in queued if task.id not in waiting_tasks]
            ),
        )

    def _read_check_ins(self, connection: sa.Connection, timestamp: float) -> tuple[list[Heartbeat], float]:
        """Return the masters' Quartz check-ins and their timeout. They exist with every registry type."""
        if not (table := self._schema.check_ins):
            return [], _CHECK_IN_TIMEOUT
        query = sa.select(table["instance_name"], table["last_checkin_time"], table["checkin_interval"])
        rows = connection.execute(query.order_by(table["last_checkin_time"])).all()
        timeout = max([_CHECK_IN_TIMEOUT, *(3 * interval / 1000 for _, _, interval in rows)])
        last_seen_by_host = {
            _START_TIMESTAMP_SUFFIX.sub("", name) or name: last_seen_time / 1000 for name, last_seen_time, _ in rows
        }
        return [
            Heartbeat("master", host, timestamp - last_seen_time <= timeout, last_seen_time)
            for host, last_seen_time in sorted(last_seen_by_host.items())
        ], timeout

    def _read_registered_servers(
        self, connection: sa.Connection, timestamp: float, warnings: list[str]
    ) -> list[Heartbeat]:
        """Return the registered servers. A dead server's row is deleted, so servers from earlier reads are cached."""
        servers = {
            key: Heartbeat(*key, alive=False, last_seen_time=server.last_seen_time)
            for key, server in self._known_servers.items()
            if timestamp - (server.last_seen_time or 0) < DEAD_SERVER_TTL_SECONDS
        }
        for key, value, renewal_time in self._read_registry_rows(connection):
            if node := _NODE_KEY_PATTERN.fullmatch(key):
                try:
                    payload = msgspec.json.decode(value, type=_RegistryHeartbeatPayload)
                except msgspec.DecodeError:
                    warnings.append(f"{node[1]} {node[2]}: cannot parse its registry heartbeat; expected a JSON object")
                    payload = _RegistryHeartbeatPayload()
                servers[node[1], node[2]] = self._build_heartbeat(node[1], node[2], payload, renewal_time, timestamp)
        self._known_servers = servers
        return [servers[key] for key in sorted(servers)]

    def _read_registry_rows(self, connection: sa.Connection) -> Iterator[Sequence[Any]]:
        if not (table := self._schema.registry):
            return
        key, value = (
            (table["data_key"], table["data_value"]) if table.has_column("data_key") else (table["key"], table["data"])
        )
        query = sa.select(key, value, table.get_optional_column("last_term"))
        if (clients := self._schema.registry_clients) and table.has_column("client_id"):
            query = sa.select(key, value, clients["last_heartbeat_time"])
            query = query.select_from(
                table.table_clause.outerjoin(clients.table_clause, clients["id"] == table["client_id"])
            )
        yield from connection.execute(query.where(key.like("/nodes/%"))).all()

    def _build_heartbeat(
        self, role: str, host: str, payload: _RegistryHeartbeatPayload, renewal_time: float | None, timestamp: float
    ) -> Heartbeat:
        last_seen_time = max(payload.report_time or 0, renewal_time or 0) / 1000 or None
        if last_seen_time is None or timestamp - last_seen_time > _REGISTRY_TIMEOUT:
            return Heartbeat(role, host, alive=False, last_seen_time=last_seen_time)
        has_new_engine, usage = self._schema.has_new_engine, payload.thread_pool_usage
        return Heartbeat(
            role,
            host,
            alive=True,
            last_seen_time=last_seen_time,
            overloaded=None if payload.server_status is None else payload.server_status not in (0, "NORMAL"),
            cpu_ratio=payload.cpu_usage,
            memory_ratio=payload.memory_usage,
            disk_ratio=payload.disk_usage or None,  # 3.2.2 always writes 0
            # Up to 3.2.0 a worker reports only its waiting task count, which is nonzero only if its pool is full.
            threads_ratio=usage if has_new_engine else 1.0 if payload.worker_waiting_task_count else None,
            threads_busy=None if has_new_engine else usage,
        )

    def _read_backlog(
        self, connection: sa.Connection, instances: Sequence[WorkflowInstance]
    ) -> tuple[int, float | None]:
        commands, runs = self._schema.commands, self._schema.runs
        issue_time = sa.func.coalesce(commands["start_time"], commands["update_time"])
        count, oldest_time = connection.execute(sa.select(sa.func.count(), sa.func.min(issue_time))).one()
        submitted_rows = [instance.row for instance in instances if instance.row.state == db.SUBMITTED]
        if not self._schema.has_new_engine or not submitted_rows:
            return count, self._find_earliest_time([oldest_time])
        # From 3.3 a run exists before its command is consumed. If a later run has started, the command was lost.
        started_query = sa.select(runs["id"]).where(
            runs["id"] > min(row.id for row in submitted_rows), runs["state"].not_in((db.SUBMITTED, db.SERIAL_WAIT))
        )
        newest_started_id = connection.scalar(started_query.order_by(runs["id"].desc()).limit(1)) or 0
        times = [row.restart_time or row.start_time for row in submitted_rows if row.id > newest_started_id]
        return max(count, len(times)), self._find_earliest_time([oldest_time, *times])

    def _read_task_groups(self, connection: sa.Connection) -> tuple[tuple[Pool, ...], set[int]]:
        """Return the task groups, and the ids of the tasks that wait for a slot in one."""
        groups, queue = self._schema.task_groups, self._schema.task_group_queue
        if not groups:
            return (), set()
        columns = (groups["id"], groups["name"], groups["group_size"], sa.func.coalesce(groups["use_size"], 0))
        rows = connection.execute(sa.select(*columns).order_by(groups["id"])).all()
        waiting_tasks: dict[int, int] = {}
        if queue and any(used >= size for _, _, size, used in rows):
            # Before 3.3 rows of released slots are never deleted, and `status` has no index.
            max_id = read_max_id(connection, queue["id"])
            is_recent = queue["id"].between(max_id - _RECENT_QUEUE_ROW_COUNT, max_id)
            query = sa.select(queue["task_id"], queue["group_id"]).where(
                is_recent, queue["status"] == _WAITING_FOR_SLOT
            )
            waiting_tasks.update(connection.execute(query).all())
        waiting_counts, name_counts = Counter(waiting_tasks.values()), Counter(row[1] for row in rows)
        pools = (
            Pool(
                name if name and name_counts[name] == 1 else f"{name} ({key})",
                size,
                used,
                waiting_counts[key] if queue else None,
            )
            for key, name, size, used in rows
        )
        return tuple(pools), set(waiting_tasks)

    def _find_earliest_time(self, times: Sequence[StoredTimestamp | None]) -> float | None:
        return min(filter(None, map(self._reader.clock.try_parse_timestamp, times)), default=None)
