"""Conversion of findings, incidents, silences and the alert engine's state from format 0001 to format 0002."""

import re
from collections.abc import Collection

from healthmon.store.migrations.rewriting import StoredRecord, rename_fields

_FINDING_FIELDS = {
    "since": "started_at",
    "at": "occurred_at",
    "order": "sequence_time",
    "business_time": "logical_date",
    "flapping": "is_flapping",
    "cleared": "resolved_at",
    "abandoned": "is_abandoned",
}
# The fields whose meaning in format 0001 depended on the finding's type.
_FINDING_FIELDS_BY_TYPE = {
    "slow": {"expected": "expected_runtime", "limit": "effective_start_time", "severe": "is_stuck"},
    "blocked": {"limit": "upstreams_inactive_since"},
    "disabled": {"detail": "import_error"},
    "deadline": {"expected": "predicted_finish_time", "limit": "deadline", "severe": "is_breached"},
    "deadline.stale": {"expected": "max_age", "limit": "deadline"},
    "source_down": {"detail": "error"},
    "scheduler_down": {"limit": "ended_at"},
}
_SOURCE_SYMPTOMS = {"stalled": "poll_stall", "lag": "replica_lag"}
_SCHEDULER_SYMPTOMS = {"heartbeat": "heartbeat_timeout", "backlog": "backlog_stall", "silent": "start_stall"}
_INCIDENT_FIELDS = {
    "opened": "opened_at",
    "core": "is_core",
    "notices": "notifications",
    "acknowledged": "acknowledgement",
    "acknowledged_order": "acknowledged_sequence_time",
    "lapsed": "acknowledgement_expired_at",
    "recovered": "recovered_at",
    "closed": "closed_at",
}
_NOTIFICATION_FIELDS = {
    "wanted": "requested_at",
    "paged": "paged_at",
    "updated": "updated_at",
    "told": "notified_facts",
    "escalated": "is_escalated",
    "finished": "is_recovery_sent",
}
_DECISION_REASONS = {
    "gathered": "batched",
    "harmless": "not_severe",
    "repaired": "resolved",
    "lapsed": "acknowledgement_expired",
}
_WORKFLOW_GROUP_TYPES = {"": "workflow", "backfill": "backfill", "manual": "manual_run"}
_ENGINE_STATE_FIELDS = {"calls": "call_times", "digested": "digest_start_times", "named_core": "matched_core_refs"}
_BREACH_TOKEN = re.compile(r"broken (?P<ref>.+)/deadline(\.stale)?/(?P<start>[\d.]+) (?P<deadline>[\d.]+)", re.DOTALL)
_OUTAGE_TOKEN = re.compile(r".+//(source|scheduler)_down/(?P<start>[\d.]+)", re.DOTALL)


def convert_findings(findings: Collection[StoredRecord]) -> list[StoredRecord]:
    return list(map(_convert_finding, findings))


def convert_incident(incident: StoredRecord, source_names: Collection[str]) -> StoredRecord:
    findings = convert_findings(incident.pop("findings").values())
    incident["group"] = _convert_group(incident["group"], incident["source"], incident["workflow"])
    for decision in incident.get("decisions", ()):
        decision["reason"] = _DECISION_REASONS.get(decision["reason"], decision["reason"])
        decision["decided_at"] = decision.pop("at")
    if acknowledgement := incident.get("acknowledged"):
        incident["acknowledged"] = convert_acknowledgement(acknowledgement)
    for team, notification in incident.get("notices", {}).items():
        notification["told"] = _convert_tokens(notification.get("told", ()), incident, findings, source_names)
        incident["notices"][team] = rename_fields(notification, _NOTIFICATION_FIELDS)
    return {"incident": rename_fields(incident, _INCIDENT_FIELDS), "findings": findings}


def convert_acknowledgement(acknowledgement: StoredRecord) -> StoredRecord:
    return rename_fields(acknowledgement, {"at": "acknowledged_at", "by": "author"})


def convert_silence(silence: StoredRecord) -> StoredRecord:
    return rename_fields(silence, {"by": "author"})


def convert_engine_state(state: StoredRecord, source_names: Collection[str]) -> StoredRecord:
    old_margins = state.pop("margins", {})
    for name, rate_limit in state.pop("gates", {}).items():
        team, message_type = name.rsplit("/", 1)
        rate_limit = rename_fields(rate_limit, {"sent": "send_times", "gathering": "is_batching"})
        state.setdefault("rate_limits", {}).setdefault(team, {})[message_type] = rate_limit
    for source, key in _parse_refs(old_margins, source_names):
        state.setdefault("margins", {}).setdefault(source, {})[key] = old_margins[f"{source}/{key}"]
    return rename_fields(state, _ENGINE_STATE_FIELDS)


def _convert_finding(finding: StoredRecord) -> StoredRecord:
    finding["type"] = ".".join(filter(None, (finding.pop("kind"), finding.pop("variant", ""))))
    match finding["type"]:
        case "deadline":
            finding["blocking_workflow"] = finding.pop("detail"), *finding.pop("upstreams")
        case "deadline.stale":  # these were always its own source, true, and its own workflow
            del finding["detail"], finding["severe"], finding["upstreams"][0]
        case "scheduler_down":
            finding["symptom"] = _SCHEDULER_SYMPTOMS[finding.pop("detail")]
        case "source_down":
            is_poll_error = finding.get("detail") not in _SOURCE_SYMPTOMS
            finding["symptom"] = "poll_error" if is_poll_error else _SOURCE_SYMPTOMS[finding.pop("detail")]
    return rename_fields(finding, _FINDING_FIELDS | _FINDING_FIELDS_BY_TYPE.get(finding["type"], {}))


def _convert_group(group: str, source: str, workflow: str) -> StoredRecord:
    """Parse `group`: SOURCE/WORKFLOW/[VARIANT], SOURCE//OUTAGE_KIND or SOURCE//IMPORT_ERROR."""
    qualifier = group.removeprefix(f"{source}/{workflow}/")
    if workflow and qualifier not in _WORKFLOW_GROUP_TYPES:
        return {"type": "import_error", "source": source, "key": group.removeprefix(f"{source}//")}
    return {"type": _WORKFLOW_GROUP_TYPES.get(qualifier, qualifier), "source": source, "key": workflow}


def _convert_tokens(
    tokens: Collection[str], incident: StoredRecord, findings: list[StoredRecord], source_names: Collection[str]
) -> StoredRecord:
    """Return the facts in `tokens`: "failed", "rerun", "lapsed TIME", "broken ID DEADLINE", refs and outage ids.

    A finding id is SOURCE/WORKFLOW/TYPE/START_TIME. Its rounded start time is replaced by the finding's exact one.
    """
    start_times = {f"{finding['started_at']:.3f}": finding["started_at"] for finding in findings}
    breaches, outage_start_times = [], []
    for token in tokens:
        if match := _BREACH_TOKEN.fullmatch(token):
            start_time = start_times.get(match["start"], float(match["start"]))
            breaches += [
                (ref, start_time, float(match["deadline"])) for ref in _parse_refs([match["ref"]], source_names)
            ]
        elif match := _OUTAGE_TOKEN.fullmatch(token):
            outage_start_times.append(start_times.get(match["start"], float(match["start"])))
    expired_at = incident.get("lapsed")
    return {
        "affected_core_workflows": _parse_refs(tokens, source_names) if incident["workflow"] else [],
        "breaches": breaches,
        "outage_start_times": outage_start_times,
        "acknowledgement_expired_at": expired_at if f"lapsed {expired_at}" in tokens else None,
        "has_failed": "failed" in tokens,
        "needs_rerun": "rerun" in tokens,
    }


def _parse_refs(texts: Collection[str], source_names: Collection[str]) -> list[tuple[str, str]]:
    """Return the refs among `texts`, which have the form SOURCE/WORKFLOW. Both parts may contain slashes."""
    return [(name, text[len(name) + 1 :]) for text in texts for name in source_names if text.startswith(f"{name}/")]
