"""A simulated week of the same workflows on Azkaban 3.80 and DolphinScheduler 3.1.2, with four injected errors."""

from dataclasses import replace
from datetime import date
from random import Random

from dev.simulator.simulation import Simulation
from dev.testing.azkaban import AzkabanRowWriter, build_node
from dev.testing.catalogs import get_catalog_path
from healthmon.demo.faults import SimulationScenario
from healthmon.demo.fleet import SimulatedFleet, SimulatedTask, SimulatedWorkflow
from healthmon.demo.timeline import get_midnight

ZONE = "Asia/Shanghai"
START_TIME = get_midnight(date(2026, 5, 4), ZONE)
END_TIME = START_TIME + 8 * 86400 - 3600
SHIFTED_WORKFLOW, WEEKLY_WORKFLOW, DROPPED_WORKFLOW, SLOWER_WORKFLOW = (
    f"flow_{number:03}" for number in (7, 42, 99, 123)
)


def simulate_migration(azkaban_url, dolphinscheduler_url, workflow_count=150):
    """Populate both scheduler databases and return the `sources` list of a config."""
    rng = Random(1)
    old_workflows = {}
    for number in range(workflow_count):
        hour = "*" if number % 50 == 25 else number % 12
        tasks = [SimulatedTask("load", rng.randrange(120, 900))]
        old_workflows[f"flow_{number:03}"] = SimulatedWorkflow(
            f"flow_{number:03}", f"0 {number % 60} {hour} ? * * *", tasks, noise=0.05
        )
    old_workflows[WEEKLY_WORKFLOW] = replace(old_workflows[WEEKLY_WORKFLOW], cron="0 0 6 ? * MON-FRI *")
    new_workflows = old_workflows | {
        WEEKLY_WORKFLOW: replace(old_workflows[WEEKLY_WORKFLOW], cron="0 0 6 ? * 1-5 *"),  # in Quartz, 1 is Sunday
        SLOWER_WORKFLOW: replace(
            old_workflows[SLOWER_WORKFLOW],
            tasks=[SimulatedTask("load", 2 * old_workflows[SLOWER_WORKFLOW].tasks[0].duration_seconds)],
        ),
    }
    del new_workflows[DROPPED_WORKFLOW]
    with Simulation(SimulationScenario(SimulatedFleet(new_workflows.values(), ZONE), START_TIME)) as simulation:
        simulation.install_database(dolphinscheduler_url, get_catalog_path("dolphinscheduler-3.1.2-mysql")).advance_to(
            END_TIME
        )
    with AzkabanRowWriter(azkaban_url, "azkaban-3.80.1-mysql") as azkaban:
        for number, workflow in enumerate(old_workflows.values(), 1):
            _write_flow(azkaban, number, workflow, "UTC" if workflow.name == SHIFTED_WORKFLOW else ZONE, rng)
    return [{"name": "azkaban", "url": azkaban_url}, {"name": "dolphin", "url": dolphinscheduler_url, "timezone": ZONE}]


def _write_flow(azkaban, number, workflow, zone, rng):
    azkaban.write_flow(workflow.name)
    azkaban.write_schedule(START_TIME - 86400, workflow.cron, flow=workflow.name, trigger_id=number, zone=zone)
    rows = []
    for fire_time in SimulatedFleet([workflow], zone).list_fire_times(workflow.name, START_TIME, END_TIME - 1200):
        start = fire_time + rng.uniform(0, 60)  # Azkaban scans its triggers once a minute
        end = start + workflow.tasks[0].duration_seconds * rng.uniform(0.9, 1.1)
        jobs = [build_node("load", start=start, end=end)]
        rows.append(azkaban.build_execution_row(start, "SUCCEEDED", start, end, jobs, flow=workflow.name))
    azkaban.insert_rows("execution_flows", *rows)
