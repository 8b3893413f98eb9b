"""Creation of silences, which always expire, and lookup of the active silences and maintenance windows."""

import secrets
from collections.abc import Mapping, Sequence
from datetime import datetime

from healthmon.config.settings import WEEKDAYS, Settings, WorkflowMatcher
from healthmon.errors import UsageError
from healthmon.model.base import Record
from healthmon.model.silences import Silence
from healthmon.model.workflows import Ref
from healthmon.topology.fleet import Fleet
from healthmon.utils.time_of_day import find_last_occurrence, find_next_occurrence
from healthmon.utils.units import DAY

MAX_SILENCE_SECONDS = 30 * DAY


def build_silence(match: Mapping[str, Sequence[str]], duration: float, reason: str, author: str, now: float) -> Silence:
    if not 0 < duration <= MAX_SILENCE_SECONDS:
        raise UsageError(f"silence duration is {duration:.10g}s; expected more than 0s and at most 30d")
    selectors = {key: tuple(globs) for key, globs in match.items() if globs}
    if not selectors:
        raise UsageError("silence has no selector; expected a workflow, project, tag or source (source * matches all)")
    return Silence(secrets.token_hex(4), selectors, now, now + duration, reason[:500], author[:100])


class ActiveSilence(Record, frozen=True):
    match: WorkflowMatcher
    until: float
    reason: str

    def is_match(self, fleet: Fleet, ref: Ref) -> bool:
        return self.match.is_match(ref[0], fleet.get_workflow(ref)) if ref[1] else self.match.is_source_match(ref[0])


def list_active_silences(silences: Sequence[Silence], settings: Settings, now: float) -> list[ActiveSilence]:
    active = [
        ActiveSilence(WorkflowMatcher(**silence.match), silence.until, silence.reason)
        for silence in silences
        if silence.start <= now < silence.until
    ]
    for window in settings.maintenance:
        start = find_last_occurrence([window.start], settings.zone, now)
        end = find_next_occurrence([window.end], settings.zone, start)
        day = WEEKDAYS[datetime.fromtimestamp(start, settings.zone).weekday()]
        if now < end and (not window.days or day in window.days):
            active.append(ActiveSilence(window.match, end, window.reason))
    return active
