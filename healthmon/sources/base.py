"""The protocol that every source implements."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Protocol

from healthmon.model.sources import Batch
from healthmon.utils.units import DAY


@dataclass
class TaskTimingFilter:
    """Select the successful runs that are reported with all tasks: the last day's, and those that a replay requests."""

    workflows: Collection[str] = ()
    since: float = 0.0

    def is_included(self, workflow: str, end_time: float, now: float) -> bool:
        return end_time > now - DAY or (end_time > self.since and workflow in self.workflows)


class Source(Protocol):
    """A reader of one scheduler.

    It may cache any state: after an error it is closed, and a new instance resumes from the cursor.
    """

    kind: str
    timings: TaskTimingFilter  # may be extended before the first `read_batch` call

    @property
    def description(self) -> str:
        """The detected schema version and time zone, in one line, as in `3.2 layout, Asia/Shanghai (proven)`."""

    def read_batch(self, cursor: str | None, now: float, since: float) -> tuple[Batch, str]:
        """Return the changes after `cursor`, and the next cursor: JSON that is opaque to the caller.

        If `cursor` is None, load every open run and every run that ended after `since`, newest first, in one or more
        batches. The first batch of each Source instance contains the catalog. `now` is the only time source.
        """

    def close(self) -> None: ...
