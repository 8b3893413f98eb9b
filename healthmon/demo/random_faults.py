"""Generation of random run faults from a seed."""

from random import Random

from healthmon.demo.faults import (
    DroppedFireFault,
    FailureFault,
    HangFault,
    LateStartFault,
    ManualRunRequest,
    ManualStopFault,
    Remediation,
    RetryFault,
    RunFault,
    SlowdownFault,
    StartMode,
)
from healthmon.demo.fleet import SimulatedFleet, SimulatedWorkflow

DAY = 86400
FAULT_WEIGHTS = {
    "fail": 32,
    "retry": 14,
    "slow": 14,
    "late": 8,
    "drop": 6,
    "hang": 3,
    "stop": 4,
    "manual": 14,
    "dry": 5,
}


def generate_random_faults(
    fleet: SimulatedFleet, since: int, until: int, seed: int, rate: float = 0.02
) -> list[RunFault | ManualRunRequest]:
    """Return about `rate` faults per workflow and day.

    Failures, dropped fire times and stops always have a remediation in core workflows, and usually in the others.
    """
    rng = Random(f"ordinary {seed}")
    workflows = list(fleet.workflows.values())
    faults: dict[tuple[str, int], RunFault | ManualRunRequest] = {}
    for _ in range(round(rate * len(workflows) * (until - since) / DAY)):
        workflow, day_start = rng.choice(workflows), rng.randrange(since, until)
        if workflow.worker_tasks and (
            fire_times := fleet.list_fire_times(workflow.name, day_start, min(day_start + DAY, until))
        ):
            fire_time = rng.choice(fire_times)
            faults[workflow.name, fire_time] = _draw_fault(rng, fleet, workflow, fire_time)
    return list(faults.values())


def _draw_fault(
    rng: Random, fleet: SimulatedFleet, workflow: SimulatedWorkflow, fire_time: int
) -> RunFault | ManualRunRequest:
    name, task = workflow.name, rng.choice(workflow.worker_tasks)
    remediation = Remediation(round(rng.lognormvariate(7.8, 0.6)), rng.choice([StartMode.RERUN, StartMode.RECOVER]))
    optional_remediation = remediation if name in fleet.core_names or rng.random() < 0.7 else None
    match rng.choices(list(FAULT_WEIGHTS), list(FAULT_WEIGHTS.values()))[0]:
        case "retry" if task.retries:
            return RetryFault(name, fire_time, task.name)
        case "slow":
            return SlowdownFault(name, fire_time, draw_slowdown_factor(rng))
        case "hang":
            return HangFault(name, fire_time, task.name, Remediation(rng.randrange(3600, 6 * 3600)))
        case "late" if workflow.cron:
            return LateStartFault(name, fire_time, draw_start_delay(rng))
        case "drop" if workflow.cron:
            # Without a remediation, downstream runs would wait indefinitely.
            return DroppedFireFault(
                name, fire_time, remediation if name in fleet.upstream_names else optional_remediation
            )
        case "stop" if workflow.cron:
            return ManualStopFault(name, fire_time, rng.randrange(20, 300), optional_remediation)
        case "manual" | "dry" as kind if workflow.cron:
            request_time = fire_time + rng.randrange(9 * 3600, 16 * 3600)
            return ManualRunRequest(
                name, request_time, is_dry_run=kind == "dry", is_failing=kind == "manual" and rng.random() < 0.2
            )
    return FailureFault(name, fire_time, task.name, optional_remediation)


def draw_slowdown_factor(rng: Random) -> float:
    """Return a random duration multiplier with a median of 3.7 and a 90th percentile of 9."""
    return round(1 + rng.lognormvariate(1.0, 0.85), 2)


def draw_start_delay(rng: Random) -> int:
    """Return a random delay in seconds with a median of half an hour and a 90th percentile of two hours."""
    return min(8 * 3600, 90 + round(rng.lognormvariate(7.5, 1.1)))
