"""The only module of the golden tests that imports healthmon. Update it when internal names change."""

from contextlib import closing, contextmanager

from dev.simulator.faults import BackfillRequest, OutageFault
from dev.simulator.simulation import Simulation
from dev.testing.catalogs import get_catalog_path
from healthmon.config.loading import load_settings
from healthmon.demo import faults
from healthmon.demo.fleet import SimulatedFleet, SimulatedTask, SimulatedWorkflow
from healthmon.service.replica import Replica
from healthmon.service.serve import _run_web_server


@contextmanager
def start_service(config_path, clock):
    """Start `serve` without its timers. Yield its base URL and a function that runs each periodic job once."""
    settings = load_settings(config_path)
    with (
        closing(Replica(settings, clock)) as replica,
        _run_web_server(replica, settings.token.get_secret_value()) as base_url,
    ):

        def run_jobs():
            replica.rebalance_leases()
            for source in settings.sources:
                replica.poll_source(source.name)
            replica.prune_store()
            for sender in replica.alert_leader.senders:
                while sender.send_next_message() == 0:
                    pass
            replica.evaluate_alerts()

        yield base_url, run_jobs


@contextmanager
def start_simulator(database_url, scenario, parse_time):
    """Install `scenario`, the content of scenario.yaml. Yield a function that advances the database to a timestamp."""
    fleet = SimulatedFleet(
        [_build_workflow(name, spec) for name, spec in scenario["workflows"].items()], scenario["timezone"]
    )
    planted_faults = [_build_fault(spec, parse_time) for spec in scenario["faults"]]
    simulation = Simulation(
        faults.SimulationScenario(fleet, parse_time(scenario["start"]), planted_faults, scenario["seed"])
    )
    with simulation.install_database(database_url, get_catalog_path(scenario["schema"])):
        yield simulation.advance_to


def _build_workflow(name, spec):
    tasks = [
        SimulatedTask(f"wait_{upstream}", predecessor_names=(), upstream_workflow=upstream)
        for upstream in spec.get("upstreams", ())
    ]
    for index, (task_name, seconds) in enumerate(spec["tasks"].items()):
        predecessors = tuple(task.name for task in tasks) if index == 0 else None
        tasks.append(SimulatedTask(task_name, seconds, predecessors, retries=1, is_pooled=task_name == "extract"))
    if "child" in spec:
        tasks.append(SimulatedTask(f"run_{spec['child']}", child_workflow=spec["child"]))
    project = spec["project"]
    return SimulatedWorkflow(name, spec.get("cron"), tasks, project, f"{project}_etl", noise=0.07)


def _build_fault(spec, parse_time):
    workflow, timestamp, task = spec.get("workflow"), parse_time(spec["at"]), spec.get("task")
    repair = None
    if "repair_seconds" in spec:
        repair = faults.Remediation(
            spec["repair_seconds"], faults.StartMode.RECOVER if spec.get("resume") else faults.StartMode.RERUN
        )
    builders = {
        "fail": lambda: faults.FailureFault(workflow, timestamp, task, repair),
        "retry": lambda: faults.RetryFault(workflow, timestamp, task),
        "hang": lambda: faults.HangFault(workflow, timestamp, task, repair),
        "slow": lambda: faults.SlowdownFault(workflow, timestamp, spec["factor"]),
        "late": lambda: faults.LateStartFault(workflow, timestamp, spec["seconds"]),
        "drop": lambda: faults.DroppedFireFault(workflow, timestamp, repair),
        "stop": lambda: faults.ManualStopFault(workflow, timestamp, spec["seconds"], repair),
        "manual": lambda: faults.ManualRunRequest(
            workflow, timestamp, spec.get("dry", False), spec.get("fails", False)
        ),
        "backfill": lambda: BackfillRequest(
            workflow, timestamp, [*map(parse_time, spec["dates"])], [*map(parse_time, spec["failing_dates"])]
        ),
        "outage": lambda: OutageFault(timestamp, timestamp + spec["seconds"], repair),
    }
    return builders[spec["kind"]]()
