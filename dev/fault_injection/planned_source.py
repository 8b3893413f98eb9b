"""The plan of a source other than DolphinScheduler: hourly workflows, and failures that faults add on demand."""

import heapq
from collections import Counter
from collections.abc import Sequence
from itertools import count
from random import Random

from dev.fault_injection.checker.records import Paging, PlantedIncident, Symptom
from dev.fault_injection.installations import RUN_SECONDS, Installation, PlannedRun, PlannedWorkflow
from dev.fault_injection.workload import HISTORY_SECONDS, HOUR

_MISSED_AFTER_SECONDS = 300


class PlannedSource:
    def __init__(self, name: str, installation: Installation, now: float) -> None:
        self.name, self.installation, self.now = name, installation, int(now)
        self.run_counts: Counter[tuple[str, bool]] = Counter()  # of the written runs, by workflow name and `is_failed`
        self._pending_runs: list[PlannedRun] = []  # a heap; ids are assigned when a run is written
        self._workflow_ids, self._run_ids = count(1), count(1)

    def plan_hourly_workflows(self, names: Sequence[str], hours: int, random: Random) -> list[PlantedIncident]:
        """Plan each workflow's history, and `hours` more hours in which every fourth run fails or does not start."""
        since, incidents = self.now - HISTORY_SECONDS, []
        workflows = [PlannedWorkflow(next(self._workflow_ids), name, random.randrange(60)) for name in names]
        self.installation.write_workflows(workflows, since)
        for workflow in workflows:
            first_fire_time = since + 1 + (60 * (workflow.minute or 0) - since - 1) % HOUR
            fire_times = range(first_fire_time, self.now + hours * HOUR, HOUR)
            fault_times = [time for time in fire_times if time > self.now + 60][random.randrange(3) :: 4]
            # The service reports three concurrent misses as an outage of the scheduler.
            symptoms = [Symptom.FAILED] if workflow is workflows[0] else [Symptom.FAILED, Symptom.MISSED]
            for fire_time in fire_times:
                symptom = random.choice(symptoms) if fire_time in fault_times else None
                if symptom is not Symptom.MISSED:
                    self.plan_runs([workflow], fire_time + RUN_SECONDS, is_failed=bool(symptom))
                if symptom:
                    start_time = fire_time + (RUN_SECONDS if symptom is Symptom.FAILED else _MISSED_AFTER_SECONDS)
                    paging = Paging.REQUIRED if workflow.name.startswith("core_") else Paging.FORBIDDEN
                    resolve_time = fire_time + HOUR + RUN_SECONDS
                    incidents.append(
                        PlantedIncident(self.name, workflow.name, symptom, start_time, resolve_time, paging)
                    )
        return incidents

    def add_workflows(self, names: Sequence[str]) -> list[PlannedWorkflow]:
        """Write workflows that have no schedule."""
        workflows = [PlannedWorkflow(next(self._workflow_ids), name, None) for name in names]
        self.installation.write_workflows(workflows, self.now)
        return workflows

    def plan_runs(self, workflows: Sequence[PlannedWorkflow], end_time: float, *, is_failed: bool) -> None:
        for workflow in workflows:
            heapq.heappush(self._pending_runs, PlannedRun(int(end_time), 0, workflow, is_failed))

    def advance_to(self, target_time: float) -> None:
        """Write the runs that have ended by `target_time`, and the scheduler's heartbeat."""
        self.now, runs = int(target_time), []
        while self._pending_runs and self._pending_runs[0].end_time <= self.now:
            runs.append(heapq.heappop(self._pending_runs)._replace(id=next(self._run_ids)))
        if runs:
            self.installation.write_runs(runs)
            self.run_counts.update((run.workflow.name, run.is_failed) for run in runs)
        self.installation.write_heartbeat(self.now)
