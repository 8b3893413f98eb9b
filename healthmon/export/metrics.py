"""The definition of every metric.

The exposition, the backfill and the reference page are all generated from these tables.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from statistics import fmean
from typing import Any, Generic, NamedTuple, TypeVar

from healthmon.model.health import DatabaseLoad, Heartbeat, Pool, SchedulerHealth
from healthmon.model.incidents import Incident
from healthmon.model.indicators import IndicatorCounts, WorkflowIndicators
from healthmon.model.sources import SourceState
from healthmon.model.status import WorkflowStatus

T = TypeVar("T")
SampleValue = float | None  # None omits the series


class MetricDefinition(NamedTuple, Generic[T]):
    name: str
    help: str
    get_value: Callable[
        [T], SampleValue | Mapping[str, SampleValue]
    ]  # returns a mapping by label value if `label` is set
    label: str = ""

    @property
    def type(self) -> str:
        return "counter" if self.name.endswith("_total") else "gauge"


class MetricGroup(NamedTuple, Generic[T]):
    """Metrics that are read from the same type of object and share its labels."""

    title: str
    prefix: str
    labels: tuple[str, ...]
    metrics: Sequence[MetricDefinition[T]]


class WorkflowMetrics(NamedTuple):
    status: WorkflowStatus
    indicators: WorkflowIndicators


class WorkflowCounts(NamedTuple):
    """Counts and runtime fluctuations of the non-deleted workflows of a project or a source."""

    core_count: int
    non_core_count: int
    unreadable_schedule_count: int
    fluctuations: Sequence[float]


class ServiceMetrics(NamedTuple):
    """The state of the healthmon process. Only the leader has incidents and an outbox."""

    incidents: Iterable[Incident]
    outbox: Mapping[str, tuple[int, float | None]]  # by channel: unsent message count and oldest enqueue time
    is_leader: bool
    is_healthy: bool
    now: float
    is_alerting: bool = False
    undelivered_page_count: int | None = None


_WORKFLOW_LABELS = ("source", "project", "workflow")

WORKFLOW: MetricGroup[WorkflowMetrics] = MetricGroup(
    "Workflows",
    "healthmon_workflow_",
    _WORKFLOW_LABELS,
    [
        MetricDefinition(
            "runs_total",
            "Runs that reached each outcome since history was loaded, once per run and outcome.",
            lambda workflow: {"succeeded": workflow.status.succeeded_total, "failed": workflow.status.failed_total},
            "outcome",
        ),
        MetricDefinition(
            "misfires_total",
            "Late or missed fires since history was loaded.",
            lambda workflow: workflow.status.misfires_total,
        ),
        MetricDefinition(
            "failure_ratio", "Failure rate over the window.", lambda workflow: workflow.indicators.window.failure_rate
        ),
        MetricDefinition(
            "task_failure_ratio",
            "Task failure rate over the window.",
            lambda workflow: workflow.indicators.window.task_failure_rate,
        ),
        MetricDefinition(
            "blocked_ratio",
            "Share of blocked runs over the window.",
            lambda workflow: workflow.indicators.window.blocked_rate,
        ),
        MetricDefinition(
            "misfire_ratio", "Misfire rate over the window.", lambda workflow: workflow.indicators.window.misfire_rate
        ),
        MetricDefinition(
            "runtime_seconds",
            "Runtime of the latest successful whole run.",
            lambda workflow: workflow.indicators.last_runtime,
        ),
        MetricDefinition(
            "runtime_baseline_seconds", "Median runtime of the sample.", lambda workflow: workflow.indicators.baseline
        ),
        MetricDefinition(
            "runtime_fluctuation_ratio",
            "The sample's standard deviation over its mean.",
            lambda workflow: workflow.indicators.fluctuation,
        ),
        MetricDefinition(
            "last_success_timestamp_seconds",
            "When a run last succeeded.",
            lambda workflow: workflow.status.last_success,
        ),
    ],
)

WORKFLOW_INFO: MetricGroup[None] = MetricGroup(
    "Workflow facts",
    "healthmon_workflow_",
    (*_WORKFLOW_LABELS, "core", "team", "state", "url"),
    [MetricDefinition("info", "Always 1. The state is active, paused or broken.", lambda _: 1)],
)

TASK: MetricGroup[WorkflowMetrics] = MetricGroup(
    "Tasks of core workflows",
    "healthmon_task_",
    _WORKFLOW_LABELS,
    [
        MetricDefinition(
            "runtime_seconds",
            "Its time in the latest successful run.",
            lambda workflow: workflow.status.task_durations or {},
            "task",
        ),
        MetricDefinition(
            "failures",
            "Runs in the window in which it failed.",
            lambda workflow: (
                dict.fromkeys(workflow.status.task_durations or (), 0) | (workflow.indicators.task_failures or {})
            ),
            "task",
        ),
    ],
)

WORST_WORKFLOWS: MetricGroup[IndicatorCounts] = MetricGroup(
    "The 20 worst workflows of each source",
    "healthmon_worst_",
    _WORKFLOW_LABELS,
    [
        MetricDefinition(
            "own_failures",
            "Failed and recovered runs in the window, less inherited ones.",
            lambda counts: counts.own_failure_count,
        ),
        MetricDefinition("failure_ratio", "Failure rate over the window.", lambda counts: counts.failure_rate),
        MetricDefinition("blocked_ratio", "Share of blocked runs over the window.", lambda counts: counts.blocked_rate),
        MetricDefinition("misfire_ratio", "Misfire rate over the window.", lambda counts: counts.misfire_rate),
    ],
)

_WINDOW_METRICS: list[MetricDefinition[IndicatorCounts]] = [
    MetricDefinition(
        "runs",
        "Runs by their latest outcome.",
        lambda counts: {
            "succeeded": counts.succeeded,
            "failed": counts.failed,
            "killed": counts.killed,
            "open": counts.open,
        },
        "outcome",
    ),
    MetricDefinition("recovered_runs", "Successful runs that had failed before.", lambda counts: counts.recovered),
    MetricDefinition(
        "failed_upstream_runs", "Failed runs that only inherited a failure.", lambda counts: counts.failed_upstream
    ),
    MetricDefinition("blocked_runs", "Runs that were blocked.", lambda counts: counts.blocked_runs),
    MetricDefinition(
        "tasks",
        "Tasks of finished runs by their last attempt.",
        lambda counts: {
            "succeeded": counts.tasks_succeeded,
            "failed": counts.tasks_failed,
            "blocked": counts.tasks_blocked,
        },
        "outcome",
    ),
    MetricDefinition(
        "fires",
        "Fires by what became of them.",
        lambda counts: {
            "on_time": counts.on_time,
            "late": counts.late,
            "missed": counts.missed,
            "unknown": counts.unknown,
        },
        "verdict",
    ),
    MetricDefinition("failure_ratio", "Failure rate.", lambda counts: counts.failure_rate),
    MetricDefinition("task_failure_ratio", "Task failure rate.", lambda counts: counts.task_failure_rate),
    MetricDefinition("blocked_ratio", "Share of blocked runs.", lambda counts: counts.blocked_rate),
    MetricDefinition("misfire_ratio", "Misfire rate.", lambda counts: counts.misfire_rate),
]
_WORKFLOW_COUNT_METRICS: list[MetricDefinition[WorkflowCounts]] = [
    MetricDefinition(
        "runtime_fluctuation_ratio",
        "Mean runtime fluctuation of its workflows.",
        lambda counts: fmean(counts.fluctuations) if counts.fluctuations else None,
    ),
    MetricDefinition(
        "fluctuation_samples", "Workflows in that mean, by which to weigh it.", lambda counts: len(counts.fluctuations)
    ),
    MetricDefinition(
        "workflows",
        "Workflows that exist.",
        lambda counts: {"true": counts.core_count, "false": counts.non_core_count},
        "core",
    ),
    MetricDefinition(
        "unreadable_schedules", "Schedules that cannot be evaluated.", lambda counts: counts.unreadable_schedule_count
    ),
]
PROJECT_WINDOWS = MetricGroup(
    "Projects, by window", "healthmon_project_", ("source", "project", "window"), _WINDOW_METRICS
)
PROJECT = MetricGroup("Projects", "healthmon_project_", ("source", "project"), _WORKFLOW_COUNT_METRICS)
SOURCE_WINDOWS = MetricGroup("Sources, by window", "healthmon_source_", ("source", "window"), _WINDOW_METRICS)
SOURCE = MetricGroup("Sources", "healthmon_source_", ("source",), _WORKFLOW_COUNT_METRICS)
CONFIGURED_WINDOW: MetricGroup[None] = MetricGroup(
    "The config",
    "healthmon_",
    ("window",),
    [MetricDefinition("window_info", "Always 1. Its label is the configured `window`.", lambda _: 1)],
)

INCIDENT: MetricGroup[Incident] = MetricGroup(
    "Paging incidents, for each team that is told",
    "healthmon_incident_",
    ("incident", "team", "kind", *_WORKFLOW_LABELS),
    [
        MetricDefinition("open", "1 from the page until the recovery.", lambda _: 1),
        MetricDefinition(
            "acknowledged", "1 if somebody has acknowledged it.", lambda incident: incident.acknowledgement is not None
        ),
        MetricDefinition("opened_timestamp_seconds", "When it opened.", lambda incident: incident.opened_at),
    ],
)

SCHEDULER: MetricGroup[SchedulerHealth] = MetricGroup(
    "Schedulers",
    "healthmon_scheduler_",
    ("source",),
    [
        MetricDefinition(
            "heartbeat_timestamp_seconds",
            "The newest sign of life from what fires schedules.",
            lambda health: health.last_seen_time,
        ),
        MetricDefinition("backlog", "Runs that it accepted and has yet to start.", lambda health: health.backlog),
        MetricDefinition(
            "backlog_since_timestamp_seconds",
            "When the oldest of those was accepted.",
            lambda health: health.backlog_since,
        ),
        MetricDefinition(
            "tasks",
            "Tasks that are running, or queued for a worker.",
            lambda health: {"running": health.tasks_running, "queued": health.tasks_queued},
            "state",
        ),
        MetricDefinition(
            "queued_since_timestamp_seconds",
            "When the longest-waiting task was queued.",
            lambda health: health.queued_since,
        ),
    ],
)

SERVER: MetricGroup[Heartbeat] = MetricGroup(
    "Scheduler servers",
    "healthmon_scheduler_server_",
    ("source", "role", "host"),
    [
        MetricDefinition("up", "1 if its heartbeat is fresh.", lambda server: server.alive),
        MetricDefinition("heartbeat_timestamp_seconds", "Its latest heartbeat.", lambda server: server.last_seen_time),
        MetricDefinition(
            "overloaded", "1 if it says that it is too busy to take work.", lambda server: server.overloaded
        ),
        MetricDefinition("cpu_ratio", "Share of CPU in use.", lambda server: server.cpu_ratio),
        MetricDefinition("memory_ratio", "Share of memory in use.", lambda server: server.memory_ratio),
        MetricDefinition("disk_ratio", "Share of disk in use.", lambda server: server.disk_ratio),
        MetricDefinition("threads_ratio", "Share of its thread pool in use.", lambda server: server.threads_ratio),
        MetricDefinition(
            "threads_busy", "Tasks that hold or await one of its threads.", lambda server: server.threads_busy
        ),
    ],
)

POOL: MetricGroup[Pool] = MetricGroup(
    "Airflow pools and DolphinScheduler task groups",
    "healthmon_scheduler_pool_",
    ("source", "pool"),
    [
        MetricDefinition("slots", "Its size; absent if unlimited.", lambda pool: pool.size),
        MetricDefinition("used_slots", "Slots in use.", lambda pool: pool.used),
        MetricDefinition("waiting_tasks", "Tasks that wait for a slot.", lambda pool: pool.waiting),
    ],
)

DATABASE: MetricGroup[DatabaseLoad] = MetricGroup(
    "Schedulers' database servers",
    "healthmon_scheduler_database_",
    ("source",),
    [
        MetricDefinition("connections", "Open connections.", lambda database: database.connections),
        MetricDefinition("max_connections", "The most that it allows.", lambda database: database.max_connections),
        MetricDefinition(
            "read_bytes_total", "Bytes read from outside its cache.", lambda database: database.read_bytes
        ),
        MetricDefinition("written_bytes_total", "Bytes written.", lambda database: database.written_bytes),
    ],
)

POLLS: MetricGroup[SourceState] = MetricGroup(
    "Reading each source",
    "healthmon_",
    ("source",),
    [
        MetricDefinition(
            "source_up",
            "1 if the latest poll succeeded.",
            lambda source: not source.error if source.polled_at else None,
        ),
        MetricDefinition("source_loaded", "1 once its history is loaded.", lambda source: source.loaded),
        MetricDefinition(
            "source_last_poll_timestamp_seconds", "When a poll last succeeded.", lambda source: source.succeeded_at
        ),
        MetricDefinition(
            "source_read_until_timestamp_seconds", "How far it has been read.", lambda source: source.read_until or None
        ),
        MetricDefinition(
            "source_poll_duration_seconds", "How long the latest poll took.", lambda source: source.poll_seconds
        ),
        MetricDefinition(
            "source_warnings", "Rows or tables that could not be understood.", lambda source: len(source.warnings)
        ),
        MetricDefinition("polls_total", "Polls, whether or not they succeeded.", lambda source: source.polls_total),
        MetricDefinition("poll_errors_total", "Polls that failed.", lambda source: source.errors_total),
    ],
)

SERVICE: MetricGroup[ServiceMetrics] = MetricGroup(
    "healthmon itself",
    "healthmon_",
    (),
    [
        MetricDefinition(
            "healthy", "1 unless a job has stalled or the store cannot be used.", lambda service: service.is_healthy
        ),
        MetricDefinition(
            "on_duty", "1 on the replica that decides and sends messages.", lambda service: service.is_leader
        ),
        MetricDefinition(
            "alerting",
            "1 on the replica on duty if it can use the store and has every replica's sources.",
            lambda service: service.is_alerting,
        ),
        MetricDefinition(
            "last_update_timestamp_seconds", "When these metrics were last updated.", lambda service: round(service.now)
        ),
        MetricDefinition(
            "undelivered_pages",
            "Pages of open incidents that every channel has failed to deliver.",
            lambda service: service.undelivered_page_count,
        ),
        MetricDefinition(
            "outbox_depth",
            "Messages not yet taken.",
            lambda service: {name: backlog[0] for name, backlog in service.outbox.items()},
            "channel",
        ),
        MetricDefinition(
            "outbox_age_seconds",
            "How long the oldest of them has waited.",
            lambda service: {
                name: round(service.now - (backlog[1] or service.now)) for name, backlog in service.outbox.items()
            },
            "channel",
        ),
    ],
)

METRIC_GROUPS: tuple[MetricGroup[Any], ...] = (
    *(WORKFLOW, WORKFLOW_INFO, TASK, WORST_WORKFLOWS, PROJECT_WINDOWS, PROJECT, SOURCE_WINDOWS, SOURCE),
    *(CONFIGURED_WINDOW, INCIDENT, SCHEDULER, SERVER, POOL, DATABASE, POLLS, SERVICE),
)
