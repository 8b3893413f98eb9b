"""Records of a workflow's indicators and of the counts from which they are computed."""

from collections.abc import Iterable

from msgspec.structs import astuple

from healthmon.model.base import Record


class IndicatorCounts(Record, frozen=True):
    succeeded: int = 0
    failed: int = 0
    killed: int = 0
    open: int = 0
    recovered: int = 0
    failed_upstream: int = 0
    tasks_succeeded: int = 0
    tasks_failed: int = 0
    tasks_retried: int = 0
    tasks_blocked: int = 0
    blocked_runs: int = 0
    wait_seconds: float = 0.0
    on_time: int = 0
    late: int = 0
    missed: int = 0
    unknown: int = 0

    @classmethod
    def sum_counts(cls, counts: Iterable["IndicatorCounts"]) -> "IndicatorCounts":
        return cls(*map(sum, zip(*map(astuple, counts), strict=True)))

    @property
    def run_count(self) -> int:
        return self.succeeded + self.failed + self.killed + self.open

    @property
    def own_failure_count(self) -> int:
        """The count of failures that are not inherited from an upstream, which is the sort key of rankings."""
        return self.failed + self.recovered - self.failed_upstream

    @property
    def fire_time_count(self) -> int:
        return self.on_time + self.late + self.missed

    @property
    def failure_rate(self) -> float | None:
        return _compute_ratio(self.failed + self.recovered, self.succeeded + self.failed)

    @property
    def task_failure_rate(self) -> float | None:
        return _compute_ratio(self.tasks_failed, self.tasks_succeeded + self.tasks_failed)

    @property
    def blocked_rate(self) -> float | None:
        return _compute_ratio(self.blocked_runs, self.run_count)

    @property
    def misfire_rate(self) -> float | None:
        return _compute_ratio(self.late + self.missed, self.fire_time_count)


def _compute_ratio(numerator: int, denominator: int) -> float | None:
    return numerator / denominator if denominator else None


class WorkflowIndicators(Record, frozen=True):
    window: IndicatorCounts = IndicatorCounts()
    day: IndicatorCounts = IndicatorCounts()
    hour: IndicatorCounts = IndicatorCounts()
    last_week: IndicatorCounts = IndicatorCounts()  # the same window, ending seven days ago
    last_runtime: float | None = None
    baseline: float | None = None
    fluctuation: float | None = None
    drift: float | None = None  # median runtime of the latest runs divided by that of the older sampled runs
    task_failures: dict[str, int] | None = None
    schedule_error: str = ""
    expires: float | None = None  # the next time at which a run or fire time leaves a window
