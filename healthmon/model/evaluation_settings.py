"""The record of the settings with which a source's indicators and findings are computed."""

from healthmon.model.base import Record
from healthmon.utils.units import DAY, WEEK


class EvaluationSettings(Record, frozen=True, omit_defaults=False):
    """The settings that indicators and findings depend on. Every value is stored, so that a default may change."""

    grace: float = 60.0
    window: float = WEEK
    history: float = 30 * DAY
    retention: float = 100 * DAY
    missed_after: float = 300.0
    blocked_after: float = 300.0
    disabled_after: float = 45.0

    @property
    def detail_seconds(self) -> float:
        """The retention of full run records: the window, plus a week for the week-over-week comparison."""
        return self.window + WEEK
