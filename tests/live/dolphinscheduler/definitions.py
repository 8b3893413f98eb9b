"""Describe workflows in a few lines, and create them in the JSON form that DolphinScheduler's editor sends."""

from dataclasses import dataclass, field


@dataclass
class TaskDefinition:
    """`after` names the preceding tasks. By default it is the task listed before this one."""

    name: str
    after: list[str] | None = field(default=None, kw_only=True)
    timeout_minutes: int = field(default=0, kw_only=True)

    def build_fields(self, factory):
        raise NotImplementedError


@dataclass
class ShellTask(TaskDefinition):
    script: str = "true"
    retry_count: int = 0
    retry_minutes: int = 0
    is_enabled: bool = True

    def build_fields(self, factory):
        return {
            "taskType": "SHELL",
            "taskParams": {"rawScript": f"cd {factory.marker_directory}\n{self.script}"},
            "failRetryTimes": self.retry_count,
            "failRetryInterval": self.retry_minutes,
            "flag": "YES" if self.is_enabled else "NO",
        }


@dataclass
class DependentTask(TaskDefinition):
    """Waits for any of `targets` to succeed today. A target is "workflow" or "workflow.task"."""

    targets: list[str]

    def build_fields(self, factory):
        items = [
            {
                "dependentType": "DEPENDENT_ON_TASK" if "." in target else "DEPENDENT_ON_WORKFLOW",
                "projectCode": factory.project,
                "definitionCode": factory.workflows[target.partition(".")[0]],
                "depTaskCode": factory.tasks.get(target, 0),
                "cycle": "day",
                "dateValue": "today",
            }
            for target in self.targets
        ]
        groups = [{"relation": "OR", "dependItemList": items}]
        dependence = {"relation": "AND", "dependTaskList": groups, "checkInterval": 2}
        return {"taskType": "DEPENDENT", "taskParams": {"dependence": dependence}}


@dataclass
class SubWorkflowTask(TaskDefinition):
    workflow: str

    def build_fields(self, factory):
        parameters = {f"{factory.workflow_term}DefinitionCode": factory.workflows[self.workflow]}
        return {"taskType": f"SUB_{factory.workflow_term.upper()}", "taskParams": parameters}


@dataclass
class ConditionsTask(TaskDefinition):
    checked_task: str
    on_success: str
    on_failure: str

    def build_fields(self, factory):
        item = {"depTaskCode": factory.tasks[self.checked_task], "status": "SUCCESS"}
        parameters = {
            "dependence": {"relation": "AND", "dependTaskList": [{"relation": "AND", "dependItemList": [item]}]},
            "conditionResult": {
                "successNode": [factory.tasks[self.on_success]],
                "failedNode": [factory.tasks[self.on_failure]],
            },
        }
        return {"taskType": "CONDITIONS", "taskParams": parameters}


@dataclass
class SwitchTask(TaskDefinition):
    """Has one case, which is false, so it takes the default branch."""

    case_branch: str
    default_branch: str

    def build_fields(self, factory):
        cases = [{"condition": "1 > 2", "nextNode": factory.tasks[self.case_branch]}]
        result = {"dependTaskList": cases, "nextNode": factory.tasks[self.default_branch]}
        return {"taskType": "SWITCH", "taskParams": {"switchResult": result}}


class WorkflowFactory:
    """Creates workflows, and holds their codes: `workflows` by name, and `tasks` by "workflow.task"."""

    def __init__(self, client, marker_directory):
        self._client = client
        self.marker_directory = marker_directory
        self.project, self.workflow_term = client.project_code, client.workflow_term
        self.workflows, self.tasks = {}, {}

    def create_workflow(self, name, tasks, execution_type="PARALLEL"):
        task_codes = dict(zip((task.name for task in tasks), self._client.generate_task_codes(len(tasks)), strict=True))
        self.tasks |= {f"{name}.{task_name}": code for task_name, code in task_codes.items()}
        definitions, relations = [], []
        for index, task in enumerate(tasks):
            fields = task.build_fields(self)
            fields["taskParams"] |= {"localParams": [], "resourceList": []}
            if task.timeout_minutes:
                fields |= {"timeoutFlag": "OPEN", "timeoutNotifyStrategy": "FAILED", "timeout": task.timeout_minutes}
            definitions.append({**TASK_DEFAULTS, "code": task_codes[task.name], "name": task.name, **fields})
            predecessors = (
                [previous.name for previous in tasks[index - 1 : index]] if task.after is None else task.after
            )
            for predecessor_code in [task_codes[predecessor] for predecessor in predecessors] or [0]:
                relations.append(
                    {**RELATION_DEFAULTS, "preTaskCode": predecessor_code, "postTaskCode": task_codes[task.name]}
                )
        self.workflows[name] = self._client.create_workflow(name, definitions, relations, execution_type)


TASK_DEFAULTS = {
    "description": "",
    "flag": "YES",
    "isCache": "NO",
    "taskPriority": "MEDIUM",
    "workerGroup": "default",
    "environmentCode": -1,
    "failRetryTimes": 0,
    "failRetryInterval": 1,
    "timeoutFlag": "CLOSE",
    "timeout": 0,
    "delayTime": 0,
    "cpuQuota": -1,
    "memoryMax": -1,
    "taskExecuteType": "BATCH",
}
RELATION_DEFAULTS = {
    "name": "",
    "preTaskVersion": 0,
    "postTaskVersion": 0,
    "conditionType": "NONE",
    "conditionParams": {},
}
