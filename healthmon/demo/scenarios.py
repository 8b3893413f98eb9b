"""The scenario of `healthmon demo`."""

from dataclasses import replace
from datetime import datetime

from healthmon.demo.faults import FailureFault, Fault, Remediation, RunFault, SimulationScenario, StartMode
from healthmon.demo.fleet import SimulatedFleet, SimulatedTask, SimulatedWorkflow
from healthmon.demo.random_faults import DAY, generate_random_faults
from healthmon.demo.warehouse import NOISE, generate_warehouse_fleet
from healthmon.utils.timezones import parse_zone

DEMO_ROOT_CAUSE = "ods_trade_orders_live"
DEMO_FAILURE_DELAY_SECONDS = 2
DEMO_RERUN_DELAY_SECONDS = 180
_LIVE_UPSTREAMS = {
    "dwd_trade_orders_live": DEMO_ROOT_CAUSE,
    "dwd_trade_payments_live": DEMO_ROOT_CAUSE,
    "dws_trade_sales_live": "dwd_trade_orders_live",
    "ads_trade_gmv_live": "dws_trade_sales_live",
}


def build_demo_scenario(now: float, zone: str = "Asia/Shanghai", seed: int = 1) -> SimulationScenario:
    """Return a scenario of 60 workflows with a month of history.

    One core workflow fails two seconds after `now`, and is rerun three minutes later.
    """
    timestamp = int(now)
    start, fire_time = timestamp - 30 * DAY, timestamp - 40
    daily_fleet = generate_warehouse_fleet(53, seed, hourly_share=0.04, core_share=0.2, zone=zone)
    # Core workflows have no random failures or month-end slowdown, so only injected faults open core incidents.
    stable_workflows = [
        replace(
            workflow, month_end_factor=1.0, tasks=[replace(task, failure_probability=0.0) for task in workflow.tasks]
        )
        if name in daily_fleet.core_names
        else workflow
        for name, workflow in daily_fleet.workflows.items()
    ]
    fleet = SimulatedFleet([*stable_workflows, *_build_live_workflows(fire_time, zone)], zone)
    # Core workflows get no random faults near `now`, so that their earlier incidents are resolved.
    faults: list[Fault] = [
        fault
        for fault in generate_random_faults(fleet, start, timestamp + 30 * DAY, seed, rate=0.05)
        if not (
            fault.workflow in fleet.core_names
            and -2 * DAY
            < (fault.fire_time if isinstance(fault, RunFault) else fault.request_time) - timestamp
            < 3 * 3600
        )
    ]
    faults.append(
        FailureFault(
            DEMO_ROOT_CAUSE,
            fire_time,
            "load",
            Remediation(DEMO_RERUN_DELAY_SECONDS, StartMode.RERUN),
            timestamp + DEMO_FAILURE_DELAY_SECONDS,
        )
    )
    return SimulationScenario(fleet, start, faults, seed)


def _build_live_workflows(fire_time: int, zone: str) -> list[SimulatedWorkflow]:
    """Return an hourly dependency chain that fires at `fire_time`, and two high-frequency workflows."""
    hourly_cron = f"{datetime.fromtimestamp(fire_time, parse_zone(zone)):%S %M} * * * ? *"
    root_workflow = SimulatedWorkflow(
        DEMO_ROOT_CAUSE,
        hourly_cron,
        [SimulatedTask("extract", 15), SimulatedTask("load", 40), SimulatedTask("check_counts", 5)],
        "trade",
    )
    root_workflow = replace(root_workflow, owner="trade_etl", noise=NOISE)
    downstream_workflows = [
        replace(
            root_workflow,
            name=name,
            tasks=[
                SimulatedTask(f"wait_{upstream}", upstream_workflow=upstream, is_hourly_dependency=True),
                SimulatedTask("build", 25),
            ],
            is_core=name.startswith("ads"),
        )
        for name, upstream in _LIVE_UPSTREAMS.items()
    ]
    return [
        root_workflow,
        *downstream_workflows,
        SimulatedWorkflow(
            "ods_member_events_sync",
            "0 0/10 * * * ? *",
            [SimulatedTask("sync", 200, retries=1, failure_probability=0.04)],
            "member",
        ),
        SimulatedWorkflow(
            "ods_logistics_scans_sync", "0 5/15 * * * ? *", [SimulatedTask("sync", 420)], "logistics", noise=0.2
        ),
    ]
