"""Values that require a pass over the whole fleet, cached for each fleet version."""

import heapq
from functools import cached_property
from operator import attrgetter

from healthmon.indicators.totals import AggregateIndicators
from healthmon.model.status import WorkflowSnapshot
from healthmon.reports.indicators import compute_ranking_key
from healthmon.topology.config_checks import ConfigWarning, find_config_warnings
from healthmon.topology.fleet import Fleet

_LEAST_HEALTHY_COUNT = 10


class FleetSummary:
    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self.version, self.graph = fleet.version, fleet.graph

    @cached_property
    def snapshots(self) -> list[WorkflowSnapshot]:
        """The visible workflows in order of ref, so that every replica breaks the ties of a later sort equally."""
        return sorted(self._fleet.list_visible_snapshots(), key=attrgetter("source", "workflow.key"))

    @cached_property
    def totals(self) -> AggregateIndicators:
        return AggregateIndicators.aggregate_snapshots(self.snapshots)

    @cached_property
    def least_healthy_workflows(self) -> list[WorkflowSnapshot]:
        return [
            snapshot
            for snapshot in heapq.nlargest(_LEAST_HEALTHY_COUNT, self.snapshots, key=compute_ranking_key)
            if any(compute_ranking_key(snapshot))
        ]

    @cached_property
    def config_warnings(self) -> list[ConfigWarning]:
        return find_config_warnings(self._fleet)
