"""A simulated fleet whose expected results can be computed manually.

A task queues for 1 s, a wait ends 3 s late, and a run ends 1 s late.
"""

from datetime import date, time

from healthmon.demo.faults import SimulationScenario
from healthmon.demo.fleet import SimulatedFleet, SimulatedTask, SimulatedWorkflow
from healthmon.demo.timeline import get_midnight

DAY, HOUR = 86400, 3600
START = get_midnight(date(2026, 5, 4), "Asia/Shanghai")
NIGHTLY_CRON = "0 0 1 * * ? *"
FIRE_TIME = START + 6 * DAY + HOUR  # the seventh fire time

FLEET = SimulatedFleet(
    [
        SimulatedWorkflow(
            "ods",
            NIGHTLY_CRON,
            [
                SimulatedTask("extract", 100, is_pooled=True),
                SimulatedTask("load", 200, retries=1),
                SimulatedTask("check", 10),
            ],
        ),
        SimulatedWorkflow(
            "dwd",
            NIGHTLY_CRON,
            [
                SimulatedTask("wait", upstream_workflow="ods"),
                SimulatedTask("build", 300),
                SimulatedTask("audit", child_workflow="quality"),
            ],
        ),
        SimulatedWorkflow("quality", None, [SimulatedTask("count", 20), SimulatedTask("compare", 20)]),
        SimulatedWorkflow(
            "ads",
            NIGHTLY_CRON,
            [SimulatedTask("wait", upstream_workflow="dwd"), SimulatedTask("export", 50)],
            is_core=True,
            done_by=time(2),
        ),
        SimulatedWorkflow("logs", "0 30 * * * ? *"),
    ]
)


def build_small_scenario(*faults):
    return SimulationScenario(FLEET, START, faults)
