"""The incident record: one root cause, its findings, its decision log and each team's notification state."""

from enum import StrEnum

import msgspec
from msgspec.structs import replace

from healthmon.model.base import Record
from healthmon.model.findings import Finding, FindingKey, FindingKind, has_import_error
from healthmon.model.workflows import Ref

_KIND_RANK = {kind: rank for rank, kind in enumerate(FindingKind)}


class DecisionReason(StrEnum):
    """The reason code of an entry in an incident's decision log."""

    PAGED = "paged"
    UPDATED = "updated"
    ESCALATED = "escalated"
    RECOVERED = "recovered"
    BATCHED = "batched"
    NOT_CORE = "not_core"
    BACKFILL = "backfill"
    MANUAL = "manual"
    DIGEST_ONLY = "digest_only"
    NOT_SEVERE = "not_severe"
    RESOLVED = "resolved"
    SILENCED = "silenced"
    ACKNOWLEDGED = "acknowledged"
    ACKNOWLEDGEMENT_EXPIRED = "acknowledgement_expired"
    FLAPPING = "flapping"


class Decision(Record, frozen=True):
    decided_at: float
    reason: DecisionReason
    detail: str = ""


class Acknowledgement(Record, frozen=True):
    incident: str
    acknowledged_at: float
    author: str


class IncidentFacts(Record, frozen=True):
    """The facts about an incident that are worth a notification. An update is due when there is a new one."""

    affected_core_workflows: frozenset[Ref] = frozenset()
    breaches: frozenset[tuple[Ref, float, float]] = frozenset()  # workflow, its finding's `started_at`, and deadline
    outage_start_times: frozenset[float] = frozenset()
    acknowledgement_expired_at: float | None = None
    has_failed: bool = False  # the root cause is an unresolved failure
    needs_rerun: bool = False  # the root cause is resolved, but core workflows are still incomplete

    def has_new_facts(self, notified: "IncidentFacts") -> bool:
        return not (
            self.affected_core_workflows <= notified.affected_core_workflows
            and self.breaches <= notified.breaches
            and self.outage_start_times <= notified.outage_start_times
            and self.acknowledgement_expired_at == notified.acknowledgement_expired_at
            and self.has_failed <= notified.has_failed
            and self.needs_rerun <= notified.needs_rerun
        )

    def merge_facts(self, notified: "IncidentFacts") -> "IncidentFacts":
        """Return these facts with the sets of `notified` added. Each member is notified once, but a flag can recur."""
        return replace(
            self,
            affected_core_workflows=self.affected_core_workflows | notified.affected_core_workflows,
            breaches=self.breaches | notified.breaches,
            outage_start_times=self.outage_start_times | notified.outage_start_times,
        )


class NotificationState(msgspec.Struct, omit_defaults=True):
    """The notification state of one incident for one team."""

    requested_at: float  # when the page became due; a rate limit may delay it
    paged_at: float | None = None
    updated_at: float | None = None
    notified_facts: IncidentFacts = IncidentFacts()
    is_escalated: bool = False
    is_recovery_sent: bool = False


class RootCauseType(StrEnum):
    WORKFLOW = "workflow"
    BACKFILL = "backfill"
    MANUAL_RUN = "manual_run"
    IMPORT_ERROR = "import_error"
    SOURCE_DOWN = "source_down"
    SCHEDULER_DOWN = "scheduler_down"


class IncidentGroup(Record, frozen=True):
    """The identity of a root cause. At most one incident of each group is unrecovered."""

    type: RootCauseType
    source: str
    key: str  # unique within the type and source: a workflow key or an import error; empty for an outage


class Incident(msgspec.Struct, omit_defaults=True):
    id: str
    opened_at: float
    group: IncidentGroup
    source: str
    workflow: str  # key of the root-cause workflow; empty for a whole source
    name: str = ""  # that workflow's name, stored because the workflow may be deleted later
    project: str = ""
    is_core: bool = False
    findings: dict[FindingKey, Finding] = msgspec.field(default_factory=dict)
    notifications: dict[str, NotificationState] = msgspec.field(default_factory=dict)  # by team
    decisions: list[Decision] = msgspec.field(default_factory=list)
    acknowledgement: Acknowledgement | None = None
    acknowledged_sequence_time: float = 0.0  # of the failed run when it was acknowledged
    acknowledgement_expired_at: float | None = None
    recovered_at: float | None = None  # when the root cause and all core findings were resolved
    closed_at: float | None = None  # when all findings were resolved and all teams were notified

    @property
    def ref(self) -> Ref:
        return self.source, self.workflow

    def is_root_cause(self, finding: Finding) -> bool:
        return finding.ref == self.ref or has_import_error(finding)

    @property
    def primary_finding(self) -> Finding:
        """The finding that represents the incident: root-cause workflow first, then open, then by kind and age."""
        return min(
            self.findings.values(),
            key=lambda f: (f.ref != self.ref, f.resolved_at is not None, _KIND_RANK[f.kind], f.started_at),
        )

    @property
    def open_findings(self) -> list[Finding]:
        return [finding for finding in self.findings.values() if finding.resolved_at is None]

    @property
    def is_root_cause_resolved(self) -> bool:
        causes = [finding for finding in self.findings.values() if self.is_root_cause(finding)]
        return bool(causes) and all(finding.resolved_at is not None for finding in causes)

    @property
    def has_paged(self) -> bool:
        return any(notification.paged_at is not None for notification in self.notifications.values())

    def record_decision(self, timestamp: float, reason: DecisionReason, detail: str = "") -> None:
        """Append a decision unless it repeats the last one. Only the first 20 and the last 20 are retained."""
        if not self.decisions or (self.decisions[-1].reason, self.decisions[-1].detail) != (reason, detail):
            self.decisions.append(Decision(timestamp, reason, detail))
            del self.decisions[20:-20]


def get_kind_rank(finding: Finding) -> int:
    return _KIND_RANK[finding.kind]
