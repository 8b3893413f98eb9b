"""The definition rows of any DolphinScheduler version."""

from collections.abc import Iterator

from dev.simulator.dolphinscheduler.versions import SimulatedVersion
from healthmon.demo.dolphinscheduler.definitions import DefinitionRows, dump_compact_json
from healthmon.demo.faults import SimulationScenario
from healthmon.demo.fleet import SimulatedTask, SimulatedWorkflow
from healthmon.demo.tables import RowValues, TableWriter

_SKIP_MISSED_FIRES = 2  # Quartz's misfire instruction DO_NOTHING


class VersionedDefinitionRows(DefinitionRows):
    def __init__(self, scenario: SimulationScenario, version: SimulatedVersion) -> None:
        self.version = version
        self._reported_version = version.reported_version
        if not version.replays_missed_fires:
            self._misfire_instruction = _SKIP_MISSED_FIRES
        super().__init__(scenario)

    def write_rows(self, tables: TableWriter) -> None:
        super().write_rows(tables)
        tables.insert_rows("t_ds_process_task_lineage", self._add_ids(self._iter_lineage_rows()))

    def _get_type_and_parameters(self, workflow: SimulatedWorkflow, task: SimulatedTask) -> tuple[str, RowValues]:
        task_type, parameters = super()._get_type_and_parameters(workflow, task)
        if task_type == "SUB_PROCESS" and self.version.has_new_engine:
            task_type, parameters["workflowDefinitionCode"] = "SUB_WORKFLOW", parameters.pop("processDefinitionCode")
        return task_type, parameters

    def _build_task_columns(self, workflow: SimulatedWorkflow, task: SimulatedTask) -> RowValues:
        columns = super()._build_task_columns(workflow, task)
        if self.version.has_new_engine:  # it copies the definition's parameters unchanged
            columns["task_params"] = dump_compact_json(self._get_type_and_parameters(workflow, task)[1])
        return columns

    def _iter_lineage_rows(self) -> Iterator[RowValues]:
        for workflow in self.fleet.workflows.values():
            for task in workflow.tasks:
                if task.upstream_workflow:
                    yield {
                        "process_definition_code": self.get_workflow_code(workflow.name),
                        "process_definition_version": 1,
                        "task_definition_code": self._get_task_code(workflow, task),
                        "task_definition_version": 1,
                        "dept_project_code": self.get_project_code(self.fleet[task.upstream_workflow]),
                        "dept_process_definition_code": self.get_workflow_code(task.upstream_workflow),
                        "dept_task_definition_code": 0,
                    }
