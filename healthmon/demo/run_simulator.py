"""Simulation of one run from its first start to its final state, including sub-workflows and reruns."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from random import Random
from zlib import crc32

from healthmon.demo.faults import (
    FailureFault,
    HangFault,
    ManualStopFault,
    Remediation,
    RetryFault,
    RunFault,
    SlowdownFault,
    StartMode,
    TaskFault,
)
from healthmon.demo.fleet import SimulatedFleet, SimulatedTask
from healthmon.demo.records import (
    NEVER,
    CauseKind,
    RunPass,
    SchedulerBehaviour,
    SimulatedAttempt,
    SimulatedCause,
    SimulatedFire,
    SimulatedOutcome,
    SimulatedRun,
)

NOISE_SAMPLES = 4096
DEPENDENCY_CHECK_SECONDS = 3
FOLLOW_UP_SECONDS = 45  # the operator's delay before the next restart
FLAKY_REMEDIATION = Remediation(delay_seconds=1500, start_mode=StartMode.RECOVER)


@dataclass
class DayContext:
    """The state that the runs of one day share."""

    fleet: SimulatedFleet
    behaviour: SchedulerBehaviour
    seed: int
    noise_samples: list[float]  # drawn once and indexed by run, so that a fault changes no other run's noise
    start: int
    is_month_end: bool
    scenario_start: int
    outages: Sequence[tuple[int, int]] = ()  # the start and end of each interval in which no master runs
    runs: dict[str, list[SimulatedRun]] = field(default_factory=dict)
    dropped_fires: list[SimulatedFire] = field(default_factory=list)

    def get_next_available_time(self, timestamp: int) -> int:
        """Return the earliest time at or after `timestamp` that is outside every outage."""
        for start, end in self.outages:
            if start <= timestamp < end:
                timestamp = end
        return timestamp

    def is_same_period(self, is_hourly: bool, first_time: int, second_time: int) -> bool:
        if is_hourly:
            return (first_time - self.start) // 3600 == (second_time - self.start) // 3600
        return min(first_time, second_time) >= self.start

    def list_awaited_runs(self, task: SimulatedTask, upstream: str, reference_time: int) -> list[SimulatedRun]:
        """Return the runs of `upstream` in the period that `task` waits for."""
        return [
            run
            for run in self.runs.get(upstream, ())
            if self.is_same_period(task.is_hourly_dependency, reference_time, run.fire_time or run.submitted)
        ]

    def is_awaited_run_unsimulated(
        self, task: SimulatedTask, upstream: str, reference_time: int, timestamp: int
    ) -> bool:
        """Return whether the run of `upstream` that `task` finds at `timestamp` precedes the day or the scenario."""
        return reference_time < self.start or (
            self.scenario_start > self.start
            and any(
                self.is_same_period(task.is_hourly_dependency, reference_time, fire_time)
                for fire_time in self.fleet.list_fire_times(upstream, self.start, self.scenario_start)
            )
            and all(run.passes[0].started > timestamp for run in self.list_awaited_runs(task, upstream, reference_time))
        )


class RunSimulator:
    def __init__(self, context: DayContext, faults: list[RunFault]) -> None:
        self._context = context
        self._faults = faults  # each is removed when it is applied, so that a restart succeeds
        self._pending_stop: tuple[int, SimulatedCause] | None = None

    def simulate_run(self, run: SimulatedRun, timestamp: int) -> None:
        for fault in self._faults:
            if isinstance(fault, ManualStopFault):
                stop_time = self._context.get_next_available_time(timestamp + max(1, fault.delay_seconds))
                self._pending_stop = (
                    stop_time,
                    build_cause(CauseKind.STOPPED, run, None, stop_time, None, fault.remediation),
                )
        start_mode = StartMode.FIRST
        while timestamp < NEVER:
            latest_pass = self._simulate_pass(run, start_mode, timestamp)
            if self._pending_stop:
                self._kill_run(run, *self._pending_stop)
                self._pending_stop = None
            if not (latest_pass.cause and latest_pass.cause.remediation):
                break
            is_own_cause = (
                latest_pass.cause.workflow == run.workflow.name or latest_pass.cause.workflow in run.workflow.children
            )
            start_mode = latest_pass.cause.remediation.start_mode if is_own_cause else StartMode.RECOVER
            timestamp = self._context.get_next_available_time(
                max(latest_pass.restart_time, latest_pass.ended + FOLLOW_UP_SECONDS)
            )

    def _simulate_pass(self, run: SimulatedRun, start_mode: StartMode, timestamp: int) -> RunPass:
        context, workflow = self._context, run.workflow
        retained_tasks = _get_succeeded_tasks(run) if start_mode is StartMode.RECOVER else ()
        sample_index = crc32(b"%b %d %d" % (workflow.name.encode(), run.fire_time or run.submitted, len(run.passes)))
        noise_samples, noise = context.noise_samples, workflow.noise
        duration_factor = (workflow.month_end_factor if context.is_month_end else 1.0) * (
            1 + noise * noise_samples[sample_index % NOISE_SAMPLES]
        )
        if self._faults and isinstance(slowdown := self._pop_fault(SlowdownFault, run), SlowdownFault):
            duration_factor *= slowdown.factor
        attempts: list[SimulatedAttempt] = []
        success_times: list[int] = []
        ended = timestamp
        failures = []
        for task, predecessor_indexes in zip(workflow.tasks, workflow.predecessors, strict=True):
            ready_time = timestamp
            for index in predecessor_indexes:
                if success_times[index] > ready_time:
                    ready_time = success_times[index]
            if ready_time >= NEVER or task in retained_tasks:
                success_times.append(ready_time)
                continue
            sample_index += 1
            if run.is_dry_run:
                attempt = SimulatedAttempt(
                    task, ready_time, ready_time, context.get_next_available_time(ready_time + 1)
                )
            elif task.upstream_workflow:
                attempt = self._simulate_wait(run, task, task.upstream_workflow, ready_time)
            elif task.child_workflow:
                attempt = self._simulate_child(run, task, task.child_workflow, start_mode, ready_time)
            else:
                seconds = round(
                    task.duration_seconds * duration_factor * (1 + noise * noise_samples[sample_index % NOISE_SAMPLES])
                )
                attempt = self._build_worker_attempt(task, ready_time, seconds if seconds > 0 else 1)
                if self._faults or task.failure_probability:
                    *earlier_attempts, attempt = self._apply_task_fault(run, attempt)
                    attempts += earlier_attempts
            attempts.append(attempt)
            if attempt.outcome is SimulatedOutcome.FAILED:
                failures.append(attempt)
                success_times.append(NEVER)
            else:
                success_times.append(attempt.ended)
            if attempt.ended > ended:
                ended = attempt.ended
        run_pass = RunPass(
            start_mode,
            timestamp,
            min(context.get_next_available_time(ended + 1), NEVER),
            SimulatedOutcome.SUCCEEDED,
            attempts,
        )
        if failures:
            run_pass.outcome, run_pass.cause = SimulatedOutcome.FAILED, failures[0].causes[0]
            run_pass.restart_time = max(failure.restart_time for failure in failures)
        run.passes.append(run_pass)
        return run_pass

    def _build_worker_attempt(self, task: SimulatedTask, submitted: int, seconds: int) -> SimulatedAttempt:
        if not self._context.outages:
            return SimulatedAttempt(task, submitted, submitted + 1, submitted + 1 + seconds)
        get_next_available_time = self._context.get_next_available_time
        submitted = get_next_available_time(submitted)
        started = get_next_available_time(submitted + 1)
        return SimulatedAttempt(task, submitted, started, get_next_available_time(started + seconds))

    def _pop_fault(
        self, fault_type: type[RunFault], run: SimulatedRun, task: SimulatedTask | None = None
    ) -> RunFault | None:
        for fault in self._faults:
            if isinstance(fault, fault_type) and fault.workflow == run.workflow.name:
                if (
                    isinstance(fault, TaskFault)
                    and task
                    and task.name != (fault.task or run.workflow.worker_tasks[0].name)
                ):
                    continue
                self._faults.remove(fault)
                return fault
        return None

    def _apply_task_fault(self, run: SimulatedRun, nominal_attempt: SimulatedAttempt) -> list[SimulatedAttempt]:
        """Return the attempts that replace `nominal_attempt` after applying a task fault or a random failure."""
        task = nominal_attempt.task
        match self._pop_fault(TaskFault, run, task):
            case HangFault(remediation=remediation):
                cause = build_cause(
                    CauseKind.HUNG,
                    run,
                    task,
                    nominal_attempt.started,
                    None,
                    remediation,
                )
                nominal_attempt.ended, nominal_attempt.causes = NEVER, (cause,)
                if remediation:
                    self._pending_stop = (
                        self._context.get_next_available_time(nominal_attempt.started + remediation.delay_seconds),
                        cause,
                    )
                return [nominal_attempt]
            case FailureFault(remediation=remediation, failure_time=failure_time, group=group):
                return self._build_failed_attempts(
                    run, nominal_attempt, task.retries + 1, remediation, group, failure_time
                )
            case RetryFault():
                return self._build_failed_attempts(run, nominal_attempt, 1)
        if task.failure_probability and not run.passes:
            rng = Random(f"{self._context.seed} {run.workflow.name} {task.name} {run.fire_time or run.submitted}")
            if failure_count := next(
                (
                    attempt_index
                    for attempt_index in range(task.retries + 1)
                    if rng.random() >= task.failure_probability
                ),
                task.retries + 1,
            ):
                return self._build_failed_attempts(run, nominal_attempt, failure_count, FLAKY_REMEDIATION, "flaky")
        return [nominal_attempt]

    def _build_failed_attempts(
        self,
        run: SimulatedRun,
        nominal_attempt: SimulatedAttempt,
        failure_count: int,
        remediation: Remediation | None = None,
        group: str | None = None,
        failure_time: int | None = None,
    ) -> list[SimulatedAttempt]:
        task, seconds = nominal_attempt.task, nominal_attempt.ended - nominal_attempt.started
        attempts = [
            self._build_worker_attempt(
                task,
                nominal_attempt.submitted,
                max(1, failure_time - nominal_attempt.started if failure_time else seconds // 2),
            )
        ]
        cause = build_cause(CauseKind.RETRIED, run, task, attempts[0].ended, None, remediation, group)
        for retry_number in range(1, min(failure_count, task.retries) + 1):
            submitted = attempts[-1].ended + 60 * task.retry_minutes
            attempts.append(
                self._build_worker_attempt(
                    task, submitted, min(seconds, 10) if retry_number < failure_count else seconds
                )
            )
            attempts[-1].retry_number = retry_number
        for attempt in attempts[:failure_count]:
            attempt.outcome, attempt.causes = SimulatedOutcome.FAILED, (cause,)
        if failure_count > task.retries:
            cause.kind, cause.detectable_time = CauseKind.FAILED, attempts[-1].ended
            attempts[-1].restart_time = attempts[-1].ended + remediation.delay_seconds if remediation else NEVER
        return attempts

    def _simulate_wait(self, run: SimulatedRun, task: SimulatedTask, upstream: str, timestamp: int) -> SimulatedAttempt:
        """Return the attempt of a wait task, which takes the outcome of the period's newest upstream run once it ends.

        An upstream run that is not simulated, because it precedes the day or the scenario, counts as succeeded.
        """
        context, reference_time = self._context, run.fire_time or run.submitted
        candidates = context.list_awaited_runs(task, upstream, reference_time)
        if context.is_awaited_run_unsimulated(task, upstream, reference_time, timestamp):
            return SimulatedAttempt(
                task, timestamp, timestamp, context.get_next_available_time(timestamp + DEPENDENCY_CHECK_SECONDS)
            )
        decision_time, finished_pass = find_first_finished_pass(candidates, timestamp)
        attempt = SimulatedAttempt(
            task,
            timestamp,
            timestamp,
            min(context.get_next_available_time(decision_time + DEPENDENCY_CHECK_SECONDS), NEVER),
        )
        if finished_pass and finished_pass.cause:
            attempt.outcome, attempt.causes = SimulatedOutcome.FAILED, (finished_pass.cause,)
            if finished_pass.cause.remediation and finished_pass.cause.remediation.includes_downstream:
                later_success_times = [
                    candidate.success_time for candidate in candidates if candidate.success_time > decision_time
                ]
                attempt.restart_time = min(later_success_times, default=NEVER) + FOLLOW_UP_SECONDS
        return attempt

    def _simulate_child(
        self, run: SimulatedRun, task: SimulatedTask, name: str, start_mode: StartMode, timestamp: int
    ) -> SimulatedAttempt:
        earlier_children = [attempt.child for attempt in run.iter_attempts() if attempt.task is task]
        child = earlier_children[-1] if earlier_children else None
        if child is None or (start_mode is StartMode.RERUN and self._context.behaviour.rerun_makes_new_child):
            child, start_mode = (
                SimulatedRun(self._context.fleet[name], run.origin, run.fire_time, timestamp, [], is_child=True),
                StartMode.FIRST,
            )
        run_pass = self._simulate_pass(child, start_mode, timestamp)
        ended = min(self._context.get_next_available_time(run_pass.ended + 1), NEVER)
        causes = (run_pass.cause,) if run_pass.cause else ()
        return SimulatedAttempt(
            task,
            timestamp,
            timestamp,
            ended,
            run_pass.outcome,
            causes=causes,
            restart_time=run_pass.restart_time,
            child=child,
        )

    def _kill_run(self, run: SimulatedRun, timestamp: int, cause: SimulatedCause) -> None:
        """Truncate the latest pass of `run` at `timestamp`, the time of a manual stop, and mark it as KILLED."""
        run_pass = run.passes[-1]
        if run_pass.started >= timestamp:
            run.passes.pop()
        elif run_pass.ended <= timestamp:
            return
        for attempt in run_pass.attempts:
            if attempt.ended <= timestamp:
                continue
            if attempt.child:
                self._kill_run(attempt.child, timestamp, cause)
            attempt.started = attempt.started if attempt.started <= timestamp else NEVER
            attempt.ended, attempt.outcome = timestamp, SimulatedOutcome.KILLED
        run_pass.attempts = [attempt for attempt in run_pass.attempts if attempt.submitted < timestamp]
        run_pass.ended, run_pass.outcome, run_pass.cause = timestamp, SimulatedOutcome.KILLED, cause
        run_pass.restart_time = (
            timestamp + cause.remediation.delay_seconds
            if cause.remediation and cause.kind is CauseKind.STOPPED
            else timestamp
        )


def build_cause(
    kind: CauseKind,
    run: SimulatedRun,
    task: SimulatedTask | None,
    start_time: int,
    detectable_time: int | None,
    remediation: Remediation | None = None,
    group: str | None = None,
) -> SimulatedCause:
    return SimulatedCause(
        kind,
        run.workflow.name,
        task.name if task else None,
        run.fire_time,
        start_time,
        detectable_time,
        run.origin,
        remediation,
        group,
    )


def _get_succeeded_tasks(run: SimulatedRun) -> set[SimulatedTask]:
    tasks: set[SimulatedTask] = set()
    for run_pass in run.passes:
        if run_pass.start_mode is StartMode.RERUN:
            tasks.clear()
        tasks.update(attempt.task for attempt in run_pass.attempts if attempt.outcome is SimulatedOutcome.SUCCEEDED)
    return tasks


def find_first_finished_pass(runs: list[SimulatedRun], since: int) -> tuple[int, RunPass | None]:
    """Return the earliest time from `since` at which the newest of `runs` is finished, and its pass at that time."""
    end_times = sorted(run_pass.ended for run in runs for run_pass in run.passes if since < run_pass.ended < NEVER)
    for timestamp in (since, *end_times):
        started_runs = [run for run in runs if run.passes[0].started <= timestamp]
        latest_pass = (
            max(started_runs, key=lambda run: run.passes[0].started).get_pass_at(timestamp) if started_runs else None
        )
        if latest_pass and latest_pass.ended <= timestamp:
            return timestamp, latest_pass
    return NEVER, None
