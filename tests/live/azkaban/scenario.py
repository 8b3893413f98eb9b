"""Drive the scenario through Azkaban's API, and record the actions and what the API reported."""

import time
from datetime import UTC, datetime

from tests.live.azkaban.flows import ANNUAL_FLOW, CHOOSE_SECONDS, FLOWS, build_project_files

PROJECT = "warehouse"
FINAL_STATUSES = {"SUCCEEDED", "FAILED", "KILLED"}
TIMEOUT_SECONDS = 300
TRIGGER_SCAN_SECONDS = 60
PAUSE_SECONDS = 75


class AzkabanScenario:
    """Each flow has one scheduled execution, for `fire_time`. Call the steps in the order of their definition."""

    def __init__(self, client):
        self._client = client
        self._schedule_ids = {}
        self._execution_ids = {}  # of the scheduled executions, by flow
        self._project_id = self._pause_time = self._rerun_id = None
        self.fire_time = None
        self.events = []

    def create_project(self):
        self._project_id = self._client.create_project(PROJECT, build_project_files())
        self._record_event("create_project")

    def schedule_flows(self, fire_time):
        """Schedule every flow, starting at the epoch time `fire_time`, which is a whole minute."""
        self.fire_time = fire_time
        first_fire_time = datetime.fromtimestamp(fire_time, UTC)
        for name, flow in FLOWS.items():
            options = dict(flow.options)
            if name == "expired_schedule":
                options["endSchedTime"] = (fire_time + 2 * TRIGGER_SCAN_SECONDS) * 1000
            if flow.period:
                schedule_id = self._client.schedule_period(
                    PROJECT, self._project_id, name, first_fire_time, flow.period
                )
            else:
                schedule_id = self._client.schedule_cron(
                    PROJECT, name, f"0 {first_fire_time.minute} * ? * *", **options
                )
            self._schedule_ids[name] = schedule_id
        self._client.set_killing_sla(self._schedule_ids["flow_sla"], minutes=1)
        self._client.set_killing_sla(self._schedule_ids["job_sla"], minutes=1, job="load")
        self._client.schedule_cron(PROJECT, ANNUAL_FLOW, f"0 0 2 1 {(first_fire_time.month + 5) % 12 + 1} ? ")
        self._record_event("schedule_flows")
        if time.time() >= fire_time:
            raise TimeoutError(f"the schedules were saved after fire_time {first_fire_time}")

    def intervene_in_executions(self, before_retry):
        """Pause, retry and kill the scheduled executions. `before_retry` is called with each flow that is retried."""
        self._wait_for_job("kill_before_branch", "choose", "RUNNING")
        self._act_on_execution("pause", "kill_before_branch", self._client.pause_execution)
        self._pause_time = time.time()
        for flow in ("manual_retry", "ineffective_retry", "still_ready"):
            self._wait_for_status(self._get_execution_id(flow), {"FAILED_FINISHING"})
            before_retry(flow)
            self._act_on_execution("retry_failed_jobs", flow, self._client.retry_failed_jobs)
        self._wait_for_job("manual_kill", "load", "RUNNING")
        self._act_on_execution("kill", "manual_kill", self._client.kill_execution)

    def remove_schedule_and_lock_flow(self):
        for flow in ("removed_schedule", "locked"):
            self._wait_for_status(self._get_execution_id(flow), FINAL_STATUSES)
        self._client.remove_schedule(self._schedule_ids.pop("removed_schedule"))
        self._record_event("remove_schedule", flow="removed_schedule")
        self._client.lock_flow(PROJECT, "locked")
        self._record_event("lock", flow="locked")

    def kill_paused_execution(self):
        """Kill the paused execution once it has had no running job for PAUSE_SECONDS."""
        # The API reports no job's end during a pause.
        _wait_until(lambda: time.time() > self._pause_time + CHOOSE_SECONDS + PAUSE_SECONDS, "the end of the pause")
        self._act_on_execution("kill", "kill_before_branch", self._client.kill_execution)

    def wait_for_scheduled_executions(self):
        for name, flow in FLOWS.items():
            if flow.outcome != "open":
                self._wait_for_status(self._get_execution_id(name), FINAL_STATUSES)
        self._wait_for_job("still_running", "load", "RUNNING")
        self._wait_for_status(self._get_execution_id("still_finishing"), {"FAILED_FINISHING"})
        self._wait_for_status(self._get_execution_id("still_ready"), {"READY"})

    def rerun_trade(self):
        self._rerun_id = self._client.execute_flow(PROJECT, "trade", **{"flowOverride[input]": "present"})
        self._record_event("rerun", flow="trade", execution_id=self._rerun_id)
        self._wait_for_status(self._rerun_id, {"SUCCEEDED"})

    def build_expected_results(self):
        """Return every execution as the API reports it now, with the outcome that its flow is written to have."""
        executions = []
        for name, flow in FLOWS.items():
            for execution_id in self._client.list_execution_ids(PROJECT, name):
                is_rerun = execution_id == self._rerun_id
                expected = {
                    "origin": "manual" if is_rerun else "scheduled",
                    "outcome": "succeeded" if is_rerun else flow.outcome,
                    "root_cause": None if is_rerun else flow.root_cause,
                    "blocked_jobs": [] if is_rerun else list(flow.blocked_jobs),
                    "timed_out_jobs": [] if is_rerun else list(flow.timed_out_jobs),
                }
                executions.append(self._get_execution(execution_id) | {"expected": expected})
        return {
            "project": PROJECT,
            "fire_time": self.fire_time,
            "schedule_ids": self._schedule_ids,
            "events": self.events,
            "executions": executions,
        }

    def stop(self):
        """Remove the schedules and kill the open executions, so that the server becomes idle."""
        for schedule_id in self._schedule_ids.values():
            self._client.remove_schedule(schedule_id)
        for name in self._schedule_ids:
            for execution_id in self._client.list_execution_ids(PROJECT, name):
                if self._get_execution(execution_id)["status"] not in FINAL_STATUSES:
                    self._client.kill_execution(execution_id)

    def _record_event(self, action, **details):
        self.events.append({"time": round(time.time(), 3), "action": action, **details})

    def _act_on_execution(self, action, flow, send_request):
        execution_id = self._get_execution_id(flow)
        send_request(execution_id)
        self._record_event(action, flow=flow, execution_id=execution_id)

    def _get_execution_id(self, flow):
        if flow not in self._execution_ids:
            ids = _wait_until(lambda: self._client.list_execution_ids(PROJECT, flow), f"an execution of {flow}")
            self._execution_ids[flow] = ids[0]
        return self._execution_ids[flow]

    def _get_execution(self, execution_id):
        execution = self._client.get_execution(execution_id)
        return {
            "execution_id": execution_id,
            "flow": execution["flowId"],
            "status": execution["status"],
            "submit_time": _convert_to_seconds(execution["submitTime"]),
            "start_time": _convert_to_seconds(execution["startTime"]),
            "end_time": _convert_to_seconds(execution["endTime"]),
            "jobs": dict(sorted(_flatten_jobs(execution["nodes"]))),
        }

    def _wait_for_status(self, execution_id, statuses):
        def has_status():
            execution = self._get_execution(execution_id)
            is_end_pending = execution["status"] in FINAL_STATUSES and execution["end_time"] is None
            return execution["status"] in statuses and not is_end_pending

        _wait_until(has_status, f"execution {execution_id} to reach one of {sorted(statuses)}")

    def _wait_for_job(self, flow, job_name, status):
        def has_status():
            return self._get_execution(self._get_execution_id(flow))["jobs"][job_name]["status"] == status

        _wait_until(has_status, f"job {job_name} of {flow} to reach {status}")


def _flatten_jobs(nodes):
    for node in nodes:
        if "nodes" in node:
            yield from _flatten_jobs(node["nodes"])
        else:
            yield node["nestedId"], {"status": node["status"], "attempts": node["attempt"] + 1}


def _convert_to_seconds(milliseconds):
    return milliseconds / 1000 if milliseconds > 0 else None


def _wait_until(get_result, description):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not (result := get_result()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {TIMEOUT_SECONDS} s for {description}")
        time.sleep(0.5)
    return result
