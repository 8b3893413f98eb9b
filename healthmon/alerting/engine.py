"""The alert engine, whose step takes findings and the current time, and returns incidents and messages."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from msgspec.structs import replace

from healthmon.config.settings import Team
from healthmon.detection.fleet_wide.deadlines import DeadlineDetector
from healthmon.detection.fleet_wide.demotions import detect_demotions, resolve_demotions
from healthmon.detection.fleet_wide.scheduler_down import compute_outage_resolve_time, detect_scheduler_down
from healthmon.detection.fleet_wide.source_down import detect_source_down
from healthmon.incidents.grouping import IncidentRegistry
from healthmon.incidents.impact import IncidentImpact
from healthmon.incidents.silences import list_active_silences
from healthmon.model.alert_state import AlertEngineState
from healthmon.model.findings import Finding, FindingKind, SchedulerDownFinding, SourceDownFinding
from healthmon.model.incidents import Acknowledgement, Incident
from healthmon.model.messages import Message
from healthmon.model.silences import Silence
from healthmon.notifications.digest import DigestBuilder
from healthmon.notifications.message_builder import build_message
from healthmon.notifications.policy import NotificationPolicy
from healthmon.notifications.routing import select_digest_channels
from healthmon.topology.config_checks import ConfigWarning, find_config_warnings
from healthmon.topology.fleet import Fleet
from healthmon.topology.graph import DependencyGraph
from healthmon.utils.signing import TokenSigner
from healthmon.utils.time_of_day import find_next_occurrence
from healthmon.utils.units import HOUR

_MAX_DIGEST_HISTORY = 8


class OutgoingMessage(NamedTuple):
    message: Message
    channels: tuple[str, ...]


@dataclass
class AlertStepResult:
    """The changes of one step. The caller must store them atomically or discard the engine."""

    incidents: dict[str, Incident] = field(default_factory=dict)
    messages: list[OutgoingMessage] = field(default_factory=list)


class AlertEngine:
    def __init__(
        self,
        fleet: Fleet,
        incidents: Sequence[Incident],
        engine_state: AlertEngineState,
        signer: TokenSigner,
        now: float,
    ) -> None:
        """Create an engine. `incidents` holds the open incidents and those closed since any team's last digest."""
        self._fleet, self._settings, self._signer, self._start_time = fleet, fleet.settings, signer, now
        self.state = engine_state
        self.incidents = IncidentRegistry(fleet, [incident for incident in incidents if incident.closed_at is None])
        self._closed_since_digest = [incident for incident in incidents if incident.closed_at is not None]
        self._policy = NotificationPolicy(fleet, self.incidents, engine_state)
        self._deadline_detector = DeadlineDetector(fleet, self.incidents.get_open_finding, engine_state.margins)
        self._graph: DependencyGraph | None = None
        self._silences: Sequence[Silence] = ()
        self._next_scan_time = now
        # A new team's first digest period starts just before `now`, so that it lists the initial incidents as new.
        teams = fleet.settings.routed_teams
        engine_state.digest_start_times = {
            team.name: engine_state.digest_start_times.get(team.name, now - 0.001) for team in teams
        }
        self._digest_times = {team.name: self._compute_digest_time(team) for team in teams}

    def run_step(
        self,
        findings: Sequence[Finding],
        now: float,
        silences: Sequence[Silence] = (),
        acknowledgements: Iterable[Acknowledgement] = (),
    ) -> AlertStepResult:
        incidents = self.incidents
        is_scan_due = self._fleet.graph is not self._graph or silences != self._silences or now >= self._next_scan_time
        findings = [
            *self._detect_outages(findings, now),
            *findings,
            *(self._scan_incidents(findings, silences, now) if is_scan_due else ()),
        ]
        changed_incidents = incidents.assign_findings(findings, now) if findings else {}
        if deadline_findings := self._deadline_detector.evaluate_deadlines(now):
            changed_incidents |= incidents.assign_findings(deadline_findings, now)
        for acknowledgement in acknowledgements:
            if incident := incidents.open.get(acknowledgement.incident):
                self._policy.acknowledge_incident(incident, acknowledgement)
                changed_incidents[incident.id] = incident
        due_ids = [
            *self._policy.timer_queue.pop_expired_keys(now),
            *(self._list_incidents_to_evaluate() if is_scan_due else ()),
        ]
        changed_incidents |= {
            incident_id: incidents.open[incident_id] for incident_id in due_ids if incident_id in incidents.open
        }
        result = AlertStepResult(changed_incidents)
        self._evaluate_incidents(changed_incidents.values(), silences, now)
        notified: dict[str, Incident] = {}
        for dispatch in self._policy.dispatch_notifications(now):
            result.messages.append(
                OutgoingMessage(build_message(self._fleet, dispatch, self._signer, now), dispatch.channels)
            )
            notified |= {impact.incident.id: impact.incident for impact in dispatch.impacts}
        self._evaluate_incidents(notified.values(), silences, now)
        result.incidents |= notified
        return result

    def is_digest_due(self, now: float) -> bool:
        return min(self._digest_times.values()) <= now

    def build_due_digests(self, now: float, warnings: Sequence[ConfigWarning] = ()) -> list[OutgoingMessage]:
        """Return the digests that are due at `now`. The fleet's indicators must be up to date."""
        engine_state, outgoing = self.state, []
        warnings = [*warnings, *find_config_warnings(self._fleet)]
        for team in self._settings.routed_teams:
            if self._digest_times[team.name] <= now:
                incidents = (*self.incidents.open.values(), *self._closed_since_digest)
                digest = DigestBuilder(self._fleet, team, incidents, engine_state.digest_start_times[team.name], now)
                outgoing.append(
                    OutgoingMessage(
                        digest.build_message(engine_state, warnings), select_digest_channels(self._settings, team)
                    )
                )
                engine_state.digest_start_times[team.name] = now
                self._digest_times[team.name] = self._compute_digest_time(team)
                if (fluctuation := digest.totals.fluctuation) is not None:
                    previous_values = engine_state.fluctuations.get(team.name, [])
                    engine_state.fluctuations[team.name] = [*previous_values, (now, fluctuation)][-_MAX_DIGEST_HISTORY:]
        oldest_digest_time = min(engine_state.digest_start_times.values())
        self._closed_since_digest = [
            incident for incident in self._closed_since_digest if (incident.closed_at or now) > oldest_digest_time
        ]
        return outgoing

    def get_next_evaluation_time(self) -> float:
        """Return the next time at which a message may be due if every source stays healthy and unchanged."""
        evaluation_times = [
            self._policy.get_next_wakeup_time(),
            self._deadline_detector.timers.get_next_time(),
            *self._digest_times.values(),
        ]
        for source in self._fleet.sources:
            if outage := self.incidents.get_open_finding((source, ""), SchedulerDownFinding):
                evaluation_times.append(compute_outage_resolve_time(outage, self._settings))
        return min(evaluation_times)

    def _compute_digest_time(self, team: Team) -> float:
        return find_next_occurrence(
            [self._settings.digest.at], self._settings.get_team_zone(team), self.state.digest_start_times[team.name]
        )

    def _evaluate_incidents(self, incidents: Iterable[Incident], silences: Sequence[Silence], now: float) -> None:
        if incidents := list(incidents):
            active_silences = list_active_silences(silences, self._settings, now)
            for incident in incidents:
                self._policy.evaluate_incident(incident, active_silences, now)
                if incident.closed_at is not None:
                    self._closed_since_digest.append(incident)

    def _detect_outages(self, changed_findings: Sequence[Finding], now: float) -> list[Finding]:
        findings: list[Finding | None] = []
        for name, state in self._fleet.sources.items():
            source_finding = self.incidents.get_open_finding((name, ""), SourceDownFinding)
            scheduler_finding = self.incidents.get_open_finding((name, ""), SchedulerDownFinding)
            findings.append(detect_source_down(state, source_finding, self._settings, self._start_time, now))
            findings.append(detect_scheduler_down(state, scheduler_finding, self._settings, changed_findings))
        return [finding for finding in findings if finding]

    def _list_incidents_to_evaluate(self) -> list[str]:
        """Return the ids of incidents that await evaluation, or that a change of the graph or silences may affect."""
        return [
            incident.id
            for incident in self.incidents.open.values()
            if incident.is_core
            or not incident.open_findings
            or any(self._fleet.is_core(f.ref) for f in incident.open_findings)
        ]

    def _scan_incidents(
        self, changed_findings: Sequence[Finding], silences: Sequence[Silence], now: float
    ) -> list[Finding]:
        """Return the findings that change because of a new graph, new silences or a new config."""
        fleet = self._fleet
        open_findings = [finding for incident in self.incidents.open.values() for finding in incident.open_findings]
        findings = resolve_demotions(fleet, open_findings, now)
        findings += [
            replace(finding, resolved_at=now, is_abandoned=True)
            for finding in open_findings
            if finding.source not in fleet.sources  # the source was removed from the config
        ]
        changed_ids = {finding.id for finding in changed_findings}
        for incident in self.incidents.open.values():
            if incident.recovered_at is not None:  # a workflow with an open finding may have become core since
                findings += [
                    finding
                    for finding in IncidentImpact(incident, fleet).paging_findings
                    if finding.id not in changed_ids
                ]
        if fleet.graph is not self._graph:
            findings += detect_demotions(fleet, self.state, now)
            deadline_refs = {
                ref
                for ref in fleet.graph.explicit_core
                if fleet.graph.get_deadline_times(ref) or fleet.graph.get_max_age(ref)
            }
            self._deadline_detector.schedule_evaluation(
                deadline_refs | {f.ref for f in open_findings if f.kind is FindingKind.DEADLINE}
            )
            for source, margins in self.state.margins.items():
                self.state.margins[source] = {key: margins[key] for key in margins if (source, key) in deadline_refs}
        self._graph, self._silences, self._next_scan_time = fleet.graph, silences, now + 6 * HOUR
        return findings
