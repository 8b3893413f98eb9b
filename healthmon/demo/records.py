"""Scheduler-independent records of simulated fire times, runs and attempts.

Each record includes all of its future state changes.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from enum import StrEnum

import msgspec

from healthmon.demo.faults import Remediation, StartMode
from healthmon.demo.fleet import SimulatedTask, SimulatedWorkflow
from healthmon.model.runs import Origin

NEVER = 2**60


@dataclass(frozen=True)
class SchedulerBehaviour:
    """The differences between schedulers that affect the simulated events, and not only their storage."""

    replays_missed_fires: bool = True  # after an outage; otherwise they are dropped
    queues_runs: bool = False  # a run exists from its fire time, before a master starts it
    rerun_makes_new_child: bool = False  # otherwise the sub-workflow's run is rerun in place


class SimulatedOutcome(StrEnum):
    SUCCEEDED = "succeeded"
    FAILED = "failed"
    KILLED = "killed"


class CauseKind(StrEnum):
    FAILED = "failed"
    RETRIED = "retried"
    SLOW = "slow"
    HUNG = "hung"
    LATE = "late"
    MISSED = "missed"
    STOPPED = "stopped"
    OUTAGE = "outage"


@dataclass(eq=False)
class SimulatedCause:
    """The simulated effect of one fault."""

    kind: CauseKind
    workflow: str | None  # None for an outage
    task: str | None
    fire_time: int | None
    start_time: int
    detectable_time: int | None  # when the database first held enough data for a page; None if never
    origin: Origin = Origin.SCHEDULED
    remediation: Remediation | None = None
    group: str | None = None
    end_time: int | None = None  # of an outage


class SimulatedAttempt(msgspec.Struct, gc=False):
    task: SimulatedTask
    submitted: int
    started: int  # NEVER if it was killed in the queue
    ended: int
    outcome: SimulatedOutcome = SimulatedOutcome.SUCCEEDED
    retry_number: int = 0
    causes: tuple[SimulatedCause, ...] = ()  # if it failed, the first is the cause of the failure
    restart_time: int = NEVER  # after a final failure, the earliest time of a manual restart
    child: "SimulatedRun | None" = None


class RunPass(msgspec.Struct, gc=False):
    """The part of a run from one start or restart to the next final state."""

    start_mode: StartMode
    started: int
    ended: int
    outcome: SimulatedOutcome
    attempts: list[SimulatedAttempt]
    cause: SimulatedCause | None = None  # why it did not succeed
    restart_time: int = NEVER
    failovers: tuple[int, ...] = ()


class SimulatedRun(msgspec.Struct, gc=False, eq=False):
    workflow: SimulatedWorkflow
    origin: Origin  # a sub-workflow's run has the origin and fire time of its parent
    fire_time: int | None
    submitted: int
    passes: list[RunPass]
    is_child: bool = False
    is_dry_run: bool = False
    causes: tuple[SimulatedCause, ...] = ()  # its own, and those of the runs that it waited for or contains

    @property
    def success_time(self) -> int:
        """The time at which the run succeeded, or NEVER."""
        return self.passes[-1].ended if self.passes[-1].outcome is SimulatedOutcome.SUCCEEDED else NEVER

    def get_pass_at(self, timestamp: float) -> RunPass | None:
        return next((run_pass for run_pass in reversed(self.passes) if run_pass.started <= timestamp), None)

    def iter_attempts(self) -> Iterator[SimulatedAttempt]:
        return (attempt for run_pass in self.passes for attempt in run_pass.attempts)

    def list_run_tree(self) -> list["SimulatedRun"]:
        """Return this run and the runs of its sub-workflows, parents first."""
        if not self.workflow.children:
            return [self]
        children = dict.fromkeys(attempt.child for attempt in self.iter_attempts() if attempt.child)
        return [self, *(run for child in children for run in child.list_run_tree())]


class SimulatedFire(msgspec.Struct, gc=False):
    workflow: SimulatedWorkflow
    fire_time: int
    handled_time: int  # when the scheduler fired or skipped it
    run: SimulatedRun | None = None
    cause: SimulatedCause | None = None  # why it has no run
    replacement_run: SimulatedRun | None = None  # the run that was started manually instead


@dataclass(frozen=True)
class SimulatedDay:
    """The fire times of one calendar day and the runs submitted on it, which may continue into later days."""

    start: int
    end: int
    fires: list[SimulatedFire]
    runs: list[SimulatedRun]
