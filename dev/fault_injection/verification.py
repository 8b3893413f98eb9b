"""Comparison of the incidents and counts in the service's API and metrics with those that the campaign planted."""

import csv
import json
from collections import Counter, defaultdict
from collections.abc import Iterator
from datetime import datetime
from itertools import count
from typing import Any
from urllib.parse import urlencode

from dev.fault_injection import workload
from dev.fault_injection.checker.alerts import MAX_PAGE_DELAY
from dev.fault_injection.checker.parsing import list_first_deliveries, parse_symptom
from dev.fault_injection.checker.records import PlantedIncident, Symptom
from dev.fault_injection.environment import WAREHOUSE
from dev.fault_injection.harness import CampaignHarness
from dev.fault_injection.process import ServeProcess
from dev.simulator.oracle import compute_expected_report
from healthmon.demo.records import SimulatedOutcome

JsonObject = dict[str, Any]
_CLOCK_TOLERANCE = 5


class ApiVerifier:
    """Fetch the API's incidents and workflows on creation, and verify them after the service has stopped."""

    def __init__(self, harness: CampaignHarness) -> None:
        self._harness, self._evidence, replica = harness, harness.evidence, harness.replicas[0]
        self._workflows = fetch_all_items(replica, "workflows")
        rows = [row for state in ("open", "closed") for row in fetch_all_items(replica, "incidents", state=state)]
        self._incidents = [
            json.loads(replica.fetch_content(f"/api/v1/incidents/{row['id']}?size=500"))["incident"]
            if row["hit"]
            else row | {"affected": []}
            for row in {row["id"]: row for row in rows}.values()
        ]
        self._timeline = harness.scheduler.simulation.timeline

    def find_violations(self) -> Iterator[str]:
        yield from self._check_incidents()
        yield from self._check_digest_contents()
        yield from self._check_warehouse_indicators()
        yield from self._check_run_counts()

    def _check_incidents(self) -> Iterator[str]:
        """Check that each planted incident is one incident of the service, and that it has no other finding."""
        incident_ids: dict[PlantedIncident, set[str]] = defaultdict(set)
        for row in self._incidents:
            opened_at = _get_open_time(row)
            closed_at = _parse_time(row["closed"]) if row["closed"] else self._evidence.end_time
            findings = [
                (row["title"], True),
                *((f["text"], False) for item in row["affected"] for f in item["findings"]),
            ]
            for text, is_root_cause in findings:
                until = opened_at if is_root_cause else closed_at
                if planted := self._find_planted_incident(text, opened_at, until):
                    incident_ids[planted].add(row["id"])
                elif not self._is_slow_after_restore(text, opened_at, until):
                    faults = self._list_faults(opened_at, until)
                    yield f"invented incident: {text!r} at {opened_at:.0f}, during {faults}"
            if row["workflow"] and row["times"] != 1:
                yield f"invented incident: {row['title']!r} occurred {row['times']} times, expected 1"
        for planted in self._evidence.incidents:
            is_due = not planted.is_outage and planted.start_time < self._evidence.end_time - MAX_PAGE_DELAY / 2
            if is_due and (actual_count := len(incident_ids[planted])) != planted.workflow_count:
                yield f"wrong incident count: {actual_count} for {planted}, expected {planted.workflow_count}"

    def _find_planted_incident(self, finding_text: str, since: float, until: float) -> PlantedIncident | None:
        """Return the planted incident that explains a finding which opened between `since` and `until`, or None."""
        subject, symptom = parse_symptom(finding_text) or ("", None)
        for planted in reversed(self._evidence.incidents):
            is_cause = (subject, symptom) == (planted.subject, planted.symptom)
            is_effect = subject in planted.affected_workflows and symptom in (Symptom.FAILED, Symptom.BLOCKED)
            # A workflow that a new rule makes core has an incident before its `start_time`.
            tolerance = _CLOCK_TOLERANCE if planted.is_outage else MAX_PAGE_DELAY
            is_concurrent = planted.start_time - tolerance <= until and since <= planted.resolve_time + tolerance
            if (is_cause or is_effect) and is_concurrent:
                return planted
        return None

    def _is_slow_after_restore(self, finding_text: str, since: float, until: float) -> bool:
        """Return whether a finding is a slow run in a restored database, where runs that had finished are running."""
        return " is slow" in finding_text and "restore_source_backup" in self._list_faults(since, until)

    def _list_faults(self, since: float, until: float) -> list[str]:
        intervals = self._harness.campaign_log.fault_intervals
        return [name for name, start, end in intervals if start - _CLOCK_TOLERANCE <= until and since <= end]

    def _check_digest_contents(self) -> Iterator[str]:
        """Check that each DolphinScheduler incident that opened before its team's last digest is new in one digest."""
        new_counts: Counter[str] = Counter()
        for delivery in list_first_deliveries(self._evidence.deliveries):
            rows = csv.DictReader(delivery.csv.splitlines())
            new_counts.update({row["incident"] for row in rows if row["status"] == "new"})
        for row in self._incidents:
            digest_times = self._evidence.digest_times[row["project"]] if row["project"] in workload.TEAMS else []
            is_covered = _get_open_time(row) < max(digest_times, default=0)
            if new_counts[row["id"]] > 1 or (is_covered and not new_counts[row["id"]]):
                yield f"wrong digest: {row['title']!r} is new in {new_counts[row['id']]} digests, expected 1"

    def _check_warehouse_indicators(self) -> Iterator[str]:
        expected_rows = compute_expected_report(self._timeline, self._evidence.end_time)
        for actual in (row for row in self._workflows if row["source"] == WAREHOUSE):
            name = actual["workflow"]
            expected = expected_rows.pop(name)
            for key in "runs", "tasks", "fires":
                if actual[key] != expected[key]:
                    yield f"wrong count: {name} has {key} {actual[key]}, expected {expected[key]}"
            for key in "failure_rate", "task_failure_rate", "misfire_rate":
                if abs(actual[key] - expected[key]) > 1e-3:
                    yield f"wrong count: {name} has {key} {actual[key]}, expected {expected[key]}"
            labels = f'source="{WAREHOUSE}",project="{actual["project"]}",workflow="{name}"'
            for series, expected_count in self._compute_expected_counters(name, labels, expected["fires"]).items():
                actual_count = max(counters.get(series, 0) for counters in self._harness.counters)
                if actual_count != expected_count:
                    yield f"wrong count: {series} is {actual_count}, expected {expected_count}"
        if expected_rows:
            yield f"wrong count: the API has no workflow {', '.join(expected_rows)}"

    def _compute_expected_counters(self, workflow: str, labels: str, fire_counts: dict[str, int]) -> dict[str, int]:
        """Return the expected value of each counter of `workflow`. No misfire occurs before the campaign starts."""
        since, until = self._harness.campaign_config.start_time, self._evidence.end_time
        runs = [run for day in self._timeline.iter_days(until) for run in day.runs if run.workflow.name == workflow]
        outcomes_by_run = [{item.outcome for item in run.passes if since < item.ended <= until} for run in runs]
        return {f"healthmon_workflow_misfires_total{{{labels}}}": fire_counts["late"] + fire_counts["missed"]} | {
            f'healthmon_workflow_runs_total{{{labels},outcome="{outcome}"}}': sum(
                outcome in outcomes for outcomes in outcomes_by_run
            )
            for outcome in (SimulatedOutcome.SUCCEEDED, SimulatedOutcome.FAILED)
        }

    def _check_run_counts(self) -> Iterator[str]:
        """Check the numbers of successful and failed runs of the other sources' workflows."""
        for source in self._harness.sources.values():
            actual_counts = Counter[tuple[str, bool]]()
            for row in (row for row in self._workflows if row["source"] == source.name):
                actual_counts[row["workflow"], False] = row["runs"]["succeeded"]
                actual_counts[row["workflow"], True] = row["runs"]["failed"]
            for key in sorted({*actual_counts, *source.run_counts}):
                if (actual_count := actual_counts[key]) != (expected_count := source.run_counts[key]):
                    outcome = "failed" if key[1] else "successful"
                    yield f"wrong count: {key[0]} has {actual_count} {outcome} runs, expected {expected_count}"


def fetch_all_items(replica: ServeProcess, list_name: str, **parameters: str) -> list[JsonObject]:
    """Return the items on every page of the API's list `list_name`."""
    items: list[JsonObject] = []
    for page_number in count(1):
        query = urlencode({**parameters, "size": 500, "page": page_number})
        response = json.loads(replica.fetch_content(f"/api/v1/{list_name}?{query}"))
        items += response[list_name]
        if page_number >= response["page"]["last"]:
            break
    return items


def _get_open_time(incident: JsonObject) -> float:
    return _parse_time(incident["decisions"][0]["at"])


def _parse_time(text: str) -> float:
    return datetime.fromisoformat(text).timestamp()
