"""The rows that are written once: projects, users, workflows, tasks and schedules."""

import json
from collections.abc import Iterator
from functools import partial

from healthmon.demo.faults import SimulationScenario
from healthmon.demo.fleet import SimulatedTask, SimulatedWorkflow
from healthmon.demo.tables import LocalTimeCache, RowValues, TableWriter

SCHEDULER_NAME = "DolphinScheduler"
MASTERS = ("192.0.2.11:5678", "192.0.2.12:5678")
WORKERS = ("192.0.2.21:1234", "192.0.2.22:1234", "192.0.2.23:1234")
POOL_ID = 1
CENTURY = 36500 * 86400
WORKER_COLUMNS = {"worker_group": "default", "environment_code": -1, "tenant_code": "default"}

dump_compact_json = partial(json.dumps, separators=(",", ":"))


class DefinitionRows:
    """The ids, codes and definition rows of a fleet's projects, users, workflows and tasks."""

    _reported_version = "3.3.0"  # the value that 3.2.2 stores in t_ds_version
    _misfire_instruction = -1  # Quartz replays all missed fire times

    def __init__(self, scenario: SimulationScenario) -> None:
        self.fleet = scenario.fleet
        self.local_times = LocalTimeCache(self.fleet.zone)
        self.online_time = scenario.start
        workflows = self.fleet.workflows.values()
        self.workflow_ids = {name: number for number, name in enumerate(self.fleet.workflows, 1)}
        self.project_ids = {
            name: number for number, name in enumerate(sorted({workflow.project for workflow in workflows}), 1)
        }
        self.user_ids = {
            name: number for number, name in enumerate(sorted({workflow.owner for workflow in workflows}), 1)
        }
        self.pool_size = sum(task.is_pooled for workflow in workflows for task in workflow.tasks) + 4
        creation_time = self.local_times[self.online_time - 3600]
        self._audit_columns = {
            "create_time": creation_time,
            "update_time": creation_time,
            "operate_time": creation_time,
            "operator": 1,
        }
        self.task_columns = {
            workflow.name: {task.name: self._build_task_columns(workflow, task) for task in workflow.tasks}
            for workflow in workflows
        }

    def get_workflow_code(self, name: str) -> int:
        return 15_200_000_000_000 + 4096 * self.workflow_ids[name]

    def get_project_code(self, workflow: SimulatedWorkflow) -> int:
        return 14_700_000_000_000 + 4096 * self.project_ids[workflow.project]

    def build_trigger_key(self, workflow: SimulatedWorkflow) -> RowValues:
        return {
            "sched_name": SCHEDULER_NAME,
            "trigger_name": f"job_{self.workflow_ids[workflow.name]}",
            "trigger_group": f"jobgroup_{self.project_ids[workflow.project]}",
        }

    def write_rows(self, tables: TableWriter) -> None:
        workflows = self.fleet.workflows.values()
        tables.insert_rows("t_ds_version", [{"id": 1, "version": self._reported_version}])
        tables.insert_rows("t_ds_user", map(self._build_user_row, self.user_ids))
        tables.insert_rows(
            "t_ds_project", {workflow.project: self._build_project_row(workflow) for workflow in workflows}.values()
        )
        tables.insert_rows("t_ds_task_group", [self._build_pool_row()])
        for table_suffix in ("", "_log"):
            tables.insert_rows(f"t_ds_process_definition{table_suffix}", map(self._build_workflow_row, workflows))
            tables.insert_rows(f"t_ds_task_definition{table_suffix}", self._add_ids(self._iter_task_rows()))
            tables.insert_rows(f"t_ds_process_task_relation{table_suffix}", self._add_ids(self._iter_edge_rows()))
        schedules = [self._build_schedule_rows(workflow, workflow.cron) for workflow in workflows if workflow.cron]
        for table in ("t_ds_schedules", "qrtz_job_details", "qrtz_triggers", "qrtz_cron_triggers"):
            tables.insert_rows(table, (rows[table] for rows in schedules))

    def _add_ids(self, rows: Iterator[RowValues]) -> Iterator[RowValues]:
        return ({"id": number, **row, **self._audit_columns} for number, row in enumerate(rows, 1))

    def _get_task_code(self, workflow: SimulatedWorkflow, task: SimulatedTask) -> int:
        return self.get_workflow_code(workflow.name) + 1 + workflow.tasks.index(task)

    def _build_user_row(self, name: str) -> RowValues:
        return {
            "id": self.user_ids[name],
            "user_name": name,
            "user_password": "simulated-password-hash",
            "user_type": 1,
            "email": f"{name}@example.com",
            "state": 1,
            **self._audit_columns,
        }

    def _build_project_row(self, workflow: SimulatedWorkflow) -> RowValues:
        return {
            "id": self.project_ids[workflow.project],
            "name": workflow.project,
            "code": self.get_project_code(workflow),
            "user_id": self.user_ids[workflow.owner],
            "flag": 1,
            **self._audit_columns,
        }

    def _build_pool_row(self) -> RowValues:
        sizes = {"group_size": self.pool_size, "use_size": 0}
        return {"id": POOL_ID, "name": "source_databases", "user_id": 1, "status": 1, **sizes, **self._audit_columns}

    def _build_common_columns(self, workflow: SimulatedWorkflow) -> RowValues:
        return {
            "version": 1,
            "description": "",
            "project_code": self.get_project_code(workflow),
            "user_id": self.user_ids[workflow.owner],
            "flag": 1,
            "timeout": 0,
        }

    def _build_workflow_row(self, workflow: SimulatedWorkflow) -> RowValues:
        return {
            "id": self.workflow_ids[workflow.name],
            "code": self.get_workflow_code(workflow.name),
            "name": workflow.name,
            "release_state": 1,
            "global_params": "[]",
            "locations": "[]",
            "execution_type": 0,
            **self._build_common_columns(workflow),
            **self._audit_columns,
        }

    def _get_type_and_parameters(self, workflow: SimulatedWorkflow, task: SimulatedTask) -> tuple[str, RowValues]:
        parameters: RowValues = {"localParams": []}
        if task.upstream_workflow:
            item = {
                "projectCode": self.get_project_code(self.fleet[task.upstream_workflow]),
                "definitionCode": self.get_workflow_code(task.upstream_workflow),
                "depTaskCode": 0,
                "cycle": "hour" if task.is_hourly_dependency else "day",
                "dateValue": "currentHour" if task.is_hourly_dependency else "today",
            }
            dependence = {"relation": "AND", "dependTaskList": [{"relation": "AND", "dependItemList": [item]}]}
            return "DEPENDENT", parameters | {"dependence": dependence}
        if task.child_workflow:
            return "SUB_PROCESS", parameters | {"processDefinitionCode": self.get_workflow_code(task.child_workflow)}
        return "SHELL", parameters | {"rawScript": "etl"}

    def _build_task_columns(self, workflow: SimulatedWorkflow, task: SimulatedTask) -> RowValues:
        """Return the columns that every instance row of `task` copies from its definition."""
        task_type, parameters = self._get_type_and_parameters(workflow, task)
        # An instance row stores this field as a JSON string inside the JSON document.
        parameters["dependence"] = dump_compact_json(parameters.get("dependence"))
        return {
            "name": task.name,
            "task_type": task_type,
            "task_code": self._get_task_code(workflow, task),
            "task_definition_version": 1,
            "project_code": self.get_project_code(workflow),
            "task_params": dump_compact_json(parameters),
            "retry_interval": task.retry_minutes,
            "max_retry_times": task.retries,
            "task_instance_priority": 2,
            "worker_group": "default",
            "executor_id": self.user_ids[workflow.owner],
            "executor_name": workflow.owner,
            "task_group_id": POOL_ID if task.is_pooled else 0,
            "task_execute_type": 0,
            "test_flag": 0,
        }

    def _iter_task_rows(self) -> Iterator[RowValues]:
        for workflow in self.fleet.workflows.values():
            for task in workflow.tasks:
                task_type, parameters = self._get_type_and_parameters(workflow, task)
                yield {
                    "code": self._get_task_code(workflow, task),
                    "name": task.name,
                    "task_type": task_type,
                    "task_params": dump_compact_json(parameters),
                    "task_priority": 2,
                    "fail_retry_times": task.retries,
                    "fail_retry_interval": task.retry_minutes,
                    "timeout_flag": 0,
                    "task_group_id": POOL_ID if task.is_pooled else 0,
                    **self._build_common_columns(workflow),
                    **WORKER_COLUMNS,
                }

    def _iter_edge_rows(self) -> Iterator[RowValues]:
        for workflow in self.fleet.workflows.values():
            for task, predecessor_indexes in zip(workflow.tasks, workflow.predecessors, strict=True):
                for code in [self._get_task_code(workflow, workflow.tasks[index]) for index in predecessor_indexes] or [
                    0
                ]:
                    yield {
                        "project_code": self.get_project_code(workflow),
                        "process_definition_code": self.get_workflow_code(workflow.name),
                        "process_definition_version": 1,
                        "pre_task_code": code,
                        "pre_task_version": 1 if code else 0,
                        "post_task_code": self._get_task_code(workflow, task),
                        "post_task_version": 1,
                        "condition_type": 0,
                    }

    def get_next_fire_time(self, cron: str, after: int) -> int:
        fire_time = self.fleet.timetables[cron].find_next_time(after)
        return -1 if fire_time is None else int(fire_time) * 1000

    def _build_schedule_rows(self, workflow: SimulatedWorkflow, cron: str) -> dict[str, RowValues]:
        key = self.build_trigger_key(workflow)
        job = {"sched_name": SCHEDULER_NAME, "job_name": key["trigger_name"], "job_group": key["trigger_group"]}
        job_flags = dict.fromkeys(("is_durable", "is_nonconcurrent", "is_update_data", "requests_recovery"), False)
        job_class = "org.apache.dolphinscheduler.scheduler.quartz.ProcessScheduleTask"
        return {
            "t_ds_schedules": {
                "id": self.workflow_ids[workflow.name],
                "process_definition_code": self.get_workflow_code(workflow.name),
                "start_time": self.local_times[self.online_time],
                "end_time": self.local_times[self.online_time + CENTURY],
                "timezone_id": self.fleet.zone,
                "crontab": cron,
                "failure_strategy": 1,
                "user_id": self.user_ids[workflow.owner],
                "release_state": 1,
                "warning_type": 0,
                "process_instance_priority": 2,
                **WORKER_COLUMNS,
                **self._audit_columns,
            },
            "qrtz_job_details": {**job, "job_class_name": job_class, **job_flags},
            "qrtz_triggers": {
                **key,
                **job,
                "next_fire_time": self.get_next_fire_time(cron, self.online_time - 1),
                "prev_fire_time": -1,
                "priority": 5,
                "trigger_state": "WAITING",
                "trigger_type": "CRON",
                "start_time": self.online_time * 1000,
                "end_time": (self.online_time + CENTURY) * 1000,
                "misfire_instr": self._misfire_instruction,
            },
            "qrtz_cron_triggers": {**key, "cron_expression": cron, "time_zone_id": self.fleet.zone},
        }
