"""Behavioural differences between DolphinScheduler versions, other than their tables and columns."""

import re
from dataclasses import dataclass, replace

from healthmon.demo.records import SchedulerBehaviour


@dataclass(frozen=True)
class SimulatedVersion:
    reported_version: str  # the value in t_ds_version
    has_new_engine: bool = False  # the master that was rewritten for 3.3
    replays_missed_fires: bool = True
    retries_in_place: bool = False
    rerun_clears_end: bool = True
    failover_counts_as_run: bool = True
    sets_run_update_time: bool = False  # true on MySQL in every version

    @property
    def behaviour(self) -> SchedulerBehaviour:
        return SchedulerBehaviour(
            replays_missed_fires=self.replays_missed_fires,
            queues_runs=self.has_new_engine,
            rerun_makes_new_child=self.has_new_engine,
        )


VERSIONS = {
    "2.0.9": SimulatedVersion(
        "2.0.9", replays_missed_fires=False, retries_in_place=True, rerun_clears_end=False, failover_counts_as_run=False
    ),
    "3.1.2": SimulatedVersion("3.1.2", replays_missed_fires=False),
    "3.2.2": SimulatedVersion("3.3.0"),
    "3.4.1": SimulatedVersion("3.4.1", has_new_engine=True),
}


def parse_schema_version(schema: str) -> SimulatedVersion:
    match = re.fullmatch(r"dolphinscheduler-([\d.]+)-(postgresql|mysql)", schema)
    if not match or match[1] not in VERSIONS:
        raise ValueError(
            f"unsupported schema {schema!r}; expected dolphinscheduler-VERSION-postgresql or "
            f"dolphinscheduler-VERSION-mysql, with VERSION one of {', '.join(VERSIONS)}"
        )
    return replace(VERSIONS[match[1]], sets_run_update_time=match[2] == "mysql")


def get_legacy_name(name: str) -> str:
    """Return the lower-case name that a table or column had before 3.3."""
    return name.lower().replace("workflow", "process")
