"""The current samples, and the cached response body of `/metrics`.

The body is rendered when the state changes, so a scrape does no rendering.
"""

import threading
from collections.abc import Collection, Iterable, Iterator
from typing import Any

from isal import igzip
from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest

from healthmon.export import metrics
from healthmon.export.fleet_series import FleetSeries
from healthmon.export.metrics import MetricGroup, ServiceMetrics
from healthmon.export.samples import GroupSubjects, MetricSubject, Sample, generate_samples
from healthmon.export.text_format import render_families
from healthmon.model.sources import SourceState
from healthmon.topology.fleet import Fleet

_REFRESH_INTERVAL_SECONDS = 15.0


class MetricsExposition:
    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self._series = FleetSeries(fleet)
        self._process_registry = CollectorRegistry()
        ProcessCollector(registry=self._process_registry)
        self._cache_key: object = None
        self._groups: list[GroupSubjects] = []
        self._rendered_groups = self._groups
        self.has_all_sources = False  # whether `_groups` has the indicators of every readable source
        self._render_lock = threading.Lock()
        self.compressed_body = igzip.compress(b"")
        self.is_complete = False  # True once the body has the indicators of every readable source

    def update_subjects(self, sources: Collection[str], service_metrics: ServiceMetrics) -> None:
        """Capture the current state of `sources` and the service. The fleet must not be modified during the call."""
        states = [self._fleet.sources[name] for name in sources]
        # Ages and process metrics change continuously, even on a replica without sources, so they are refreshed only
        # every `_REFRESH_INTERVAL_SECONDS`.
        cache_key = (
            [state.revision for state in states],
            self._fleet.graph,
            sources,
            service_metrics.now // _REFRESH_INTERVAL_SECONDS,
            list(render_families(_build_service_groups(service_metrics._replace(now=0.0)))),
        )
        if cache_key != self._cache_key:
            self._cache_key = cache_key
            self._series.update_series(sources)
            self._groups = (
                self._series.get_groups() + _build_source_groups(states) + _build_service_groups(service_metrics)
            )
        self.has_all_sources = all(state.loaded or state.error for state in self._fleet.sources.values())

    def render_body(self) -> None:
        """Render and compress the latest captured state, if it is new. This does not read the fleet."""
        with self._render_lock:
            has_all_sources, groups = self.has_all_sources, self._groups  # the reverse of the order of assignment
            if groups is not self._rendered_groups:
                body = b"".join([*render_families(groups), generate_latest(self._process_registry)])
                self.compressed_body, self._rendered_groups = igzip.compress(body, 1), groups
            self.is_complete = has_all_sources

    def generate_samples(self) -> Iterator[Sample]:
        """Yield the samples of the latest captured state, and the current process metrics."""
        for group, subjects in self._groups:
            yield from generate_samples(group, subjects)
        for family in self._process_registry.collect():
            yield from ((sample.name, tuple(sample.labels.items()), sample.value) for sample in family.samples)


def _build_group(group: MetricGroup[Any], states: Iterable[tuple[tuple[str, ...], object]]) -> GroupSubjects:
    """Return `group` with one subject for each distinct tuple of label values in `states`."""
    return group, [MetricSubject(label_values, state) for label_values, state in dict(states).items()]


def _build_source_groups(states: list[SourceState]) -> list[GroupSubjects]:
    # Omit the health of a source whose last poll failed, because it is stale.
    healths = [(state.name, state.health) for state in states if state.health and not state.error]
    return [
        _build_group(metrics.SCHEDULER, [((name,), health) for name, health in healths]),
        _build_group(
            metrics.SERVER,
            [((name, server.role, server.host), server) for name, health in healths for server in health.servers],
        ),
        _build_group(metrics.POOL, [((name, pool.name), pool) for name, health in healths for pool in health.pools]),
        _build_group(metrics.DATABASE, [((name,), health.database) for name, health in healths if health.database]),
        _build_group(metrics.POLLS, [((state.name,), state) for state in states]),
    ]


def _build_service_groups(service_metrics: ServiceMetrics) -> list[GroupSubjects]:
    incidents = [
        (
            (incident.id, team, incident.primary_finding.kind.value, incident.source, incident.project, incident.name),
            incident,
        )
        for incident in service_metrics.incidents
        for team in incident.notifications
    ]
    return [_build_group(metrics.INCIDENT, incidents), _build_group(metrics.SERVICE, [((), service_metrics)])]
