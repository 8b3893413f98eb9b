"""Text that explains why a workflow did or did not page, for `explain` and the web pages."""

from healthmon.locales import mark_message
from healthmon.model.incidents import Decision, DecisionReason
from healthmon.model.workflows import Ref
from healthmon.notifications.formatting import format_workflow_name
from healthmon.notifications.i18n import MessageFormatter
from healthmon.topology.fleet import Fleet
from healthmon.utils.text import sanitize_line

_DECISION_MESSAGES = {
    DecisionReason.PAGED: mark_message("paged %(detail)s"),
    DecisionReason.UPDATED: mark_message("sent %(detail)s an update"),
    DecisionReason.ESCALATED: mark_message("escalated for %(detail)s, as nobody had acknowledged"),
    DecisionReason.RECOVERED: mark_message("told %(detail)s that it is over"),
    DecisionReason.BATCHED: mark_message(
        "held the page to %(detail)s for the next gathered message, after three pages in ten minutes"
    ),
    DecisionReason.NOT_CORE: mark_message("did not page: no core work is affected, so it goes in the digest"),
    DecisionReason.BACKFILL: mark_message("did not page: backfills never do"),
    DecisionReason.MANUAL: mark_message("did not page: it was a manual run of a workflow that has a live schedule"),
    DecisionReason.DIGEST_ONLY: mark_message("did not page: its source has `page: false`"),
    DecisionReason.NOT_SEVERE: mark_message("did not page: it is slow, but neither stuck nor a threat to a deadline"),
    DecisionReason.RESOLVED: mark_message("did not page: it was already repaired when it was first seen"),
    DecisionReason.SILENCED: mark_message("did not page: silenced (%(detail)s)"),
    DecisionReason.ACKNOWLEDGED: mark_message("acknowledged by %(detail)s"),
    DecisionReason.ACKNOWLEDGEMENT_EXPIRED: mark_message("the acknowledgement lapsed, as a later day's run failed too"),
    DecisionReason.FLAPPING: mark_message("held the recovery for an hour of health, after two failures within an hour"),
}
NON_INCIDENT_NOTE = mark_message("Stops by a person and retries that succeed open no incident.")


def format_decision(decision: Decision, formatter: MessageFormatter) -> str:
    if decision.reason is DecisionReason.SILENCED and not sanitize_line(decision.detail):
        return formatter.format_message("did not page: silenced")
    return formatter.format_message(_DECISION_MESSAGES[decision.reason], detail=sanitize_line(decision.detail))


def format_core_reason(fleet: Fleet, ref: Ref, formatter: MessageFormatter) -> str:
    graph = fleet.graph
    if ref in graph.explicit_core:
        rule = fleet.settings.core[graph.labels[ref].core_rule_indexes[0]]
        return formatter.format_message("It is core by the rule %(rule)s.", rule=rule)
    if ref in graph.core:
        names = [
            format_workflow_name(fleet, other) for other in graph.list_downstream(ref) if other in graph.explicit_core
        ]
        return formatter.format_message(
            "It is core because core work depends on it: %(names)s.", names=formatter.join_names(names, 5)
        )
    return formatter.format_message(
        "It is not core: no rule matches it and no core work depends on it, so its trouble waits for the digest."
    )
