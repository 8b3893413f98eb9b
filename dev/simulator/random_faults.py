"""Generation of upstream delays, storage failures and backfills from a seed."""

from collections.abc import Iterator
from random import Random

from dev.simulator.faults import BackfillRequest
from dev.simulator.timeline import TracedTimeline
from healthmon.demo.faults import (
    FailureFault,
    Fault,
    LateStartFault,
    Remediation,
    SimulationScenario,
    SlowdownFault,
    StartMode,
)
from healthmon.demo.fleet import SimulatedFleet
from healthmon.demo.random_faults import DAY, draw_slowdown_factor, draw_start_delay


def generate_upstream_delays(fleet: SimulatedFleet, since: int, until: int, seed: int, fault_count: int) -> list[Fault]:
    """Return slowdowns and late starts upstream of workflows with a deadline. They may or may not breach it."""
    rng = Random(f"delays {seed}")
    deadline_workflows = [workflow for workflow in fleet.workflows.values() if workflow.done_by and workflow.upstreams]
    faults: list[Fault] = []
    for workflow in rng.choices(deadline_workflows, k=fault_count) if deadline_workflows else ():
        name = rng.choice(
            [name for name in sorted(fleet.get_dependency_closure(workflow.upstreams)) if fleet[name].cron]
        )
        fire_time = rng.choice(fleet.list_fire_times(name, since, until))
        faults.append(
            SlowdownFault(name, fire_time, draw_slowdown_factor(rng))
            if rng.random() < 0.6
            else LateStartFault(name, fire_time, draw_start_delay(rng))
        )
    return faults


def generate_storage_failure(
    fleet: SimulatedFleet, timestamp: int, fault_count: int, seed: int, duration_seconds: int = 2400
) -> list[Fault]:
    """Return failures of `fault_count` mutually independent workflows that run during a storage outage.

    The outage starts at `timestamp` and lasts `duration_seconds`. `seed` must be the scenario's seed. Every failed run
    is recovered manually after the outage.
    """
    rng = Random(f"storage {seed}")
    active_attempts = list(
        _iter_active_attempts(
            SimulationScenario(fleet, timestamp - DAY, seed=seed), timestamp, timestamp + duration_seconds
        )
    )
    rng.shuffle(active_attempts)
    faults: dict[str, Fault] = {}
    excluded_names: set[str] = set()
    for name, fire_time, task, since, until in active_attempts:
        if (
            len(faults) < fault_count
            and name not in excluded_names
            and not (closure := fleet.get_dependency_closure([name])) & faults.keys()
        ):
            failure_time = rng.randint(since, until)
            remediation = Remediation(
                timestamp + duration_seconds - failure_time + rng.randrange(600, 3600), StartMode.RECOVER
            )
            faults[name] = FailureFault(name, fire_time, task, remediation, failure_time, "storage")
            excluded_names |= closure
    if len(faults) < fault_count:
        raise ValueError(
            f"fault_count is {fault_count}, but only {len(faults)} independent workflows run at timestamp {timestamp}; "
            "reduce fault_count or use a timestamp closer to midnight"
        )
    return list(faults.values())


def _iter_active_attempts(
    fault_free_scenario: SimulationScenario, since: int, until: int
) -> Iterator[tuple[str, int, str, int, int]]:
    for run in next(TracedTimeline(fault_free_scenario).iter_days(since=since)).runs:
        for attempt in run.iter_attempts():
            overlap_start, overlap_end = max(since, attempt.started + 1), min(until, attempt.ended)
            if run.fire_time and overlap_start < overlap_end and attempt.task in run.workflow.worker_tasks:
                yield run.workflow.name, run.fire_time, attempt.task.name, overlap_start, overlap_end


def generate_backfill(fleet: SimulatedFleet, timestamp: int, day_count: int, seed: int) -> BackfillRequest:
    """Return a backfill of `day_count` past days, some of which fail.

    Its workflow is a daily one without upstreams, and core if possible.
    """
    rng = Random(f"backfill {seed}")
    roots = [
        name
        for name, workflow in fleet.workflows.items()
        if workflow.cron
        and not workflow.upstreams
        and len(fleet.list_fire_times(name, timestamp - DAY, timestamp)) == 1
    ]
    name = rng.choice([name for name in roots if name in fleet.core_names] or roots)
    fire_times = fleet.list_fire_times(name, timestamp - (day_count + 1) * DAY, timestamp - DAY)
    return BackfillRequest(name, timestamp, fire_times, [fire_time for fire_time in fire_times if rng.random() < 0.15])
