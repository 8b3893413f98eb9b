"""An installation with the demo's simulated warehouse in DolphinScheduler 3.2.2's tables."""

from dataclasses import replace
from typing import Any

from dev.benchmarks.installations.base import (
    CACHE_TTL_SECONDS,
    ZONE,
    BenchmarkInstallation,
    InstallationSpec,
    RunOutcomeCounts,
)
from dev.benchmarks.servers import BenchmarkMariaDB, BenchmarkPostgres
from dev.simulator.simulation import Simulation
from dev.testing.catalogs import get_catalog_path
from dev.testing.servers import execute_sql
from healthmon.demo.faults import ManualRunRequest, SimulationScenario
from healthmon.demo.fleet import SimulatedFleet, SimulatedTask, SimulatedWorkflow
from healthmon.demo.random_faults import generate_random_faults
from healthmon.demo.tables import LocalTimeCache
from healthmon.demo.warehouse import generate_warehouse_fleet
from healthmon.utils.units import WEEK

# Core workflows that run until a benchmark makes them fail.
CANARIES = ("canary_1", "canary_2")


class DolphinSchedulerBenchmarkInstallation(BenchmarkInstallation):
    host_type = BenchmarkPostgres

    def __init__(self, spec: InstallationSpec, host: Any, build_time: int) -> None:
        super().__init__(spec, host, build_time)
        self.local_times = LocalTimeCache(ZONE)
        self._schema = f"dolphinscheduler-3.2.2-{host.dialect}"
        base_fleet = generate_warehouse_fleet(spec.workflow_count - len(CANARIES), spec.seed, task_count=10, zone=ZONE)
        canary = SimulatedWorkflow(
            "", None, [SimulatedTask("load", 2 * CACHE_TTL_SECONDS, retries=2)], "canary", is_core=True
        )
        self.fleet = SimulatedFleet(
            [*base_fleet.workflows.values(), *(replace(canary, name=name) for name in CANARIES)], ZONE
        )
        faults = [
            *generate_random_faults(base_fleet, self.start, build_time + CACHE_TTL_SECONDS, spec.seed),
            *(ManualRunRequest(name, build_time - 60) for name in CANARIES),
        ]
        self._simulation = Simulation(SimulationScenario(self.fleet, self.start, faults, spec.seed))

    def build_core_rules(self) -> list[dict[str, str]]:
        return self.fleet.build_core_rules()

    def install_database(self) -> None:
        self._simulation.install_database(self.url, get_catalog_path(self._schema)).advance_to(self.build_time)

    def attach_database(self) -> None:
        self._simulation.attach_database(self.url, self._schema)

    def advance_to(self, target_time: float) -> None:
        self._simulation.advance_to(target_time)
        self.now = int(target_time)

    def count_expected_outcomes(self, timestamp: float) -> RunOutcomeCounts:
        return self.count_runs(
            f"end_time > '{self.local_times[int(timestamp - WEEK)]}'"
            f" and end_time <= '{self.local_times[int(timestamp)]}'"
        )

    def count_runs(self, condition: str) -> RunOutcomeCounts:
        query = f"select state, count(*) from t_ds_process_instance where dry_run = 0 and {condition} group by state"
        counts = dict(execute_sql(self.url, query))
        return RunOutcomeCounts(counts.get(7, 0), counts.get(6, 0))

    def fail_core_workflow(self) -> str:
        self.fail_last_retry(CANARIES[0])
        return CANARIES[0]

    def start_canary(self) -> str:
        return CANARIES[1]

    def fail_last_retry(self, canary: str) -> None:
        execute_sql(
            self.url,
            "update t_ds_task_instance set state = 6, retry_times = max_retry_times,"
            f" end_time = '{self.local_times[self.now]}'"
            f" where task_code = (select post_task_code from t_ds_process_task_relation_log"
            f" where process_definition_code = {self._simulation.get_workflow_key(canary)})",
        )

    def close(self) -> None:
        self._simulation.close()


class DolphinSchedulerOnMariaDBBenchmarkInstallation(DolphinSchedulerBenchmarkInstallation):
    host_type = BenchmarkMariaDB
