"""The builder of page, update and recovery messages."""

import hashlib
from collections.abc import Iterator

from healthmon.config.settings import Settings, Team
from healthmon.detection.fleet_wide.deadlines import compute_deadline_statuses
from healthmon.incidents.impact import IncidentImpact
from healthmon.locales import mark_message
from healthmon.model.findings import DeadlineFinding, SlowFinding, get_logical_date
from healthmon.model.messages import Message, MessageType
from healthmon.model.workflows import Ref
from healthmon.notifications import formatting
from healthmon.notifications.i18n import MessageFormatter
from healthmon.notifications.policy import OutgoingNotification
from healthmon.topology.fleet import Fleet
from healthmon.utils.signing import TokenSigner
from healthmon.utils.text import sanitize_line
from healthmon.utils.time_of_day import find_next_occurrence

_MAX_DETAILED_INCIDENTS = 3  # a message with more incidents has one line for each
_MAX_NAMES = 50
_MISSED_DEADLINE_MESSAGE = mark_message("%(name)s: was needed by %(deadline)s")


def create_formatter(settings: Settings, team: Team) -> MessageFormatter:
    return MessageFormatter(team.language or settings.language, settings.get_team_zone(team))


def compute_message_id(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


def build_message(fleet: Fleet, notification: OutgoingNotification, signer: TokenSigner, now: float) -> Message:
    team, message_type, impacts = notification.team, notification.type, notification.impacts
    text_builder = _IncidentTextBuilder(fleet, create_formatter(fleet.settings, team), message_type, now)
    formatter = text_builder.formatter
    impacts.sort(
        key=lambda impact: (bool(impact.incident.workflow), -len(impact.affected_core_workflows), impact.incident.name)
    )
    message_id = compute_message_id(team.name, message_type.value, now, [impact.incident.id for impact in impacts])
    titles = [text_builder.build_title(impact) for impact in impacts]
    title = _build_message_title(formatter, notification, titles)

    if len(impacts) <= _MAX_DETAILED_INCIDENTS:
        blocks = [
            "\n".join([line, *text_builder.build_detail_lines(impact)])
            for line, impact in zip(titles, impacts, strict=True)
        ]
    else:
        blocks = [
            "\n".join(
                f"- {line}{text_builder.build_impact_suffix(impact)}"
                for line, impact in zip(titles, impacts, strict=True)
            )
        ]
    if message_type is not MessageType.RECOVERY:
        insert_acknowledgement_link(blocks, fleet.settings, formatter, signer.create_token(message_id, now))
    incident_summaries = tuple(
        formatting.build_incident_summary(fleet, impact, line) for impact, line in zip(impacts, titles, strict=True)
    )
    return Message(
        message_id, message_type, now, team.name, title, "\n\n".join(blocks), incident_summaries, formatter.language
    )


def insert_acknowledgement_link(blocks: list[str], settings: Settings, formatter: MessageFormatter, token: str) -> None:
    """Insert the link for `token` near the start of `blocks`, because a channel may truncate a long message."""
    if settings.public_url:
        url = f"{settings.public_url.rstrip('/')}/ack/{token}"
        blocks.insert(int(len(blocks[0]) < 1000), formatter.format_message("Details and acknowledge: %(url)s", url=url))


def _build_message_title(formatter: MessageFormatter, notification: OutgoingNotification, titles: list[str]) -> str:
    """Return the title of the message for `notification`, whose incidents have the titles `titles`."""
    impacts, count = notification.impacts, len(titles)
    names = formatter.join_names([formatting.format_subject(impact.incident) for impact in impacts], 3)
    if notification.type is not MessageType.UPDATE and count == 1:
        return titles[0]
    if notification.type is MessageType.PAGE:
        return formatter.format_plural(
            "%(count)d incident: %(names)s", "%(count)d incidents: %(names)s", count, names=names
        )
    if notification.type is MessageType.RECOVERY:
        return formatter.format_plural(
            "%(count)d incident is over: %(names)s", "%(count)d incidents are over: %(names)s", count, names=names
        )
    if notification.escalated and not any(impact.incident.acknowledgement for impact in impacts):
        return (
            formatter.format_message("Not acknowledged: %(title)s", title=titles[0])
            if count == 1
            else formatter.format_plural(
                "%(count)d incident not acknowledged: %(names)s",
                "%(count)d incidents not acknowledged: %(names)s",
                count,
                names=names,
            )
        )
    return (
        formatter.format_message("Update: %(title)s", title=titles[0])
        if count == 1
        else formatter.format_plural(
            "Update on %(count)d incident: %(names)s", "Update on %(count)d incidents: %(names)s", count, names=names
        )
    )


class _IncidentTextBuilder:
    def __init__(self, fleet: Fleet, formatter: MessageFormatter, message_type: MessageType, now: float) -> None:
        self._fleet, self.formatter, self._now = fleet, formatter, now
        self._is_recovery = message_type is MessageType.RECOVERY

    def build_title(self, impact: IncidentImpact) -> str:
        incident, name = impact.incident, formatting.format_subject(impact.incident)
        if self._is_recovery:
            return self.formatter.format_message(
                mark_message("Closed without a successful run: %(name)s")
                if incident.primary_finding.is_abandoned
                else mark_message("Recovered: %(name)s"),
                name=name,
            )
        if impact.workflows_to_rerun:
            return self.formatter.format_plural(
                "%(name)s is back, but %(count)d core workflow needs a rerun",
                "%(name)s is back, but %(count)d core workflows need a rerun",
                len(impact.workflows_to_rerun),
                name=name,
            )
        # If the slow run does not page by itself, use the earliest deadline at risk as the title.
        if isinstance(incident.primary_finding, SlowFinding) and incident.primary_finding not in impact.paging_findings:
            deadline_findings = [f for f in impact.paging_findings if isinstance(f, DeadlineFinding)]
            if deadline_finding := min(deadline_findings, key=lambda finding: finding.deadline, default=None):
                return formatting.format_finding(self._fleet, deadline_finding, self.formatter, self._now)
        return formatting.format_incident_title(self._fleet, incident, self.formatter, self._now)

    def build_impact_suffix(self, impact: IncidentImpact) -> str:
        if self._is_recovery or not (refs := impact.workflows_to_rerun or impact.affected_core_workflows):
            return ""
        names = self.formatter.join_names([formatting.format_workflow_name(self._fleet, ref) for ref in refs], 5)
        text_id = (
            mark_message("Needs a rerun: %(names)s")
            if impact.workflows_to_rerun
            else mark_message("holds up %(names)s")
        )
        return f" ({self.formatter.format_message(text_id, names=names)})"

    def build_detail_lines(self, impact: IncidentImpact) -> Iterator[str]:
        incident, format_message = impact.incident, self.formatter.format_message
        finding = incident.primary_finding
        if self._is_recovery or impact.workflows_to_rerun:
            yield format_message(
                "Was: %(title)s",
                title=formatting.format_incident_title(self._fleet, incident, self.formatter, self._now),
            )
        if self._is_recovery:
            yield format_message(
                "It lasted %(duration)s.",
                duration=self.formatter.format_duration((incident.recovered_at or self._now) - finding.started_at),
            )
        else:
            yield from self._build_finding_lines(impact)
            yield from self._build_impact_lines(impact)
            if url := formatting.build_incident_summary(self._fleet, impact, "").url:
                yield format_message("Run: %(url)s", url=url)
        yield format_message("Incident: %(id)s", id=incident.id)

    def _build_finding_lines(self, impact: IncidentImpact) -> Iterator[str]:
        incident, formatter = impact.incident, self.formatter
        finding = incident.primary_finding
        if not incident.workflow:
            return
        if logical_date := get_logical_date(finding):
            yield formatter.format_message("Business date: %(date)s", date=formatter.format_time(logical_date))
        since = formatter.format_time(finding.started_at, self._now)
        yield (
            formatter.format_plural(
                "Since: %(since)s, %(count)d time", "Since: %(since)s, %(count)d times", finding.count, since=since
            )
            if finding.count > 1
            else formatter.format_message("Since: %(since)s", since=since)
        )
        if isinstance(finding, SlowFinding) and finding.resolved_at is None and finding.expected_runtime:
            duration = formatter.format_duration(self._now - finding.effective_start_time)
            baseline = formatter.format_duration(finding.expected_runtime)
            yield formatter.format_message(
                "Running for %(duration)s; usually %(baseline)s", duration=duration, baseline=baseline
            )
        yield formatter.format_message(
            "Project: %(project)s (%(source)s)", project=sanitize_line(incident.project), source=incident.source
        )
        if owner := self._fleet.get_workflow(incident.ref).owner:
            yield formatter.format_message("Owner: %(owner)s", owner=sanitize_line(owner))

    def _build_impact_lines(self, impact: IncidentImpact) -> Iterator[str]:
        formatter, core_refs = self.formatter, impact.affected_core_workflows
        names = [formatting.format_workflow_name(self._fleet, ref) for ref in impact.workflows_to_rerun or core_refs]
        if names:
            yield formatter.format_message(
                mark_message("Needs a rerun: %(names)s")
                if impact.workflows_to_rerun
                else mark_message("Holds up core work: %(names)s"),
                names=formatter.join_names(names, _MAX_NAMES),
            )
        yield from self._build_deadline_lines(impact)
        if (non_core_refs := impact.affected_workflows[len(core_refs) :]) and not impact.workflows_to_rerun:
            joined_names = formatter.join_names(
                [formatting.format_workflow_name(self._fleet, ref) for ref in non_core_refs], 5
            )
            yield formatter.format_plural(
                "Holds up %(count)d other workflow: %(names)s",
                "Holds up %(count)d other workflows: %(names)s",
                len(non_core_refs),
                names=joined_names,
            )

    def _build_deadline_lines(self, impact: IncidentImpact) -> list[str]:
        """Return one line for each of the five earliest deadlines that the incident affects."""
        fleet, formatter, now = self._fleet, self.formatter, self._now
        deadline_findings = {f.ref: f for f in impact.open_findings if isinstance(f, DeadlineFinding)}
        lines = []
        for ref in (impact.incident.ref, *impact.affected_core_workflows):
            if deadline_finding := deadline_findings.get(ref):
                text_id = (
                    _MISSED_DEADLINE_MESSAGE
                    if deadline_finding.is_breached
                    else mark_message("%(name)s: needed by %(deadline)s, predicted %(predicted_end)s")
                )
                deadline = deadline_finding.deadline
            elif unmet_deadline := self._find_unmet_deadline(ref):
                text_id, deadline = unmet_deadline
            else:
                continue
            predicted_end = (
                formatter.format_time(deadline_finding.predicted_finish_time, now) if deadline_finding else ""
            )
            name = formatting.format_workflow_name(fleet, ref)
            lines.append(
                (
                    deadline,
                    formatter.format_message(
                        text_id, name=name, deadline=formatter.format_time(deadline, now), predicted_end=predicted_end
                    ),
                )
            )
        return [line for _, line in sorted(lines)[:5]]

    def _find_unmet_deadline(self, ref: Ref) -> tuple[str, float] | None:
        """Return the gettext message id and time of the missed or pending deadline of `ref`, or None if there is none.

        Used for a workflow that has no deadline finding in this incident.
        """
        fleet = self._fleet
        if not (deadline_times := fleet.graph.get_deadline_times(ref)):
            return None
        snapshot, source = fleet.snapshots[ref], fleet.sources[ref[0]]
        last_deadline, next_deadline = compute_deadline_statuses(fleet, snapshot, self._now)
        if (
            last_deadline
            and not last_deadline.is_complete
            and last_deadline.deadline <= source.read_until
            and not source.catching_up
        ):
            return _MISSED_DEADLINE_MESSAGE, last_deadline.deadline
        if snapshot.workflow.active_schedule and (next_deadline is None or next_deadline.is_complete):
            return None
        return mark_message("%(name)s: needed by %(deadline)s"), find_next_occurrence(
            deadline_times, fleet.settings.zone, self._now
        )
