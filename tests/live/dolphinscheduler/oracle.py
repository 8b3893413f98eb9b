"""The counts that `healthmon report` must show, from the driver's record and from plain SQL, without healthmon's code.

Counts are {workflow: Counter} with the keys of COUNT_KEYS. By docs/indicators.md, tasks count by their last attempt and
only in finished runs, and a dependent task whose upstream failed is blocked, not failed.
"""

from collections import Counter, defaultdict
from datetime import datetime, timedelta
from zoneinfo import ZoneInfo

import sqlalchemy as sa

from dev.testing.servers import execute_sql

MINUTE = timedelta(minutes=1)
COUNT_KEYS = ("runs.succeeded", "runs.failed", "runs.killed", "runs.open", "tasks.succeeded", "tasks.failed")
RUN_KEYS = {"SUCCESS": "runs.succeeded", "FAILURE": "runs.failed", "STOP": "runs.killed"}
TASK_KEYS = {"SUCCESS": "tasks.succeeded", "FORCED_SUCCESS": "tasks.succeeded", "FAILURE": "tasks.failed"}
# The dependent tasks of the scenario that fail because their upstream did.
BLOCKED_WAITS = ("wait_ods", "wait_dwd", "wait_dws")
COUNT_QUERY = f"""
    select d.name, case r.state when 7 then 'runs.succeeded' when 6 then 'runs.failed' when 5 then 'runs.killed'
                                else 'runs.open' end
    from t_ds_process_instance r join t_ds_process_definition d on d.code = r.process_definition_code
    union all
    select d.name, case t.state when 6 then 'tasks.failed' else 'tasks.succeeded' end
    from t_ds_task_instance t
    join t_ds_process_instance r on r.id = t.process_instance_id
    join t_ds_process_definition d on d.code = r.process_definition_code
    where r.state in (5, 6, 7) and t.state in (6, 7, 13) and not (t.state = 6 and t.name in {BLOCKED_WAITS})
      and t.id in (select max(id) from t_ds_task_instance where flag = 1 group by process_instance_id, task_code)"""


def count_from_expected_results(expected_results):
    counts = defaultdict(Counter)
    for name, runs in expected_results["workflows"].items():
        for run in runs:
            counts[name][RUN_KEYS.get(run["state"], "runs.open")] += 1
            last_states = {attempt["task"]: attempt["state"] for attempt in run["attempts"] if attempt["flag"] == "YES"}
            for task, state in last_states.items():
                is_blocked = state == "FAILURE" and task in BLOCKED_WAITS
                if run["state"] in RUN_KEYS and state in TASK_KEYS and not is_blocked:
                    counts[name][TASK_KEYS[state]] += 1
    return dict(counts)


def count_with_sql(database_url):
    is_renamed = sa.inspect(sa.create_engine(database_url, poolclass=sa.NullPool)).has_table("t_ds_workflow_instance")
    counts = defaultdict(Counter)
    for name, key in execute_sql(
        database_url, COUNT_QUERY.replace("process", "workflow") if is_renamed else COUNT_QUERY
    ):
        counts[name][key] += 1
    return dict(counts)


def count_from_report(rows_by_workflow):
    counts = {
        name: +Counter({key: row[key.partition(".")[0]][key.partition(".")[2]] for key in COUNT_KEYS})
        for name, row in rows_by_workflow.items()
    }
    return {name: workflow_counts for name, workflow_counts in counts.items() if workflow_counts}


def count_expected(expected_results):
    """Return `count_from_expected_results`, with each kill that the rows prove to be automatic as a failure.

    From 3.3, the rows of exit status 137 equal those of a manual stop, so that run remains killed.
    """
    counts = count_from_expected_results(expected_results)
    for name in ("exit_137", "exit_137_then_rerun", "wait_timed_out"):
        [run] = expected_results["workflows"][name]
        if run["attempts"][-1]["state"] == "KILL" and (run["state"] == "FAILURE" or name == "wait_timed_out"):
            counts[name] += Counter(["tasks.failed", "runs.failed"])
            counts[name] -= Counter([RUN_KEYS[run["state"]]])
    return counts


def get_expected_details(release):
    """Return the other counts at the end of the scenario, derived from the definitions and the driver's actions."""
    recovered = {"recovered": 1, "retried": 1}
    publish_blocked = {"blocked": 1}
    details = {
        **dict.fromkeys(("ods_orders", "dwd_orders", "dws_sales", "ads_gmv", "ads_retention"), recovered),
        **dict.fromkeys(
            ("failed_then_rerun", "retry_fails_then_recovered", "failing_child", "rerun_parent"), recovered
        ),
        **dict.fromkeys(("timed_out", "backfilled", "partial_start"), publish_blocked),
        "switch": {"blocked": 1},  # merge, and not the branch that was not selected
        "disabled_task": publish_blocked,
        "retry_succeeds": {"retried": 1},
        "retry_fails": {"retried": 1, "blocked": 1},
        "worker_killed": {"retried": 1},
    }
    if release == "3.1.1":  # later releases let a task survive the loss of its master
        details["master_killed"] = {"retried": 1}
    if release != "3.2.2":  # which does not enforce the timeout
        details["wait_timed_out"] = publish_blocked
    if release >= "3.3":
        # A rerun starts a new run of the sub-workflow, and a forced success of the task also changes its run.
        return details | {"failing_parent": recovered, "forced_success": {"recovered": 1}}
    return details | {
        "exit_137": publish_blocked,
        "exit_137_then_rerun": {"recovered": 1},
        "failing_parent": {"recovered": 1},  # the sub-workflow task reuses its row
        "rerun_child": recovered,
    }


def get_reported_details(rows_by_workflow):
    details = {
        name: +Counter(
            recovered=row["runs"]["recovered"], retried=row["tasks"]["retried"], blocked=row["tasks"]["blocked"]
        )
        for name, row in rows_by_workflow.items()
    }
    return {name: dict(counts) for name, counts in details.items() if counts}


def count_fire_times(expected_results):
    """Return how many fire times of `every_minute` have a run, and how many are over a minute old and have none."""
    first_fire_time, end_time = (datetime.fromisoformat(expected_results[key]) for key in ("fire_time", "recorded_at"))
    fire_times = [first_fire_time + index * MINUTE for index in range((end_time - first_fire_time) // MINUTE + 1)]
    served = {run["schedule_time"] for run in expected_results["workflows"]["every_minute"]}
    missed = [
        fire_time
        for fire_time in fire_times
        if fire_time + MINUTE <= end_time
        and f"{fire_time.astimezone(ZoneInfo(expected_results['timezone'])):%F %T}" not in served
    ]
    return len(served), len(missed)
