"""The timeline of a scenario with outages and backfills, in which each run records the faults that affect it."""

from collections import defaultdict
from datetime import date

from dev.simulator.cause_tracing import TracingRunSimulator
from dev.simulator.faults import BackfillRequest, OutageFault, validate_scenario
from healthmon.demo.faults import FailureFault, LateStartFault, RunFault, SimulationScenario
from healthmon.demo.fleet import SimulatedWorkflow
from healthmon.demo.records import (
    NEVER,
    CauseKind,
    SchedulerBehaviour,
    SimulatedCause,
    SimulatedDay,
    SimulatedFire,
    SimulatedRun,
)
from healthmon.demo.run_simulator import DayContext, RunSimulator
from healthmon.demo.timeline import ScenarioTimeline, get_local_date
from healthmon.model.runs import Origin

MISFIRE_THRESHOLD = 60  # seconds of delay above which a scheduler that does not replay fire times drops one
MISSED_AFTER_SECONDS = 300
HEARTBEAT_TIMEOUT = 30


class TracedTimeline(ScenarioTimeline):
    def __init__(self, scenario: SimulationScenario, behaviour: SchedulerBehaviour | None = None) -> None:
        validate_scenario(scenario)
        super().__init__(scenario, behaviour)
        self.outages = sorted(
            (fault for fault in scenario.faults if isinstance(fault, OutageFault)), key=lambda outage: outage.start
        )
        self.outage_causes = {outage: _build_outage_cause(outage) for outage in self.outages}
        self._backfills: dict[tuple[str, date], list[BackfillRequest]] = defaultdict(list)
        for fault in scenario.faults:
            if isinstance(fault, BackfillRequest):
                self._backfills[fault.workflow, get_local_date(fault.request_time, scenario.fleet.zone)].append(fault)

    def _simulate_day(self, context: DayContext, today: date) -> SimulatedDay:
        context.outages = [(outage.start, outage.end) for outage in self.outages if outage.end > context.start]
        return super()._simulate_day(context, today)

    def _simulate_fire(self, context: DayContext, workflow: SimulatedWorkflow, fire_time: int) -> SimulatedFire:
        handled_time = context.get_next_available_time(fire_time)
        if handled_time - fire_time > MISFIRE_THRESHOLD and not self.behaviour.replays_missed_fires:
            cause = self._list_outage_causes(fire_time)[0]
            is_required = workflow.name in context.fleet.core_names or workflow.name in context.fleet.upstream_names
            fire = SimulatedFire(workflow, fire_time, handled_time)
            return self._drop_fire(context, fire, cause, cause.remediation if is_required else None)
        fire = super()._simulate_fire(context, workflow, fire_time)
        if fire.cause:
            fire.cause.detectable_time = fire_time + MISSED_AFTER_SECONDS
        return fire

    def _simulate_requests(self, context: DayContext, workflow: SimulatedWorkflow, today: date) -> None:
        super()._simulate_requests(context, workflow, today)
        for request in self._backfills.get((workflow.name, today), ()):
            timestamp = context.get_next_available_time(request.request_time)
            for fire_time in request.logical_dates:
                run = SimulatedRun(workflow, Origin.BACKFILL, fire_time, timestamp, [])
                is_failing = fire_time in request.failing_dates
                self._simulate_run(
                    context, run, timestamp + 1, [FailureFault(workflow.name, fire_time)] if is_failing else []
                )
                if (timestamp := run.passes[-1].ended) >= NEVER:
                    break

    def _simulate_run(
        self, context: DayContext, run: SimulatedRun, timestamp: int, faults: list[RunFault]
    ) -> SimulatedRun:
        if run.origin is Origin.SCHEDULED and (fire_time := run.fire_time):
            if run.submitted > fire_time:
                run.causes = self._list_outage_causes(fire_time)
            if any(isinstance(fault, LateStartFault) for fault in faults):
                missed_time = fire_time + MISSED_AFTER_SECONDS
                detectable_time = missed_time if timestamp > missed_time else None
                run.causes += (
                    SimulatedCause(CauseKind.LATE, run.workflow.name, None, fire_time, fire_time, detectable_time),
                )
        return super()._simulate_run(context, run, timestamp, faults)

    def _create_simulator(self, context: DayContext, faults: list[RunFault]) -> RunSimulator:
        return TracingRunSimulator(context, faults, self.outage_causes)

    def _list_outage_causes(self, timestamp: int) -> tuple[SimulatedCause, ...]:
        return tuple(cause for outage, cause in self.outage_causes.items() if outage.start <= timestamp < outage.end)


def _build_outage_cause(outage: OutageFault) -> SimulatedCause:
    timeout_time = outage.start + HEARTBEAT_TIMEOUT
    return SimulatedCause(
        CauseKind.OUTAGE,
        workflow=None,
        task=None,
        fire_time=None,
        start_time=outage.start,
        detectable_time=timeout_time if outage.end > timeout_time else None,
        remediation=outage.remediation,
        end_time=outage.end,
    )
