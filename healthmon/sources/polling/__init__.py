"""The polling protocol that all sources share. A scheduler's package implements only a `SchedulerReader`."""

from healthmon.sources.polling.cursor import HistoryLoad
from healthmon.sources.polling.high_water_mark import HighWaterMark
from healthmon.sources.polling.poll import Poll
from healthmon.sources.polling.reader import HistoryPage, SchedulerReader
from healthmon.sources.polling.round_robin import RoundRobinQueue
from healthmon.sources.polling.row_query import RowId, RowQuery
from healthmon.sources.polling.source import PollingSource
from healthmon.sources.polling.timer import has_elapsed
from healthmon.sources.polling.tracked_runs import TrackedRun

__all__ = [
    "HighWaterMark",
    "HistoryLoad",
    "HistoryPage",
    "Poll",
    "PollingSource",
    "RoundRobinQueue",
    "RowId",
    "RowQuery",
    "SchedulerReader",
    "TrackedRun",
    "has_elapsed",
]
