"""Records of one read of a source, and of the source's state between reads."""

from healthmon.model.base import Record
from healthmon.model.evaluation_settings import EvaluationSettings
from healthmon.model.health import SchedulerHealth
from healthmon.model.runs import Run
from healthmon.model.workflows import Workflow


class Batch(Record, frozen=True):
    """The result of one read of a source."""

    read_until: float  # all earlier events have been reported, except history that is still loading
    catalog: tuple[Workflow, ...] | None = None  # every workflow, as of `read_until`; None if not read this time
    runs: tuple[Run, ...] = ()  # new or changed runs; reporting a run again is idempotent
    vanished: tuple[tuple[str, str], ...] = ()  # workflow and key of open runs whose rows were deleted
    health: SchedulerHealth | None = None
    loaded_since: float | None = None  # if the batch extends the history: the time since which it is complete
    is_loading: bool = False  # older history remains to be read
    is_behind: bool = False  # changes after `read_until` remain to be read
    warnings: tuple[str, ...] = ()  # rows or tables that could not be read or parsed, one line each

    @property
    def has_more(self) -> bool:
        """Whether the source must be read again immediately."""
        return self.is_loading or self.is_behind


class TrackerState(Record, frozen=True):
    """What a source tracker has derived from the batches of one source."""

    name: str
    settings: EvaluationSettings | None = None  # the settings of the stored statuses and indicators
    first_poll_time: float | None = None
    read_until: float = 0.0
    catalog_at: float = 0.0
    loaded: bool = False
    loaded_since: float | None = None
    catching_up: bool = False
    workflows: int = 0
    last_start: float = 0.0  # latest start time of any scheduled run
    has_start_stall: bool = False  # several workflows have had a fire time since `last_start`, and none started
    backlog_stall_time: float | None = None  # the time since which a backlog of accepted runs has not started
    health: SchedulerHealth | None = None
    warnings: tuple[str, ...] = ()


class SourceState(TrackerState, frozen=True):
    """A tracker's state, with the fields that only the caller that reads the source knows."""

    kind: str = ""
    description: str = ""
    error: str = ""
    failed_polls: int = 0  # consecutive
    failing_since: float | None = None
    polled_at: float | None = None
    succeeded_at: float | None = None
    poll_seconds: float = 0.0
    polls_total: int = 0
    errors_total: int = 0
    revision: int = 0

    def extract_tracker_state(self) -> TrackerState:
        return TrackerState(*(getattr(self, name) for name in TrackerState.__struct_fields__))
