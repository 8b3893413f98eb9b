"""The generator of a data warehouse fleet of any size, with five layers across several business lines."""

import math
from collections import Counter, defaultdict
from dataclasses import replace
from datetime import time
from random import Random

from healthmon.demo.fleet import SimulatedFleet, SimulatedTask, SimulatedWorkflow

SUBJECTS = {
    "trade": ["orders", "payments", "refunds", "carts", "coupons", "gmv"],
    "member": ["accounts", "logins", "points", "retention", "profiles", "tiers"],
    "logistics": ["shipments", "stock", "routes", "returns", "couriers", "depots"],
    "marketing": ["campaigns", "clicks", "leads", "spend", "channels", "funnels"],
    "finance": ["invoices", "ledger", "settlements", "tax", "revenue", "budgets"],
    "content": ["articles", "views", "comments", "searches", "ratings", "videos"],
}
# Each layer's share of the scheduled workflows, and the layers that it reads.
LAYERS = {
    "ods": (0.36, ()),
    "dim": (0.10, ("ods",)),
    "dwd": (0.22, ("ods", "dim")),
    "dws": (0.16, ("dwd", "dim")),
    "ads": (0.16, ("dws", "dwd")),
}
TASK_NAMES = {
    "ods": ("extract", "load", "check_counts"),
    "dim": ("snapshot", "merge", "publish"),
    "dwd": ("clean", "join", "publish"),
    "dws": ("prepare", "aggregate", "publish"),
    "ads": ("prepare", "build", "export"),
}
WORKFLOWS_PER_PROJECT = 150
CHILD_SHARE = 0.03
MIDNIGHT_SHARE = 0.17
FLAKY_SHARE = 0.03
MONTH_END_SHARE = 0.12
NOISE = 0.07


def generate_warehouse_fleet(
    size: int,
    seed: int = 0,
    *,
    task_count: int | None = None,
    hourly_share: float = 0.06,
    core_share: float = 0.05,
    zone: str = "Asia/Shanghai",
) -> SimulatedFleet:
    """Generate a fleet of `size` workflows.

    `task_count` fixes the number of tasks per workflow. `hourly_share` and `core_share` are fractions of `size`.
    """
    builder = _WarehouseBuilder(size, Random(seed), task_count)
    for _ in range(round(size * hourly_share)):
        builder.add_hourly_workflow()
    child_count = round(size * CHILD_SHARE)
    daily_count = size - len(builder.workflows) - child_count
    layers = sorted(
        builder.rng.choices(list(LAYERS), [share for share, _ in LAYERS.values()], k=daily_count),
        key=list(LAYERS).index,
    )
    parent_indexes = set(builder.rng.sample(range(daily_count // 2, daily_count), child_count))
    for index, layer in enumerate(layers):
        builder.add_daily_workflow(layer, has_child=index in parent_indexes)
    return _select_core_workflows(SimulatedFleet(builder.workflows, zone), builder, round(size * core_share))


class _WarehouseBuilder:
    def __init__(self, size: int, rng: Random, task_count: int | None) -> None:
        self.rng = rng
        self.workflows: list[SimulatedWorkflow] = []
        self.start_offsets: dict[str, int] = {}  # of daily workflows, in seconds after midnight
        self._task_count = task_count
        business_lines = list(SUBJECTS)[: max(1, size // 12)]
        projects_per_line = math.ceil(size / WORKFLOWS_PER_PROJECT / len(business_lines))
        self._projects = [
            (business_line, f"{business_line}_{number}" if number > 1 else business_line)
            for business_line in business_lines
            for number in range(1, projects_per_line + 1)
        ]
        self._names_by_layer: dict[tuple[str, str], list[str]] = defaultdict(list)
        self._name_counts: Counter[str] = Counter()

    def add_hourly_workflow(self) -> None:
        business_line, project = self.rng.choice(self._projects)
        minute = self.rng.choice([0, 0, 0, 5, 10, 15, 30])
        self._add_workflow(
            self._generate_name("ods", business_line, "_hourly"),
            f"0 {minute} * * * ? *",
            project,
            self._build_task_graph("ods", 40, []),
        )

    def add_daily_workflow(self, layer: str, has_child: bool) -> None:
        rng = self.rng
        business_line, project = rng.choice(self._projects)
        name = self._generate_name(layer, business_line)
        upstreams = {
            rng.choice(choices): None
            for source in LAYERS[layer][1][: rng.choice([1, 2])]
            if (
                choices := self._names_by_layer[
                    project if rng.random() < 0.9 else rng.choice(self._projects)[1], source
                ]
            )
        }
        minutes = 0 if rng.random() < MIDNIGHT_SHARE else 5 * round(rng.uniform(1, 14) + 8 * list(LAYERS).index(layer))
        tasks = self._build_task_graph(layer, rng.lognormvariate(5.6, 0.45), list(upstreams))
        if has_child:
            self._add_workflow(f"{name}_quality", None, project, self._build_task_graph("dws", 45, []))
            tasks[-1] = SimulatedTask(
                "run_quality_checks", predecessor_names=tasks[-1].predecessor_names, child_workflow=f"{name}_quality"
            )
        month_end_factor = rng.uniform(1.5, 3) if rng.random() < MONTH_END_SHARE else 1.0
        self._add_workflow(name, f"0 {minutes % 60} {minutes // 60} * * ? *", project, tasks, month_end_factor)
        self.start_offsets[name] = 60 * minutes
        self._names_by_layer[project, layer].append(name)

    def _add_workflow(
        self, name: str, cron: str | None, project: str, tasks: list[SimulatedTask], month_end_factor: float = 1.0
    ) -> None:
        owner = f"{project}_{self.rng.choice(['etl', 'bi'])}"
        self.workflows.append(
            SimulatedWorkflow(name, cron, tasks, project, owner, noise=NOISE, month_end_factor=month_end_factor)
        )

    def _generate_name(self, layer: str, business_line: str, suffix: str = "") -> str:
        choices = [f"{layer}_{business_line}_{subject}{suffix}" for subject in SUBJECTS[business_line]]
        name = min(self.rng.sample(choices, len(choices)), key=self._name_counts.__getitem__)
        self._name_counts[name] += 1
        return name if self._name_counts[name] == 1 else f"{name}_{self._name_counts[name]}"

    def _build_task_graph(self, layer: str, seconds: float, upstreams: list[str]) -> list[SimulatedTask]:
        """Return the wait tasks, followed by one task, a group of parallel tasks, and a task that joins them."""
        rng = self.rng
        wait_tasks = [SimulatedTask(f"wait_{name}", predecessor_names=(), upstream_workflow=name) for name in upstreams]
        parallel_count = (
            max(1, self._task_count - len(wait_tasks) - 2) if self._task_count else rng.choice([1, 1, 2, 3, 4])
        )
        first, middle, last = TASK_NAMES[layer]
        parallel = (
            tuple(f"{middle}_{number}" for number in range(1, parallel_count + 1)) if parallel_count > 1 else (middle,)
        )
        predecessors_by_name = {
            first: tuple(wait.name for wait in wait_tasks),
            **dict.fromkeys(parallel, (first,)),
            last: parallel,
        }
        retries = rng.choice([0, 1, 2, 2, 3])
        flaky_task = rng.choice(list(predecessors_by_name)) if retries and rng.random() < FLAKY_SHARE / 0.8 else None
        pooled_task = first if layer == "ods" and len(self.workflows) < 20 else None
        return wait_tasks + [
            SimulatedTask(
                name,
                round(seconds * rng.uniform(0.4, 1.8)),
                predecessor_names,
                retries,
                failure_probability=rng.uniform(0.05, 0.3) if name == flaky_task else 0.0,
                is_pooled=name == pooled_task,
            )
            for name, predecessor_names in predecessors_by_name.items()
        ]


def _select_core_workflows(fleet: SimulatedFleet, builder: _WarehouseBuilder, core_count: int) -> SimulatedFleet:
    """Return `fleet` with at least `core_count` core workflows, including dependencies.

    Workflows of the `ads` layer are selected first. Two of every three selected workflows get a deadline.
    """
    candidates = builder.rng.sample(list(builder.start_offsets), len(builder.start_offsets))
    core_workflows: dict[str, SimulatedWorkflow] = {}
    core_names: set[str] = set()
    for name in sorted(candidates, key=lambda name: not name.startswith("ads")):
        if len(core_names) >= core_count:
            break
        core_names |= fleet.get_dependency_closure([name])
        deadline = _draw_deadline(fleet, builder, name) if len(core_workflows) % 3 < 2 else None
        core_workflows[name] = replace(fleet[name], is_core=True, done_by=deadline)
    return SimulatedFleet([core_workflows.get(workflow.name, workflow) for workflow in builder.workflows], fleet.zone)


def _draw_deadline(fleet: SimulatedFleet, builder: _WarehouseBuilder, name: str) -> time:
    """Return a random deadline, rounded up to half an hour, that leaves a margin on a slow month-end day."""

    def estimate_finish_time(name: str) -> float:
        workflow = fleet[name]
        ready_time = max([builder.start_offsets[name], *map(estimate_finish_time, workflow.upstreams)])
        return ready_time + 1.3 * workflow.month_end_factor * fleet.compute_nominal_runtime(name)

    half_hours = min(47, math.ceil((estimate_finish_time(name) + builder.rng.uniform(900, 3600)) / 1800))
    return time(half_hours // 2, 30 * (half_hours % 2))
