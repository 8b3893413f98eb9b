"""Drive a DolphinScheduler through the scenario by its own API, and record what was done and what it then reported.

Nothing here uses healthmon.
"""

import time
from datetime import UTC, datetime

from dev.testing.servers import wait_until
from tests.live.dolphinscheduler import workflows
from tests.live.dolphinscheduler.definitions import WorkflowFactory

MINUTE, DAY = 60, 86400
FINAL_STATES = {"SUCCESS", "FAILURE", "STOP", "PAUSE"}


def format_timestamp(timestamp):
    return datetime.fromtimestamp(timestamp, UTC).isoformat(timespec="seconds")


class DolphinSchedulerScenario:
    """Call the public methods in the order in which they are defined."""

    def __init__(self, client, timezone, marker_directory):
        self._client, self._timezone, self._marker_directory = client, timezone, marker_directory
        self._factory = WorkflowFactory(client, marker_directory)
        self._schedule_ids = {}
        self.events = []
        self.fire_time = None

    def create_workflows(self):
        all_workflows = workflows.UNSCHEDULED_WORKFLOWS | workflows.DAILY_WORKFLOWS | workflows.PER_MINUTE_WORKFLOWS
        for name, tasks in all_workflows.items():
            self._factory.create_workflow(name, tasks)
        for execution_type, tasks in workflows.SERIAL_WORKFLOWS.items():
            self._factory.create_workflow(execution_type.lower(), tasks, execution_type)

    def create_schedules(self, fire_time):
        """Make every scheduled workflow fire for the first time at `fire_time`, which must be a whole minute."""
        self.fire_time = fire_time
        daily_crontab = datetime.fromtimestamp(fire_time, self._timezone).strftime("0 %M %H * * ? *")
        for name in workflows.DAILY_WORKFLOWS | workflows.PER_MINUTE_WORKFLOWS:
            self._schedule_ids[name] = self._client.create_schedule(
                self._factory.workflows[name],
                crontab=daily_crontab if name in workflows.DAILY_WORKFLOWS else "0 * * * * ? *",
                start_time=fire_time - 1,
                end_time=fire_time + (1.5 * MINUTE if name == "schedule_expired" else 3650 * DAY),
                failure_strategy="END" if name == "ended_on_failure" else "CONTINUE",
            )
        self._record_event("enable schedules")

    def interrupt_runs(self):
        """Stop and pause runs, start overlapping runs of the serial workflows, and wait for the chain to fail."""
        self._wait_until_finished("schedule_offline")
        self._client.disable_schedule(self._schedule_ids["schedule_offline"])
        self._record_event("disable schedule", "schedule_offline")
        for name in ("stopped", "stopped_then_rerun", "paused", "paused_then_resumed"):
            self._wait_until_running(name)
            self._control_run(name, "STOP" if name.startswith("stopped") else "PAUSE")
        self._wait_for_runs("paused", "paused_then_resumed", predicate=lambda runs: "PAUSE" in runs[-1]["state"])
        self._create_marker("pause_requested")
        serial_names = [execution_type.lower() for execution_type in workflows.SERIAL_WORKFLOWS]
        for name in serial_names:
            self._start_workflow(name)
        for name in serial_names:
            self._wait_until_running(name)
            self._start_workflow(name)
        self._wait_for_runs(*serial_names, predicate=lambda runs: len(runs) == 2)
        self._wait_for_runs("serial_discard", predicate=lambda runs: runs[1]["state"] == "STOP")
        self._wait_for_runs("serial_priority", predicate=lambda runs: runs[0]["state"] in ("READY_STOP", "STOP"))
        self._wait_until_finished(*workflows.CHAIN_WORKFLOWS)

    def repair_runs(self):
        """Rerun, resume, backfill and mark runs, and rerun the failed tasks of the chain from its root down."""
        self._create_marker("serial_released")
        # 3.2.2 does not enforce the timeout of a dependent task.
        self._wait_until_finished(*workflows.DAILY_WORKFLOWS.keys() - {"retry_delayed", "wait_timed_out"})
        self._wait_until_finished("serial_wait", "serial_discard", "serial_priority")
        self._create_marker("repaired")
        commands = {
            "stopped_then_rerun": "REPEAT_RUNNING",
            "failed_then_rerun": "REPEAT_RUNNING",
            "succeeded_then_rerun": "REPEAT_RUNNING",
            "paused_then_resumed": "RECOVER_SUSPENDED_PROCESS",
            "exit_137_then_rerun": "REPEAT_RUNNING",
            "rerun_parent": "REPEAT_RUNNING",
            "failing_parent": "START_FAILURE_TASK_PROCESS",
            "retry_fails_then_recovered": "START_FAILURE_TASK_PROCESS",
        }
        for name, command in commands.items():
            self._control_run(name, command)
        self._client.force_task_success(self._get_runs("forced_success")[-1]["attempts"][-1]["id"])
        self._record_event("force task success", "forced_success")
        self._client.start_backfill(self._factory.workflows["backfilled"], [self.fire_time - DAY, self.fire_time])
        self._record_event("backfill yesterday and today", "backfilled")
        self._start_workflow(
            "partial_start", startNodeList=self._factory.tasks["partial_start.publish"], taskDependType="TASK_POST"
        )
        for name in ("ods_orders", "dwd_orders", "dws_sales", "ads_gmv", "ads_retention"):
            self._control_run(name, "START_FAILURE_TASK_PROCESS")
            self._wait_until_rerun(name)
        self._wait_until_rerun(*commands)
        self._wait_until_finished("partial_start", run_count=2)
        self._wait_until_finished("backfilled", run_count=3)

    def kill_worker(self, cluster):
        """Kill the only worker while it runs a task, and wait until the master has given that attempt up."""
        self._start_workflow("worker_killed")
        self._wait_until_running("worker_killed")
        self._kill_server(cluster, "worker")
        self._wait_for_runs("worker_killed", predicate=lambda runs: len(runs[-1]["attempts"]) == 3)

    def restart_worker(self, cluster):
        self._create_marker("worker_restarted")
        self._start_server(cluster, "worker")
        self._wait_until_finished("worker_killed", "every_minute")

    def kill_master(self, cluster):
        """Kill the only master during a run, and leave it down until a fire time is over Quartz's misfire threshold."""
        self._start_workflow("master_killed")
        self._wait_until_running("master_killed")
        self._kill_server(cluster, "master")
        time.sleep(-time.time() % MINUTE + MINUTE + 5)

    def restart_master(self, cluster):
        self._start_server(cluster, "master")
        self._create_marker("master_restarted")
        restart_time = self._client.format_time(time.time())
        self._wait_for_runs(
            "every_minute", predicate=lambda runs: max(run["schedule_time"] for run in runs) > restart_time
        )
        self._wait_until_finished("master_killed", "every_minute")

    def start_open_runs(self):
        """Leave a running task and a waiting dependent task."""
        self._start_workflow("still_running")
        self._start_workflow("still_waiting")
        self._wait_until_running("still_running")
        self._wait_until_running("still_waiting", "wait_import")

    def get_runs_by_workflow(self):
        runs = self._client.list_runs()
        return {
            name: [run for run in runs if run["workflow_code"] == code]
            for name, code in self._factory.workflows.items()
        }

    def build_expected_results(self):
        """Return the driver's record: its actions so far, and the runs and attempts that the API now lists."""
        return {
            "fire_time": format_timestamp(self.fire_time),
            "timezone": self._timezone.key,
            "events": self.events,
            "workflows": self.get_runs_by_workflow(),
        }

    def _get_runs(self, name):
        return self.get_runs_by_workflow()[name]

    def _record_event(self, action, workflow=None):
        self.events.append({"at": format_timestamp(time.time()), "action": action, "workflow": workflow})

    def _create_marker(self, marker):
        (self._marker_directory / marker).touch()
        self._record_event(f"create marker {marker}")

    def _start_workflow(self, name, **options):
        self._client.start_workflow(self._factory.workflows[name], **options)
        self._record_event("start", name)

    def _control_run(self, name, execute_type):
        self._client.control_run(self._get_runs(name)[-1]["id"], execute_type)
        self._record_event(execute_type, name)

    def _kill_server(self, cluster, server):
        cluster.kill_server(server)
        self._record_event(f"kill {server}")

    def _start_server(self, cluster, server):
        cluster.start_server(server)
        self._record_event(f"restart {server}")

    def _wait_for_runs(self, *names, predicate):
        """Wait until each named workflow has runs, and `predicate` is true for them."""

        def find_pending_runs():
            runs = self.get_runs_by_workflow()
            return {name: runs[name] for name in names if not (runs[name] and predicate(runs[name]))}

        try:
            wait_until(lambda: not find_pending_runs(), timeout=600, interval=1)
        except TimeoutError:
            raise TimeoutError(f"runs did not reach the expected state in 600 s: {find_pending_runs()}") from None

    def _wait_until_finished(self, *names, run_count=1):
        self._wait_for_runs(
            *names, predicate=lambda runs: len(runs) >= run_count and all(run["state"] in FINAL_STATES for run in runs)
        )

    def _wait_until_rerun(self, *names):
        self._wait_for_runs(*names, predicate=lambda runs: runs[-1]["run_times"] > 1 and runs[-1]["state"] == "SUCCESS")

    def _wait_until_running(self, name, task="load"):
        def is_running(runs):
            return any((row["task"], row["state"]) == (task, "RUNNING_EXECUTION") for row in runs[-1]["attempts"])

        self._wait_for_runs(name, predicate=is_running)
