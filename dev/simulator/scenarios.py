"""The scenario of a month with many faults, for the paging benchmark and the tests."""

from dataclasses import dataclass
from datetime import date, timedelta
from random import Random

from dev.simulator.faults import OutageFault
from dev.simulator.random_faults import generate_backfill, generate_storage_failure, generate_upstream_delays
from healthmon.demo.faults import Remediation, SimulationScenario
from healthmon.demo.random_faults import generate_random_faults
from healthmon.demo.timeline import get_midnight
from healthmon.demo.warehouse import generate_warehouse_fleet


@dataclass(frozen=True)
class FaultMonth:
    scenario: SimulationScenario
    since: int  # the start of the month to evaluate
    until: int


def build_fault_month(size: int, seed: int, *, task_count: int | None = None, has_outages: bool = True) -> FaultMonth:
    """Return three months with a low fault rate, followed by the month to evaluate.

    That month has two outages (if `has_outages`), a storage failure, a backfill and delays upstream of deadlines.
    """
    fleet = generate_warehouse_fleet(size, seed, task_count=task_count)
    start, since, until = (get_midnight(date(2026, month, 1), fleet.zone) for month in (3, 6, 7))
    rng = Random(f"month {seed}")
    night_outage_day, daytime_outage_day, storage_failure_day, backfill_day = (
        get_midnight(date(2026, 6, 1) + timedelta(days=day_offset), fleet.zone)
        for day_offset in rng.sample(range(1, 28, 2), 4)
    )
    faults = [
        *generate_random_faults(fleet, start, since, seed, rate=0.004),
        *generate_random_faults(fleet, since, until, seed + 1, rate=0.012),
        *generate_upstream_delays(fleet, since, until, seed, fault_count=max(4, size // 25)),
        *generate_storage_failure(fleet, storage_failure_day + 600, round(size * 0.15), seed),
        generate_backfill(fleet, backfill_day + 14 * 3600, 20, seed),
    ]
    if has_outages:
        daytime_outage_start = daytime_outage_day + rng.randrange(10 * 3600, 18 * 3600)
        faults.append(OutageFault(night_outage_day + 19 * 60, night_outage_day + 41 * 60, Remediation(1200)))
        faults.append(
            OutageFault(daytime_outage_start, daytime_outage_start + rng.randrange(2400, 5400), Remediation(1200))
        )
    return FaultMonth(SimulationScenario(fleet, start, faults, seed), since, until)
