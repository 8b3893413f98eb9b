"""The set of open incidents, which assigns each finding to the incident of its root cause."""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence

from msgspec.structs import replace

from healthmon.indicators.runs import list_open_waits
from healthmon.model.findings import (
    BackfillFailureFinding,
    BaseFinding,
    BlockedFinding,
    DeadlineFinding,
    DemotedFinding,
    DisabledFinding,
    FailedFinding,
    Finding,
    FindingKind,
    FindingT,
    InheritedFailureFinding,
    ManualFailureFinding,
    MissedFinding,
    NonPagingFinding,
    RunFinding,
    SchedulerDownFinding,
    SlowFinding,
    SourceDownFinding,
    StaleFinding,
    has_import_error,
)
from healthmon.model.incidents import Incident, IncidentGroup, RootCauseType, get_kind_rank
from healthmon.model.workflows import Ref
from healthmon.topology.fleet import Fleet
from healthmon.utils.units import DAY

_DOWN_CLASSES = (FailedFinding, InheritedFailureFinding, MissedFinding, SourceDownFinding, SchedulerDownFinding)
_ROOT_CAUSE_TYPES: dict[type[BaseFinding], RootCauseType] = {
    BackfillFailureFinding: RootCauseType.BACKFILL,
    ManualFailureFinding: RootCauseType.MANUAL_RUN,
    SourceDownFinding: RootCauseType.SOURCE_DOWN,
    SchedulerDownFinding: RootCauseType.SCHEDULER_DOWN,
}


class IncidentRegistry:
    """The incidents that are not yet closed."""

    def __init__(self, fleet: Fleet, incidents: Iterable[Incident] = ()) -> None:
        self._fleet = fleet
        self.open: dict[str, Incident] = {}
        self._by_group: dict[IncidentGroup, Incident] = {}  # only incidents that have not recovered
        self._by_workflow: defaultdict[Ref, dict[type[BaseFinding], Incident]] = defaultdict(dict)
        for incident in sorted(incidents, key=lambda incident: incident.opened_at):
            self.open[incident.id] = incident
            if incident.recovered_at is None:
                self._by_group[incident.group] = incident
            for finding in incident.findings.values():
                if finding.resolved_at is None or type(finding) not in self._by_workflow[finding.ref]:
                    self._by_workflow[finding.ref][type(finding)] = incident

    def get_open_finding(self, ref: Ref, finding_class: type[FindingT]) -> FindingT | None:
        incident = self._get_incidents(ref).get(finding_class)
        finding = incident.findings[ref, finding_class] if incident else None
        return finding if isinstance(finding, finding_class) and finding.resolved_at is None else None

    def is_down(self, ref: Ref) -> bool:
        """Return whether `ref` has an open failure, miss or outage finding in any incident."""
        return any(self.get_open_finding(ref, finding_class) for finding_class in _DOWN_CLASSES)

    def assign_findings(self, findings: Sequence[Finding], now: float) -> dict[str, Incident]:
        """Assign new and changed `findings` to incidents, and return the changed incidents by id."""
        changed_incidents: dict[str, Incident] = {}
        for finding in _sort_upstream_first(findings, self._list_root_cause_candidates):
            for incident in self._assign_finding(finding, now):
                changed_incidents[incident.id] = incident
        return changed_incidents

    def mark_recovered(self, incident: Incident, timestamp: float) -> None:
        incident.recovered_at = timestamp
        if self._by_group.get(incident.group) is incident:
            del self._by_group[incident.group]

    def close_incident(self, incident: Incident, timestamp: float) -> None:
        incident.closed_at = timestamp
        del self.open[incident.id]
        for finding in incident.findings.values():
            incidents_by_class = self._by_workflow[finding.ref]
            if incidents_by_class.get(type(finding)) is incident:
                del incidents_by_class[type(finding)]
            if not incidents_by_class:
                del self._by_workflow[finding.ref]

    def _get_incidents(self, ref: Ref) -> dict[type[BaseFinding], Incident]:
        """Return the incident that holds the latest finding of each class for `ref`."""
        return self._by_workflow.get(ref, {})

    def _assign_finding(self, finding: Finding, now: float) -> list[Incident]:
        finding_key, current_incident = finding.key, self._get_incidents(finding.ref).get(type(finding))
        existing = current_incident.findings[finding_key] if current_incident else None
        if current_incident and existing and existing.resolved_at is None:
            is_same_occurrence = finding.resolved_at is not None or (
                existing.occurred_at == finding.occurred_at
                and _list_upstream_refs(existing) == _list_upstream_refs(finding)
            )
            if existing.id != finding.id and finding.resolved_at is not None:
                return []  # an already resolved finding from older history
            # A recovered incident never pages, so an open core finding must move to another incident.
            needs_reassignment = (
                current_incident.recovered_at is not None
                and finding.resolved_at is None
                and self._fleet.is_core(finding.ref)
            )
            if (is_same_occurrence and not needs_reassignment) or (
                current_incident.is_root_cause(existing) and current_incident.recovered_at is None
            ):
                current_incident.findings[finding_key] = finding
                return [current_incident]
        elif finding.kind is FindingKind.DISABLED and (
            finding.resolved_at is not None or not self._is_reportable(finding)
        ):
            return []
        incident = self._find_root_cause_incident(finding) or self._get_or_create_incident(finding, now)
        incident.findings[finding_key] = finding
        self._by_workflow[finding.ref][type(finding)] = incident
        if current_incident and existing and current_incident is not incident and existing.resolved_at is None:
            if len(current_incident.findings) > 1:
                del current_incident.findings[finding_key]
            else:  # an incident needs at least one finding; resolve this copy, which receives no more updates
                current_incident.findings[finding_key] = replace(existing, resolved_at=now, is_abandoned=True)
            return [current_incident, incident]
        return [incident]

    def _is_reportable(self, finding: Finding) -> bool:
        """Return whether a `disabled` finding needs an incident. Pausing or deleting a non-core workflow is routine."""
        return has_import_error(finding) or isinstance(finding, DemotedFinding) or self._fleet.is_core(finding.ref)

    def _find_root_cause_incident(self, finding: Finding) -> Incident | None:
        if not isinstance(finding, RunFinding | DeadlineFinding | StaleFinding) or isinstance(
            finding, NonPagingFinding
        ):
            return None
        if not isinstance(finding, FailedFinding):
            outage = self._by_group.get(IncidentGroup(RootCauseType.SCHEDULER_DOWN, finding.source, ""))
            outage_finding = outage and outage.findings[(finding.source, ""), SchedulerDownFinding]
            if isinstance(outage_finding, SchedulerDownFinding) and _is_during_outage(outage_finding, finding):
                return outage
            if disabled_incident := self._find_workflow_incident(
                finding.ref, finding.occurred_at, required_kind=FindingKind.DISABLED
            ):
                return disabled_incident
        for ref in self._traverse_awaited_workflows(_list_upstream_refs(finding)):
            if incident := self._find_workflow_incident(ref, finding.occurred_at):
                return incident
        graph = self._fleet.graph
        if isinstance(finding, FailedFinding | BlockedFinding | SlowFinding):
            # No scheduler enforces a declared dependency, so the downstream runs and fails on its missing input.
            for ref in graph.declared_upstream.get(finding.ref, ()):
                if incident := self._find_workflow_incident(
                    ref, finding.occurred_at, newer_than=finding.occurred_at - DAY
                ):
                    return incident
        if isinstance(finding, BlockedFinding):
            for ref in graph.upstream.get(finding.ref, ()):
                if incident := self._find_workflow_incident(
                    ref, finding.occurred_at, required_kind=FindingKind.DISABLED
                ):
                    return incident
        return None

    def _find_workflow_incident(
        self, ref: Ref, timestamp: float, required_kind: FindingKind | None = None, newer_than: float = 0.0
    ) -> Incident | None:
        """Return the unrecovered incident in which workflow `ref` had a finding at `timestamp`, or None."""
        candidates = []
        for finding_class, incident in self._get_incidents(ref).items():
            finding = incident.findings[ref, finding_class]
            if (
                incident.recovered_at is None
                and not isinstance(finding, NonPagingFinding | DemotedFinding)
                and (finding.resolved_at is None or finding.resolved_at >= timestamp)
                and finding.occurred_at > newer_than
                and (
                    finding.kind is required_kind
                    or (required_kind is None and finding.kind is not FindingKind.DEADLINE)
                )
            ):
                candidates.append((get_kind_rank(finding), incident))
        return min(candidates, key=lambda candidate: candidate[0])[1] if candidates else None

    def _traverse_awaited_workflows(self, refs: list[Ref]) -> Iterator[Ref]:
        """Yield `refs`, then the workflows that they wait for directly or transitively, in breadth-first order."""
        visited = set(refs)
        for ref in refs:
            yield ref
            snapshot = self._fleet.snapshots.get(ref)
            for run in snapshot.status.open_runs if snapshot and snapshot.status else ():
                awaited = {(ref[0], key) for wait in list_open_waits(run) for key in wait.upstreams}
                refs += sorted(awaited - visited)
                visited |= awaited

    def _list_root_cause_candidates(self, finding: Finding) -> list[Ref]:
        return [*_list_upstream_refs(finding), *self._fleet.graph.declared_upstream.get(finding.ref, ())]

    def _get_or_create_incident(self, finding: Finding, now: float) -> Incident:
        ref = finding.blocking_workflow if isinstance(finding, DeadlineFinding) else finding.ref
        if isinstance(finding, DisabledFinding) and finding.import_error:  # one import error can affect many files
            group = IncidentGroup(RootCauseType.IMPORT_ERROR, finding.source, finding.import_error)
        else:
            group = IncidentGroup(_ROOT_CAUSE_TYPES.get(type(finding), RootCauseType.WORKFLOW), *ref)
        if (incident := self._by_group.get(group)) is None:
            workflow = self._fleet.get_workflow(ref)
            incident = Incident(_compute_incident_id(finding), now, group, *ref, workflow.name, workflow.project)
            self.open[incident.id] = self._by_group[group] = incident
        return incident


def _compute_incident_id(finding: Finding) -> str:
    """Return the id of the incident that `finding` opens. It is the same in every release, and after a restore."""
    parts = *finding.ref, finding.__struct_config__.tag, f"{finding.started_at:.3f}", finding.occurred_at
    return hashlib.sha256("/".join(map(str, parts)).encode()).hexdigest()[:10]


def _list_upstream_refs(finding: Finding) -> list[Ref]:
    """Return the workflows whose incidents may be the root cause of `finding`, most likely first."""
    if isinstance(finding, DeadlineFinding):
        return [finding.blocking_workflow]
    if isinstance(finding, StaleFinding):
        return [(finding.source, key) for key in (finding.workflow, *finding.upstreams)]
    return [(finding.source, key) for key in finding.upstreams] if isinstance(finding, RunFinding) else []


def _is_during_outage(outage: SchedulerDownFinding, finding: Finding) -> bool:
    outage_end_time = outage.ended_at or float("inf")
    if isinstance(finding, MissedFinding):
        return finding.occurred_at >= outage.started_at and finding.sequence_time <= outage_end_time
    if isinstance(finding, SlowFinding):
        return finding.effective_start_time <= outage_end_time
    return outage.resolved_at is None and not (isinstance(finding, BlockedFinding) and finding.upstreams)


def _sort_upstream_first(findings: Sequence[Finding], list_candidates: Callable[[Finding], list[Ref]]) -> list[Finding]:
    """Return `findings` sorted so that each root cause precedes its effects, even if their timestamps are equal."""
    by_ref: defaultdict[Ref, list[Finding]] = defaultdict(list)
    for finding in findings:
        by_ref[finding.ref].append(finding)
    ordered: list[Finding] = []
    visited: set[Ref] = set()
    stack = sorted(by_ref, key=lambda ref: (bool(ref[1]), by_ref[ref][0].occurred_at, ref), reverse=True)
    while stack:
        ref = stack[-1]
        if ref not in visited:
            visited.add(ref)
            stack += [
                candidate
                for finding in by_ref[ref]
                for candidate in list_candidates(finding)
                if candidate in by_ref and candidate not in visited
            ]
        else:
            # The sort is stable, so a workflow's findings with the same key stay in order.
            ordered += sorted(by_ref.pop(stack.pop(), ()), key=get_kind_rank)
    return ordered
