"""The task and task group rows of the DolphinScheduler versions whose values differ from 3.2.2's."""

from healthmon.demo.dolphinscheduler.task_rows import RELEASED_SLOT, SimulatedSlotRow, SimulatedTaskRow
from healthmon.demo.records import NEVER, SimulatedAttempt, SimulatedOutcome
from healthmon.demo.tables import RowValues


class RetriedInPlaceTaskRow(SimulatedTaskRow, gc=False):
    """A task row of 2.0, which a retry overwrites."""

    def is_overwritten_by(self, attempt: SimulatedAttempt) -> bool:
        return bool(attempt.retry_number) or super().is_overwritten_by(attempt)


class NewEngineTaskRow(SimulatedTaskRow, gc=False):
    """A task row from 3.3 onward. A recovery copies the failed row, and a retry only its first submission time."""

    def build_values(self, timestamp: int) -> RowValues:
        values = super().build_values(timestamp)
        if copied_attempt := self.copied_attempt:
            values["retry_times"] = copied_attempt.retry_number
            if not values["start_time"] and copied_attempt.started < NEVER:
                values["start_time"] = self.run_row.definitions.local_times[copied_attempt.started]
        return values

    def is_retained_by_recovery(self, timestamp: int) -> bool:
        return self.get_attempt_at(timestamp).outcome is SimulatedOutcome.SUCCEEDED

    def copy_previous_row(self, previous: SimulatedTaskRow) -> None:
        if self.attempt.retry_number:
            self.first_submitted = previous.first_submitted
        else:
            self.copied_attempt = previous.attempt


class NewEngineSlotRow(SimulatedSlotRow, gc=False):
    """A task group row from 3.3 onward, which is deleted when its slot is released."""

    def build_values(self, timestamp: int) -> RowValues | None:
        return None if self.get_status(timestamp) == RELEASED_SLOT else super().build_values(timestamp)
