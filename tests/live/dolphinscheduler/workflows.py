"""The workflows of the scenario. A task's script runs in a directory in which the driver creates marker files."""

from tests.live.dolphinscheduler.definitions import (
    ConditionsTask,
    DependentTask,
    ShellTask,
    SubWorkflowTask,
    SwitchTask,
)


def fail_until(marker):
    return f"test -e {marker}"


def block_until(marker):
    return f"until [ -e {marker} ]; do sleep 1; done"


def build_pipeline(script="true", **load_options):
    return [ShellTask("extract"), ShellTask("load", script, **load_options), ShellTask("publish")]


# A workflow follows those that it refers to.
UNSCHEDULED_WORKFLOWS = {
    "dim_users_import": [ShellTask("load")],
    "ads_export": [ShellTask("export")],
    "failing_child": build_pipeline(fail_until("repaired")),
    "rerun_child": [ShellTask("load", fail_until("repaired"))],
    "worker_killed": build_pipeline(block_until("worker_restarted")),
    "master_killed": build_pipeline(block_until("master_restarted")),
    "still_running": build_pipeline(block_until("scenario_ended")),
    "still_waiting": [DependentTask("wait_import", ["dim_users_import"]), ShellTask("publish")],
}
SERIAL_WORKFLOWS = {
    execution_type: [ShellTask("load", block_until("serial_released"))]
    for execution_type in ("SERIAL_WAIT", "SERIAL_DISCARD", "SERIAL_PRIORITY")
}
CHAIN_WORKFLOWS = {
    "ods_orders": build_pipeline(fail_until("repaired")),
    "dim_users": build_pipeline(),
    "dwd_orders": [
        DependentTask("wait_ods", ["ods_orders"]),
        DependentTask("wait_dim", ["dim_users.load"], after=[]),
        ShellTask("transform", after=["wait_ods", "wait_dim"]),
    ],
    "dws_sales": [
        DependentTask("wait_dwd", ["dwd_orders"]),
        DependentTask("wait_any_dim", ["dim_users_import", "dim_users"], after=[]),
        ShellTask("aggregate", after=["wait_dwd", "wait_any_dim"]),
    ],
    "ads_gmv": [
        DependentTask("wait_dws", ["dws_sales"]),
        ShellTask("compute"),
        SubWorkflowTask("export", "ads_export"),
    ],
    "ads_retention": [DependentTask("wait_dws", ["dws_sales"]), ShellTask("compute")],
}
DAILY_WORKFLOWS = CHAIN_WORKFLOWS | {
    "retry_succeeds": build_pipeline("test -e attempted || { touch attempted; false; }", retry_count=2),
    "retry_fails": build_pipeline("false", retry_count=1),
    "retry_delayed": build_pipeline("false", retry_count=1, retry_minutes=60),
    "retry_fails_then_recovered": build_pipeline(fail_until("repaired"), retry_count=1),
    "exit_137": build_pipeline("exit 137"),
    "exit_137_then_rerun": build_pipeline(f"{fail_until('repaired')} || exit 137"),
    "timed_out": build_pipeline("sleep 600", timeout_minutes=1),
    "wait_timed_out": [DependentTask("wait_import", ["dim_users_import"], timeout_minutes=1), ShellTask("publish")],
    "stopped": build_pipeline("sleep 600"),
    "stopped_then_rerun": build_pipeline(block_until("repaired")),
    "paused": build_pipeline(block_until("pause_requested")),
    "paused_then_resumed": build_pipeline(block_until("pause_requested")),
    "failed_then_rerun": build_pipeline(fail_until("repaired")),
    "succeeded_then_rerun": build_pipeline(),
    "forced_success": [ShellTask("load", "false")],
    "backfilled": build_pipeline(fail_until("repaired")),
    "partial_start": build_pipeline("false"),
    "failing_parent": [SubWorkflowTask("child", "failing_child"), ShellTask("publish")],
    "rerun_parent": [SubWorkflowTask("child", "rerun_child"), ShellTask("publish")],
    "ended_on_failure": [
        ShellTask("slow", "touch slow_started; sleep 100"),
        ShellTask("load", f"{block_until('slow_started')}; sleep 5; false", after=[]),
    ],
    "conditions": [
        ShellTask("check", "false"),
        ConditionsTask("decide", "conditions.check", "conditions.on_success", "conditions.on_failure"),
        ShellTask("on_success"),
        ShellTask("on_failure", after=["decide"]),
    ],
    "switch": [
        SwitchTask("decide", "switch.full_load", "switch.incremental_load"),
        ShellTask("full_load"),
        ShellTask("rebuild_index"),
        ShellTask("incremental_load", "false", after=["decide"]),
        ShellTask("merge"),
    ],
    "disabled_task": [ShellTask("load", "false"), ShellTask("vacuum", is_enabled=False), ShellTask("publish")],
    "disabled_last_task": [ShellTask("load", "false"), ShellTask("vacuum", is_enabled=False)],
    "either_upstream": [DependentTask("wait_any", ["partial_start", "dim_users"]), ShellTask("publish")],
}
PER_MINUTE_WORKFLOWS = {name: [ShellTask("ping")] for name in ("every_minute", "schedule_offline", "schedule_expired")}
