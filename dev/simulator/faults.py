"""The fault types that the demo does not use, and the validation of a scenario's faults."""

from collections.abc import Sequence
from dataclasses import dataclass

from healthmon.demo.faults import (
    DroppedFireFault,
    Fault,
    LateStartFault,
    ManualRunRequest,
    ManualStopFault,
    Remediation,
    RetryFault,
    RunFault,
    SimulationScenario,
    TaskFault,
)


@dataclass(frozen=True)
class BackfillRequest(Fault):
    """A request for one run per logical date, in sequence. Upstream runs of earlier days count as succeeded."""

    workflow: str
    request_time: int
    logical_dates: Sequence[int]
    failing_dates: Sequence[int] = ()


@dataclass(frozen=True)
class OutageFault(Fault):
    """An interval in which every master is down.

    `remediation` manually starts the dropped runs of core workflows and of workflows that are upstream of others.
    """

    start: int
    end: int
    remediation: Remediation | None = None


def validate_scenario(scenario: SimulationScenario) -> None:
    """Raise ValueError if a fault of `scenario` does not apply to its fleet."""
    for fault in scenario.faults:
        if isinstance(fault, RunFault | ManualRunRequest | BackfillRequest) and (
            validation_error := _find_validation_error(scenario, fault)
        ):
            raise ValueError(f"invalid fault {fault}: {validation_error}")


def _find_validation_error(
    scenario: SimulationScenario, fault: RunFault | ManualRunRequest | BackfillRequest
) -> str | None:
    workflow = scenario.fleet.workflows.get(fault.workflow)
    if workflow is None:
        return f"workflow {fault.workflow!r} is not in the fleet"
    injection_time = fault.fire_time if isinstance(fault, RunFault) else fault.request_time
    if injection_time < scenario.start:
        return f"injection time {injection_time} is before the scenario start {scenario.start}"
    if isinstance(fault, RunFault) and not scenario.fleet.list_fire_times(
        fault.workflow, fault.fire_time, fault.fire_time + 1
    ):
        return f"{fault.fire_time} is not a fire time of workflow {fault.workflow!r}"
    if isinstance(fault, LateStartFault | DroppedFireFault | ManualStopFault) and not workflow.cron:
        return f"workflow {fault.workflow!r} has no schedule; inject the fault into its parent workflow"
    if isinstance(fault, TaskFault):
        task = next((task for task in workflow.worker_tasks if fault.task in (None, task.name)), None)
        if task is None:
            task_names = [task.name for task in workflow.worker_tasks]
            return f"task {fault.task!r} is not one of the worker tasks {task_names}"
        if isinstance(fault, RetryFault) and not task.retries:
            return f"task {task.name!r} has retries=0; expected at least 1"
    return None
