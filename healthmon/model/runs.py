"""Records of runs and their tasks."""

from enum import StrEnum

from healthmon.model.base import Record


class TaskState(StrEnum):
    PENDING = "pending"
    RUNNING = "running"  # also between two automatic attempts, or two pokes of a sensor
    SUCCEEDED = "succeeded"
    FAILED = "failed"  # final: no automatic attempt remains
    BLOCKED = "blocked"  # an upstream task failed; for a WAIT task, the awaited workflow failed
    SKIPPED = "skipped"
    KILLED = "killed"


class Role(StrEnum):
    WORK = "work"
    WAIT = "wait"  # only waits for other workflows
    CHILD = "child"  # runs a sub-workflow and inherits its outcome


class Task(Record, frozen=True):
    """One task of one run, in the state of its last attempt."""

    name: str
    state: TaskState
    started: float | None = None  # start of its first attempt or poke since the run last started
    ended: float | None = None
    attempts: int = 1
    role: Role = Role.WORK
    upstreams: tuple[str, ...] = ()  # keys of the workflows that it waits for or runs
    handled: bool = False  # a branch or trigger rule may let the run succeed although this task failed


class RunState(StrEnum):
    QUEUED = "queued"
    RUNNING = "running"
    PAUSED = "paused"
    SUCCEEDED = "succeeded"
    FAILED = "failed"
    KILLED = "killed"  # stopped manually
    DISCARDED = "discarded"  # dropped by the scheduler before it started: its fire time is missed


OPEN_STATES = frozenset({RunState.QUEUED, RunState.RUNNING, RunState.PAUSED})


class Origin(StrEnum):
    SCHEDULED = "scheduled"
    CATCH_UP = "catch_up"  # scheduled, for a time before the workflow existed
    TRIGGERED = "triggered"  # by another workflow or an event
    MANUAL = "manual"
    BACKFILL = "backfill"


class Failure(Record, frozen=True):
    """An unsuccessful outcome that a rerun or a manual state change has since replaced."""

    ended: float
    replaced: float
    task: Task | None = None  # the root-cause task


class Run(Record, frozen=True):
    """One execution, with all its retries, shards and reruns. `sources.run_summary` sets the last six fields."""

    key: str  # unique within its workflow
    workflow: str
    state: RunState
    submitted: float  # when the scheduler first accepted it
    started: float | None = None  # its first start; None if it never left the queue
    ended: float | None = None  # its latest end; None while it is open
    fire_time: float | None = None  # its fire time, if the scheduler stores one; also set on backfills
    origin: Origin = Origin.SCHEDULED  # a sub-workflow's run has the origin of its outermost parent
    parent: str | None = None  # for a sub-workflow's run, the key of that outermost workflow
    logical_date: float | None = None  # the logical date, if it differs from `fire_time`
    restarted: float | None = None  # when the latest rerun or recovery began
    failures: tuple[Failure, ...] = ()
    manual_stops: tuple[Failure, ...] = ()  # manually stopped attempts, each with the task that was running
    partial: bool = False  # it ran part of the graph or was marked manually: its runtime is not sampled
    is_dry_run: bool = False  # a dry or test run
    has_future_times: bool = False  # the scheduler's row has times in the future, which have been replaced
    succeeded_before: bool = False  # it was observed to succeed before a rerun; sources never set this
    tasks_succeeded: int = 0
    tasks_failed: int = 0
    tasks_retried: int = 0
    tasks_blocked: int = 0
    tasks: tuple[Task, ...] = ()
    wait_intervals: tuple[tuple[float, float | None], ...] = ()  # when it only waited for upstream workflows

    @property
    def is_open(self) -> bool:
        return self.state in OPEN_STATES

    @property
    def effective_end_time(self) -> float:
        """The timestamp that assigns a finished run to a window: `ended`, or else its latest known start time."""
        return self.ended or self.restarted or self.started or self.submitted

    @property
    def sequence_time(self) -> float:
        """The sort key of runs. A success resolves the findings of runs with the same or an earlier sequence time."""
        return self.fire_time or self.submitted
