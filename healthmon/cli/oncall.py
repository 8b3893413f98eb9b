"""The `silence`, `ack`, `explain` and `token` commands, which operate on a running service's store."""

import time
from collections.abc import Mapping, Sequence
from contextlib import closing

from healthmon.cli.output import print_warning
from healthmon.config.settings import Settings, WorkflowMatcher
from healthmon.errors import UsageError
from healthmon.incidents.silences import build_silence, list_active_silences
from healthmon.model.incidents import Incident
from healthmon.model.status import WorkflowSnapshot
from healthmon.notifications import formatting
from healthmon.notifications.explanation import NON_INCIDENT_NOTE, format_core_reason
from healthmon.notifications.i18n import MessageFormatter
from healthmon.notifications.incident_log import build_incident_log
from healthmon.store import alerts, outbox
from healthmon.store.database import Store
from healthmon.store.sessions import load_token
from healthmon.store.source_state import sync_fleet
from healthmon.topology.fleet import Fleet
from healthmon.utils.text import sanitize_line


def load_stored_fleet(store: Store, settings: Settings) -> Fleet:
    fleet = Fleet(settings)
    sync_fleet(store, fleet)
    return fleet


def add_silence(
    settings: Settings, match: Mapping[str, Sequence[str]], duration: float, reason: str, author: str
) -> None:
    silence = build_silence(match, duration, reason, author, time.time())
    rule = WorkflowMatcher(**silence.match)
    with closing(Store(settings.store)) as store:
        with store.begin_write() as connection:
            alerts.save_silence(connection, silence)
        matched_count = sum(
            rule.is_match(snapshot.source, snapshot.workflow)
            for snapshot in load_stored_fleet(store, settings).list_visible_snapshots()
        )
    until = MessageFormatter("en", settings.zone).format_time(silence.until)
    print(f"silence {silence.id}: {rule} until {until}; it covers {matched_count:,} workflows")
    if not matched_count:
        print_warning(f"no stored workflow matches {rule}; check the spelling")


def print_token(settings: Settings) -> None:
    with closing(Store(settings.store, create=False)) as store:
        print(load_token(store, settings.token))


def list_silences(settings: Settings) -> None:
    formatter = MessageFormatter("en", settings.zone)
    with closing(Store(settings.store, create=False)) as store, store.begin_read() as connection:
        for silence in alerts.load_active_silences(connection, time.time()):
            until, rule = formatter.format_time(silence.until), WorkflowMatcher(**silence.match)
            print(sanitize_line(f"{silence.id}  until {until}  {rule}  {silence.author}  {silence.reason}", 900))


def end_silence(settings: Settings, silence_id: str) -> None:
    with closing(Store(settings.store, create=False)) as store, store.begin_write() as connection:
        if not alerts.delete_silence(connection, silence_id):
            raise UsageError(f"--end: unknown silence id {silence_id!r}; `healthmon silence --list` shows the ids")
    print(f"silence {silence_id} has ended")


def acknowledge_incidents(settings: Settings, selector: str | None, author: str) -> None:
    now, formatter = time.time(), MessageFormatter("en", settings.zone)
    with closing(Store(settings.store, create=False)) as store:
        fleet = load_stored_fleet(store, settings)
        with store.begin_read() as connection:
            incidents = alerts.load_incidents_since(connection, float("inf"))
        if selector is None:
            selected_incidents = [
                incident for incident in incidents if incident.notifications and not incident.acknowledgement
            ]
            print(
                "Pass an incident id or a workflow name. Unacknowledged incidents:"
                if selected_incidents
                else "There are no unacknowledged incidents."
            )
        else:
            refs = {snapshot.ref for snapshot in _find_workflows_by_name(fleet, selector)}
            selected_incidents = [
                incident
                for incident in incidents
                if selector in (incident.id, incident.name or incident.source)
                or any(finding.ref in refs for finding in incident.open_findings)
            ]
            if not selected_incidents:
                raise UsageError(f"no open incident has the id or workflow {selector!r}; `healthmon ack` lists them")
            with store.begin_write() as connection:
                alerts.enqueue_acknowledgements(
                    connection, [incident.id for incident in selected_incidents], author, now
                )
    for incident in selected_incidents:
        title = formatting.format_incident_title(fleet, incident, formatter, now)
        print(f"{'acknowledged ' if selector else ''}{incident.id}: {title}")


def print_explanation(settings: Settings, name: str) -> None:
    now, formatter = time.time(), MessageFormatter("en", settings.zone)
    with closing(Store(settings.store, create=False)) as store:
        fleet = load_stored_fleet(store, settings)
        with store.begin_read() as connection:
            snapshots = _find_workflows_by_name(fleet, name)
            matching_incidents = alerts.load_incidents_by_id(connection, [name]) or alerts.load_workflow_incidents(
                connection, (name, "")
            )
            if not snapshots and not matching_incidents:
                raise UsageError(f"{name!r} not found in the store; expected a workflow name or key, or an incident id")
            active_silences = list_active_silences(alerts.load_active_silences(connection, now), settings, now)
            histories: list[tuple[WorkflowSnapshot | None, list[Incident]]] = [
                (snapshot, alerts.load_workflow_incidents(connection, snapshot.ref)) for snapshot in snapshots
            ]
            histories = histories or [(None, matching_incidents)]
            deliveries = outbox.load_incident_deliveries(
                connection, {incident.id for _, incidents in histories for incident in incidents}
            )
    for snapshot, incidents in histories:
        if snapshot:
            workflow = snapshot.workflow
            project = f"{snapshot.source}/{sanitize_line(workflow.project)}"
            print(f"{sanitize_line(workflow.name)} ({project}) is {workflow.state}.")
            core_reason = format_core_reason(fleet, snapshot.ref, formatter)
            print(f"{core_reason} Its team is {fleet.graph.get_team(snapshot.ref)}.")
            for silence in active_silences:
                if silence.is_match(fleet, snapshot.ref):
                    until = formatter.format_time(silence.until)
                    print(f"It is silenced until {until}. {sanitize_line(silence.reason)}".strip())
            if not incidents:
                print(f"It has had no incident. {NON_INCIDENT_NOTE}")
        for incident in incidents:
            state = "open" if incident.closed_at is None else f"closed {formatter.format_time(incident.closed_at)}"
            title = formatting.format_incident_title(fleet, incident, formatter, now)
            print(f"\nIncident {incident.id} ({state}): {title}")
            for finding in incident.findings.values():
                if snapshot and finding.ref == snapshot.ref != incident.ref:
                    print(
                        f"  Grouped under this root cause: {formatting.format_finding(fleet, finding, formatter, now)}"
                    )
            for entry in build_incident_log(incident, deliveries.get(incident.id, ()), formatter):
                print(f"  {formatter.format_time(entry.occurred_at)}  {entry.text}")


def _find_workflows_by_name(fleet: Fleet, name: str) -> list[WorkflowSnapshot]:
    return [
        snapshot
        for snapshot in fleet.list_snapshots()
        if name
        in (
            (workflow := snapshot.workflow).name,
            workflow.key,
            f"{workflow.project}/{workflow.name}",
            f"{snapshot.source}/{workflow.name}",
        )
    ]
