"""The expected indicators of `healthmon report`."""

from collections import Counter
from dataclasses import dataclass, field
from statistics import fmean, median, stdev
from typing import Any

from dev.simulator.oracle.runs import compute_wait_seconds, count_tasks
from dev.simulator.timeline import TracedTimeline
from healthmon.demo.faults import StartMode
from healthmon.demo.records import NEVER, SimulatedFire, SimulatedOutcome, SimulatedRun
from healthmon.model.runs import Origin
from healthmon.utils.units import DAY, WEEK

SAMPLE_SIZE = 30
MIN_SAMPLE_SIZE = 5


@dataclass(frozen=True)
class _ExpectedReportParameters:
    timestamp: float
    window: float
    history: float
    grace: float
    blocked_after: float
    timeline: TracedTimeline

    def is_in_window(self, event_time: float) -> bool:
        return self.timestamp - self.window < event_time <= self.timestamp


def compute_expected_report(
    timeline: TracedTimeline,
    timestamp: float,
    window: float = WEEK,
    *,
    history: float = 30 * DAY,
    grace: float = 60,
    blocked_after: float = 300,
) -> dict[str, dict[str, Any]]:
    """Return the unrounded indicators by workflow name, in the structure of `report --format json`."""
    parameters = _ExpectedReportParameters(timestamp, window, history, grace, blocked_after, timeline)
    fleet = timeline.scenario.fleet
    counts_by_workflow = {name: _ExpectedCounts(parameters) for name in fleet.workflows}
    for day in timeline.iter_days(timestamp):
        for fire in day.fires:
            counts_by_workflow[fire.workflow.name].add_fire(fire)
        for run in day.runs:
            if not run.is_dry_run:
                counts_by_workflow[run.workflow.name].add_run(run)
    return {
        name: {
            "workflow": name,
            "project": fleet[name].project,
            "core": name in fleet.core_names,
            **counts.compute_indicators(),
        }
        for name, counts in counts_by_workflow.items()
    }


@dataclass
class _ExpectedCounts:
    parameters: _ExpectedReportParameters
    runs: Counter[str] = field(default_factory=Counter)
    tasks: Counter[str] = field(default_factory=Counter)
    fires: Counter[str] = field(default_factory=Counter)
    has_run: bool = False  # fire times before the first scheduled run are not counted
    complete_runs: list[tuple[float, float, float]] = field(default_factory=list)  # end time, runtime, wait time
    waits: list[float] = field(default_factory=list)  # of the runs that have no blocked task

    def add_fire(self, fire: SimulatedFire) -> None:
        parameters = self.parameters
        self.has_run = self.has_run or fire.run is not None
        if not (self.has_run and parameters.is_in_window(fire.fire_time)):
            return
        started = fire.run.passes[0].started if fire.run else NEVER
        if started <= parameters.timestamp:
            self.fires["on_time" if started <= fire.fire_time + parameters.grace else "late"] += 1
        elif parameters.timestamp > fire.fire_time + parameters.grace:
            self.fires["missed"] += 1

    def add_run(self, run: SimulatedRun) -> None:
        parameters, timestamp = self.parameters, self.parameters.timestamp
        behaviour = parameters.timeline.behaviour
        latest_pass = run.get_pass_at(timestamp)
        if latest_pass is None:
            if behaviour.queues_runs and run.submitted <= timestamp:
                self.runs["open"] += 1
                self.waits.append(0.0)
            return
        is_finished = latest_pass.ended <= timestamp
        is_resumed = latest_pass.start_mode is StartMode.RECOVER or latest_pass.failovers
        is_complete = (
            is_finished
            and latest_pass.outcome is SimulatedOutcome.SUCCEEDED
            and not is_resumed
            and run.origin is not Origin.BACKFILL
        )
        if is_complete and latest_pass.ended > timestamp - parameters.history:
            wait_seconds = compute_wait_seconds(latest_pass, timestamp)
            self.complete_runs.append(
                (latest_pass.ended, latest_pass.ended - latest_pass.started - wait_seconds, wait_seconds)
            )
        if is_finished and not parameters.is_in_window(latest_pass.ended):
            return
        tasks = count_tasks(run, timestamp)
        if not tasks["blocked"]:
            self.waits.append(compute_wait_seconds(latest_pass, timestamp))
        self.runs["with_blocked_tasks"] += bool(tasks["blocked"])
        self.runs[latest_pass.outcome if is_finished else "open"] += 1
        if not is_finished:
            return
        self.tasks += tasks
        if latest_pass.outcome is SimulatedOutcome.SUCCEEDED:
            self.runs["recovered"] += any(run_pass.outcome is SimulatedOutcome.FAILED for run_pass in run.passes)
        elif latest_pass.outcome is SimulatedOutcome.FAILED:
            self.runs["failed_upstream"] += not tasks["own_failures"]

    def compute_indicators(self) -> dict[str, Any]:
        runs, tasks, fires = self.runs, self.tasks, self.fires
        sample = sorted(self.complete_runs)[-SAMPLE_SIZE:]
        runtimes = [runtime for _, runtime, _ in sample]
        has_min_sample = len(sample) >= MIN_SAMPLE_SIZE
        baseline_wait = median(wait for *_, wait in sample) if sample else None
        long_waits = sum(
            wait > baseline_wait + self.parameters.blocked_after for wait in self.waits if baseline_wait is not None
        )
        blocked_count = runs["with_blocked_tasks"] + long_waits
        return {
            "runs": {
                key: runs[key] for key in ("succeeded", "failed", "killed", "open", "recovered", "failed_upstream")
            },
            "failure_rate": _compute_ratio(runs["failed"] + runs["recovered"], runs["succeeded"] + runs["failed"]),
            "tasks": {key: tasks[key] for key in ("succeeded", "failed", "retried", "blocked")},
            "task_failure_rate": _compute_ratio(tasks["failed"], tasks["succeeded"] + tasks["failed"]),
            "runtime": {
                "last_seconds": runtimes[-1] if runtimes else None,
                "baseline_seconds": median(runtimes) if has_min_sample else None,
                "fluctuation": stdev(runtimes) / fmean(runtimes) if has_min_sample else None,
            },
            "blocking": {
                "runs": blocked_count,
                "rate": _compute_ratio(blocked_count, runs["with_blocked_tasks"] + len(self.waits)),
                "long_waits": long_waits,
            },
            "fires": {"due": fires.total(), **{key: fires[key] for key in ("on_time", "late", "missed", "unknown")}},
            "misfire_rate": _compute_ratio(fires["late"] + fires["missed"], fires.total()),
        }


def _compute_ratio(numerator: int, denominator: int) -> float | None:
    return numerator / denominator if denominator else None
