"""The campaign's simulated DolphinScheduler workflows, their injected faults, and the teams that own them."""

from random import Random

from healthmon.demo.faults import DroppedFireFault, FailureFault, Fault, Remediation, SimulationScenario
from healthmon.demo.fleet import SimulatedFleet, SimulatedTask, SimulatedWorkflow

HOUR = 3600
ZONE = "America/New_York"
HISTORY_SECONDS = 8 * HOUR
DIGEST_AT = "01:30"  # this local time occurs twice when DST ends in New York
# The zones spread the digests over the day. The last team is the catch-all team.
TEAMS = {
    "asia": "Asia/Shanghai",
    "gulf": "Asia/Dubai",
    "europe": "Europe/London",
    "pacific": "Pacific/Honolulu",
    "platform": ZONE,
}
_RERUN = Remediation(40 * 60)  # longer than any fault of the service, so that a page is expected
_TASKS = (SimulatedTask("extract", 120), SimulatedTask("load", 240))


def build_scenario(start_time: int, hours: int, seed: int) -> SimulationScenario:
    """Return a scenario of hourly workflows, with no faults before `start_time`.

    After that, each workflow fails or misses a fire time every few hours.
    """
    workflows = []
    for index, team in enumerate(TEAMS):
        cron_expression = f"0 {2 + 11 * index} * * * ? *"
        dependent_tasks = [
            SimulatedTask("wait", upstream_workflow=f"ods_{team}", is_hourly_dependency=True),
            SimulatedTask("build", 90),
        ]
        workflows += [
            SimulatedWorkflow(f"ods_{team}", cron_expression, _TASKS, team),
            SimulatedWorkflow(f"ads_{team}", cron_expression, dependent_tasks, team, is_core=True),
            SimulatedWorkflow(f"pay_{team}", f"0 {5 + 11 * index} * * * ? *", _TASKS, team, is_core=True),
            SimulatedWorkflow(f"log_{team}", f"0 {8 + 11 * index} * * * ? *", _TASKS, team),
        ]
    fleet, random = SimulatedFleet(workflows, ZONE), Random(seed)
    faults: list[Fault] = []
    for workflow in (candidate for candidate in workflows if not candidate.upstreams):
        # Use every fourth fire time, so that each fault opens a separate incident.
        for fire_time in fleet.list_fire_times(workflow.name, start_time + 60, start_time + hours * HOUR)[
            random.randrange(3) :: 4
        ]:
            choices: list[Fault] = [FailureFault(workflow.name, fire_time, "load", _RERUN)]
            if workflow.name not in fleet.upstream_names:
                choices += [
                    FailureFault(workflow.name, fire_time, "extract"),
                    DroppedFireFault(workflow.name, fire_time),
                ]
            faults.append(random.choice(choices))
    return SimulationScenario(fleet, start_time - HISTORY_SECONDS, faults, seed)
