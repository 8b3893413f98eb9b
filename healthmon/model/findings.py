"""The finding records: one class for each condition that healthmon detects.

A workflow or source has at most one open finding of each class. A class's tag identifies it in the store, and is part
of the incident ids that channels use to resolve alerts, so it must not change.
"""

from enum import StrEnum
from typing import ClassVar, TypeVar

from healthmon.model.base import Record
from healthmon.model.workflows import Ref


class FindingKind(StrEnum):
    """The categories that users see, in priority order: an incident is named after its first kind in this list."""

    SOURCE_DOWN = "source_down"
    SCHEDULER_DOWN = "scheduler_down"
    FAILED = "failed"
    DISABLED = "disabled"
    SLOW = "slow"
    MISSED = "missed"
    BLOCKED = "blocked"
    DEADLINE = "deadline"


class BaseFinding(Record, frozen=True, tag_field="type"):
    """One active condition on a workflow or source. Further occurrences extend it until it is resolved."""

    kind: ClassVar[FindingKind]

    source: str
    workflow: str  # empty for a whole source
    started_at: float
    occurred_at: float  # time of the latest occurrence, which the fields of the subclasses describe
    count: int = 1  # of occurrences
    resolved_at: float | None = None
    is_abandoned: bool = False  # resolved without a successful run, because none is expected any more

    @property
    def ref(self) -> Ref:
        return self.source, self.workflow

    @property
    def key(self) -> "FindingKey":
        return self.ref, type(self)

    @property
    def id(self) -> "FindingId":
        return self.key, self.started_at


FindingKey = tuple[Ref, type[BaseFinding]]
FindingId = tuple[FindingKey, float]  # the key and `started_at`


class RunFinding(BaseFinding, frozen=True, kw_only=True):
    """The base of the findings about one run or fire time."""

    sequence_time: float  # see Run.sequence_time
    logical_date: float | None = None  # see Run.logical_date
    run: str = ""  # key of the run that causes the finding
    task: str = ""  # that run's root-cause task or current task
    upstreams: tuple[str, ...] = ()  # keys of the workflows from which the finding is inherited


class FailedFinding(RunFinding, frozen=True, kw_only=True, tag="failed"):
    """A run failed. The subclasses are separate findings, for failures that are grouped or notified differently."""

    kind = FindingKind.FAILED
    is_flapping: bool = False  # the workflow failed twice within an hour


class InheritedFailureFinding(FailedFinding, frozen=True, tag="failed.inherited"):
    """A run failed because an upstream or a sub-workflow did not succeed."""


class BackfillFailureFinding(FailedFinding, frozen=True, tag="failed.backfill"):
    """A backfill failed."""


class ManualFailureFinding(FailedFinding, frozen=True, tag="failed.manual"):
    """A manual run of a workflow that has an active schedule failed."""


class MissedFinding(RunFinding, frozen=True, tag="missed"):
    """No run started for the fire time `sequence_time`. `run` is an earlier run that is still open, if there is one."""

    kind = FindingKind.MISSED


class SlowFinding(RunFinding, frozen=True, kw_only=True, tag="slow"):
    kind = FindingKind.SLOW
    effective_start_time: float  # `occurred_at` minus the runtime until then, which excludes waits and pauses
    expected_runtime: float | None = None  # None without a baseline
    is_stuck: bool = False


class BlockedFinding(RunFinding, frozen=True, kw_only=True, tag="blocked"):
    """A run waits for `upstreams` that cannot complete, or for upstreams that are all complete or inactive."""

    kind = FindingKind.BLOCKED
    upstreams_inactive_since: float | None = None  # set in the second case


class DisabledFinding(BaseFinding, frozen=True, kw_only=True, tag="disabled"):
    """A workflow is paused or deleted, or fails to import."""

    kind = FindingKind.DISABLED
    import_error: str = ""


class DemotedFinding(BaseFinding, frozen=True, tag="disabled.demoted"):
    """A workflow no longer matches any core rule, although the rules are unchanged."""

    kind = FindingKind.DISABLED


class DeadlineFinding(BaseFinding, frozen=True, kw_only=True, tag="deadline"):
    """A `done_by` deadline is at risk or breached."""

    kind = FindingKind.DEADLINE
    sequence_time: float  # fire time of the required run
    deadline: float
    predicted_finish_time: float
    blocking_workflow: Ref  # the first workflow on the critical path, which may be this one or in another source
    is_breached: bool = False


class StaleFinding(BaseFinding, frozen=True, kw_only=True, tag="deadline.stale"):
    """A workflow has not succeeded within its `max_age`."""

    kind = FindingKind.DEADLINE
    max_age: float
    deadline: float  # the last success plus `max_age`
    upstreams: tuple[str, ...] = ()  # keys of its direct upstreams in the same source


class SourceSymptom(StrEnum):
    POLL_ERROR = "poll_error"
    POLL_STALL = "poll_stall"
    REPLICA_LAG = "replica_lag"


class SourceDownFinding(BaseFinding, frozen=True, kw_only=True, tag="source_down"):
    kind = FindingKind.SOURCE_DOWN
    symptom: SourceSymptom
    error: str = ""  # that of the latest poll, if it failed


class SchedulerSymptom(StrEnum):
    HEARTBEAT_TIMEOUT = "heartbeat_timeout"
    BACKLOG_STALL = "backlog_stall"
    START_STALL = "start_stall"


class SchedulerDownFinding(BaseFinding, frozen=True, kw_only=True, tag="scheduler_down"):
    kind = FindingKind.SCHEDULER_DOWN
    symptom: SchedulerSymptom
    ended_at: float | None = None  # when the symptom ended; the finding resolves once the last misses are detected


NonPagingFinding = BackfillFailureFinding | ManualFailureFinding
Finding = (
    FailedFinding
    | InheritedFailureFinding
    | NonPagingFinding
    | MissedFinding
    | SlowFinding
    | BlockedFinding
    | DisabledFinding
    | DemotedFinding
    | DeadlineFinding
    | StaleFinding
    | SourceDownFinding
    | SchedulerDownFinding
)
FindingT = TypeVar("FindingT", bound=Finding)


def has_import_error(finding: Finding) -> bool:
    return isinstance(finding, DisabledFinding) and bool(finding.import_error)


def get_logical_date(finding: Finding) -> float | None:
    """Return the logical date of the run that `finding` concerns, or None if it concerns no particular run."""
    if isinstance(finding, RunFinding):
        return finding.logical_date or finding.sequence_time
    return finding.sequence_time if isinstance(finding, DeadlineFinding) else None
