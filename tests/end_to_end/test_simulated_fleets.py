"""Tests that the report matches the injected faults, on every DolphinScheduler schema."""

from contextlib import closing
from datetime import date

import pytest

from dev.simulator.faults import OutageFault
from dev.simulator.oracle import compute_expected_report
from dev.simulator.random_faults import generate_backfill
from dev.simulator.simulation import Simulation
from dev.testing.catalogs import get_catalog_path
from healthmon.analysis.snapshot import build_fleet_snapshot
from healthmon.config.settings import Settings
from healthmon.demo.faults import Remediation, SimulationScenario
from healthmon.demo.random_faults import generate_random_faults
from healthmon.demo.timeline import get_midnight
from healthmon.demo.warehouse import generate_warehouse_fleet
from healthmon.reports.indicators import build_report
from healthmon.service.replica import Replica
from healthmon.utils.units import DAY, HOUR

VERSIONS = ["2.0.9", "3.1.2", "3.2.2", "3.4.1"]
START = get_midnight(date(2026, 5, 4), "Asia/Shanghai")
FIRST_POLL_TIME = int(START + 6 * DAY - HOUR)
REPORT_TIME = int(FIRST_POLL_TIME + 3.5 * HOUR)
WINDOW = 5 * DAY


def build_fault_scenario(seed):
    fleet = generate_warehouse_fleet(40, seed)
    faults = [
        *generate_random_faults(fleet, START + int(DAY), REPORT_TIME, seed, rate=0.25),
        generate_backfill(fleet, int(START + 4.5 * DAY), 3, seed),
        OutageFault(FIRST_POLL_TIME + 4700, FIRST_POLL_TIME + 6100, Remediation(900)),
    ]
    return SimulationScenario(fleet, START, faults, seed)


def assert_report_matches_oracle(fleet, simulation):
    rows = {row["workflow"]: row for row in build_report(fleet, REPORT_TIME)["workflows"]}
    expected = compute_expected_report(simulation.timeline, REPORT_TIME, WINDOW)
    assert rows.keys() == expected.keys()
    assert sum(row["runs"]["failed"] + row["runs"]["recovered"] for row in expected.values()) > 5
    for name, expected_row in expected.items():
        row = rows[name]
        for key in "core", "project", "runs", "tasks", "fires":
            assert row[key] == expected_row[key], (name, key)
        assert row["blocking"]["runs"] == expected_row["blocking"]["runs"], name
        assert row["runtime"] == pytest.approx(expected_row["runtime"], abs=1e-4), name
        for key in "failure_rate", "task_failure_rate", "misfire_rate":
            assert row[key] == pytest.approx(expected_row[key], abs=1e-4), (name, key)


@pytest.mark.parametrize("dialect", ["postgresql", "mysql"])
@pytest.mark.parametrize("version", VERSIONS)
def test_snapshot_and_incremental_reports_match_the_injected_faults(version, dialect, request, tmp_path):
    url = request.getfixturevalue("postgres" if dialect == "postgresql" else "mariadb").create_database()
    fault_scenario = build_fault_scenario(seed=VERSIONS.index(version) + 10 * (dialect == "mysql"))
    settings = Settings.model_validate(
        {
            "sources": [{"name": "warehouse", "url": url}],
            "store": f"sqlite:///{tmp_path / 'store.db'}",
            "window": WINDOW,
            "poll": 120,
            "core": fault_scenario.fleet.build_core_rules(),
        }
    )
    with Simulation(fault_scenario).install_database(
        url, get_catalog_path(f"dolphinscheduler-{version}-{dialect}")
    ) as simulation:
        for poll_times in (
            range(FIRST_POLL_TIME, FIRST_POLL_TIME + 6000, 120),
            range(FIRST_POLL_TIME + 6000, REPORT_TIME + 1, 120),
        ):
            with closing(Replica(settings, clock=lambda: float(simulation.now))) as replica:
                simulation.advance_to(poll_times[0])
                replica.rebalance_leases()
                for now in poll_times:
                    simulation.advance_to(now)
                    replica.poll_source("warehouse")
        assert simulation.now == REPORT_TIME
        assert not replica.get_health_error()
        assert_report_matches_oracle(replica.context.fleet, simulation)
        assert_report_matches_oracle(build_fleet_snapshot(settings, REPORT_TIME), simulation)
