"""Definitions of the simulated workflows and tasks."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import time
from functools import cached_property
from graphlib import TopologicalSorter

from healthmon.model.workflows import Dialect, Schedule
from healthmon.schedules import Timetable, build_timetable


@dataclass(frozen=True, slots=True, eq=False)
class SimulatedTask:
    name: str
    duration_seconds: float = 60.0
    predecessor_names: tuple[str, ...] | None = None  # earlier tasks; default: the previous task
    retries: int = 0
    retry_minutes: int = 1
    failure_probability: float = 0.0  # per attempt
    upstream_workflow: str | None = None  # wait for this workflow's run of the same day
    is_hourly_dependency: bool = False  # wait for the run of the same hour instead
    child_workflow: str | None = None  # the sub-workflow that this task runs
    is_pooled: bool = False  # occupies a slot in the fleet's only pool


@dataclass(frozen=True, eq=False)
class SimulatedWorkflow:
    name: str
    cron: str | None  # in Quartz's dialect; None for a sub-workflow
    tasks: Sequence[SimulatedTask] = (SimulatedTask("run"),)
    project: str = "warehouse"
    owner: str = "data_platform"
    is_core: bool = False  # named by a core rule; `SimulatedFleet.core_names` adds the dependencies
    done_by: time | None = None
    noise: float = 0.0  # the relative standard deviation of task durations
    month_end_factor: float = 1.0  # the duration multiplier on the last day of a month

    @cached_property
    def predecessors(self) -> tuple[tuple[int, ...], ...]:
        """For each task, the indexes of the tasks that must succeed first."""
        indexes_by_name: dict[str, int] = {}
        predecessor_indexes = []
        for index, task in enumerate(self.tasks):
            predecessor_names = list(indexes_by_name)[-1:] if task.predecessor_names is None else task.predecessor_names
            if task.name in indexes_by_name or not all(name in indexes_by_name for name in predecessor_names):
                raise ValueError(
                    f"task {self.name}.{task.name} with predecessors {list(predecessor_names)}: expected a unique name "
                    f"and predecessors among the earlier tasks {list(indexes_by_name)}"
                )
            predecessor_indexes.append(tuple(indexes_by_name[name] for name in predecessor_names))
            indexes_by_name[task.name] = index
        return tuple(predecessor_indexes)

    @cached_property
    def worker_tasks(self) -> list[SimulatedTask]:
        return [task for task in self.tasks if not task.upstream_workflow and not task.child_workflow]

    @cached_property
    def upstreams(self) -> list[str]:
        return [task.upstream_workflow for task in self.tasks if task.upstream_workflow]

    @cached_property
    def children(self) -> list[str]:
        return [task.child_workflow for task in self.tasks if task.child_workflow]


class SimulatedFleet:
    def __init__(self, workflows: Iterable[SimulatedWorkflow], zone: str = "Asia/Shanghai") -> None:
        workflows_by_name = {workflow.name: workflow for workflow in workflows}
        dependencies = {name: workflow.upstreams + workflow.children for name, workflow in workflows_by_name.items()}
        if unknown_names := {name for names in dependencies.values() for name in names} - workflows_by_name.keys():
            raise ValueError(f"undefined dependency: the fleet has no workflow named {min(unknown_names)}")
        self.zone = zone
        # Topological order: each workflow follows its upstreams and sub-workflows.
        self.workflows = {name: workflows_by_name[name] for name in TopologicalSorter(dependencies).static_order()}
        self.parents = {child: workflow for workflow in workflows_by_name.values() for child in workflow.children}
        self.upstream_names = {name for workflow in workflows_by_name.values() for name in workflow.upstreams}
        if upstream_children := self.upstream_names & self.parents.keys():
            raise ValueError(f"upstream_workflow {min(upstream_children)!r} is a sub-workflow; use its parent instead")
        self.core_names = self.get_dependency_closure(
            name for name, workflow in workflows_by_name.items() if workflow.is_core
        )
        self.timetables: dict[str, Timetable] = {
            cron: build_timetable(Schedule(Dialect.QUARTZ, cron, zone))
            for cron in {workflow.cron for workflow in workflows_by_name.values() if workflow.cron}
        }

    def __getitem__(self, name: str) -> SimulatedWorkflow:
        return self.workflows[name]

    def get_dependency_closure(self, names: Iterable[str]) -> set[str]:
        """Return `names` and their transitive upstreams and sub-workflows."""
        closure: set[str] = set()
        pending_names = list(names)
        while pending_names:
            if (name := pending_names.pop()) not in closure:
                closure.add(name)
                pending_names += self[name].upstreams + self[name].children
        return closure

    def list_fire_times(self, name: str, since: float, until: float) -> list[int]:
        """Return the fire times in [since, until) of workflow `name`, or of its parent if it is a sub-workflow."""
        if cron := self[name].cron:
            return [int(fire_time) for fire_time in self.timetables[cron].list_times(since - 1, until - 1)]
        return self.list_fire_times(self.parents[name].name, since, until) if name in self.parents else []

    def compute_nominal_runtime(self, name: str) -> float:
        """Return the duration of the workflow's critical path, without wait time, noise or the month-end factor."""
        end_offsets: list[float] = []
        for task, predecessor_indexes in zip(self[name].tasks, self[name].predecessors, strict=True):
            duration = (
                self.compute_nominal_runtime(task.child_workflow)
                if task.child_workflow
                else 0
                if task.upstream_workflow
                else task.duration_seconds
            )
            end_offsets.append(max((end_offsets[index] for index in predecessor_indexes), default=0) + duration)
        return max(end_offsets)

    def build_core_rules(self) -> list[dict[str, str]]:
        """Return the `core:` section of a config file for this fleet."""
        return [
            {"workflow": name} | ({"done_by": f"{workflow.done_by:%H:%M}"} if workflow.done_by else {})
            for name, workflow in self.workflows.items()
            if workflow.is_core
        ]
