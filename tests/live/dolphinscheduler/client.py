"""A client for the parts of DolphinScheduler's REST API that the scenario uses."""

import getpass
import json
from datetime import datetime

import httpx

PAGE = {"pageNo": 1, "pageSize": 1000}


class ApiError(Exception):
    pass


class ApiClient:
    """Signs in with the default administrator's credentials, and creates the project that all other calls use."""

    def __init__(self, api_url, project_name, timezone):
        self._http = httpx.Client(base_url=api_url, trust_env=False, timeout=120)
        self._timezone = timezone
        session = self._send_request("POST", "/login", userName="admin", userPassword="dolphinscheduler123")
        self._http.headers["sessionId"] = session["sessionId"]
        self._tenant = getpass.getuser()
        if self._tenant not in [tenant["tenantCode"] for tenant in self._send_request("GET", "/tenants/list")]:
            self._send_request("POST", "/tenants", tenantCode=self._tenant, queueId=1)
        self.project_code = self._send_request("POST", "/projects", projectName=project_name)["code"]
        self._project_path = f"/projects/{self.project_code}"
        # Release 3.3 replaced "process" with "workflow" in paths and parameter names.
        probe = self._http.get(f"{self._project_path}/workflow-instances", params=PAGE)
        self.workflow_term = "workflow" if probe.is_success else "process"

    def close(self):
        self._http.close()

    def generate_task_codes(self, count):
        return self._request_in_project("GET", "/task-definition/gen-task-codes", genNum=count)

    def create_workflow(self, name, task_definitions, relations, execution_type):
        """Create a workflow, put it online, and return its code."""
        path = f"/{self.workflow_term}-definition"
        code = self._request_in_project(
            "POST",
            path,
            name=name,
            description="",
            locations="[]",
            tenantCode=self._tenant,
            taskDefinitionJson=json.dumps(task_definitions),
            taskRelationJson=json.dumps(relations),
            executionType=execution_type,
        )["code"]
        self._request_in_project("POST", f"{path}/{code}/release", releaseState="ONLINE")
        return code

    def create_schedule(self, workflow_code, crontab, start_time, end_time, failure_strategy):
        """Create a schedule, put it online, and return its id."""
        schedule = {
            "crontab": crontab,
            "startTime": self.format_time(start_time),
            "endTime": self.format_time(end_time),
            "timezoneId": self._timezone.key,
        }
        options = self._build_run_options(workflow_code, failure_strategy)
        schedule_id = self._request_in_project("POST", "/schedules", schedule=json.dumps(schedule), **options)["id"]
        self._request_in_project("POST", f"/schedules/{schedule_id}/online")
        return schedule_id

    def disable_schedule(self, schedule_id):
        self._request_in_project("POST", f"/schedules/{schedule_id}/offline")

    def start_workflow(self, workflow_code, **options):
        options = self._build_run_options(workflow_code, "CONTINUE") | {"scheduleTime": ""} | options
        self._request_in_project("POST", f"/executors/start-{self.workflow_term}-instance", **options)

    def start_backfill(self, workflow_code, logical_dates):
        dates = {"complementScheduleDateList": ",".join(map(self.format_time, logical_dates))}
        options = {"runMode": "RUN_MODE_SERIAL", "expectedParallelismNumber": 1, "executionOrder": "ASC_ORDER"}
        self.start_workflow(workflow_code, execType="COMPLEMENT_DATA", scheduleTime=json.dumps(dates), **options)

    def control_run(self, run_id, execute_type):
        parameters = {f"{self.workflow_term}InstanceId": run_id, "executeType": execute_type}
        self._request_in_project("POST", "/executors/execute", **parameters)

    def force_task_success(self, attempt_id):
        self._request_in_project("POST", f"/task-instances/{attempt_id}/force-success")

    def list_runs(self):
        """Return the project's runs in id order, each with its attempts in id order."""
        path, run_id_key = f"/{self.workflow_term}-instances", f"{self.workflow_term}InstanceId"
        runs = self._request_in_project("GET", path, **PAGE)["totalList"]
        attempts = self._request_in_project("GET", "/task-instances", **PAGE)["totalList"]
        attempts.sort(key=lambda attempt: attempt["id"])
        # The list omits the runs of sub-workflows.
        unlisted_ids = {attempt[run_id_key] for attempt in attempts} - {run["id"] for run in runs}
        runs += [self._request_in_project("GET", f"{path}/{run_id}") for run_id in unlisted_ids]
        return [
            {
                "id": run["id"],
                "workflow_code": run[f"{self.workflow_term}DefinitionCode"],
                "state": run["state"],
                "command": run["commandType"],
                "schedule_time": run["scheduleTime"],
                "run_times": run["runTimes"],
                "attempts": [
                    {"id": attempt["id"], "task": attempt["name"], "state": attempt["state"], "flag": attempt["flag"]}
                    for attempt in attempts
                    if attempt[run_id_key] == run["id"]
                ],
            }
            for run in sorted(runs, key=lambda run: run["id"])
        ]

    def format_time(self, timestamp):
        return datetime.fromtimestamp(timestamp, self._timezone).strftime("%Y-%m-%d %H:%M:%S")

    def _build_run_options(self, workflow_code, failure_strategy):
        return {
            f"{self.workflow_term}DefinitionCode": workflow_code,
            f"{self.workflow_term}InstancePriority": "MEDIUM",
            "failureStrategy": failure_strategy,
            "warningType": "NONE",
            "warningGroupId": 0,
            "workerGroup": "default",
            "tenantCode": self._tenant,
        }

    def _request_in_project(self, method, path, **parameters):
        return self._send_request(method, self._project_path + path, **parameters)

    def _send_request(self, method, path, **parameters):
        response = self._http.request(method, path, **{"params" if method == "GET" else "data": parameters})
        result = response.raise_for_status().json()
        if result["code"] != 0:
            raise ApiError(f"{method} {path} returned code {result['code']}: {result['msg']}")
        return result["data"]
