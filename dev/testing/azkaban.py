"""Builders of rows in Azkaban's format.

Timestamps are in seconds since the epoch.
"""

import gzip
import json

from dev.testing.rows import SchedulerRowWriter

CATALOGS = ("azkaban-3.x-early-mysql", "azkaban-3.80.1-mysql", "azkaban-4.0.0-mysql", "azkaban-master-2023-08-mysql")

STATUS_CODES = {
    **{"READY": 10, "PREPARING": 20, "RUNNING": 30, "PAUSED": 40, "SUCCEEDED": 50, "KILLING": 55, "KILLED": 60},
    **{"EXECUTION_STOPPED": 65, "FAILED": 70, "FAILED_FINISHING": 80, "FAILED_SUCCEEDED": 120},
}
STATUS_CONDITIONS = ("all_success", "all_failed", "all_done", "one_failed", "one_success")


def to_milliseconds(timestamp):
    return -1 if timestamp is None else round(timestamp * 1000)


def encode_blob(document):
    return gzip.compress(json.dumps(document).encode(), mtime=0)


def build_node(
    name, status="SUCCEEDED", start=None, end=None, *, after=(), past_attempts=(), nodes=None, condition=None
):
    """Build a job or, with `nodes`, an embedded flow.

    `past_attempts` lists the start and end time of each failed attempt. `condition` is a condition on job status, such
    as `all_done`, or an expression on job output.
    """
    node_data = {"id": name, "type": "command", "status": status, "attempt": len(past_attempts)}
    node_data |= {
        "startTime": to_milliseconds(start),
        "endTime": to_milliseconds(end),
        "updateTime": to_milliseconds(end or start),
    }
    status_condition = condition if condition in STATUS_CONDITIONS else "all_success"
    node_data |= {"condition": condition, "conditionOnJobStatus": status_condition, "pastAttempts": []}
    if after:
        node_data["inNodes"] = list(after)
    if past_attempts:
        node_data["pastAttempts"] = [
            {
                "attempt": number,
                "status": "FAILED",
                "startTime": to_milliseconds(start_time),
                "endTime": to_milliseconds(end_time),
            }
            for number, (start_time, end_time) in enumerate(past_attempts)
        ]
    return node_data if nodes is None else node_data | {"type": "flow", "flowId": name, "nodes": nodes}


def build_sla(action, duration, job=None):
    info = {"FlowName": "nightly", "Duration": duration} | ({"JobName": job} if job else {})
    return {"type": "JobFinish" if job else "FlowFinish", "actions": [action], "info": info}


class AzkabanRowWriter(SchedulerRowWriter):
    """A row writer for an installation with one project, `sales`, whose id is 7."""

    def __init__(self, url, catalog="azkaban-4.0.0-mysql"):
        super().__init__(url, catalog)
        self._last_id = 0
        self.insert_project(7, "sales")

    def insert_project(self, project_id, name, **columns):
        row = {"id": project_id, "name": name, "active": 1, "version": 1, "last_modified_by": "uploader"}
        self.insert_rows("projects", row | {"modified_time": 1, "create_time": 1} | columns)

    def write_flow(self, name="nightly", *, project=7, version=1, **definition):
        key = {"project_id": project, "version": version, "flow_id": name}
        self.delete_rows("project_flows", **key)
        document = {"type": "flow", "id": name, "project.id": project, "nodes": [], "edges": []} | definition
        self.insert_rows("project_flows", key | {"modified_time": 1, "encoding_type": 2, "json": encode_blob(document)})

    def write_schedule(
        self,
        first_check_time,
        cron=None,
        *,
        period="null",
        flow="nightly",
        project=7,
        trigger_id=1,
        zone="UTC",
        end=None,
        **data,
    ):
        """Insert or replace a trigger. `first_check_time` is a cron's save time, or a period's first fire time."""

        def build_condition(name, next_check, **times):
            checker = {"id": name, "cronExpression": None, "period": "null", "timezone": zone}
            checker |= {
                "firstCheckTime": str(to_milliseconds(first_check_time)),
                "nextCheckTime": str(to_milliseconds(next_check)),
            } | times
            return {"expression": f"{name}.eval()", "checkers": [{"type": "BasicTimeChecker", "checkerJson": checker}]}

        action = {"projectId": str(project), "flowName": flow, "submitUser": "etl", "executionOptions": {}}
        document = {
            "triggerId": str(trigger_id),
            "status": "READY",
            "submitUser": "etl",
            "submitTime": str(to_milliseconds(first_check_time)),
            "lastModifyTime": str(to_milliseconds(first_check_time)),
            "triggerCondition": build_condition(
                "BasicTimeChecker_1", first_check_time, cronExpression=cron, period=period
            ),
            "expireCondition": build_condition("EndTimeChecker_1", end or 2524608000),
            "actions": [{"type": "ExecuteFlowAction", "actionJson": action}],
        }
        self.delete_rows("triggers", trigger_id=trigger_id)
        row = {
            "trigger_id": trigger_id,
            "trigger_source": "SimpleTimeTrigger",
            "modify_time": to_milliseconds(first_check_time),
        }
        self.insert_rows("triggers", row | {"enc_type": 2, "data": encode_blob(document | data)})

    def build_execution_row(
        self,
        submit_time,
        status="SUCCEEDED",
        start=None,
        end=None,
        nodes=(),
        *,
        flow="nightly",
        on_failure="FINISH_CURRENTLY_RUNNING",
        slas=(),
        **columns,
    ):
        """Build an `execution_flows` row for `insert`."""
        exec_id = columns.get("exec_id", self._last_id + 1)
        self._last_id = max(self._last_id, exec_id)
        options = {"failureAction": on_failure, "concurrentOption": "skip", "flowParameters": {"password": "hunter2"}}
        document = {"executionId": exec_id, "flowId": flow, "id": None, "status": status, "nodes": list(nodes)}
        row = {
            "exec_id": exec_id,
            "project_id": 7,
            "version": 1,
            "flow_id": flow,
            "status": STATUS_CODES.get(status, status),
            "submit_user": "etl",
            "submit_time": to_milliseconds(submit_time),
            "update_time": max([to_milliseconds(end or start), *(job["updateTime"] for job in nodes)]),
            "start_time": to_milliseconds(start),
            "end_time": to_milliseconds(end),
            "enc_type": 2,
            "flow_data": encode_blob(document | {"executionOptions": options, "slaOptions": list(slas)}),
            "execution_source": "schedule",
        }
        return row | columns

    def write_execution(self, submit_time, status="SUCCEEDED", start=None, end=None, nodes=(), **options):
        """Insert or replace an execution and its job rows, and return its id. See `build_execution_row`."""
        row = self.build_execution_row(submit_time, status, start, end, nodes, **options)
        for table in ("execution_flows", "execution_jobs"):
            self.delete_rows(table, exec_id=row["exec_id"])
        self.insert_rows("execution_flows", row)
        if jobs := list(build_job_rows(row, nodes)):
            self.insert_rows("execution_jobs", *jobs)
        return row["exec_id"]

    def insert_executor(self, executor_id, host, active=True):
        self.insert_rows("executors", {"id": executor_id, "host": host, "port": 12321, "active": int(active)})


def build_job_rows(execution, nodes, flow=None):
    """Yield an `execution_jobs` row for each attempt of each started job."""
    for job in nodes:
        if "nodes" in job:
            yield from build_job_rows(execution, job["nodes"], f"{job['id']}:{job['flowId']}")
        elif job["startTime"] > 0 and job["status"] in STATUS_CODES and job["status"] != "KILLING":
            for attempt in (*job.get("pastAttempts", ()), job):
                yield {name: execution[name] for name in ("exec_id", "project_id", "version")} | {
                    "flow_id": flow or execution["flow_id"],
                    "job_id": job["id"],
                    "attempt": attempt["attempt"],
                    "start_time": attempt["startTime"],
                    "end_time": attempt["endTime"],
                    "status": STATUS_CODES[attempt["status"]],
                }
