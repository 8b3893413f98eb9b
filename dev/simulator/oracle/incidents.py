"""The expected incidents of an interval, with their affected workflows and breached deadlines."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from datetime import datetime, time, timedelta

from dev.simulator.oracle.runs import count_tasks
from dev.simulator.timeline import MISSED_AFTER_SECONDS, TracedTimeline
from healthmon.demo.records import (
    NEVER,
    CauseKind,
    SimulatedCause,
    SimulatedDay,
    SimulatedFire,
    SimulatedOutcome,
    SimulatedRun,
)
from healthmon.model.runs import Origin
from healthmon.utils.timezones import parse_zone


@dataclass(eq=False, kw_only=True)
class ExpectedCause(SimulatedCause):
    is_core: bool  # its workflow or an affected workflow is core
    affected_workflows: set[str]  # downstream workflows that failed or waited
    recovery_time: int | None  # when its own workflow next succeeded, or the outage ended
    resolve_time: int | None  # when all affected workflows had also succeeded

    @property
    def is_incident(self) -> bool:
        """Whether a page or a digest should report this cause."""
        return self.detectable_time is not None and self.origin is Origin.SCHEDULED


@dataclass(frozen=True)
class ExpectedDeadline:
    workflow: str
    fire_time: int
    deadline_time: int
    completion_time: int | None  # when the run or its manual replacement succeeded
    causes: tuple[SimulatedCause, ...]  # the causes that failed or delayed the run, including upstream ones

    @property
    def is_breached(self) -> bool:
        return self.completion_time is None or self.completion_time > self.deadline_time


@dataclass
class ExpectedIncidents:
    causes: list[ExpectedCause] = field(default_factory=list)  # sorted by start time
    deadlines: list[ExpectedDeadline] = field(default_factory=list)
    # The counts of ungrouped alerts, with the keys failed_runs, failed_tasks, blocked_tasks and missed_fires.
    alerts: Counter[str] = field(default_factory=Counter)
    alerts_without_outages: Counter[str] = field(default_factory=Counter)


def compute_expected_incidents(timeline: TracedTimeline, since: float, until: float) -> ExpectedIncidents:
    """Return the expected incidents of (since, until].

    Recovery and completion times may be after `until`. They are None if they are not reached by the last simulated day.
    """
    collector = _IncidentCollector(timeline, since, until)
    for day in timeline.iter_days(until):
        collector.add_day(day)
    return collector.build_result()


class _IncidentCollector:
    def __init__(self, timeline: TracedTimeline, since: float, until: float) -> None:
        self._fleet = timeline.scenario.fleet
        self._outage_causes = timeline.outage_causes.values()
        self._since, self._until = since, until
        self._result = ExpectedIncidents()
        self._success_times: dict[SimulatedCause, dict[str, int]] = {}  # next success time per affected workflow
        self._active_causes: dict[str, list[tuple[SimulatedCause, int]]] = defaultdict(
            list
        )  # with the affected fire time

    def add_day(self, day: SimulatedDay) -> None:
        for outage in self._outage_causes:
            if day.start <= outage.start_time < day.end:
                self._success_times.setdefault(outage, {})
        for fire in day.fires:
            self._add_fire(fire)
        for run in day.runs:
            for cause in run.causes:
                self._record_affected_workflow(cause, run.workflow.name, run.fire_time or run.submitted)
            self._count_alerts(run)
        for run in day.runs:
            for cause, fire_time in self._active_causes.get(run.workflow.name, ()):
                is_later_run = run.origin is Origin.SCHEDULED and (run.fire_time or 0) > fire_time
                if is_later_run or cause in run.causes:
                    success_times = self._success_times[cause]
                    success_times[run.workflow.name] = min(success_times[run.workflow.name], run.success_time)
        for name, active_causes in self._active_causes.items():
            active_causes[:] = [
                (cause, fire_time) for cause, fire_time in active_causes if self._success_times[cause][name] >= day.end
            ]

    def build_result(self) -> ExpectedIncidents:
        for cause, success_times in self._success_times.items():
            if self._is_in_interval(cause.detectable_time or cause.start_time):
                recovery_time = success_times[cause.workflow] if cause.workflow else cause.end_time or NEVER
                expected_cause = ExpectedCause(
                    **vars(cause),
                    is_core=cause.kind is CauseKind.OUTAGE or not self._fleet.core_names.isdisjoint(success_times),
                    affected_workflows={name for name in success_times if name != cause.workflow},
                    recovery_time=_convert_never_to_none(recovery_time),
                    resolve_time=_convert_never_to_none(max([recovery_time, *success_times.values()])),
                )
                self._result.causes.append(expected_cause)
        self._result.causes.sort(key=lambda cause: cause.start_time)
        return self._result

    def _is_in_interval(self, timestamp: int) -> bool:
        return self._since < timestamp <= self._until

    def _record_affected_workflow(self, cause: SimulatedCause, workflow: str, fire_time: int) -> None:
        self._success_times.setdefault(cause, {}).setdefault(workflow, NEVER)
        self._active_causes[workflow].append((cause, fire_time))

    def _add_fire(self, fire: SimulatedFire) -> None:
        causes = fire.run.causes if fire.run else ()
        if fire.cause:
            self._record_affected_workflow(fire.cause, fire.workflow.name, fire.fire_time)
            causes = fire.replacement_run.causes if fire.replacement_run else (fire.cause,)
        missed_at = fire.fire_time + MISSED_AFTER_SECONDS
        if self._is_in_interval(missed_at) and (fire.run is None or fire.run.passes[0].started > missed_at):
            self._add_alerts(Counter(missed_fires=1), causes)
        if fire.workflow.done_by and self._is_in_interval(
            deadline_time := self._compute_deadline_time(fire.fire_time, fire.workflow.done_by)
        ):
            run = fire.run or fire.replacement_run
            completion_time = _convert_never_to_none(run.success_time) if run else None
            self._result.deadlines.append(
                ExpectedDeadline(fire.workflow.name, fire.fire_time, deadline_time, completion_time, causes)
            )

    def _compute_deadline_time(self, fire_time: int, done_by: time) -> int:
        local_fire_time = datetime.fromtimestamp(fire_time, parse_zone(self._fleet.zone))
        deadline_time = datetime.combine(local_fire_time, done_by, local_fire_time.tzinfo)
        return int(
            (deadline_time if deadline_time > local_fire_time else deadline_time + timedelta(days=1)).timestamp()
        )

    def _count_alerts(self, run: SimulatedRun) -> None:
        for run_pass in run.passes:
            if run_pass.outcome is SimulatedOutcome.FAILED and self._is_in_interval(run_pass.ended):
                task_counts = count_tasks(run, run_pass.ended)
                alerts = Counter(
                    failed_runs=1, failed_tasks=task_counts["failed"], blocked_tasks=task_counts["blocked"]
                )
                self._add_alerts(alerts, (run_pass.cause,) if run_pass.cause else ())

    def _add_alerts(self, alerts: Counter[str], causes: tuple[SimulatedCause, ...]) -> None:
        self._result.alerts.update(alerts)
        if not any(cause.kind is CauseKind.OUTAGE for cause in causes):
            self._result.alerts_without_outages.update(alerts)


def _convert_never_to_none(timestamp: int) -> int | None:
    return timestamp if timestamp < NEVER else None
