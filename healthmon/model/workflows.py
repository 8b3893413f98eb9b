"""Records of workflow definitions, their schedules and their dependency links."""

from enum import StrEnum

from healthmon.model.base import Record

Ref = tuple[str, str]  # a workflow's identity: its source and its key


class Dialect(StrEnum):
    QUARTZ = "quartz"
    CRONTAB = "crontab"  # Debian's cron syntax; one expression per line
    AIRFLOW = "airflow"  # Airflow's cron syntax; one expression per line
    PERIOD = "period"  # a fixed interval from `start`: a count and one of y M w d h m s, as in "90s" or "1M"
    RATE = "rate"  # each fire time is one interval, written as for PERIOD, after the previous run
    EVENTS = "events"  # epoch seconds, separated by spaces
    UNKNOWN = "unknown"  # recurring, but the fire times cannot be computed; `expression` is for display


class Schedule(Record, frozen=True):
    dialect: Dialect
    expression: str
    zone: str = "UTC"  # in the format of `healthmon.utils.timezones.parse_zone`
    start: float | None = None  # both bounds are inclusive, and apply to the fire time
    end: float | None = None


class ScheduleState(StrEnum):
    ON = "on"
    OFF = "off"  # no fire time is expected, but that of an existing scheduled run still counts
    PAUSED = "paused"  # a pause with known dates: a fire time in it does not count, even with a run
    UNVERIFIED = "unverified"  # on now, but the scheduler does not record whether it was off earlier


class SchedulePeriod(Record, frozen=True):
    """A schedule's state from `since` until the next period. Before the first period, the schedule is off."""

    since: float
    state: ScheduleState
    schedule: Schedule | None = None

    @property
    def active_schedule(self) -> Schedule | None:
        return self.schedule if self.state in (ScheduleState.ON, ScheduleState.UNVERIFIED) else None


class LinkKind(StrEnum):
    WAITS_FOR = "waits_for"  # a dependent task or a sensor
    CONTAINS = "contains"  # a sub-workflow
    STARTED_BY = "started_by"  # an asset or a dataset that the linked workflow produces
    STARTS = "starts"  # a trigger or a child job: the only kind whose linked workflow is downstream


class Link(Record, frozen=True):
    kind: LinkKind
    workflow: str  # the other workflow's key, in the same source


class WorkflowState(StrEnum):
    ACTIVE = "active"
    PAUSED = "paused"  # the workflow, or its schedule, is paused or offline
    BROKEN = "broken"  # its definition file fails to import, or its cron wrapper cannot record
    DELETED = "deleted"


class Workflow(Record, frozen=True):
    key: str
    name: str
    project: str = ""
    owner: str = ""
    tags: tuple[str, ...] = ()
    priority: str = ""  # highest, high, medium, low or lowest, where the scheduler has one
    state: WorkflowState = WorkflowState.ACTIVE
    import_error: str = ""  # one-line error message of a BROKEN workflow
    schedule_periods: tuple[SchedulePeriod, ...] = ()  # sorted by `since`; empty without a recurring schedule
    links: tuple[Link, ...] = ()
    url: str = ""
    run_url: str = ""  # `{run}` is the placeholder for a percent-encoded run key

    @property
    def active_schedule(self) -> Schedule | None:
        return self.schedule_periods[-1].active_schedule if self.schedule_periods else None
