"""Records of a scheduler's own health: heartbeats, pools, backlog and database load."""

from healthmon.model.base import Record


class Heartbeat(Record, frozen=True):
    """The state of one scheduler server. A field that the scheduler's database does not record is None."""

    role: str  # master, worker, scheduler, executor, ...
    host: str
    alive: bool
    last_seen_time: float | None = None
    overloaded: bool | None = None
    cpu_ratio: float | None = None
    memory_ratio: float | None = None
    disk_ratio: float | None = None
    threads_ratio: float | None = None
    threads_busy: float | None = None


class Pool(Record, frozen=True):
    """An Airflow pool or a DolphinScheduler task group."""

    name: str
    size: int | None  # None if unlimited
    used: int
    waiting: int | None = None


class DatabaseLoad(Record, frozen=True):
    connections: int | None = None
    max_connections: int | None = None
    read_bytes: int | None = None
    written_bytes: int | None = None


class SchedulerHealth(Record, frozen=True):
    last_seen_time: float | None = None  # last-seen time of the component that starts scheduled runs
    heartbeat_timeout: float = 30.0  # maximum age of `last_seen_time` in a healthy scheduler
    servers: tuple[Heartbeat, ...] = ()
    pools: tuple[Pool, ...] = ()
    backlog: int | None = None  # count of accepted runs that should have started immediately
    backlog_since: float | None = None
    tasks_running: int | None = None
    tasks_queued: int | None = None
    queued_since: float | None = None  # enqueue time of the oldest task that waits for a worker
    database: DatabaseLoad | None = None
