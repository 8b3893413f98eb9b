"""The open findings of one workflow, and the operations that open, extend and resolve them."""

from collections.abc import Iterable
from typing import cast

from msgspec.structs import replace

from healthmon.indicators.misfires import EARLY_TOLERANCE_SECONDS
from healthmon.indicators.run_history import RunHistory
from healthmon.indicators.runs import is_resolving_run
from healthmon.model.findings import (
    BaseFinding,
    FailedFinding,
    Finding,
    FindingId,
    FindingT,
    MissedFinding,
    NonPagingFinding,
    RunFinding,
)
from healthmon.model.runs import Run, RunState


class FindingSet:
    """The open findings by class, and the changed findings by id."""

    __slots__ = ("_history", "changed", "open")

    def __init__(self, findings: Iterable[Finding], history: RunHistory) -> None:
        self.open: dict[type[BaseFinding], Finding] = {type(finding): finding for finding in findings}
        self.changed: dict[FindingId, Finding] = {}
        self._history = history

    def get_finding(self, finding_class: type[FindingT]) -> FindingT | None:
        return cast("FindingT | None", self.open.get(finding_class))

    def record_occurrence(self, event: FailedFinding | MissedFinding) -> None:
        """Record a failure or a miss. Events arrive in time order, except while history loads."""
        existing = self.get_finding(type(event))
        if (
            existing
            and (resolve_time := self.find_resolve_time(existing)) is not None
            and resolve_time <= event.occurred_at
        ):
            self.resolve_finding(existing, resolve_time)
            existing = None
        if existing is None:
            self.put_finding(event)
        elif event.occurred_at < existing.occurred_at:
            if self.find_resolve_time(event) is None:
                self.put_finding(replace(existing, count=existing.count + 1))
        else:
            latest = event if event.sequence_time >= existing.sequence_time else existing
            if isinstance(event, FailedFinding):
                latest = replace(latest, is_flapping=event.is_flapping)
            self.put_finding(
                replace(latest, started_at=existing.started_at, occurred_at=event.occurred_at, count=existing.count + 1)
            )

    def put_finding(self, finding: Finding) -> None:
        if self.open.get(type(finding)) != finding:
            self.open[type(finding)] = self.changed[finding.id] = finding

    def resolve_finding(self, finding: Finding, timestamp: float, *, is_abandoned: bool = False) -> None:
        del self.open[type(finding)]
        self.changed[finding.id] = replace(finding, resolved_at=timestamp, is_abandoned=is_abandoned)

    def find_resolve_time(self, finding: RunFinding) -> float | None:
        """Return when the run of `finding`, or a later run that is not a backfill, succeeded; otherwise None."""
        is_missed = isinstance(finding, MissedFinding)
        finding_run = None if is_missed else self._history.runs.get(finding.run)
        times = []
        if finding_run and finding_run.state is RunState.SUCCEEDED:
            times.append(
                max(finding_run.effective_end_time, finding_run.failures[-1].replaced if finding_run.failures else 0.0)
            )
        finished = self._history.finished
        for index in range(
            finished.find_index_after(
                (finding.sequence_time if is_missed else finding.occurred_at) - EARLY_TOLERANCE_SECONDS
            ),
            len(finished),
        ):
            if _is_resolved_by_run(run := finished.values[index], finding) and run is not finding_run:
                times.append(finished.times[index])
                break
        return min(times, default=None)


def _is_resolved_by_run(run: Run, finding: RunFinding) -> bool:
    if run.state is not RunState.SUCCEEDED:
        return False
    if isinstance(finding, NonPagingFinding):
        return True
    if isinstance(finding, MissedFinding):
        # A backfill of the same fire time resolves a miss: it is the standard way to rerun one.
        return run.fire_time == finding.sequence_time or (
            is_resolving_run(run) and run.sequence_time >= finding.sequence_time - EARLY_TOLERANCE_SECONDS
        )
    return is_resolving_run(run) and run.sequence_time >= finding.sequence_time
