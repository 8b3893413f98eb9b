"""The cache of a source's workflows, with the timer that decides when they are read again."""

import math
from collections.abc import Iterable

from healthmon.model.workflows import Workflow
from healthmon.sources.polling.timer import has_elapsed


def compute_catalog_interval(workflow_count: int) -> float:
    """Return the seconds between reads of definitions and schedules: 1 per 100 workflows, and at most 60."""
    return min(60.0, workflow_count / 100)


class CatalogCache:
    def __init__(self) -> None:
        self.workflows: dict[str, Workflow] = {}
        self.read_time = -math.inf
        self.missing_keys: set[str] = set()  # keys that were required but not found since `read_time`

    def is_expired(self, now: float) -> bool:
        return has_elapsed(compute_catalog_interval(len(self.workflows)), self.read_time, now)

    def intern_workflows(self, workflows: Iterable[Workflow]) -> tuple[Workflow, ...]:
        """Cache and return `workflows`, each replaced by the cached object if that is equal.

        Identical objects make the comparison of two catalogs fast, and share their memory.
        """
        self.workflows = {new.key: old if (old := self.workflows.get(new.key)) == new else new for new in workflows}
        return tuple(self.workflows.values())
