"""The fault types that a scenario can inject, and the scenario record.

Timestamps are whole seconds since the epoch, and durations are seconds.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum

from healthmon.demo.fleet import SimulatedFleet


class StartMode(StrEnum):
    FIRST = "first"
    RERUN = "rerun"  # every task again
    RECOVER = "recover"  # only the tasks that have not succeeded


@dataclass(frozen=True)
class Remediation:
    """An operator's response to a fault: a restart after `delay_seconds`."""

    delay_seconds: int = 1800
    start_mode: StartMode = StartMode.RERUN
    includes_downstream: bool = True  # also recover the downstream runs that failed because of the fault


class Fault:
    """An event that a scenario injects."""


@dataclass(frozen=True)
class RunFault(Fault):
    """A fault that affects one scheduled run. A sub-workflow's run has the fire time of its parent."""

    workflow: str
    fire_time: int


@dataclass(frozen=True)
class TaskFault(RunFault):
    task: str | None = None  # default: the first of the workflow's `worker_tasks`


@dataclass(frozen=True)
class FailureFault(TaskFault):
    """A fault in which every automatic attempt of the task fails."""

    remediation: Remediation | None = None
    failure_time: int | None = None  # when the first attempt fails; default: after half of its duration
    group: str | None = None  # a label shared by failures with a common cause


@dataclass(frozen=True)
class RetryFault(TaskFault):
    """A fault in which the first attempt fails and the second succeeds."""


@dataclass(frozen=True)
class HangFault(TaskFault):
    """A fault in which the task never ends, unless `remediation` stops and restarts the run."""

    remediation: Remediation | None = None


@dataclass(frozen=True)
class SlowdownFault(RunFault):
    factor: float = 5.0


@dataclass(frozen=True)
class LateStartFault(RunFault):
    """A fault in which the schedule fires, but no master starts the run for `delay_seconds`."""

    delay_seconds: int = 600


@dataclass(frozen=True)
class DroppedFireFault(RunFault):
    """A fault in which the fire time produces no row. `remediation` starts a new run manually."""

    remediation: Remediation | None = None


@dataclass(frozen=True)
class ManualStopFault(RunFault):
    """A manual stop of the run, if it is still open `delay_seconds` after its start."""

    delay_seconds: int = 30
    remediation: Remediation | None = None


@dataclass(frozen=True)
class ManualRunRequest(Fault):
    workflow: str
    request_time: int
    is_dry_run: bool = False
    is_failing: bool = False


@dataclass(frozen=True)
class SimulationScenario:
    fleet: SimulatedFleet
    start: int  # when the schedules were enabled
    faults: Sequence[Fault] = ()
    seed: int = 0
