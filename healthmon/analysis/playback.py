"""Playback of a source's history into a source tracker, with only the data available at each poll time."""

import math
from collections import defaultdict
from collections.abc import Collection
from itertools import chain

from msgspec.structs import asdict, replace

from healthmon.analysis.source_reader import ProgressCallback, open_source_batches
from healthmon.config.evaluation_settings import build_evaluation_settings, compute_history_start
from healthmon.config.settings import Settings
from healthmon.config.sources import SourceSettings
from healthmon.indicators.misfires import (
    EARLY_TOLERANCE_SECONDS,
    ObservationWindow,
    is_scheduled_run,
    resolve_unverified_periods,
)
from healthmon.indicators.point_in_time import (
    get_last_change_time,
    list_change_times,
    reconstruct_runs,
    reconstruct_workflow,
)
from healthmon.indicators.schedule_periods import restrict_to_verified_periods
from healthmon.model.changes import ChangeSet
from healthmon.model.findings import Finding
from healthmon.model.runs import Run, RunState
from healthmon.model.sources import Batch, SourceState, TrackerState
from healthmon.model.workflows import ScheduleState, Workflow
from healthmon.topology.fleet import Fleet
from healthmon.tracking.source_tracker import EvaluationLevel, SourceTracker
from healthmon.utils.units import WEEK


class Playback:
    """Simulate polls of one source at a fixed interval from `since`.

    Runs of `timed_workflows` are replayed task by task. The constructor raises SourceError.
    """

    def __init__(
        self,
        settings: Settings,
        source_settings: SourceSettings,
        since: float,
        until: float,
        progress: ProgressCallback,
        timed_workflows: Collection[str] = (),
    ) -> None:
        self._since, self._poll_interval = since, settings.poll
        self._history_start = compute_history_start(settings, since)
        self._runs_by_poll: defaultdict[int, list[Run]] = defaultdict(list)  # keyed by the poll that reads a change
        self._edits_by_poll: defaultdict[int, list[Workflow]] = defaultdict(list)
        self._first_fire_times: dict[str, float] = {}
        self._start_times: list[float] = []
        self._unproven_schedule_runs: dict[str, list[Run]] = {}  # for workflows with an UNPROVEN schedule period
        self.failure_count = 0  # the number of failed runs, failed tasks and blocked tasks
        with open_source_batches(source_settings, self._history_start, progress) as (source, batches):
            source.timings.workflows, source.timings.since = timed_workflows, since - WEEK
            first_batch = next(batches)
            self.until = min(until, first_batch.read_until)
            self._evaluation_settings = build_evaluation_settings(settings, source_settings, source.kind)
            self._state = SourceState(source_settings.name, kind=source.kind, description=source.description)
            self._tracker = SourceTracker(TrackerState(source_settings.name), self._evaluation_settings)
            catalog = first_batch.catalog or ()
            self._unproven_schedule_runs = {
                workflow.key: []
                for workflow in catalog
                if any(period.state is ScheduleState.UNVERIFIED for period in workflow.schedule_periods)
            }
            # The changes are not needed: the first `advance_to` ends the load, which changes every workflow.
            self._tracker.apply_batches(
                map(self._index_batch, chain([first_batch], batches)), level=EvaluationLevel.NONE
            )
        self.workflow_count = self._tracker.state.workflows  # of the workflows that have runs
        self._start_times.sort()
        self._catalog = {workflow.key: self._index_schedule_changes(workflow) for workflow in catalog}
        self._workflows = tuple(self._catalog.values())
        self._pending_polls = sorted(self._runs_by_poll.keys() | self._edits_by_poll.keys(), reverse=True)

    def advance_to(self, timestamp: float, fleet: Fleet, level: EvaluationLevel) -> list[Finding]:
        """Apply all changes up to `timestamp` to `fleet`, and return the findings that were opened or changed."""
        runs: list[Run] = []
        while self._pending_polls and self.get_poll_time(self._pending_polls[-1]) <= timestamp:
            poll_index = self._pending_polls.pop()
            runs += self._runs_by_poll.pop(poll_index, ())
            if edits := self._edits_by_poll.pop(poll_index, None):
                self._catalog |= {workflow.key: reconstruct_workflow(workflow, timestamp) for workflow in edits}
                self._workflows = tuple(self._catalog.values())
        batch = Batch(timestamp, self._workflows, reconstruct_runs(runs, timestamp), loaded_since=self._history_start)
        return self._update_fleet(fleet, self._tracker.apply_batches([batch], level=level), timestamp)

    def refresh_indicators(self, now: float, fleet: Fleet) -> None:
        """Update the indicators in `fleet` as of the latest `advance_to`."""
        self._update_fleet(fleet, self._tracker.apply_batches(()), now)

    def get_next_change_time(self) -> float:
        return min(
            self.get_poll_time(self._pending_polls[-1]) if self._pending_polls else math.inf,
            self._tracker.next_evaluation_time,
        )

    def get_poll_index(self, timestamp: float) -> int:
        """Return the index of the first poll at or after `timestamp`."""
        return math.ceil((timestamp - self._since) / self._poll_interval)

    def get_poll_time(self, poll_index: int) -> float:
        return self._since + poll_index * self._poll_interval

    def _update_fleet(self, fleet: Fleet, changes: ChangeSet, now: float) -> list[Finding]:
        """Apply `changes` to `fleet` as a successful poll at `now`, and return their findings."""
        fleet.apply_changes(
            replace(self._state, **asdict(self._tracker.state), polled_at=now, succeeded_at=now), changes
        )
        return changes.findings

    def _index_batch(self, batch: Batch) -> Batch:
        """Index the later changes of `batch`'s runs by poll, and return a batch of their state at the start."""
        for run in batch.runs:
            if run.is_dry_run:
                continue
            if is_scheduled_run(run):
                self._first_fire_times[run.workflow] = min(
                    run.sequence_time, self._first_fire_times.get(run.workflow, math.inf)
                )
                if self._unproven_schedule_runs and run.started:
                    self._start_times.append(run.started)
                    self._unproven_schedule_runs.get(run.workflow, []).append(run)
            if run.submitted <= self.until and get_last_change_time(run) > self._since:
                for poll_index in {
                    self.get_poll_index(timestamp)
                    for timestamp in _get_visible_change_times(run)
                    if timestamp > self._since
                }:
                    self._runs_by_poll[poll_index].append(run)
                self.failure_count += sum(self._since < failure.ended <= self.until for failure in run.failures)
                if not run.is_open and self._since < run.effective_end_time <= self.until:
                    self.failure_count += (run.state is RunState.FAILED) + run.tasks_failed + run.tasks_blocked
        return Batch(self._since, runs=reconstruct_runs(batch.runs, self._since), is_loading=True)

    def _index_schedule_changes(self, workflow: Workflow) -> Workflow:
        """Index `workflow`'s schedule changes by poll, and return its state at the start of the playback.

        A live service observes when each schedule is enabled. Playback must infer that from the run history.
        """
        first_fire_time = self._first_fire_times.get(workflow.key, math.inf)
        periods = workflow.schedule_periods
        if runs := self._unproven_schedule_runs.get(workflow.key):
            observation_window = ObservationWindow(
                first_fire_time, self.until, self.until, self._evaluation_settings.grace
            )
            periods = resolve_unverified_periods(
                periods, runs, self._since - self._evaluation_settings.window, observation_window, self._start_times
            )
        workflow = replace(
            workflow,
            schedule_periods=restrict_to_verified_periods(
                periods, first_fire_time - self._evaluation_settings.grace - EARLY_TOLERANCE_SECONDS
            ),
        )
        for period in workflow.schedule_periods:
            if period.since > self._since:
                self._edits_by_poll[self.get_poll_index(period.since)].append(workflow)
        return reconstruct_workflow(workflow, self._since)


def _get_visible_change_times(run: Run) -> set[float]:
    """Return the timestamps at which a poll can observe a change of `run`.

    If `run.started` is after `run.submitted`, the latter is replaced by the next larger float. A poll at exactly
    the fire time would otherwise evaluate the run one extra time, in the QUEUED state.
    """
    timestamps = list_change_times(run)
    if run.started and run.started > run.submitted:
        timestamps.remove(run.submitted)
        timestamps.add(math.nextafter(run.submitted, math.inf))
    return timestamps
