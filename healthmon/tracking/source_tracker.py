"""The tracker of one source, which applies batches and re-evaluates only the workflows that may have changed."""

from array import array
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from enum import IntEnum
from itertools import islice

from msgspec.structs import replace

from healthmon.detection.per_source.detector import EvaluationContext
from healthmon.detection.per_source.stalls import OverdueFireTimes, compute_backlog_stall_time
from healthmon.indicators.misfires import is_scheduled_run
from healthmon.indicators.runs import list_open_waits
from healthmon.indicators.schedule_periods import merge_periods, verify_periods_from
from healthmon.model.changes import ChangeSet, RunId, StoredRunQuery, StoredRuns
from healthmon.model.evaluation_settings import EvaluationSettings
from healthmon.model.findings import Finding
from healthmon.model.indicators import IndicatorCounts
from healthmon.model.runs import Run, RunState
from healthmon.model.sources import Batch, TrackerState
from healthmon.model.status import WorkflowSnapshot, WorkflowStatus
from healthmon.model.workflows import Workflow, WorkflowState
from healthmon.tracking.workflow_tracker import WorkflowTracker
from healthmon.utils.timer_queue import TimerQueue

# After a restart, each poll loads this many more histories, so that they are in memory at the next load peak.
_PRELOADED_HISTORY_COUNT = 200


class EvaluationLevel(IntEnum):
    """How much `apply_batches` evaluates. A later call at a higher level does the work that was omitted."""

    NONE = 0
    STATUSES = 1  # and findings
    INDICATORS = 2  # and statuses


class SourceTracker:
    """The state of one source's workflows. Only `apply_batches` changes it."""

    def __init__(
        self, state: TrackerState, settings: EvaluationSettings, snapshots: Iterable[WorkflowSnapshot] = ()
    ) -> None:
        self._state, self._settings = replace(state, settings=settings), settings
        self._trackers = {snapshot.workflow.key: WorkflowTracker(snapshot) for snapshot in snapshots}
        self._catalog: Sequence[Workflow] | None = None
        self._reported_workflows: dict[str, Workflow] = {}
        # Two of these are dicts, as ordered sets, so that the order of findings is deterministic.
        self._unloaded_keys = dict.fromkeys(self._trackers)  # workflows whose runs are only in the store
        self._dirty_keys: dict[str, None] = {}  # workflows whose status must be evaluated
        self._stale_indicator_keys: set[str] = set()  # workflows evaluated since their indicators were computed
        self._unlisted_keys: set[str] = set()  # workflows with runs that are not in the catalog yet
        self._evaluation_timers: TimerQueue[str] = TimerQueue()
        self._expiry_timers: TimerQueue[str] = TimerQueue()
        self._waiters: defaultdict[str, dict[str, None]] = defaultdict(dict)
        self._overdue_fire_times = OverdueFireTimes()
        self._start_times = array("d")  # of scheduled runs, collected while history loads
        self._changes = ChangeSet()  # of the current call to `apply_batches`
        for key, tracker in self._trackers.items():
            snapshot = tracker.snapshot
            if snapshot.status and state.settings == settings and (snapshot.indicators or not state.loaded):
                self._update_indexes(key, None, snapshot.status)
                self._expiry_timers.set_timer(key, snapshot.indicators.expires if snapshot.indicators else None)
            elif snapshot.workflow.state is WorkflowState.DELETED and not snapshot.status:
                self._unlisted_keys.add(key)
            else:
                self._dirty_keys[key] = None

    @property
    def state(self) -> TrackerState:
        return self._state

    @property
    def next_evaluation_time(self) -> float:
        """The earliest time at which a status can change without new data."""
        return self._evaluation_timers.get_next_time()

    def apply_batches(
        self,
        batches: Iterable[Batch],
        stored_runs: StoredRuns | None = None,
        level: EvaluationLevel = EvaluationLevel.INDICATORS,
    ) -> ChangeSet:
        """Apply `batches`, evaluate the workflows as of the last one, and return the changes.

        `stored_runs` is the result of `build_stored_run_query(batches)`. If it is None, the caller has no store, and
        the changes omit the runs.
        """
        restored_keys = [self._restore_history(*history) for history in stored_runs.histories] if stored_runs else []
        for batch in batches:
            changed_runs = self._apply_batch(batch, stored_runs.old_runs if stored_runs else {})
            if stored_runs:
                self._changes.runs += changed_runs
        self._dirty_keys.update(dict.fromkeys(restored_keys))  # to rebuild their fire time logs
        if level >= EvaluationLevel.STATUSES:
            self._evaluate_workflows()
        if level >= EvaluationLevel.INDICATORS and self._state.loaded:
            self._compute_indicators()
        self._state = replace(self._state, workflows=len(self._trackers))
        changes, self._changes = self._changes, ChangeSet()
        return changes

    def build_stored_run_query(self, batches: Sequence[Batch]) -> StoredRunQuery:
        """Return the query for the stored runs that applying `batches`, which must not be empty, requires."""
        old_runs = [
            (run.workflow, run.key)
            for batch in (batches if self._state.loaded else ())
            for run in batch.runs
            if run.submitted < batch.read_until - self._settings.detail_seconds
            and (tracker := self._trackers.get(run.workflow))
            and run.key not in tracker.history.runs
        ]
        is_load_ending = not (self._state.loaded or batches[-1].has_more)  # which evaluates every workflow
        if is_load_ending or not self._unloaded_keys:
            return StoredRunQuery(list(self._unloaded_keys), old_runs)
        required_keys = {
            *islice(self._unloaded_keys, _PRELOADED_HISTORY_COUNT),
            *self._dirty_keys,
            *self._unlisted_keys,
            *self._evaluation_timers.list_expired_keys(batches[-1].read_until),
            *self._expiry_timers.list_expired_keys(batches[-1].read_until),
            *(key for waiters in self._waiters.values() for key in waiters),
            *(run.workflow for batch in batches for run in batch.runs),
            *(key for batch in batches for key, _ in batch.vanished),
            *(workflow.key for batch in batches for workflow in self._iter_redefinitions(batch)),
        }
        return StoredRunQuery([key for key in self._unloaded_keys if key in required_keys], old_runs)

    def _restore_history(self, key: str, runs: Sequence[Run]) -> str:
        """Add the stored `runs` to workflow `key`, and return `key`."""
        del self._unloaded_keys[key]
        self._trackers[key].add_to_history(runs, self._build_context())
        if not self._state.loaded:
            self._start_times.extend(run.started for run in runs if run.started and is_scheduled_run(run))
        return key

    def _apply_batch(self, batch: Batch, old_runs: Mapping[RunId, Run]) -> list[Run]:
        """Apply `batch` to the source's state and workflows, and return the runs that are new or changed."""
        state = self._state
        if batch.catalog is not None:
            self._apply_catalog(batch, batch.catalog)
        self._state = replace(
            state,
            first_poll_time=state.first_poll_time or batch.read_until,
            read_until=batch.read_until,
            catalog_at=state.catalog_at if batch.catalog is None else batch.read_until,
            loaded_since=state.loaded_since if state.loaded else batch.loaded_since or state.loaded_since,
            catching_up=batch.has_more and state.loaded,
            health=batch.health or state.health,
            warnings=batch.warnings,
        )
        changed_runs = self._apply_runs(batch, old_runs) if batch.runs or batch.vanished else []
        if batch.health:
            self._state = replace(
                self._state, backlog_stall_time=compute_backlog_stall_time(state, batch.health, self._state)
            )
        if not state.loaded and not batch.has_more:
            self._finish_loading()
        return changed_runs

    def _evaluate_workflows(self) -> None:
        """Update statuses and findings up to `state.read_until`."""
        context = self._build_context()
        dirty_keys, self._dirty_keys = self._dirty_keys, {}
        dirty_keys.update(dict.fromkeys(self._evaluation_timers.pop_expired_keys(context.now)))
        # Evaluate waiting workflows last, and again if one of their upstreams changes afterwards.
        queue = deque(sorted(dirty_keys, key=self._is_waiting))
        while queue:
            key = queue.popleft()
            del dirty_keys[key]
            if key in self._unloaded_keys:  # it would appear to have no runs, so the next query requests them
                self._dirty_keys[key] = None
            elif key not in self._unlisted_keys:
                for waiter in self._evaluate_workflow(key, context):
                    if waiter not in dirty_keys:
                        dirty_keys[waiter] = None
                        queue.append(waiter)
        if self._overdue_fire_times.is_threshold_reached(self._state.last_start) != self._state.has_start_stall:
            self._state = replace(self._state, has_start_stall=not self._state.has_start_stall)

    def _compute_indicators(self) -> None:
        context = self._build_context()
        stale_keys, self._stale_indicator_keys = self._stale_indicator_keys, set()
        for key in stale_keys.union(self._expiry_timers.pop_expired_keys(context.now)):
            tracker = self._trackers[key]
            tracker.compute_indicators(context)
            self._changes.snapshots[key] = snapshot = tracker.snapshot
            self._expiry_timers.set_timer(key, snapshot.indicators.expires if snapshot.indicators else None)
            if _is_removable(snapshot):
                self._remove_workflow(key)

    def _build_context(self) -> EvaluationContext:
        state = self._state
        first_read_time = state.first_poll_time or state.read_until
        read_progress = (
            state.read_until,
            state.catalog_at,
            first_read_time,
            state.loaded,
            state.loaded_since or first_read_time,
        )
        return EvaluationContext(state.name, *read_progress, self._settings, self._get_snapshot)

    def _get_snapshot(self, key: str) -> WorkflowSnapshot | None:
        tracker = self._trackers.get(key)
        return tracker.snapshot if tracker else None

    def _apply_catalog(self, batch: Batch, catalog: Sequence[Workflow]) -> None:
        if self._is_catalog_changed(catalog):
            for workflow in list(self._iter_redefinitions(batch)):
                if tracker := self._trackers.get(workflow.key):
                    tracker.update_definition(workflow, batch.read_until)
                    self._mark_redefined(workflow.key)
                else:
                    self._add_workflow(workflow)
            self._reported_workflows = {workflow.key: workflow for workflow in catalog}
        self._catalog = catalog
        self._dirty_keys.update(dict.fromkeys(self._unlisted_keys))
        self._unlisted_keys.clear()

    def _is_catalog_changed(self, catalog: Sequence[Workflow]) -> bool:
        # A tuple compares its elements even with itself, so the identity test only saves time.
        return catalog is not self._catalog and catalog != self._catalog

    def _iter_redefinitions(self, batch: Batch) -> Iterator[Workflow]:
        """Yield the definitions that the catalog of `batch` adds, changes or deletes."""
        if batch.catalog is None or not self._is_catalog_changed(batch.catalog):
            return
        reported = {workflow.key: workflow for workflow in batch.catalog}
        changed = [workflow for key, workflow in reported.items() if workflow != self._reported_workflows.get(key)]
        deleted = [
            replace(workflow, state=WorkflowState.DELETED, schedule_periods=())
            for key in self._trackers.keys() - reported.keys()
            if (workflow := self._trackers[key].snapshot.workflow).state is not WorkflowState.DELETED
        ]
        for workflow in changed + deleted:
            stored = tracker.snapshot.workflow if (tracker := self._trackers.get(workflow.key)) else None
            is_listed = stored or workflow.state is not WorkflowState.DELETED or not self._state.loaded
            if is_listed and (merged := _merge_definition(stored, workflow, self._state, batch.read_until)) != stored:
                yield merged

    def _add_workflow(self, workflow: Workflow) -> None:
        self._trackers[workflow.key] = WorkflowTracker(WorkflowSnapshot(self._state.name, workflow))
        self._mark_redefined(workflow.key)

    def _mark_redefined(self, key: str) -> None:
        self._dirty_keys[key] = None
        self._changes.redefined.add(key)
        self._changes.snapshots[key] = self._trackers[key].snapshot

    def _apply_runs(self, batch: Batch, old_runs: Mapping[RunId, Run]) -> list[Run]:
        context = self._build_context()
        by_workflow: defaultdict[str, dict[str, Run]] = defaultdict(dict)
        last_start = self._state.last_start
        for run in batch.runs:
            if not run.is_dry_run:
                by_workflow[run.workflow][run.key] = run
                if run.started and is_scheduled_run(run):
                    last_start = max(last_start, run.started)
                    if not context.is_loaded:
                        self._start_times.append(run.started)
        self._state = replace(self._state, last_start=last_start)
        for key, run_key in batch.vanished:
            if (tracker := self._trackers.get(key)) and (deleted_run := tracker.history.open.get(run_key)):
                by_workflow[key][run_key] = replace(deleted_run, state=RunState.KILLED, ended=context.now, tasks=())
        batch_changes: list[Run] = []
        for key, runs in by_workflow.items():
            if key not in self._trackers:
                self._add_workflow(self._reported_workflows.get(key) or Workflow(key, key, state=WorkflowState.DELETED))
                if key not in self._reported_workflows and batch.catalog is None and context.is_loaded:
                    self._unlisted_keys.add(key)
            tracker = self._trackers[key]
            changed_runs = tracker.apply_runs(list(runs.values()), old_runs, context)
            batch_changes += changed_runs
            # Old runs read during the initial load cannot cause a page, so they trigger no evaluation.
            if changed_runs and (
                context.is_loaded or tracker.has_new_failures or _has_recent_run(changed_runs, context.first_read_time)
            ):
                self._dirty_keys[key] = None
        return batch_changes

    def _finish_loading(self) -> None:
        since = self._state.read_until - self._settings.detail_seconds
        start_times, self._start_times = sorted({start for start in self._start_times if start > since}), array("d")
        context = self._build_context()
        for key, tracker in self._trackers.items():
            previous = tracker.snapshot.workflow
            tracker.resolve_unverified_periods(start_times, context)
            self._dirty_keys[key] = None
            if tracker.snapshot.workflow != previous:
                self._mark_redefined(key)
        # Evaluate once more before `loaded` is set, so that the counters start at zero.
        self._evaluate_workflows()
        self._state = replace(self._state, loaded=True)

    def _evaluate_workflow(self, key: str, context: EvaluationContext) -> Iterable[str]:
        """Evaluate workflow `key`, and return the keys of the waiting workflows that must be re-evaluated."""
        tracker = self._trackers[key]
        previous = tracker.snapshot.status
        for finding in tracker.evaluate_status(context):
            if (
                finding.resolved_at is None
                or finding.resolved_at > context.first_read_time
                or _is_open_in_status(finding, previous)
            ):
                self._changes.findings.append(finding)
        self._changes.snapshots[key] = snapshot = tracker.snapshot
        self._stale_indicator_keys.add(key)
        current = snapshot.status or WorkflowStatus()
        self._update_indexes(key, previous, current)
        if key in self._waiters and (previous is None or _get_waiter_inputs(previous) != _get_waiter_inputs(current)):
            return list(self._waiters[key])
        return ()

    def _update_indexes(self, key: str, previous: WorkflowStatus | None, current: WorkflowStatus) -> None:
        self._evaluation_timers.set_timer(key, current.next_evaluation_time)
        for upstream in _list_awaited_keys(previous) if previous and previous.open_runs else ():
            self._waiters[upstream].pop(key, None)
        for upstream in _list_awaited_keys(current) if current.open_runs else ():
            if upstream != key:
                self._waiters[upstream][key] = None
        self._overdue_fire_times.record_status(self._trackers[key].snapshot.workflow, current)

    def _is_waiting(self, key: str) -> bool:
        return any(run.wait_intervals for run in self._trackers[key].history.open.values())

    def _remove_workflow(self, key: str) -> None:
        del self._trackers[key], self._changes.snapshots[key]
        self._changes.redefined.discard(key)
        self._changes.removed.add(key)
        self._evaluation_timers.set_timer(key, None)
        self._expiry_timers.set_timer(key, None)


def _merge_definition(stored: Workflow | None, reported: Workflow, state: TrackerState, now: float) -> Workflow:
    """Return the definition `reported` at `now`, with the schedule periods that were observed up to `state`."""
    if not state.catalog_at:
        periods = verify_periods_from(reported.schedule_periods, state.first_poll_time or now)
    elif stored and reported.state is WorkflowState.BROKEN and not reported.schedule_periods:
        # A failed import also removes the links.
        return replace(reported, schedule_periods=stored.schedule_periods, links=stored.links)
    else:
        stored_periods = stored.schedule_periods if stored else ()
        periods = merge_periods(stored_periods, reported.schedule_periods, state.catalog_at, now)
    return reported if periods == reported.schedule_periods else replace(reported, schedule_periods=periods)


def _has_recent_run(runs: Iterable[Run], since: float) -> bool:
    return any(run.is_open or run.effective_end_time >= since for run in runs)


def _is_open_in_status(finding: Finding, status: WorkflowStatus | None) -> bool:
    return status is not None and any(existing.id == finding.id for existing in status.findings)


def _list_awaited_keys(status: WorkflowStatus) -> list[str]:
    return [key for run in status.open_runs if run.tasks for wait in list_open_waits(run) for key in wait.upstreams]


def _get_waiter_inputs(status: WorkflowStatus) -> object:
    return status.findings, bool(status.open_runs), status.last_success, status.overdue_fire_time, status.inactive_since


def _is_removable(snapshot: WorkflowSnapshot) -> bool:
    """Return whether the workflow is deleted and has neither a finding nor a run in any window."""
    status, indicators = snapshot.status, snapshot.indicators
    return (
        snapshot.workflow.state is WorkflowState.DELETED
        and status is not None
        and not (status.findings or status.inactive_since)
        and indicators is not None
        and indicators.window == indicators.last_week == IndicatorCounts()
    )
