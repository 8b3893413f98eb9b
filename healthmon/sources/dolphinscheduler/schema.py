"""Detection of the installation's tables and columns, which the code refers to by their names before 3.3."""

import sqlalchemy as sa

from healthmon.errors import SourceError
from healthmon.sources.database import Database
from healthmon.sources.grants import require_columns
from healthmon.sources.id_queries import Column


class VersionedTable:
    def __init__(self, database: Database, name: str, has_new_engine: bool) -> None:
        self._database, self._has_new_engine = database, has_new_engine
        self.table_clause = database.get_table(name)

    def __getitem__(self, name: str) -> Column:
        """Return column `name`. Raise SourceError if the user may not read it."""
        if not self.has_column(name):
            column_name = _convert_to_3_3_name(name) if self._has_new_engine else name
            require_columns(self._database, self.table_clause, column_name)
        return self.get_optional_column(name)

    def has_column(self, name: str) -> bool:
        return name in self.table_clause.c or _convert_to_3_3_name(name) in self.table_clause.c

    def get_optional_column(self, name: str) -> Column:
        """Return column `name`, or a NULL literal if this version does not have it."""
        return self.table_clause.c.get(name, self.table_clause.c.get(_convert_to_3_3_name(name), sa.null()))


class DolphinSchedulerSchema:
    """The installation's tables and version, detected from columns: `t_ds_version` is wrong in several releases."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self.has_new_engine = database.has_table("t_ds_workflow_instance")
        has_definition_id = "process_definition_id" in database.get_column_names("t_ds_process_instance")
        if has_definition_id and not database.has_table("t_ds_task_definition_log"):
            raise SourceError(f"{database} has the schema of DolphinScheduler 1.x; expected version 2.0 or later")
        self.runs = self._get_required_table("t_ds_process_instance")
        self.tasks = self._get_required_table("t_ds_task_instance")
        self.definitions = self._get_required_table("t_ds_process_definition")
        self.definition_log = self._get_required_table("t_ds_process_definition_log")
        self.edge_log = self._get_required_table("t_ds_process_task_relation_log")
        self.task_log = self._get_required_table("t_ds_task_definition_log")
        self.child_links = self._get_required_table("t_ds_relation_process_instance")
        self.schedules = self._get_required_table("t_ds_schedules")
        self.projects = self._get_required_table("t_ds_project")
        self.users = self._get_required_table("t_ds_user")
        self.commands = self._get_required_table("t_ds_command")
        self.triggers = self._get_required_table("qrtz_triggers")
        self.dynamic_child_links = self._get_optional_table("t_ds_relation_sub_workflow")
        self.error_commands = self._get_optional_table("t_ds_error_command")
        self.check_ins = self._get_optional_table("qrtz_scheduler_state")
        self.registry = self._get_optional_table("t_ds_jdbc_registry_data") or self._get_optional_table(
            "t_ds_mysql_registry_data"
        )
        self.registry_clients = self._get_optional_table("t_ds_jdbc_registry_client_heartbeat")
        self.task_groups = self._get_optional_table("t_ds_task_group")
        self.task_group_queue = self._get_optional_table("t_ds_task_group_queue")
        self.version = self._probe_version()

    def normalize_time_column(self, time_column: Column) -> Column:
        """Return `time_column` in a form that is comparable with the result of `WallClock.format_timestamp`."""
        return sa.func.datetime(time_column) if self._database.backend == "sqlite" else time_column

    def build_min_time_filter(self, time_column: Column, min_time: str) -> sa.ColumnElement[bool]:
        # An untyped literal takes the column's type. The first comparison can use an index.
        time_literal: Column = sa.literal_column(f"'{min_time}'")
        return sa.and_(time_column >= time_literal, self.normalize_time_column(time_column) >= time_literal)

    def _probe_version(self) -> tuple[int, int]:
        probes = {
            (3, 3): self.has_new_engine,
            (3, 2): self.runs.has_column("test_flag"),
            (3, 1): self.runs.has_column("state_history"),
            (3, 0): self.tasks.has_column("task_group_id"),
        }
        return next((version for version, is_match in probes.items() if is_match), (2, 0))

    def _get_required_table(self, name: str) -> VersionedTable:
        return VersionedTable(
            self._database, _convert_to_3_3_name(name) if self.has_new_engine else name, self.has_new_engine
        )

    def _get_optional_table(self, name: str) -> VersionedTable | None:
        return (
            VersionedTable(self._database, name, self.has_new_engine) if self._database.get_column_names(name) else None
        )


def _convert_to_3_3_name(name: str) -> str:
    return name.replace("process", "workflow")
