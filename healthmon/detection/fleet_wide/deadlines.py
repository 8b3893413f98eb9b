"""Detection of `done_by` deadlines that are at risk or breached, and of exceeded `max_age` limits."""

from typing import Protocol

from msgspec.structs import replace

from healthmon.detection.fleet_wide.forecast import Forecaster, find_last_fire_time, is_complete
from healthmon.indicators.misfires import EARLY_TOLERANCE_SECONDS
from healthmon.model.alert_state import DeadlineMargins
from healthmon.model.base import Record
from healthmon.model.findings import DeadlineFinding, Finding, FindingT, StaleFinding
from healthmon.model.status import WorkflowSnapshot, WorkflowStatus
from healthmon.model.workflows import Ref, WorkflowState
from healthmon.topology.fleet import Fleet
from healthmon.utils.time_of_day import find_last_occurrence, find_next_occurrence
from healthmon.utils.timer_queue import TimerQueue
from healthmon.utils.units import HOUR, MINUTE

_MAX_MARGINS = 14
WARNING_LEAD_SECONDS = 31 * MINUTE  # a warning closer to the deadline would leave no time to act


class OpenFindingLookup(Protocol):
    def __call__(self, ref: Ref, finding_class: type[FindingT]) -> FindingT | None: ...


class DeadlineStatus(Record, frozen=True):
    fire_time: float
    deadline: float
    finish_time: float  # actual or predicted completion time
    is_complete: bool = False
    blocking_workflow: Ref | None = None
    blocking_fire_time: float = 0.0

    @property
    def margin(self) -> float:
        return self.deadline - self.finish_time


def compute_deadline_statuses(
    fleet: Fleet, snapshot: WorkflowSnapshot, now: float
) -> tuple[DeadlineStatus | None, DeadlineStatus | None]:
    """Return the status of the latest deadline before `now` and that of the next one."""
    if not (times := fleet.graph.get_deadline_times(snapshot.ref)):
        return None, None
    zone = fleet.settings.zone
    last_deadline = find_last_occurrence(times, zone, now)
    earlier_deadline = find_last_occurrence(times, zone, last_deadline - EARLY_TOLERANCE_SECONDS)
    return _compute_deadline_status(fleet, snapshot, earlier_deadline, last_deadline, now), _compute_deadline_status(
        fleet, snapshot, last_deadline, find_next_occurrence(times, zone, now), now
    )


def _compute_deadline_status(
    fleet: Fleet, snapshot: WorkflowSnapshot, after: float, deadline: float, now: float
) -> DeadlineStatus | None:
    fire_time = find_last_fire_time(snapshot, deadline - EARLY_TOLERANCE_SECONDS)
    if fire_time is None or fire_time < after or snapshot.status is None:
        return None
    if forecast := Forecaster(fleet, deadline, now).predict_completion(snapshot, fire_time):
        return DeadlineStatus(
            fire_time,
            deadline,
            forecast.finish_time,
            blocking_workflow=forecast.blocking_workflow,
            blocking_fire_time=forecast.blocking_fire_time,
        )
    return DeadlineStatus(fire_time, deadline, snapshot.status.last_success or now, is_complete=True)


class DeadlineDetector:
    """Evaluates each workflow's deadlines, at shorter intervals as the margin decreases."""

    def __init__(self, fleet: Fleet, get_open_finding: OpenFindingLookup, margins: DeadlineMargins) -> None:
        self._fleet, self._get_open_finding, self._margins = fleet, get_open_finding, margins
        self.timers: TimerQueue[Ref] = TimerQueue()

    def schedule_evaluation(self, refs: set[Ref]) -> None:
        for ref in sorted(refs):
            self.timers.set_timer(ref, 0.0)

    def evaluate_deadlines(self, now: float) -> list[Finding]:
        findings = []
        for ref in self.timers.pop_expired_keys(now):
            source, snapshot = self._fleet.sources.get(ref[0]), self._fleet.snapshots.get(ref)
            if source and (source.error or source.catching_up or (snapshot and snapshot.status is None)):
                self.timers.set_timer(ref, now + self._fleet.settings.poll)
                continue
            timestamp = min(now, source.read_until) if source else now
            results = self._evaluate_done_by(ref, snapshot, timestamp), self._evaluate_max_age(ref, snapshot, timestamp)
            findings += [finding for finding, _ in results if finding]
            next_evaluation_time = min(
                (next_evaluation_time for _, next_evaluation_time in results if next_evaluation_time), default=None
            )
            self.timers.set_timer(
                ref, next_evaluation_time and max(next_evaluation_time, now + EARLY_TOLERANCE_SECONDS / 2)
            )
        return findings

    def _evaluate_done_by(
        self, ref: Ref, snapshot: WorkflowSnapshot | None, now: float
    ) -> tuple[Finding | None, float | None]:
        existing = self._get_open_finding(ref, DeadlineFinding)
        if snapshot is None or not self._fleet.graph.get_deadline_times(ref) or not snapshot.workflow.active_schedule:
            return existing and replace(existing, resolved_at=now, is_abandoned=True), None
        if existing and is_complete(snapshot.status, existing.sequence_time):
            return replace(existing, resolved_at=(snapshot.status or WorkflowStatus()).last_success), now
        previous, upcoming = compute_deadline_statuses(self._fleet, snapshot, now)
        for deadline_status in previous, upcoming:
            # Once a later run has succeeded, `last_success` is no longer the completion time of the required run.
            if (
                deadline_status
                and deadline_status.is_complete
                and (
                    deadline_status is upcoming
                    or not is_complete(snapshot.status, deadline_status.fire_time + 2 * EARLY_TOLERANCE_SECONDS)
                )
            ):
                self._record_margin(ref, deadline_status)
        if previous and not previous.is_complete:
            return self._build_finding(ref, previous, existing, now), now
        if upcoming is None or upcoming.is_complete:
            return None, now if existing else find_next_occurrence(
                self._fleet.graph.get_deadline_times(ref), self._fleet.settings.zone, now
            )
        if upcoming.margin < 0 and upcoming.blocking_fire_time <= now:
            is_tracked = existing is not None and existing.deadline == upcoming.deadline
            return self._build_finding(ref, upcoming, existing, now) if is_tracked or self._is_warning_due(
                snapshot, upcoming, now
            ) else None, now
        # A predicted completion time increases only slightly faster than real time.
        recheck_delay = min(max(upcoming.margin / 4, MINUTE), HOUR)
        return None, now if existing else min(max(now + recheck_delay, upcoming.blocking_fire_time), upcoming.deadline)

    def _is_warning_due(self, snapshot: WorkflowSnapshot, deadline_status: DeadlineStatus, now: float) -> bool:
        """Return whether a predicted breach is certain, or its deadline is within `WARNING_LEAD_SECONDS`.

        An uncertain breach is not reported earlier, because the run may still complete in time.
        """
        if deadline_status.deadline - now <= WARNING_LEAD_SECONDS + 2 * self._fleet.settings.poll:
            return True
        best_case = Forecaster(self._fleet, deadline_status.deadline, now, delay_factor=0.0).predict_completion(
            snapshot, deadline_status.fire_time
        )
        return best_case is not None and best_case.finish_time > deadline_status.deadline

    def _build_finding(
        self, ref: Ref, deadline_status: DeadlineStatus, existing: DeadlineFinding | None, now: float
    ) -> DeadlineFinding | None:
        is_breached, finish_time = deadline_status.deadline <= now, deadline_status.finish_time
        if existing and existing.deadline == deadline_status.deadline:  # keep the root cause that was assigned first
            has_changed = (
                existing.is_breached != is_breached or abs(existing.predicted_finish_time - finish_time) > 5 * MINUTE
            )
            return (
                replace(existing, predicted_finish_time=finish_time, is_breached=is_breached) if has_changed else None
            )
        return DeadlineFinding(
            *ref,
            started_at=existing.started_at if existing else now,
            occurred_at=now,
            count=existing.count + 1 if existing else 1,
            sequence_time=deadline_status.fire_time,
            deadline=deadline_status.deadline,
            predicted_finish_time=finish_time,
            blocking_workflow=deadline_status.blocking_workflow or ref,
            is_breached=is_breached,
        )

    def _evaluate_max_age(
        self, ref: Ref, snapshot: WorkflowSnapshot | None, now: float
    ) -> tuple[Finding | None, float | None]:
        existing = self._get_open_finding(ref, StaleFinding)
        max_age = snapshot and snapshot.workflow.state is WorkflowState.ACTIVE and self._fleet.graph.get_max_age(ref)
        if not (snapshot and snapshot.status and max_age):
            return existing and replace(existing, resolved_at=now, is_abandoned=True), None
        source = self._fleet.sources[ref[0]]
        if not source.loaded:
            return None, now
        expiry_time = (snapshot.status.last_success or snapshot.status.known_since or now) + max_age
        if expiry_time > now:
            return existing and replace(existing, resolved_at=snapshot.status.last_success or now), expiry_time
        if existing:
            return None, now
        upstreams = tuple(key for name, key in self._fleet.graph.upstream.get(ref, ()) if name == ref[0])
        return StaleFinding(*ref, now, now, max_age=max_age, deadline=expiry_time, upstreams=upstreams), now

    def _record_margin(self, ref: Ref, deadline_status: DeadlineStatus) -> None:
        margins = self._margins.setdefault(ref[0], {}).setdefault(ref[1], [])
        if not margins or margins[-1][0] < deadline_status.deadline:
            margins.append((deadline_status.deadline, round(deadline_status.margin)))
            del margins[:-_MAX_MARGINS]
