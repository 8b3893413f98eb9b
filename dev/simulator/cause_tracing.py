"""The run simulator that also records which faults affect each run, as input for the test oracle."""

from dev.simulator.faults import OutageFault
from healthmon.demo.faults import RunFault, SlowdownFault, StartMode
from healthmon.demo.fleet import SimulatedTask
from healthmon.demo.records import NEVER, CauseKind, RunPass, SimulatedAttempt, SimulatedCause, SimulatedRun
from healthmon.demo.run_simulator import (
    DayContext,
    RunSimulator,
    build_cause,
    find_first_finished_pass,
)


class TracingRunSimulator(RunSimulator):
    def __init__(
        self, context: DayContext, faults: list[RunFault], outage_causes: dict[OutageFault, SimulatedCause]
    ) -> None:
        super().__init__(context, faults)
        self._outage_causes = outage_causes

    def simulate_run(self, run: SimulatedRun, timestamp: int) -> None:
        super().simulate_run(run, timestamp)
        for member in reversed(run.list_run_tree()):
            self._collect_causes(member)

    def _simulate_pass(self, run: SimulatedRun, start_mode: StartMode, timestamp: int) -> RunPass:
        is_slow = any(
            isinstance(fault, SlowdownFault) and fault.workflow == run.workflow.name for fault in self._faults
        )
        run_pass = super()._simulate_pass(run, start_mode, timestamp)
        if is_slow:
            self._add_slowdown_cause(run, run_pass)
        return run_pass

    def _apply_task_fault(self, run: SimulatedRun, nominal_attempt: SimulatedAttempt) -> list[SimulatedAttempt]:
        attempts = super()._apply_task_fault(run, nominal_attempt)
        for cause in attempts[0].causes:
            if cause.kind is CauseKind.HUNG:
                cause.detectable_time = self._compute_overdue_time(run, cause.start_time)
        return attempts

    def _simulate_wait(self, run: SimulatedRun, task: SimulatedTask, upstream: str, timestamp: int) -> SimulatedAttempt:
        """Return the attempt of a wait task, with the causes that delayed its upstream."""
        attempt = super()._simulate_wait(run, task, upstream, timestamp)
        context, reference_time = self._context, run.fire_time or run.submitted
        candidates = context.list_awaited_runs(task, upstream, reference_time)
        decision_time, _ = find_first_finished_pass(candidates, timestamp)
        if decision_time > timestamp and not context.is_awaited_run_unsimulated(
            task, upstream, reference_time, timestamp
        ):
            delay_causes = [
                cause for candidate in candidates for cause in candidate.causes if cause.kind is not CauseKind.RETRIED
            ]
            delay_causes += [
                fire.cause
                for fire in context.dropped_fires
                if fire.cause
                and fire.workflow.name == upstream
                and context.is_same_period(task.is_hourly_dependency, reference_time, fire.fire_time)
            ]
            attempt.causes += tuple(cause for cause in delay_causes if cause.start_time <= decision_time)
        return attempt

    def _kill_run(self, run: SimulatedRun, timestamp: int, cause: SimulatedCause) -> None:
        """Kill `run`, and remove the causes that the stop at `timestamp` prevents."""
        for attempt in run.passes[-1].attempts:
            if attempt.ended <= timestamp:
                continue
            for attempt_cause in attempt.causes:
                is_own_cause = (attempt_cause.workflow, attempt_cause.task) == (run.workflow.name, attempt.task.name)
                if attempt_cause.kind is CauseKind.FAILED and is_own_cause:
                    attempt_cause.kind, attempt_cause.detectable_time = CauseKind.RETRIED, None
            attempt.causes = tuple(earlier for earlier in attempt.causes if earlier.start_time <= timestamp)
        super()._kill_run(run, timestamp, cause)

    def _compute_overdue_time(self, run: SimulatedRun, work_start_time: int) -> int:
        nominal_runtime = self._context.fleet.compute_nominal_runtime(run.workflow.name)
        return work_start_time + round(max(3 * nominal_runtime, nominal_runtime + 1800))

    def _add_slowdown_cause(self, run: SimulatedRun, run_pass: RunPass) -> None:
        if worker_attempts := [attempt for attempt in run_pass.attempts if not attempt.task.upstream_workflow]:
            first_attempt = min(worker_attempts, key=lambda attempt: attempt.started)
            first_attempt.causes += (
                build_cause(
                    CauseKind.SLOW,
                    run,
                    None,
                    first_attempt.started,
                    self._compute_overdue_time(run, first_attempt.started),
                ),
            )

    def _collect_causes(self, run: SimulatedRun) -> None:
        causes = list(run.causes)
        for run_pass in run.passes:
            for attempt in run_pass.attempts:
                for cause in attempt.causes:
                    causes.append(cause)
                    is_own_delay = (
                        cause.kind in (CauseKind.SLOW, CauseKind.HUNG) and cause.workflow == run.workflow.name
                    )
                    if is_own_delay and run_pass.ended <= (cause.detectable_time or NEVER):
                        cause.detectable_time = None  # the pass ended before the paging threshold
                if attempt.child:
                    causes += [cause for cause in attempt.child.causes if cause.kind is not CauseKind.RETRIED]
            if run_pass.cause:
                causes.append(run_pass.cause)
            for outage, cause in self._outage_causes.items():
                if run_pass.started < outage.start and run_pass.ended >= outage.end:
                    run_pass.failovers += (outage.end,)
                    causes.append(cause)
        if causes:
            run.causes = tuple(dict.fromkeys(causes))
