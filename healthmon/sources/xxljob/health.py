"""The reader of the heartbeats of admins and executors."""

import sqlalchemy as sa

from healthmon.model.health import Heartbeat, SchedulerHealth
from healthmon.sources.xxljob.tables import XxlJobTables
from healthmon.sources.xxljob.timezones import XxlJobZones

HEARTBEAT_TIMEOUT_SECONDS = 90.0  # XXL-JOB's own timeout: three heartbeat intervals


def read_health(
    connection: sa.Connection,
    tables: XxlJobTables,
    zones: XxlJobZones,
    applications: set[str],
    running_task_count: int,
    now: float,
) -> SchedulerHealth:
    """Read the health of the admin and the executors. Each of `applications` is expected to have an executor."""
    admin_heartbeat_time = zones.parse_timestamp(tables.read_admin_heartbeat(connection), now)
    executors = tables.read_executors(connection)
    heartbeat_times = {address: zones.parse_timestamp(stored_time, now) for _, address, stored_time in executors}
    servers = [
        _build_heartbeat("executor", address, heartbeat_time, now)
        for address, heartbeat_time in sorted(heartbeat_times.items())
    ]
    if tables.registry is not None:
        # An executor's row is deleted soon after its heartbeats stop, so only its application can be reported.
        without_executor = applications - {application for application, _, _ in executors}
        servers += [Heartbeat("executor", application, alive=False) for application in sorted(without_executor)]
    if admin_heartbeat_time is not None:
        servers.append(_build_heartbeat("admin", "admin", admin_heartbeat_time, now))
    return SchedulerHealth(
        last_seen_time=admin_heartbeat_time or _read_stall_time(connection, tables, now),
        heartbeat_timeout=HEARTBEAT_TIMEOUT_SECONDS,
        servers=tuple(servers),
        tasks_running=running_task_count,
    )


def read_active_applications(connection: sa.Connection, tables: XxlJobTables) -> set[str]:
    """Return the applications that use automatic executor registration and have an enabled job."""
    groups, jobs = tables.groups.c, tables.jobs.c
    has_enabled_job = groups.id.in_(sa.select(jobs.job_group).where(jobs.trigger_status == 1))
    return set(connection.scalars(sa.select(groups.app_name).where(groups.address_type == 0, has_enabled_job)))


def _build_heartbeat(role: str, host: str, heartbeat_time: float | None, now: float) -> Heartbeat:
    return Heartbeat(
        role,
        host,
        alive=heartbeat_time is not None and now - heartbeat_time <= HEARTBEAT_TIMEOUT_SECONDS,
        last_seen_time=heartbeat_time,
    )


def _read_stall_time(connection: sa.Connection, tables: XxlJobTables, now: float) -> float | None:
    """Return the first fire time after the last one that any admin processed, if it is overdue.

    This is the fallback for admins that write no heartbeat.
    """
    jobs = tables.jobs.c
    last_fire_time = connection.scalar(sa.select(sa.func.max(jobs.trigger_last_time))) or 0
    next_fire_query = sa.select(sa.func.min(jobs.trigger_next_time)).where(
        jobs.trigger_status == 1, jobs.trigger_next_time > last_fire_time
    )
    next_fire_time: int | None = connection.scalar(next_fire_query)
    return next_fire_time / 1000 if next_fire_time and next_fire_time / 1000 < now else None
