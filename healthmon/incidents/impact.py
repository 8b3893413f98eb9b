"""An incident's impact on core workflows, and the teams that it concerns."""

from functools import cached_property

from healthmon.incidents.silences import ActiveSilence
from healthmon.model.findings import (
    BackfillFailureFinding,
    DeadlineFinding,
    DemotedFinding,
    FailedFinding,
    Finding,
    MissedFinding,
    NonPagingFinding,
    RunFinding,
    SlowFinding,
    StaleFinding,
)
from healthmon.model.incidents import DecisionReason, Incident, IncidentFacts
from healthmon.model.workflows import Ref
from healthmon.topology.fleet import Fleet


class IncidentImpact:
    """The impact of one incident at one point in time."""

    def __init__(self, incident: Incident, fleet: Fleet) -> None:
        self.incident, self._fleet = incident, fleet
        self.open_findings = incident.open_findings

    def is_core(self, finding: Finding) -> bool:
        return not finding.workflow or isinstance(finding, DemotedFinding) or self._fleet.is_core(finding.ref)

    def get_suppression_reason(self, finding: Finding) -> DecisionReason | None:
        """Return the reason why `finding` alone would not page, or None if it would."""
        if isinstance(finding, NonPagingFinding):
            return DecisionReason.BACKFILL if isinstance(finding, BackfillFailureFinding) else DecisionReason.MANUAL
        if not self.is_core(finding):
            return DecisionReason.NOT_CORE
        if not any(source.page for source in self._fleet.settings.sources if source.name == finding.source):
            return DecisionReason.DIGEST_ONLY
        return DecisionReason.NOT_SEVERE if isinstance(finding, SlowFinding) and not finding.is_stuck else None

    @cached_property
    def paging_findings(self) -> list[Finding]:
        return [finding for finding in self.open_findings if self.get_suppression_reason(finding) is None]

    @cached_property
    def unresolved_findings(self) -> list[Finding]:
        """The open findings that must resolve before the incident recovers."""
        paging_ids = {finding.id for finding in self.paging_findings}
        return [
            finding
            for finding in self.open_findings
            if self.incident.is_root_cause(finding) or finding.id in paging_ids
        ]

    @cached_property
    def affected_workflows(self) -> list[Ref]:
        """The other workflows that have a finding in the incident or depend on its root cause, core ones first."""
        incident = self.incident
        refs_with_findings = [finding.ref for finding in incident.findings.values() if finding.ref != incident.ref]
        is_suppressed = isinstance(incident.primary_finding, NonPagingFinding)
        downstream = (
            self._fleet.graph.list_active_downstream(incident.ref) if incident.workflow and not is_suppressed else []
        )
        return sorted(dict.fromkeys((*refs_with_findings, *downstream)), key=lambda ref: not self._fleet.is_core(ref))

    @cached_property
    def affected_core_workflows(self) -> list[Ref]:
        return [ref for ref in self.affected_workflows if self._fleet.is_core(ref)]

    @cached_property
    def workflows_to_rerun(self) -> list[Ref]:
        """The core workflows that failed or missed and are not running. Empty until the root cause is resolved."""
        if not self.incident.is_root_cause_resolved:
            return []
        incomplete = {f.ref: f for f in self.paging_findings if isinstance(f, FailedFinding | MissedFinding)}
        return [ref for ref, finding in incomplete.items() if not self._is_running(ref, finding.sequence_time)]

    def list_teams(self) -> list[str]:
        graph = self._fleet.graph
        paging_sources = {source.name for source in self._fleet.settings.sources if source.page}
        owners = [
            graph.get_team(ref)
            for ref in (self.incident.ref, *self.affected_core_workflows)
            if ref[0] in paging_sources
        ]
        return list(dict.fromkeys(owners))

    @cached_property
    def outage_start_times(self) -> frozenset[float]:
        """The start times of the open findings that apply to a whole source."""
        return frozenset(finding.started_at for finding in self.open_findings if not finding.workflow)

    @cached_property
    def root_cause_run_findings(self) -> list[RunFinding]:
        """The paging findings about runs and fire times of the root-cause workflow."""
        return [f for f in self.paging_findings if f.ref == self.incident.ref and isinstance(f, RunFinding)]

    def collect_facts(self) -> IncidentFacts:
        incident = self.incident
        return IncidentFacts(
            # The notification of a scheduler outage covers its misses.
            affected_core_workflows=frozenset(self.affected_core_workflows if incident.workflow else ()),
            breaches=frozenset(
                (f.ref, f.started_at, f.deadline)
                for f in self.paging_findings
                if isinstance(f, StaleFinding) or (isinstance(f, DeadlineFinding) and f.is_breached)
            ),
            outage_start_times=self.outage_start_times,
            acknowledgement_expired_at=incident.acknowledgement_expired_at,
            has_failed=not incident.is_root_cause_resolved and isinstance(incident.primary_finding, FailedFinding),
            needs_rerun=bool(self.workflows_to_rerun),
        )

    def find_matching_silence(self, silences: list[ActiveSilence]) -> ActiveSilence | None:
        """Return the first to expire of the `silences` that match the root cause or all paging findings, or None."""
        if not silences:
            return None
        root_cause_refs = [f.ref for f in self.open_findings if self.incident.is_root_cause(f)] or [self.incident.ref]
        for refs in root_cause_refs, [finding.ref for finding in self.paging_findings]:
            matches = [
                next((silence for silence in silences if silence.is_match(self._fleet, ref)), None) for ref in refs
            ]
            if matches and all(matches):
                return min(filter(None, matches), key=lambda silence: silence.until)
        return None

    def _is_running(self, ref: Ref, sequence_time: float) -> bool:
        snapshot = self._fleet.snapshots.get(ref)
        return bool(
            snapshot
            and snapshot.status
            and any(run.sequence_time >= sequence_time - 1 for run in snapshot.status.open_runs)
        )
