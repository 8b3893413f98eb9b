"""Detection of workflows that stop matching every core rule, for example after a tag is removed.

Such a workflow would otherwise stop paging without any notification.
"""

from collections.abc import Iterable

from msgspec.structs import replace

from healthmon.detection.per_source.detector import ABANDON_TIMEOUT_SECONDS
from healthmon.model.alert_state import AlertEngineState
from healthmon.model.findings import DemotedFinding, Finding
from healthmon.topology.fleet import Fleet


def detect_demotions(fleet: Fleet, engine_state: AlertEngineState, now: float) -> list[Finding]:
    graph = fleet.graph
    rules = " ".join(map(str, fleet.settings.core))
    demoted_refs = [ref for ref in engine_state.matched_core_refs if ref in graph.labels and ref not in graph.core]
    is_same_config = rules == engine_state.core_rules
    engine_state.core_rules, engine_state.matched_core_refs = rules, sorted(graph.explicit_core)
    return [DemotedFinding(*ref, now, now) for ref in demoted_refs] if is_same_config else []


def resolve_demotions(fleet: Fleet, findings: Iterable[Finding], now: float) -> list[Finding]:
    return [
        replace(finding, resolved_at=now, is_abandoned=not fleet.is_core(finding.ref))
        for finding in findings
        if isinstance(finding, DemotedFinding)
        and (fleet.is_core(finding.ref) or now - finding.occurred_at > ABANDON_TIMEOUT_SECONDS)
    ]
