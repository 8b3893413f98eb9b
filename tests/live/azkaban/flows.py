"""The flows of the scenario, and the outcome that each is written to have."""

import json
from dataclasses import dataclass, field

# The driver acts on an execution while a job with this command keeps it open.
SLEEP_BRIEFLY = "sleep 45"
SLEEP_UNTIL_KILLED = "sleep 1800"
FAIL_FIRST_ATTEMPT = "test ${azkaban.job.attempt} -gt 0"
CHOOSE_SECONDS = 30
MODES = ("incremental", "full")


@dataclass(frozen=True)
class ScenarioFlow:
    nodes: list
    outcome: str  # of its scheduled execution: succeeded, failed, killed or open
    root_cause: str | None = None  # the job whose failure nothing handles
    blocked_jobs: tuple = ()
    timed_out_jobs: tuple = ()
    period: str | None = None  # of its schedule, in place of an hourly cron expression
    options: dict = field(default_factory=dict)  # execution options of its schedule


def build_job(name, command="true", *, after=(), condition=None, config=None):
    job = {"name": name, "type": "command", "dependsOn": list(after), "config": {"command": command, **(config or {})}}
    return job | ({"condition": condition} if condition else {})


def build_embedded_flow(name, *nodes, after=()):
    return {"name": name, "type": "flow", "dependsOn": list(after), "nodes": list(nodes)}


def build_load_flow(copy_command="true", *, after):
    return build_embedded_flow("load", build_job("copy", copy_command), build_job("check", after=["copy"]), after=after)


def build_branches(choose_command="sh choose.sh"):
    """Return a job whose output selects `incremental`, and the two jobs that it selects between."""
    return [
        build_job("choose", choose_command),
        *(build_job(mode, after=["choose"], condition=f"${{choose:mode}} == '{mode}'") for mode in MODES),
    ]


FLOWS = {
    "trade": ScenarioFlow(
        [
            build_job("ods", "test ${input} = present", config={"retries": "1"}),
            build_load_flow(after=["ods"]),
            build_job("ads", after=["load"]),
        ],
        "failed",
        root_cause="ods",
        blocked_jobs=("load:copy", "load:check", "ads"),
        options={"flowOverride[input]": "missing"},
    ),
    "retry_success": ScenarioFlow([build_job("load", FAIL_FIRST_ATTEMPT, config={"retries": "1"})], "succeeded"),
    "tolerated_failure": ScenarioFlow(
        [build_job("load", "false", config={"job.succeed.on.failure": "true"}), build_job("publish", after=["load"])],
        "succeeded",
    ),
    "cancel_all": ScenarioFlow(
        [build_job("load", "false"), build_job("index", SLEEP_UNTIL_KILLED), build_job("publish", after=["load"])],
        "failed",
        root_cause="load",
        blocked_jobs=("publish",),
        options={"failureAction": "cancelImmediately"},
    ),
    "embedded_success": ScenarioFlow(
        [build_job("copy"), build_embedded_flow("stage", build_job("copy"), build_load_flow(after=["copy"]))],
        "succeeded",
    ),
    "embedded_failure": ScenarioFlow(
        [build_job("pull"), build_load_flow("false", after=["pull"]), build_job("publish", after=["load"])],
        "failed",
        root_cause="load:copy",
        blocked_jobs=("load:check", "publish"),
    ),
    "branch": ScenarioFlow(build_branches(), "succeeded"),
    "branch_with_join": ScenarioFlow(
        [*build_branches(), build_job("publish", after=MODES, condition="one_success")], "succeeded"
    ),
    "embedded_branch": ScenarioFlow([build_embedded_flow("load", *build_branches())], "succeeded"),
    # The embedded flow ends KILLED, so Azkaban cancels `publish`, about which no condition decided.
    "job_after_embedded_branch": ScenarioFlow(
        [build_embedded_flow("load", *build_branches()), build_job("publish", after=["load"])], "killed"
    ),
    "unused_fallback": ScenarioFlow(
        [build_job("load"), build_job("fallback", after=["load"], condition="all_failed")], "succeeded"
    ),
    "used_fallback": ScenarioFlow(
        [build_job("load", "false"), build_job("fallback", after=["load"], condition="one_failed")], "succeeded"
    ),
    "failure_after_fallback": ScenarioFlow(
        [
            build_job("load", "false"),
            build_job("fallback", after=["load"], condition="one_failed"),
            build_job("publish", "false", after=["fallback"]),
        ],
        "failed",
        root_cause="publish",
    ),
    "failure_before_join": ScenarioFlow(
        [build_job("load", "false"), build_job("publish", after=["load"], condition="one_success")],
        "failed",
        root_cause="load",
        blocked_jobs=("publish",),
    ),
    "failure_before_cleanup": ScenarioFlow(
        [build_job("load", "false"), build_job("cleanup", after=["load"], condition="all_done")],
        "succeeded",
        root_cause="load",
    ),
    "manual_retry": ScenarioFlow(
        [build_job("load", FAIL_FIRST_ATTEMPT), build_job("index", SLEEP_BRIEFLY)], "succeeded"
    ),
    # "Retry failed" does not look past an embedded flow that has not started, so it retries nothing here.
    "ineffective_retry": ScenarioFlow(
        [build_job("pull", "false"), build_job("index", SLEEP_BRIEFLY), build_load_flow(after=["pull", "index"])],
        "succeeded",
        root_cause="pull",
        blocked_jobs=("load:copy", "load:check"),
    ),
    "manual_kill": ScenarioFlow(
        [build_job("load", SLEEP_UNTIL_KILLED), build_job("publish", after=["load"])], "killed", period="1d"
    ),
    "kill_before_branch": ScenarioFlow(build_branches(f"sh choose.sh {CHOOSE_SECONDS}"), "killed"),
    "flow_sla": ScenarioFlow(
        [build_job("load", SLEEP_UNTIL_KILLED), build_job("publish", after=["load"])],
        "failed",
        root_cause="load",
        blocked_jobs=("publish",),
        timed_out_jobs=("load",),
    ),
    "job_sla": ScenarioFlow(
        [build_job("load", SLEEP_UNTIL_KILLED), build_job("publish", after=["load"])],
        "failed",
        root_cause="load",
        blocked_jobs=("publish",),
        timed_out_jobs=("load",),
    ),
    "still_running": ScenarioFlow([build_job("load", SLEEP_UNTIL_KILLED)], "open"),
    "still_finishing": ScenarioFlow(
        [build_job("load", "false"), build_job("index", SLEEP_UNTIL_KILLED)], "open", root_cause="load"
    ),
    "still_ready": ScenarioFlow(
        [build_job("pull", "false"), build_job("index", SLEEP_UNTIL_KILLED), build_load_flow(after=["pull", "index"])],
        "open",
        root_cause="pull",
    ),
    "periodic": ScenarioFlow([build_job("load")], "succeeded", period="1h"),
    "removed_schedule": ScenarioFlow([build_job("load")], "succeeded"),
    "expired_schedule": ScenarioFlow([build_job("load")], "succeeded"),
    "locked": ScenarioFlow([build_job("load")], "succeeded"),
}

# Its schedule names an hour, so its next fire time depends on the time zone. It does not fire during the scenario.
ANNUAL_FLOW = "annual"


def build_project_files():
    """Return the files of a Flow 2.0 project. JSON is a subset of YAML."""
    nodes_by_flow = {name: flow.nodes for name, flow in FLOWS.items()} | {ANNUAL_FLOW: [build_job("load")]}
    return {
        "warehouse.project": "azkaban-flow-version: 2.0\n",
        "choose.sh": """sleep "${1:-0}"\necho '{"mode": "incremental"}' > "$JOB_OUTPUT_PROP_FILE"\n""",
        **{f"{name}.flow": json.dumps({"nodes": nodes}) for name, nodes in nodes_by_flow.items()},
    }
