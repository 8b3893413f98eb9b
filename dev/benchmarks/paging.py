"""The paging quality benchmark, which replays simulated months and compares the messages with the injected faults.

python -m dev.benchmarks.paging [--size 2000] [--data DIR] SEED...
"""

import argparse
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from dev.benchmarks.context import POLL_SECONDS, isolate_garbage_collection
from dev.simulator.oracle import ExpectedCause, ExpectedDeadline, ExpectedIncidents, compute_expected_incidents
from dev.simulator.scenarios import FaultMonth, build_fault_month
from dev.simulator.simulation import Simulation
from dev.simulator.timeline import MISSED_AFTER_SECONDS
from dev.testing.catalogs import get_catalog_path
from healthmon.analysis.replay import ReplayResult, replay_history
from healthmon.config.settings import Settings
from healthmon.demo.records import CauseKind, SimulatedCause
from healthmon.model.findings import DeadlineFinding, NonPagingFinding
from healthmon.model.incidents import DecisionReason, Incident
from healthmon.model.messages import MessageType
from healthmon.model.runs import Origin
from healthmon.utils.units import DAY, MINUTE

# This version drops the fire times during an outage, which is the harder case.
SCHEMA = "dolphinscheduler-3.1.2-postgresql"
BATCH_DELAY = 5 * MINUTE
WARNING_LEAD = 30 * MINUTE
DELAY_KINDS = (CauseKind.SLOW, CauseKind.LATE, CauseKind.HUNG)


@dataclass
class PagingScore:
    counts: Counter[str] = field(default_factory=Counter)
    failed_checks: list[str] = field(default_factory=list)

    def record_check(self, metric: str, has_passed: bool, subject: object) -> None:
        self.counts[metric] += has_passed
        self.counts[f"{metric} of"] += 1
        if not has_passed:
            self.failed_checks.append(f"{metric}: {subject}")

    def format_pass_rate(self, metric: str) -> str:
        passed_count, total_count = self.counts[metric], self.counts[f"{metric} of"]
        return (
            f"{passed_count:,} of {total_count:,} ({passed_count / total_count:.1%})" if total_count else "none planted"
        )


class PagingEvaluator:
    """An evaluator that matches incidents to causes only by workflow and time."""

    def __init__(
        self, month: FaultMonth, expected: ExpectedIncidents, result: ReplayResult, score: PagingScore
    ) -> None:
        self._month, self._expected, self._result, self._score = month, expected, result, score
        self._send_times: defaultdict[tuple[str, MessageType], list[float]] = defaultdict(list)
        for message in result.messages:
            for summary in message.incidents:
                self._send_times[summary.id, message.type].append(message.at)
        self._incidents_by_name: defaultdict[str, list[Incident]] = defaultdict(list)
        for incident in result.incidents.values():
            self._incidents_by_name[incident.name].append(incident)

    def evaluate_replay(self) -> None:
        explained_ids = set()
        for cause in self._expected.causes:
            incidents = self._find_incidents(cause)
            explained_ids |= {incident.id for incident in incidents}
            if (
                cause.is_incident
                and cause.detectable_time
                and self._month.since < cause.detectable_time < self._month.until - DAY
            ):
                (self._evaluate_core_cause if cause.is_core else self._evaluate_non_core_cause)(cause, incidents)
        for incident in self._result.incidents.values():
            if incident.has_paged and incident.opened_at > self._month.since:
                self._score.record_check(
                    "pages with a cause", incident.id in explained_ids, _describe_incident(incident)
                )
        self._evaluate_deadlines()

    def _find_incidents(self, cause: SimulatedCause) -> list[Incident]:
        end = (cause.recovery_time or self._month.until) + (
            BATCH_DELAY if cause.kind is CauseKind.OUTAGE else POLL_SECONDS
        )
        return [
            incident
            for incident in self._incidents_by_name[cause.workflow or ""]
            if incident.opened_at <= end
            and (incident.recovered_at or end) >= (cause.detectable_time or cause.start_time)
            if isinstance(incident.primary_finding, NonPagingFinding) == (cause.origin is not Origin.SCHEDULED)
        ] or [
            # Fallback: the same run was already blocked by an earlier cause.
            incident
            for incident in self._result.incidents.values()
            if cause.kind is not CauseKind.OUTAGE
            and incident.opened_at <= end
            and (incident.recovered_at or end) >= cause.start_time
            if any(
                self._result.fleet.get_workflow(finding.ref).name == cause.workflow
                for finding in incident.findings.values()
            )
        ]

    def _evaluate_core_cause(self, cause: ExpectedCause, incidents: list[Incident]) -> None:
        pages = [timestamp for incident in incidents for timestamp in self._send_times[incident.id, MessageType.PAGE]]
        recoveries = [
            timestamp for incident in incidents for timestamp in self._send_times[incident.id, MessageType.RECOVERY]
        ]
        is_batched = any(
            decision.reason is DecisionReason.BATCHED for incident in incidents for decision in incident.decisions
        )
        delay = min(pages, default=float("inf")) - self._get_detectable_time(cause)
        subject = f"{_describe_cause(cause)}: {len(pages)} pages, {len(recoveries)} recoveries, after {delay:.0f} s"
        self._score.record_check("core causes paged", bool(pages), subject)
        self._score.record_check("one page and one recovery", len(pages) == len(recoveries) == 1, subject)
        # The simulator derives the slow threshold from the nominal runtime, which the baseline only estimates.
        tolerance = (
            0.05 * ((cause.detectable_time or 0) - cause.start_time)
            if cause.kind in (CauseKind.SLOW, CauseKind.HUNG)
            else 0
        )
        self._score.record_check(
            "in time", delay <= POLL_SECONDS + tolerance + (BATCH_DELAY if is_batched else 0), subject
        )

    def _get_detectable_time(self, cause: SimulatedCause) -> float:
        """Return when a replay can first detect `cause`.

        Past heartbeats are not stored, so a replay detects an outage from its first dropped fire time.
        """
        if cause.kind is not CauseKind.OUTAGE:
            return cause.detectable_time or 0
        fleet = self._month.scenario.fleet
        fire_time_lists = (
            fleet.list_fire_times(name, cause.start_time, cause.start_time + 3600)
            for name in fleet.workflows
            if fleet[name].cron
        )
        return min(fire_times[0] for fire_times in fire_time_lists if fire_times) + MISSED_AFTER_SECONDS

    def _evaluate_non_core_cause(self, cause: ExpectedCause, incidents: list[Incident]) -> None:
        digests = [len(self._send_times[incident.id, MessageType.DIGEST]) for incident in incidents]
        self._score.record_check(
            "new in one digest", bool(digests) and set(digests) == {1}, f"{_describe_cause(cause)}: {digests}"
        )

    def _evaluate_deadlines(self) -> None:
        warning_times = self._collect_warning_times()
        for deadline in self._expected.deadlines:
            timestamp = warning_times.get((deadline.workflow, deadline.deadline_time))
            subject = _describe_deadline(deadline, timestamp)
            is_delayed = deadline.causes and all(cause.kind in DELAY_KINDS for cause in deadline.causes)
            if (
                deadline.is_breached
                and is_delayed
                and any(cause.workflow != deadline.workflow for cause in deadline.causes)
            ):
                self._score.record_check(
                    "warned in advance",
                    timestamp is not None and timestamp <= deadline.deadline_time - WARNING_LEAD,
                    subject,
                )
            if timestamp is not None and timestamp < deadline.deadline_time:
                self._score.record_check("true warnings", deadline.is_breached, subject)

    def _collect_warning_times(self) -> dict[tuple[str, float], float]:
        """Return when each deadline was first reported as at risk in an incident that had already paged."""
        warning_times: dict[tuple[str, float], float] = {}
        for incident in self._result.incidents.values():
            for finding in incident.findings.values():
                if isinstance(finding, DeadlineFinding) and (pages := self._send_times[incident.id, MessageType.PAGE]):
                    key = self._result.fleet.get_workflow(finding.ref).name, finding.deadline
                    warning_times[key] = min(max(finding.occurred_at, pages[0]), warning_times.get(key, float("inf")))
        return warning_times


def _describe_cause(cause: SimulatedCause) -> str:
    return f"{cause.kind} {cause.workflow or ''} at {cause.detectable_time or cause.start_time}"


def _describe_incident(incident: Incident) -> str:
    return f"{incident.primary_finding.kind} {incident.name} at {incident.opened_at:.0f}"


def _describe_deadline(deadline: ExpectedDeadline, warning_time: float | None) -> str:
    lead = (
        "never warned"
        if warning_time is None
        else f"warned {(deadline.deadline_time - warning_time) / 60:.0f} min ahead"
    )
    margin = (
        "unfinished"
        if deadline.completion_time is None
        else f"{(deadline.deadline_time - deadline.completion_time) / 60:.0f} min spare"
    )
    causes = ", ".join(map(_describe_cause, deadline.causes))
    return f"{deadline.workflow} {deadline.deadline_time}: {lead}, {margin}, {causes}"


def replay_month(
    size: int, seed: int, directory: Path, *, has_outages: bool = True
) -> tuple[FaultMonth, ExpectedIncidents, ReplayResult, float]:
    month = build_fault_month(size, seed, has_outages=has_outages)
    path = directory / f"month-{size}-{seed}{'' if has_outages else '-calm'}.db"
    url = f"sqlite:///{path}"
    with Simulation(month.scenario) as simulation:
        if path.exists():
            simulation.attach_database(url, SCHEMA)
        else:
            simulation.install_database(url, get_catalog_path(SCHEMA)).advance_to(month.until)
        expected = compute_expected_incidents(simulation.timeline, month.since - 2 * DAY, month.until)
        expected.alerts = compute_expected_incidents(simulation.timeline, month.since, month.until).alerts
    zone = month.scenario.fleet.zone
    settings = Settings.model_validate(
        {
            "sources": [{"name": "warehouse", "url": url, "timezone": zone}],
            "history": "92d",
            "poll": POLL_SECONDS,
            "core": month.scenario.fleet.build_core_rules(),
            "digest": {"timezone": zone},
        }
    )
    with isolate_garbage_collection():
        start_time = time.perf_counter()
        result = replay_history(settings, month.since, month.until)
        return month, expected, result, time.perf_counter() - start_time


def print_report(size: int, seeds: Iterable[int], directory: Path, *, include_outage_free: bool, verbose: bool) -> None:
    score, durations = PagingScore(), []
    for seed in seeds:
        for has_outages in (True, False) if include_outage_free and not durations else (True,):
            month, expected, result, elapsed_seconds = replay_month(size, seed, directory, has_outages=has_outages)
            score.counts[f"messages {has_outages}"] += len(result.messages)
            score.counts[f"alerts {has_outages}"] += expected.alerts.total()
            if has_outages:
                expected.deadlines = [
                    deadline for deadline in expected.deadlines if deadline.deadline_time > month.since
                ]
                PagingEvaluator(month, expected, result, score).evaluate_replay()
                durations.append(elapsed_seconds)
    rows = [
        ("Seconds per replay", ", ".join(f"{duration:.0f}" for duration in durations), "under 60"),
        ("Core causes paged", score.format_pass_rate("core causes paged"), "100%"),
        ("... with one page and one recovery", score.format_pass_rate("one page and one recovery"), "100%"),
        ("... within one poll, or five minutes in a storm", score.format_pass_rate("in time"), "100%"),
        ("Paged incidents that have a planted cause", score.format_pass_rate("pages with a cause"), "99%"),
        ("Non-core incidents new in exactly one digest", score.format_pass_rate("new in one digest"), "100%"),
        (
            "Breaches by a slow or late upstream, warned 30 min ahead",
            score.format_pass_rate("warned in advance"),
            "90%",
        ),
        ("Warnings that came true", score.format_pass_rate("true warnings"), "90%"),
    ]
    for has_outages, label in (True, "with"), (False, "without"):
        if alerts := score.counts[f"alerts {has_outages}"]:
            messages = score.counts[f"messages {has_outages}"]
            rows.append(
                (
                    f"Messages, {label} the outages",
                    f"{messages:,} for {alerts:,} alerts",
                    f"{1 - messages / alerts:.1%} fewer",
                )
            )
    print("| Measure | Result | Goal |\n|---|---|---|")
    for row in rows:
        print(f"| {' | '.join(row)} |")
    if verbose:
        print(*sorted(score.failed_checks), sep="\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("seeds", type=int, nargs="+")
    parser.add_argument("--size", type=int, default=2000)
    parser.add_argument("--data", type=Path, help="keep the simulated databases here")
    parser.add_argument("--calm-too", action="store_true", help="replay the first month without its outages as well")
    parser.add_argument("--verbose", action="store_true", help="list each shortfall")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        print_report(
            options.size,
            options.seeds,
            options.data or Path(temporary_directory),
            include_outage_free=options.calm_too,
            verbose=options.verbose,
        )


if __name__ == "__main__":
    main()
