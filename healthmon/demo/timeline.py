"""The events of a scenario, computed independently for each day."""

from collections import defaultdict
from collections.abc import Iterator
from datetime import date, datetime, time, timedelta
from random import Random

from healthmon.demo.faults import (
    DroppedFireFault,
    FailureFault,
    LateStartFault,
    ManualRunRequest,
    Remediation,
    RunFault,
    SimulationScenario,
)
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
from healthmon.demo.run_simulator import NOISE_SAMPLES, DayContext, RunSimulator
from healthmon.model.runs import Origin
from healthmon.utils.timezones import parse_zone


def get_midnight(day: date, zone: str) -> int:
    return int(datetime.combine(day, time(), parse_zone(zone)).timestamp())


def get_local_date(timestamp: float, zone: str) -> date:
    return datetime.fromtimestamp(timestamp, parse_zone(zone)).date()


class ScenarioTimeline:
    def __init__(self, scenario: SimulationScenario, behaviour: SchedulerBehaviour | None = None) -> None:
        self.scenario = scenario
        self.behaviour = behaviour or SchedulerBehaviour()
        rng = Random(scenario.seed)
        self._noise_samples = [max(-3.0, min(3.0, rng.gauss())) for _ in range(NOISE_SAMPLES)]
        self._faults: dict[tuple[str, int], list[RunFault]] = defaultdict(list)
        self._requests: dict[tuple[str, date], list[ManualRunRequest]] = defaultdict(list)
        for fault in scenario.faults:
            if isinstance(fault, RunFault):
                scheduled_name = fault.workflow
                while not scenario.fleet[scheduled_name].cron:
                    scheduled_name = scenario.fleet.parents[scheduled_name].name
                self._faults[scheduled_name, fault.fire_time].append(fault)
            elif isinstance(fault, ManualRunRequest):
                self._requests[fault.workflow, get_local_date(fault.request_time, scenario.fleet.zone)].append(fault)

    def iter_days(self, until: float = NEVER, since: float = 0) -> Iterator[SimulatedDay]:
        """Yield each day that starts by `until`, beginning with the day that contains `since`."""
        scenario = self.scenario
        today = get_local_date(max(since, scenario.start), scenario.fleet.zone)
        while (start := get_midnight(today, scenario.fleet.zone)) <= until:
            is_month_end = (today + timedelta(days=1)).day == 1
            yield self._simulate_day(
                DayContext(
                    scenario.fleet,
                    self.behaviour,
                    scenario.seed,
                    self._noise_samples,
                    start,
                    is_month_end,
                    scenario.start,
                ),
                today,
            )
            today += timedelta(days=1)

    def _simulate_day(self, context: DayContext, today: date) -> SimulatedDay:
        fleet = context.fleet
        end = get_midnight(today + timedelta(days=1), fleet.zone)
        fire_times: dict[str, list[int]] = {}
        fires = []
        for name, workflow in fleet.workflows.items():
            if workflow.cron:
                if workflow.cron not in fire_times:
                    fire_times[workflow.cron] = fleet.list_fire_times(
                        name, max(context.start, self.scenario.start), end
                    )
                fires += [self._simulate_fire(context, workflow, fire_time) for fire_time in fire_times[workflow.cron]]
            self._simulate_requests(context, workflow, today)
        runs = [member for runs in context.runs.values() for run in runs for member in run.list_run_tree()]
        return SimulatedDay(context.start, end, fires, runs)

    def _simulate_fire(self, context: DayContext, workflow: SimulatedWorkflow, fire_time: int) -> SimulatedFire:
        fire = SimulatedFire(workflow, fire_time, context.get_next_available_time(fire_time))
        faults = list(self._faults.get((workflow.name, fire_time), ()))
        started = fire.handled_time + 1
        for fault in faults:
            if isinstance(fault, DroppedFireFault):
                cause = SimulatedCause(
                    CauseKind.MISSED, workflow.name, None, fire_time, fire_time, None, remediation=fault.remediation
                )
                return self._drop_fire(context, fire, cause, fault.remediation)
            if isinstance(fault, LateStartFault):
                started = fire.handled_time + fault.delay_seconds
        fire.run = self._simulate_run(
            context, SimulatedRun(workflow, Origin.SCHEDULED, fire_time, fire.handled_time, []), started, faults
        )
        return fire

    def _drop_fire(
        self, context: DayContext, fire: SimulatedFire, cause: SimulatedCause, remediation: Remediation | None
    ) -> SimulatedFire:
        fire.cause = cause
        context.dropped_fires.append(fire)
        if remediation:
            timestamp = context.get_next_available_time(fire.handled_time + remediation.delay_seconds)
            # A manual run counts for the hour and day in which it starts. Any other period requires a backfill.
            is_hourly = (
                len(context.fleet.list_fire_times(fire.workflow.name, fire.fire_time, fire.fire_time + 3601)) > 1
            )
            is_within_period = (
                context.is_same_period(True, fire.fire_time, timestamp)
                if is_hourly
                else timestamp < context.start + 23 * 3600
            )
            origin, fire_time = (Origin.MANUAL, None) if is_within_period else (Origin.BACKFILL, fire.fire_time)
            fire.replacement_run = self._simulate_run(
                context,
                SimulatedRun(fire.workflow, origin, fire_time, timestamp, [], causes=(cause,)),
                timestamp + 1,
                [],
            )
        return fire

    def _simulate_requests(self, context: DayContext, workflow: SimulatedWorkflow, today: date) -> None:
        for request in self._requests.get((workflow.name, today), ()):
            timestamp = context.get_next_available_time(request.request_time)
            run = SimulatedRun(workflow, Origin.MANUAL, None, timestamp, [], is_dry_run=request.is_dry_run)
            self._simulate_run(
                context, run, timestamp + 1, [FailureFault(workflow.name, timestamp)] if request.is_failing else []
            )

    def _simulate_run(
        self, context: DayContext, run: SimulatedRun, timestamp: int, faults: list[RunFault]
    ) -> SimulatedRun:
        self._create_simulator(context, faults).simulate_run(run, context.get_next_available_time(timestamp))
        context.runs.setdefault(run.workflow.name, []).append(run)
        return run

    def _create_simulator(self, context: DayContext, faults: list[RunFault]) -> RunSimulator:
        return RunSimulator(context, faults)
