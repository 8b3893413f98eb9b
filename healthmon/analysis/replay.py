"""Computation of the messages that a config would have sent, by the service's rules on a simulated clock."""

import time
from dataclasses import dataclass, field

from healthmon.alerting.engine import AlertEngine
from healthmon.analysis.playback import Playback
from healthmon.analysis.snapshot import load_catalogs
from healthmon.analysis.source_reader import ProgressCallback, ignore_progress
from healthmon.config.settings import Settings
from healthmon.model.alert_state import AlertEngineState
from healthmon.model.findings import FindingId, MissedFinding
from healthmon.model.incidents import Incident
from healthmon.model.messages import Message
from healthmon.topology.fleet import Fleet
from healthmon.tracking.source_tracker import EvaluationLevel
from healthmon.utils.signing import TokenSigner


@dataclass
class ReplayResult:
    fleet: Fleet
    engine: AlertEngine
    messages: list[Message] = field(default_factory=list)
    incidents: dict[str, Incident] = field(default_factory=dict)
    failure_count: int = 0  # failed, blocked or missed runs and tasks


def replay_history(
    settings: Settings, since: float, until: float, progress: ProgressCallback = ignore_progress
) -> ReplayResult:
    """Return the messages and incidents that `settings` would have produced from `since` to `until`.

    Raises SourceError.
    """
    # Deadline forecasts need each run's current task, and task timings are not loaded for old runs by default.
    has_deadlines = any(rule.done_by is not None for rule in settings.core)
    core_refs = load_catalogs(settings, time.time()).graph.core if has_deadlines else set()
    playbacks = [
        Playback(settings, source, since, until, progress, {key for name, key in core_refs if name == source.name})
        for source in settings.sources
    ]
    # Omit acknowledgement links, because replayed incidents are not in the store.
    fleet = Fleet(settings.model_copy(update={"public_url": None}))
    engine = AlertEngine(fleet, (), AlertEngineState(), TokenSigner("replay"), since)
    result = ReplayResult(fleet, engine, failure_count=sum(playback.failure_count for playback in playbacks))
    miss_counts: dict[FindingId, int] = {}
    first_playback, poll_index = playbacks[0], 0
    until = min(playback.until for playback in playbacks)
    while (now := first_playback.get_poll_time(poll_index)) <= until:
        findings = [
            finding for playback in playbacks for finding in playback.advance_to(now, fleet, EvaluationLevel.STATUSES)
        ]
        miss_counts |= {
            finding.id: finding.count
            for finding in findings
            if isinstance(finding, MissedFinding) and finding.occurred_at > since
        }
        step_result = engine.run_step(findings, now)
        if engine.is_digest_due(now):
            for playback in playbacks:
                playback.refresh_indicators(now, fleet)
            step_result.messages += engine.build_due_digests(now)
            progress("Replaying", (now - since) / (until - since))
        result.messages += [outgoing.message for outgoing in step_result.messages]
        result.incidents |= step_result.incidents
        poll_index = max(
            poll_index + 1,
            first_playback.get_poll_index(
                min(engine.get_next_evaluation_time(), *(playback.get_next_change_time() for playback in playbacks))
            ),
        )
    for playback in playbacks:
        playback.refresh_indicators(until, fleet)
    result.failure_count += sum(miss_counts.values())
    return result
