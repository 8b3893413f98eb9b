"""The builder of one team's daily digest, which lists new incidents first."""

from collections import Counter
from collections.abc import Iterable, Sequence
from functools import cache
from typing import NamedTuple

import jinja2

from healthmon.config.settings import Team
from healthmon.incidents.impact import IncidentImpact
from healthmon.indicators.totals import AggregateIndicators
from healthmon.locales import load_translations
from healthmon.model.alert_state import AlertEngineState
from healthmon.model.findings import RunFinding
from healthmon.model.incidents import DecisionReason, Incident
from healthmon.model.messages import Message, MessageType
from healthmon.notifications import formatting
from healthmon.notifications.i18n import MessageFormatter
from healthmon.notifications.message_builder import compute_message_id, create_formatter
from healthmon.notifications.risks import build_risk_lines
from healthmon.topology.config_checks import ConfigWarning
from healthmon.topology.fleet import Fleet
from healthmon.utils.csv_format import format_csv
from healthmon.utils.text import sanitize_line
from healthmon.utils.units import DAY, WEEK, format_iso_time, format_percent

# Mail clients truncate HTML at about 100 KB. Rows are dropped to fit this limit, which only very long names exceed.
MAX_HTML_BYTES = 60_000
_ROW_LIMITS = (20, 10, 4, 1)
_CSV_HEADER = (
    *("status", "incident", "cause", "kind", "source", "project", "workflow", "task"),
    *("core", "since", "cleared", "times", "decision", "what", "url"),
)
# The values of the `decision` column that differ from the reason's own value.
_CSV_REASON_CODES = {
    DecisionReason.BATCHED: "gathered",
    DecisionReason.NOT_SEVERE: "harmless",
    DecisionReason.RESOLVED: "repaired",
    DecisionReason.ACKNOWLEDGEMENT_EXPIRED: "lapsed",
}


class DigestRow(NamedTuple):
    text: str
    note: str
    tags: list[str]
    url: str | None


class DigestIndicator(NamedTuple):
    label: str
    value: str
    previous_text: str
    trend: int  # 1 if worse, -1 if better


class DigestBuilder:
    """A builder of one team's digest for (since, now]. `incidents` must include all that were open in that period."""

    def __init__(self, fleet: Fleet, team: Team, incidents: Iterable[Incident], since: float, now: float) -> None:
        self._fleet, self._team, self._since, self._now = fleet, team, since, now
        self._formatter = create_formatter(fleet.settings, team)
        self._snapshots = [
            snapshot for snapshot in fleet.list_visible_snapshots() if fleet.graph.get_team(snapshot.ref) == team.name
        ]
        self.totals = AggregateIndicators.aggregate_snapshots(self._snapshots)
        self._team_impacts: list[IncidentImpact] = []
        self._external_impacts: list[IncidentImpact] = []
        for incident in incidents:
            if incident.closed_at is not None and incident.closed_at <= since:
                continue
            if fleet.graph.get_team(incident.ref) == team.name:
                self._team_impacts.append(IncidentImpact(incident, fleet))
            elif any(fleet.graph.get_team(finding.ref) == team.name for finding in incident.findings.values()):
                self._external_impacts.append(IncidentImpact(incident, fleet))
        self._team_impacts.sort(
            key=lambda i: (not i.incident.is_core, -len(i.incident.findings), -i.incident.primary_finding.count)
        )

    def build_message(self, engine_state: AlertEngineState, config_warnings: Sequence[ConfigWarning]) -> Message:
        formatter, team = self._formatter, self._team.name
        new = [impact for impact in self._team_impacts if impact.open_findings and self._is_new(impact)]
        ongoing = [impact for impact in self._team_impacts if impact.open_findings and not self._is_new(impact)]
        recovered = [
            impact
            for impact in self._team_impacts
            if not impact.open_findings and not impact.incident.primary_finding.is_abandoned
        ]
        counts = {"new": len(new), "ongoing": len(ongoing), "recovered": len(recovered)}
        summary = (
            formatter.format_message("%(new)s new, %(ongoing)s ongoing, %(recovered)s recovered", **counts)
            if self._team_impacts
            else formatter.format_message("no incidents")
        )
        title = formatter.format_message(
            "healthmon digest for %(team)s, %(date)s: %(summary)s",
            team=team,
            date=formatter.format_date(self._now),
            summary=summary,
        )
        recovery_counts = Counter(formatting.format_subject(impact.incident) for impact in recovered)
        context = {
            "language": formatter.language,
            "title": title,
            "summary": summary,
            "period": formatter.format_plural(
                "%(since)s to %(until)s, %(count)d workflow",
                "%(since)s to %(until)s, %(count)d workflows",
                len(self._snapshots),
                since=formatter.format_time(self._since),
                until=formatter.format_time(self._now),
            ),
            "window": formatter.format_duration(self._fleet.settings.window),
            "indicators": self._build_indicators(engine_state),
            "recovered_count": len(recovered),
            "risks": build_risk_lines(self._snapshots, engine_state.margins, formatter),
            "config_warnings": [
                formatter.format_config_warning(warning.code, warning.subject, warning.detail)
                for warning in config_warnings
            ],
            "public_url": self._fleet.settings.public_url,
            "team": team,
        }
        for max_rows in _ROW_LIMITS:
            context["max_rows"] = max_rows
            context["recovered"] = formatter.join_names(
                [subject if count == 1 else f"{subject} ×{count}" for subject, count in recovery_counts.most_common()],
                max_rows,
            )
            context["sections"] = [
                (section, heading, [self._build_row(impact) for impact in impacts[:limit]], len(impacts))
                for section, heading, impacts, limit in (
                    ("new", formatter.format_message("New and still open"), new, max_rows),
                    ("ongoing", formatter.format_message("Ongoing"), ongoing, max_rows // 2 + 1),
                    (
                        "elsewhere",
                        formatter.format_message("Held up by other teams' incidents"),
                        self._external_impacts,
                        max_rows // 4 + 1,
                    ),
                )
                if impacts
            ]
            html = _get_template_environment(formatter.language).get_template("digest.html").render(context)
            if len(html.encode()) <= MAX_HTML_BYTES:
                break
        incident_summaries = tuple(
            formatting.build_incident_summary(
                self._fleet,
                impact,
                formatting.format_incident_title(self._fleet, impact.incident, formatter, self._now),
            )
            for impact in self._team_impacts
            if self._is_new(impact)
        )
        text = _get_template_environment(formatter.language).get_template("digest.txt").render(context)
        digest_id = compute_message_id(team, "digest", self._since)
        return Message(
            digest_id,
            MessageType.DIGEST,
            self._now,
            team,
            title,
            text,
            incident_summaries,
            formatter.language,
            html,
            self._build_csv(),
        )

    def _is_new(self, impact: IncidentImpact) -> bool:
        return impact.incident.opened_at > self._since

    def _get_status(self, impact: IncidentImpact) -> str:
        if self._is_new(impact):
            return "new"
        return (
            "ongoing"
            if impact.open_findings
            else "abandoned"
            if impact.incident.primary_finding.is_abandoned
            else "recovered"
        )

    def _build_row(self, impact: IncidentImpact) -> DigestRow:
        incident, formatter = impact.incident, self._formatter
        finding = incident.primary_finding
        notes = [sanitize_line(incident.project)] if incident.project else []
        duration = formatter.format_duration((finding.resolved_at or self._now) - finding.started_at)
        notes.append(
            formatter.format_message("for %(duration)s", duration=duration)
            if finding.count == 1
            else formatter.format_plural(
                "%(count)d time in %(duration)s", "%(count)d times in %(duration)s", finding.count, duration=duration
            )
        )
        if blocked_refs := {f.ref for f in impact.open_findings or incident.findings.values()} - {incident.ref}:
            notes.append(formatter.format_plural("holds up %(count)d", "holds up %(count)d", len(blocked_refs)))
        tag_conditions = {
            formatter.format_message("core"): incident.is_core,
            formatter.format_message("paged"): incident.has_paged,
            formatter.format_message("silenced"): any(
                decision.reason is DecisionReason.SILENCED for decision in incident.decisions
            ),
        }
        return DigestRow(
            formatting.format_incident_title(self._fleet, incident, formatter, self._now),
            " · ".join(notes),
            [tag for tag, applies in tag_conditions.items() if applies],
            formatting.build_finding_url(self._fleet, finding),
        )

    def _build_indicators(self, engine_state: AlertEngineState) -> list[DigestIndicator]:
        current, previous = self.totals.window, self.totals.last_week
        fluctuation_history = engine_state.fluctuations.get(self._team.name, ())
        fluctuation = next(
            (value for timestamp, value in fluctuation_history if abs(self._now - WEEK - timestamp) < DAY / 2), None
        )
        formatter = self._formatter
        return [
            _build_indicator(formatter, *indicator)
            for indicator in (
                (formatter.format_message("Failure rate"), current.failure_rate, previous.failure_rate),
                (formatter.format_message("Runtime fluctuation"), self.totals.fluctuation, fluctuation),
                (formatter.format_message("Dependency blocking"), current.blocked_rate, previous.blocked_rate),
                (formatter.format_message("Misfire rate"), current.misfire_rate, previous.misfire_rate),
            )
        ]

    def _build_csv(self) -> str:
        fleet, rows = self._fleet, []
        for impact in (*self._team_impacts, *self._external_impacts):
            incident = impact.incident
            is_team_incident = fleet.graph.get_team(incident.ref) == self._team.name
            status = self._get_status(impact) if is_team_incident else "elsewhere"
            reason = incident.decisions[-1].reason if incident.decisions else None
            decision = "paged" if incident.has_paged else _CSV_REASON_CODES.get(reason, reason.value) if reason else ""
            for finding in incident.findings.values():
                if is_team_incident or fleet.graph.get_team(finding.ref) == self._team.name:
                    workflow = fleet.get_workflow(finding.ref)
                    rows.append(
                        (
                            *(
                                status,
                                incident.id,
                                incident.name or incident.source,
                                finding.kind.value,
                                finding.source,
                            ),
                            *(
                                workflow.project,
                                workflow.name,
                                finding.task if isinstance(finding, RunFinding) else "",
                                fleet.is_core(finding.ref),
                            ),
                            *(
                                format_iso_time(finding.started_at),
                                finding.resolved_at and format_iso_time(finding.resolved_at),
                                finding.count,
                                decision,
                            ),
                            *(
                                formatting.format_finding(fleet, finding, self._formatter, self._now),
                                formatting.build_finding_url(fleet, finding),
                            ),
                        )
                    )
        return format_csv(_CSV_HEADER, rows)


def _build_indicator(
    formatter: MessageFormatter, label: str, value: float | None, previous: float | None
) -> DigestIndicator:
    value_text, previous_text = format_percent(value), format_percent(previous)
    trend = 0 if value is None or previous is None or value_text == previous_text else 1 if value > previous else -1
    return DigestIndicator(
        label,
        value_text,
        "" if previous is None else formatter.format_message("was %(value)s", value=previous_text),
        trend,
    )


@cache
def _get_template_environment(language: str) -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("healthmon.notifications"),
        autoescape=jinja2.select_autoescape(["html"]),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        extensions=["jinja2.ext.i18n"],
    )
    environment.install_gettext_translations(load_translations(language), newstyle=True)  # type: ignore[attr-defined]
    return environment
