"""Formatting of findings and incidents as text."""

from urllib.parse import quote

from healthmon.incidents.impact import IncidentImpact
from healthmon.locales import mark_message
from healthmon.model.findings import (
    BackfillFailureFinding,
    BlockedFinding,
    DeadlineFinding,
    DemotedFinding,
    DisabledFinding,
    FailedFinding,
    Finding,
    InheritedFailureFinding,
    ManualFailureFinding,
    MissedFinding,
    RunFinding,
    SchedulerDownFinding,
    SchedulerSymptom,
    SlowFinding,
    SourceDownFinding,
    SourceSymptom,
    StaleFinding,
)
from healthmon.model.incidents import Incident
from healthmon.model.messages import IncidentSummary
from healthmon.model.workflows import Ref, WorkflowState
from healthmon.notifications.i18n import MessageFormatter
from healthmon.topology.fleet import Fleet
from healthmon.utils.text import sanitize_line

_SCHEDULER_OUTAGE_MESSAGES = {
    SchedulerSymptom.HEARTBEAT_TIMEOUT: mark_message(
        "the scheduler of %(source)s has sent no heartbeat since %(since)s"
    ),
    SchedulerSymptom.BACKLOG_STALL: mark_message("the scheduler of %(source)s has left runs unstarted since %(since)s"),
    SchedulerSymptom.START_STALL: mark_message("the scheduler of %(source)s has started nothing since %(since)s"),
}
_SOURCE_OUTAGE_MESSAGES = {
    SourceSymptom.POLL_ERROR: mark_message("%(source)s cannot be read: %(detail)s"),
    SourceSymptom.REPLICA_LAG: mark_message("%(source)s is a replica that has not moved past %(since)s"),
    SourceSymptom.POLL_STALL: mark_message("%(source)s has not been polled since %(since)s"),
}


def format_workflow_name(fleet: Fleet, ref: Ref) -> str:
    return sanitize_line(fleet.get_workflow(ref).name if ref[1] else ref[0])


def format_subject(incident: Incident) -> str:
    return sanitize_line(incident.name or incident.source)


def build_run_url(fleet: Fleet, ref: Ref, run_key: str) -> str | None:
    """Return the URL of a run in its scheduler's UI. Without `run_key`, return that of the workflow or the source."""
    workflow = fleet.get_workflow(ref)
    if run_key and workflow.run_url:
        return workflow.run_url.replace("{run}", quote(run_key, safe=""))
    return workflow.url or next((s.ui for s in fleet.settings.sources if s.name == ref[0]), "") or None


def build_finding_url(fleet: Fleet, finding: Finding) -> str | None:
    return build_run_url(fleet, finding.ref, finding.run if isinstance(finding, RunFinding) else "")


def format_finding(fleet: Fleet, finding: Finding, formatter: MessageFormatter, now: float, name: str = "") -> str:
    """Format `finding` as one line. `name` overrides the name of the workflow, which may no longer be in `fleet`."""
    return formatter.format_message(
        _select_message_id(fleet, finding),
        name=name or format_workflow_name(fleet, finding.ref),
        source=finding.source,
        since=formatter.format_time(finding.started_at, now),
        **_format_fields(fleet, finding, formatter, now),
    )


def format_incident_title(fleet: Fleet, incident: Incident, formatter: MessageFormatter, now: float) -> str:
    finding = incident.primary_finding
    return format_finding(
        fleet, finding, formatter, now, format_subject(incident) if finding.ref == incident.ref else ""
    )


def build_incident_summary(fleet: Fleet, impact: IncidentImpact, title: str) -> IncidentSummary:
    incident = impact.incident
    finding = incident.primary_finding
    run_finding = finding if isinstance(finding, RunFinding) and finding.ref == incident.ref else None
    return IncidentSummary(
        id=incident.id,
        kind=finding.kind.value,
        source=incident.source,
        project=incident.project if incident.workflow else None,
        workflow=incident.name if incident.workflow else None,
        task=(run_finding.task or None) if run_finding else None,
        core=incident.is_core,
        affected=tuple(fleet.get_workflow(ref).name for ref in impact.affected_workflows),
        url=build_run_url(fleet, incident.ref, run_finding.run if run_finding else ""),
        title=title,
        opened=incident.opened_at,
    )


def _format_fields(fleet: Fleet, finding: Finding, formatter: MessageFormatter, now: float) -> dict[str, str]:
    """Return the message parameters that are particular to the class of `finding`."""
    match finding:
        case RunFinding():
            upstreams = [format_workflow_name(fleet, (finding.source, key)) for key in finding.upstreams]
            return {
                "task": sanitize_line(finding.task),
                "run": sanitize_line(finding.run),
                "upstreams": formatter.join_names(upstreams, 3),
                "fire_time": formatter.format_time(finding.sequence_time, now),
            }
        case DeadlineFinding():
            return {
                "blocker": format_workflow_name(fleet, finding.blocking_workflow),
                "deadline": formatter.format_time(finding.deadline, now),
            }
        case StaleFinding():
            return {"age": formatter.format_duration(finding.max_age)}
        case DisabledFinding(import_error=error) | SourceDownFinding(error=error):
            return {"detail": sanitize_line(error)}
        case DemotedFinding() | SchedulerDownFinding():
            return {}


def _select_message_id(fleet: Fleet, finding: Finding) -> str:
    match finding:
        case InheritedFailureFinding():
            return mark_message("%(name)s failed because %(upstreams)s did not succeed")
        case BackfillFailureFinding():
            return mark_message("a backfill of %(name)s failed")
        case ManualFailureFinding():
            return mark_message("a manual run of %(name)s failed")
        case FailedFinding():
            return mark_message("%(name)s failed at task %(task)s") if finding.task else mark_message("%(name)s failed")
        case MissedFinding():
            return (
                mark_message("%(name)s did not start at %(fire_time)s: run %(run)s is still going")
                if finding.run
                else mark_message("%(name)s did not start at %(fire_time)s")
            )
        case BlockedFinding():
            return (
                mark_message("%(name)s is blocked by %(upstreams)s")
                if finding.upstreams
                else mark_message("%(name)s still waits at task %(task)s, though its upstream is done or switched off")
            )
        case SlowFinding(is_stuck=True):
            return (
                mark_message("%(name)s is stuck at task %(task)s of run %(run)s")
                if finding.task
                else mark_message("%(name)s is stuck in run %(run)s")
            )
        case SlowFinding():
            return (
                mark_message("%(name)s is slow at task %(task)s") if finding.task else mark_message("%(name)s is slow")
            )
        case StaleFinding():
            return mark_message("%(name)s has not succeeded for over %(age)s")
        case DeadlineFinding(is_breached=True):
            return (
                mark_message("%(blocker)s held up %(name)s, which was not done by %(deadline)s")
                if finding.blocking_workflow != finding.ref
                else mark_message("%(name)s was not done by %(deadline)s")
            )
        case DeadlineFinding():
            return (
                mark_message("%(blocker)s is holding up %(name)s, which is likely to miss %(deadline)s")
                if finding.blocking_workflow != finding.ref
                else mark_message("%(name)s is likely to miss %(deadline)s")
            )
        case DemotedFinding():
            return mark_message("%(name)s is no longer core, though the config did not change")
        case DisabledFinding() if finding.import_error and fleet.sources[finding.source].kind == "cron":
            return mark_message("The runs of %(name)s cannot be recorded: %(detail)s")
        case DisabledFinding() if finding.import_error:
            return mark_message("%(name)s stopped importing: %(detail)s")
        case DisabledFinding():
            is_deleted = fleet.get_workflow(finding.ref).state is WorkflowState.DELETED
            return mark_message("%(name)s was deleted") if is_deleted else mark_message("%(name)s was switched off")
        case SchedulerDownFinding():
            return _SCHEDULER_OUTAGE_MESSAGES[finding.symptom]
        case SourceDownFinding():
            return _SOURCE_OUTAGE_MESSAGES[finding.symptom]
