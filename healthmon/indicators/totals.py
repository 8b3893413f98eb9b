"""The indicators of several workflows, aggregated."""

from collections.abc import Iterable
from statistics import fmean

from healthmon.model.base import Record
from healthmon.model.indicators import IndicatorCounts
from healthmon.model.status import WorkflowSnapshot


class AggregateIndicators(Record, frozen=True):
    """The aggregated indicators of several workflows."""

    window: IndicatorCounts
    day: IndicatorCounts
    hour: IndicatorCounts
    last_week: IndicatorCounts
    fluctuation: float | None

    @classmethod
    def aggregate_snapshots(cls, snapshots: Iterable[WorkflowSnapshot]) -> "AggregateIndicators":
        indicators = [snapshot.indicators for snapshot in snapshots if snapshot.indicators]
        fluctuations = [item.fluctuation for item in indicators if item.fluctuation is not None]
        return cls(
            IndicatorCounts.sum_counts([item.window for item in indicators]),
            IndicatorCounts.sum_counts([item.day for item in indicators]),
            IndicatorCounts.sum_counts([item.hour for item in indicators]),
            IndicatorCounts.sum_counts([item.last_week for item in indicators]),
            fmean(fluctuations) if fluctuations else None,
        )
