"""The series of workflows and their aggregates, rebuilt only where the state changed."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from typing import NamedTuple

from healthmon.export import metrics
from healthmon.export.metrics import WorkflowCounts, WorkflowMetrics
from healthmon.export.samples import GroupSubjects, MetricSubject
from healthmon.export.text_format import format_labels
from healthmon.indicators.totals import AggregateIndicators
from healthmon.model.indicators import IndicatorCounts
from healthmon.model.status import WorkflowSnapshot
from healthmon.model.workflows import Ref, WorkflowState
from healthmon.topology.fleet import Fleet
from healthmon.topology.graph import DependencyGraph
from healthmon.utils.units import DAY, format_duration

_WORST_WORKFLOW_COUNT = 20


class _WorkflowLabels(NamedTuple):
    values: tuple[str, ...]
    text: str
    info_subject: MetricSubject
    is_core: bool


class _ProjectAggregate(NamedTuple):
    windows: dict[str, IndicatorCounts]
    workflow_counts: WorkflowCounts
    worst_workflows: list[tuple[int, Ref]]
    window_subjects: list[MetricSubject]
    counts_subject: MetricSubject


class FleetSeries:
    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        window = fleet.settings.window
        self._window_label = "24h" if window == DAY else format_duration(window).replace(" ", "")
        self._graph: DependencyGraph | None = None
        self._sources: Collection[str] = ()
        self._labels: dict[Ref, _WorkflowLabels] = {}
        self._refs_by_project: defaultdict[tuple[str, str], list[Ref]] = defaultdict(list)
        self._applied_snapshots: dict[Ref, WorkflowSnapshot] = {}
        self._workflow_subjects: dict[Ref, MetricSubject] = {}
        self._info_subjects: dict[Ref, MetricSubject] = {}
        self._task_subjects: dict[Ref, MetricSubject] = {}
        self._projects: dict[tuple[str, str], _ProjectAggregate] = {}

    def update_series(self, sources: Collection[str]) -> None:
        fleet = self._fleet
        stale_projects = (
            self._rebuild_labels(sources) if fleet.graph is not self._graph or sources != self._sources else set()
        )
        applied = self._applied_snapshots
        for ref, snapshot in [item for item in fleet.snapshots.items() if applied.get(item[0]) is not item[1]]:
            applied[ref] = snapshot
            if snapshot.source in sources:
                self._update_workflow(ref, snapshot)
                stale_projects.add((snapshot.source, snapshot.workflow.project))
        for project in stale_projects:
            self._aggregate_project(project)

    def get_groups(self) -> list[GroupSubjects]:
        """Return the subjects of each metric group, in new lists that a later update does not modify."""
        by_source: defaultdict[str, list[_ProjectAggregate]] = defaultdict(list)
        for (source, _), project in self._projects.items():
            by_source[source].append(project)
        window_subjects, counts_subjects, worst_subjects = [], [], []
        for source, projects in by_source.items():
            totals = {
                name: IndicatorCounts.sum_counts([aggregate.windows[name] for aggregate in projects])
                for name in projects[0].windows
            }
            window_subjects += _build_window_subjects((source,), totals)
            workflow_counts = WorkflowCounts(
                sum(aggregate.workflow_counts.core_count for aggregate in projects),
                sum(aggregate.workflow_counts.non_core_count for aggregate in projects),
                sum(aggregate.workflow_counts.unreadable_schedule_count for aggregate in projects),
                [value for aggregate in projects for value in aggregate.workflow_counts.fluctuations],
            )
            counts_subjects.append(MetricSubject((source,), workflow_counts))
            for _, ref in heapq.nlargest(
                _WORST_WORKFLOW_COUNT, (rank for aggregate in projects for rank in aggregate.worst_workflows)
            ):
                if indicators := self._applied_snapshots[ref].indicators:
                    worst_subjects.append(MetricSubject(self._labels[ref].values, indicators.window))
        return [
            (metrics.WORKFLOW, list(self._workflow_subjects.values())),
            (metrics.WORKFLOW_INFO, list(self._info_subjects.values())),
            (metrics.TASK, list(self._task_subjects.values())),
            (metrics.WORST_WORKFLOWS, worst_subjects),
            (
                metrics.PROJECT_WINDOWS,
                [item for project in self._projects.values() for item in project.window_subjects],
            ),
            (metrics.PROJECT, [project.counts_subject for project in self._projects.values()]),
            (metrics.SOURCE_WINDOWS, window_subjects),
            (metrics.SOURCE, counts_subjects),
            (metrics.CONFIGURED_WINDOW, [MetricSubject((self._window_label,), None)]),
        ]

    def _rebuild_labels(self, sources: Collection[str]) -> set[tuple[str, str]]:
        """Rebuild the labels from the current graph, and return the projects that must be aggregated again."""
        fleet, previous_labels, previous_refs = self._fleet, self._labels, self._refs_by_project
        self._graph, self._sources = fleet.graph, sources
        self._labels, self._refs_by_project = {}, defaultdict(list)
        owned_snapshots = [snapshot for snapshot in fleet.snapshots.values() if snapshot.source in sources]
        existing = [snapshot for snapshot in owned_snapshots if snapshot.workflow.state is not WorkflowState.DELETED]
        names = assign_unique_names(existing)
        for snapshot in owned_snapshots:
            self._refs_by_project[snapshot.source, snapshot.workflow.project].append(snapshot.ref)
        for snapshot in existing:
            labels, previous = self._build_labels(snapshot, names[snapshot.ref]), previous_labels.get(snapshot.ref)
            if previous and previous.info_subject.label_values == labels.info_subject.label_values:
                labels = previous  # the info metric has every label, and its subject may already be rendered
            else:
                self._applied_snapshots.pop(snapshot.ref, None)
            self._labels[snapshot.ref] = labels
        for ref in previous_labels.keys() - self._labels.keys():
            for subjects in self._workflow_subjects, self._info_subjects, self._task_subjects, self._applied_snapshots:
                subjects.pop(ref, None)
        for ref in self._applied_snapshots.keys() - fleet.snapshots.keys():
            del self._applied_snapshots[ref]
        return {
            key
            for key in previous_refs.keys() | self._refs_by_project.keys()
            if previous_refs.get(key) != self._refs_by_project.get(key)
        }

    def _build_labels(self, snapshot: WorkflowSnapshot, name: str) -> _WorkflowLabels:
        workflow, is_core = snapshot.workflow, self._fleet.is_core(snapshot.ref)
        info_values = (
            str(is_core).lower(),
            self._fleet.graph.get_team(snapshot.ref),
            workflow.state.value,
            workflow.url,
        )
        values = snapshot.source, workflow.project, name
        text = format_labels(zip(metrics.WORKFLOW.labels, values, strict=True))
        return _WorkflowLabels(values, text, MetricSubject(values + info_values, None), is_core)

    def _update_workflow(self, ref: Ref, snapshot: WorkflowSnapshot) -> None:
        labels = self._labels.get(ref)
        is_exported = labels and (labels.is_core or self._fleet.settings.metrics.workflows == "all")
        if not (labels and is_exported and snapshot.status and snapshot.indicators):
            for subjects in self._workflow_subjects, self._info_subjects, self._task_subjects:
                subjects.pop(ref, None)
            return
        workflow_metrics = WorkflowMetrics(snapshot.status, snapshot.indicators)
        self._workflow_subjects[ref] = MetricSubject(labels.values, workflow_metrics, labels.text)
        self._info_subjects[ref] = labels.info_subject
        if labels.is_core:
            self._task_subjects[ref] = MetricSubject(labels.values, workflow_metrics, labels.text)
        else:
            self._task_subjects.pop(ref, None)

    def _aggregate_project(self, key: tuple[str, str]) -> None:
        snapshots = self._fleet.snapshots
        indicators_by_ref = {
            ref: item for ref in self._refs_by_project.get(key, ()) if (item := snapshots[ref].indicators)
        }
        if not indicators_by_ref:
            self._projects.pop(key, None)
            return
        totals = AggregateIndicators.aggregate_snapshots([snapshots[ref] for ref in indicators_by_ref])
        existing = [(ref, indicators) for ref, indicators in indicators_by_ref.items() if ref in self._labels]
        core_count = sum(self._labels[ref].is_core for ref, _ in existing)
        unreadable_count = sum(bool(indicators.schedule_error) for _, indicators in existing)
        failing = [
            (indicators.window.own_failure_count, ref)
            for ref, indicators in existing
            if indicators.window.own_failure_count
        ]
        fluctuations = [item.fluctuation for item in indicators_by_ref.values() if item.fluctuation is not None]
        windows = {"1h": totals.hour, "24h": totals.day, self._window_label: totals.window}
        counts = WorkflowCounts(core_count, len(existing) - core_count, unreadable_count, fluctuations)
        self._projects[key] = _ProjectAggregate(
            windows,
            counts,
            heapq.nlargest(_WORST_WORKFLOW_COUNT, failing),
            _build_window_subjects(key, windows),
            MetricSubject(key, counts),
        )


def assign_unique_names(snapshots: Sequence[WorkflowSnapshot]) -> dict[Ref, str]:
    """Return a name for each workflow that is unique in its project, appending the key to duplicates.

    Prometheus silently keeps only one of two series with the same labels.
    """
    counts = Counter((snapshot.source, snapshot.workflow.project, snapshot.workflow.name) for snapshot in snapshots)
    used_names = set(counts)
    names = {}
    for snapshot in snapshots:
        project_key, name = (snapshot.source, snapshot.workflow.project), snapshot.workflow.name
        if counts[*project_key, name] > 1:
            while (*project_key, name) in used_names:  # another workflow may already have the suffixed name
                name = f"{name} ({snapshot.workflow.key})"
            used_names.add((*project_key, name))
        names[snapshot.ref] = name
    return names


def _build_window_subjects(label_values: tuple[str, ...], windows: dict[str, IndicatorCounts]) -> list[MetricSubject]:
    return [MetricSubject((*label_values, name), counts) for name, counts in windows.items()]
