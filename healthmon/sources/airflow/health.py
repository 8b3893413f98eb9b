"""The reader of Airflow's heartbeats, pools and queues."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import sqlalchemy as sa

from healthmon.model.health import Heartbeat, Pool, SchedulerHealth
from healthmon.sources.airflow.catalog import DagRow
from healthmon.sources.airflow.rows import DagRunRow
from healthmon.sources.airflow.schema import AirflowSchema, build_timestamp_literal, get_optional_column
from healthmon.utils.units import HOUR

HEARTBEAT_TIMEOUT_SECONDS = 30.0  # Airflow's own default threshold
_ROLE_BY_JOB_TYPE = {"SchedulerJob": "scheduler", "TriggererJob": "triggerer", "DagProcessorJob": "dag_processor"}
_ACTIVE_TASK_STATES = ("scheduled", "queued", "running", "deferred", "up_for_retry", "up_for_reschedule")


class ActiveTask(NamedTuple):
    dag_id: str
    run_id: str
    task_id: str
    state: str
    try_number: int
    pool: str
    slots: int
    queued_at: float | None


class AirflowHealthReader:
    def __init__(self, schema: AirflowSchema) -> None:
        self._schema = schema
        self._ready_times: dict[int, float] = {}

    def read_active_tasks(self, connection: sa.Connection) -> list[ActiveTask]:
        schema, task = self._schema, self._schema.task_table
        columns = (
            task.c[name] for name in ("dag_id", "run_id", "task_id", "state", "try_number", "pool", "pool_slots")
        )
        query = sa.select(*columns, schema.build_epoch_expression(task.c.queued_dttm))
        rows = connection.execute(
            query.where(task.c.state.in_(_ACTIVE_TASK_STATES), schema.current_task_condition)
        ).all()
        return list(map(ActiveTask._make, rows))

    def read_health(
        self,
        connection: sa.Connection,
        now: float,
        dags: Mapping[str, DagRow],
        open_runs: Sequence[DagRunRow],
        tasks: Sequence[ActiveTask],
    ) -> SchedulerHealth:
        servers = tuple(self._read_heartbeats(connection, now))
        backlog = self._compute_backlog(now, dags, open_runs)
        queued_tasks = [task for task in tasks if task.state == "queued"]
        return SchedulerHealth(
            last_seen_time=max(
                (server.last_seen_time for server in servers if server.role == "scheduler" and server.last_seen_time),
                default=None,
            ),
            heartbeat_timeout=HEARTBEAT_TIMEOUT_SECONDS,
            servers=servers,
            pools=tuple(self._read_pools(connection, tasks)),
            backlog=len(backlog),
            backlog_since=min(backlog, default=None),
            tasks_running=sum(task.state == "running" for task in tasks),
            tasks_queued=len(queued_tasks),
            queued_since=min((task.queued_at for task in queued_tasks if task.queued_at), default=None),
        )

    def _read_heartbeats(self, connection: sa.Connection, now: float) -> Iterator[Heartbeat]:
        """Yield the newest heartbeat of each role and host.

        A job that is no longer running is omitted unless it has the newest heartbeat of its role.
        """
        if (job := self._schema.job_table) is None:
            return
        query = sa.select(job.c.hostname, job.c.state, self._schema.build_epoch_expression(job.c.latest_heartbeat))
        for job_type, role in _ROLE_BY_JOB_TYPE.items():
            newest_first = query.where(job.c.job_type == job_type).order_by(job.c.latest_heartbeat.desc())
            rows = connection.execute(
                newest_first.where(job.c.latest_heartbeat > build_timestamp_literal(now - HOUR))
            ).all()
            rows = rows or connection.execute(newest_first.where(job.c.latest_heartbeat.is_not(None)).limit(1)).all()
            hosts: dict[str, Heartbeat] = {}
            for host, state, heartbeat_time in rows:
                if state == "running" or not hosts:
                    is_alive = state == "running" and now - heartbeat_time < HEARTBEAT_TIMEOUT_SECONDS
                    hosts.setdefault(host, Heartbeat(role, host or "", is_alive, heartbeat_time))
            yield from hosts.values()

    def _read_pools(self, connection: sa.Connection, tasks: Sequence[ActiveTask]) -> Iterator[Pool]:
        if (pool := self._schema.pool_table) is None:
            return
        slots: Counter[tuple[str, str]] = Counter()
        for task in tasks:
            slots[task.pool, task.state] += task.slots
        waiting_counts = Counter(task.pool for task in tasks if task.state == "scheduled")
        query = sa.select(pool.c.pool, pool.c.slots, get_optional_column(pool, "include_deferred")).order_by(
            pool.c.pool
        )
        for name, size, include_deferred in connection.execute(query):
            used_slots = (
                slots[name, "queued"] + slots[name, "running"] + (slots[name, "deferred"] if include_deferred else 0)
            )
            yield Pool(name, None if size is None or size < 0 else size, used_slots, waiting_counts[name])

    def _compute_backlog(self, now: float, dags: Mapping[str, DagRow], open_runs: Sequence[DagRunRow]) -> list[float]:
        """Return, for each queued run that waits only for the scheduler, the time at which it became ready."""
        running_counts = Counter(row.dag_id for row in open_runs if row.state == "running")
        queues = defaultdict(list)
        for row in open_runs:
            if row.state == "queued" and row.run_type != "backfill":  # a backfill has its own concurrency limit
                ready_at = row.fire_time if self._schema.major_version == 3 else row.logical_date
                queues[row.dag_id].append(
                    (max(ready_at or 0.0, row.queued_at or 0.0, self._ready_times.get(row.id, 0.0)), row.id)
                )
        backlog: list[float] = []
        ready_times = {}
        for dag_id, queue in queues.items():
            dag = dags.get(dag_id)
            free_slots = 0
            if dag and dag.is_present and not dag.is_paused:
                free_slots = len(queue) if dag.max_active_runs is None else dag.max_active_runs - running_counts[dag_id]
            for index, (ready_at, row_id) in enumerate(sorted(queue)):
                ready_times[row_id] = ready_at if index < free_slots else max(ready_at, now)
                if index < free_slots and ready_at <= now:
                    backlog.append(ready_at)
        self._ready_times = ready_times
        return backlog
