"""A run's own copy of its flow graph, which is the only record of the jobs that never started."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import msgspec

from healthmon.model.runs import OPEN_STATES, RunState, Task, TaskState
from healthmon.sources.azkaban.blobs import AzkabanDocument, BlobDecodeError, to_epoch_seconds
from healthmon.sources.azkaban.conditions import find_handled_failures, is_ended_by_conditions, is_short_circuited
from healthmon.sources.azkaban.nodes import FlowNode
from healthmon.sources.run_summary import find_descendants
from healthmon.utils.units import parse_duration

MAX_NESTING_DEPTH = 32

_RUNNING_STATUSES = frozenset({"RUNNING", "PAUSED", "FAILED_FINISHING"})
_FAILED_STATUSES = frozenset({"FAILED", "EXECUTION_STOPPED"})
_DISABLED_STATUSES = frozenset({"SKIPPED", "DISABLED"})


class SlaInfo(AzkabanDocument, rename="pascal"):
    duration: str = ""
    job_name: str | None = None


class SlaOption(AzkabanDocument):
    actions: Sequence[str] = ()
    info: SlaInfo = msgspec.field(default_factory=SlaInfo)


class ExecutionOptions(AzkabanDocument):
    failure_action: str | None = None


class FlowData(AzkabanDocument):
    nodes: Sequence[FlowNode] = ()
    execution_options: ExecutionOptions | None = None
    sla_options: Sequence[SlaOption] | None = None


class FlowJob(NamedTuple):
    name: str  # the ids of its enclosing flows and its own id, joined with colons
    node: FlowNode


class ExecutionGraph:
    """The jobs of one run, with those of its embedded flows."""

    def __init__(self, flow: FlowData) -> None:
        self._flow = flow
        self._jobs = list(_flatten_jobs(flow.nodes))
        failed_jobs = {job.name for job in self._jobs if job.node.status in _FAILED_STATUSES}
        self._handled_failures = set(find_handled_failures(flow.nodes)) if failed_jobs else set()
        self.has_unhandled_failure = bool(failed_jobs - self._handled_failures)

    @property
    def running_job_count(self) -> int:
        return sum(job.node.status in _RUNNING_STATUSES for job in self._jobs)

    @property
    def queued_job_count(self) -> int:
        return sum(job.node.status == "QUEUED" for job in self._jobs)

    @property
    def has_disabled_jobs(self) -> bool:
        return any(job.node.status in _DISABLED_STATUSES for job in self._jobs)

    def is_cancelled_by_failure(self) -> bool:
        options = self._flow.execution_options or ExecutionOptions()
        return options.failure_action == "CANCEL_ALL" and self.has_unhandled_failure

    def is_ended_by_conditions(self) -> bool:
        return is_ended_by_conditions(self._flow.nodes)

    def is_short_circuited(self) -> bool:
        return is_short_circuited(self._flow.nodes)

    def find_jobs_killed_by_sla(self, duration: float) -> set[str] | None:
        """Return the names of the jobs that an SLA killed, or None if no SLA stopped the run.

        A kill after the SLA's duration is attributed to the SLA, which would have acted before any user.
        """
        killed_jobs = [job for job in self._jobs if job.node.status in ("KILLED", "KILLING")]
        for sla in self._flow.sla_options or ():
            if not {"SlaCancelFlow", "SlaKillJob"}.intersection(sla.actions):
                continue
            try:
                sla_duration = parse_duration(sla.info.duration)
            except ValueError:
                continue
            if sla.info.job_name is None and duration >= sla_duration:
                return {job.name for job in killed_jobs}
            if timed_out_jobs := {
                job.name
                for job in killed_jobs
                if sla.info.job_name in (job.name, job.node.id) and _get_duration(job.node) >= sla_duration
            }:
                return timed_out_jobs
        return None

    def build_tasks(self, state: RunState, *, is_failure_final: bool, timed_out_jobs: set[str]) -> list[Task]:
        """Return the jobs as tasks. Unless `is_failure_final` is set, a failed job may still be retried."""
        states = {
            name: TaskState.FAILED if name in timed_out_jobs else _get_task_state(node, state)
            for name, node in self._jobs
        }
        if state is not RunState.KILLED and TaskState.FAILED in states.values():
            _mark_blocked_jobs(self._flow.nodes, states, self._handled_failures)
        tasks = []
        for job in self._jobs:
            node, task_state = job.node, states[job.name]
            if task_state in (TaskState.PENDING, TaskState.BLOCKED, TaskState.SKIPPED):
                tasks.append(Task(job.name, task_state))
                continue
            is_handled = not is_failure_final or node.status == "FAILED_SUCCEEDED" or job.name in self._handled_failures
            first_attempt = node.past_attempts[0] if node.past_attempts else node
            tasks.append(
                Task(
                    job.name,
                    task_state,
                    started=to_epoch_seconds(first_attempt.start_time),
                    ended=None if task_state is TaskState.RUNNING else to_epoch_seconds(node.end_time),
                    attempts=max(node.attempt, 0) + 1,
                    handled=task_state is TaskState.FAILED and is_handled,
                )
            )
        return tasks


def _flatten_jobs(nodes: Sequence[FlowNode], prefix: str = "", depth: int = 0) -> Iterator[FlowJob]:
    if depth > MAX_NESTING_DEPTH:
        raise BlobDecodeError(f"flows are embedded more than {MAX_NESTING_DEPTH} levels deep")
    for node in nodes:
        if node.nodes is None:
            yield FlowJob(prefix + node.id, node)
        else:
            yield from _flatten_jobs(node.nodes, f"{prefix}{node.id}:", depth + 1)


def _mark_blocked_jobs(
    siblings: Sequence[FlowNode], states: dict[str, TaskState], handled_failures: set[str], prefix: str = ""
) -> bool:
    """Mark the unstarted jobs downstream of a failure as BLOCKED, and return whether any of `siblings` failed.

    Azkaban also cancels jobs that do not depend on the failed job; those are not marked.
    """
    downstream = defaultdict(list)
    failed_ids = []
    for node in siblings:
        has_succeeded = node.status in ("SUCCEEDED", "FAILED_SUCCEEDED")
        if not has_succeeded:  # A job that ran under `all_done` does not propagate the failure.
            for upstream in node.in_nodes or ():
                downstream[upstream].append(node.id)
        if node.nodes is None:
            has_failed = states[prefix + node.id] is TaskState.FAILED and prefix + node.id not in handled_failures
        else:
            has_failed = (
                _mark_blocked_jobs(node.nodes, states, handled_failures, f"{prefix}{node.id}:")
                or node.status in _FAILED_STATUSES
            )
        if has_failed and not has_succeeded:
            failed_ids.append(node.id)
    blocked_ids = find_descendants(downstream, failed_ids)
    for name, _ in _flatten_jobs([node for node in siblings if node.id in blocked_ids], prefix):
        if states[name] is TaskState.PENDING:
            states[name] = TaskState.BLOCKED
    return bool(failed_ids)


def _get_task_state(node: FlowNode, run_state: RunState) -> TaskState:
    status = node.status
    if status == "SUCCEEDED":
        return TaskState.SUCCEEDED
    if status in _FAILED_STATUSES or status == "FAILED_SUCCEEDED":
        return TaskState.FAILED
    if status in _DISABLED_STATUSES:
        return TaskState.SKIPPED
    if status == "KILLED":
        return TaskState.KILLED
    if status not in _RUNNING_STATUSES and not node.attempt:
        return TaskState.PENDING  # cancelled or never started
    if run_state in OPEN_STATES:
        return TaskState.RUNNING
    return TaskState.FAILED if run_state is RunState.FAILED else TaskState.KILLED  # the executor was lost mid-job


def _get_duration(node: FlowNode) -> float:
    start_time, end_time = to_epoch_seconds(node.start_time), to_epoch_seconds(node.end_time)
    return end_time - start_time if start_time and end_time else 0.0
