"""Conversion of flows and their schedules to workflows.

A blob is fetched and decoded only when it has changed.
"""

from collections.abc import Callable, Iterator
from typing import Any, Generic, TypeVar
from urllib.parse import urlencode

import sqlalchemy as sa

from healthmon.model.workflows import SchedulePeriod, ScheduleState, Workflow, WorkflowState
from healthmon.sources.azkaban.blobs import AzkabanDocument, BlobDecodeError, decode_blob, limit_blob_size
from healthmon.sources.azkaban.executions import build_workflow_key
from healthmon.sources.azkaban.tables import AzkabanTables
from healthmon.sources.azkaban.triggers import AzkabanTrigger, TriggerData, parse_trigger
from healthmon.sources.id_queries import split_into_chunks

T = TypeVar("T")
RowKey = tuple[Any, ...]


class FlowDefinition(AzkabanDocument):
    embedded_flow: bool = False
    is_locked: bool = False


class DecodedBlobCache(Generic[T]):
    """A cache of a table's decoded blobs, by row key.

    Changes are detected by a hash of the blob, because locking a flow changes no other column.
    """

    def __init__(
        self,
        key_columns: list[sa.ColumnElement[Any]],
        blob: sa.ColumnElement[Any],
        encoding: sa.ColumnElement[Any],
        where: sa.ColumnElement[bool],
        decode_value: Callable[[bytes, int | None], T],
    ) -> None:
        self._key_columns, self._blob, self._encoding, self._where, self._decode_value = (
            key_columns,
            blob,
            encoding,
            where,
            decode_value,
        )
        self._hashes: dict[RowKey, object] = {}
        self.values: dict[RowKey, T] = {}
        self.decode_errors: dict[RowKey, str] = {}

    def refresh_values(self, connection: sa.Connection) -> None:
        digest = self._blob if connection.dialect.name == "sqlite" else sa.func.md5(self._blob)
        hash_rows = connection.execute(
            sa.select(*self._key_columns, digest).where(self._where, self._blob.is_not(None))
        )
        hashes = {row[:-1]: row[-1] for row in hash_rows}
        stale_keys = {key for key, _ in hashes.items() ^ self._hashes.items()}
        for key in stale_keys:
            self.values.pop(key, None)
            self.decode_errors.pop(key, None)
        blob_query = sa.select(*self._key_columns, limit_blob_size(self._blob), self._encoding).where(self._where)
        for key_chunk in split_into_chunks(sorted(stale_keys & hashes.keys()), 500):
            # One IN list for each column uses the primary key on every server, unlike an IN list of tuples.
            in_conditions = (
                column.in_(set(column_values))
                for column, column_values in zip(self._key_columns, zip(*key_chunk, strict=True), strict=True)
            )
            for row in connection.execute(blob_query.where(*in_conditions)):
                if (key := row[:-2]) in stale_keys:
                    try:
                        self.values[key] = self._decode_value(*row[-2:])
                    except BlobDecodeError as error:
                        self.decode_errors[key] = str(error)
        self._hashes = hashes


class AzkabanCatalog:
    def __init__(self, tables: AzkabanTables, ui_url: str) -> None:
        projects, flows, triggers = tables.projects.c, tables.project_flows.c, tables.triggers.c
        self._ui_url = ui_url.rstrip("/")
        self._projects_query = sa.select(projects.id, projects.name, projects.last_modified_by)
        self._definitions = DecodedBlobCache(
            [flows.project_id, flows.flow_id],
            flows.json,
            flows.encoding_type,
            (flows.project_id == projects.id) & (flows.version == projects.version) & (projects.active == 1),
            lambda blob, encoding: decode_blob(blob, encoding, FlowDefinition),
        )
        self._triggers = DecodedBlobCache(
            [triggers.trigger_id],
            triggers.data,
            triggers.enc_type,
            triggers.trigger_source == "SimpleTimeTrigger",
            lambda blob, encoding: parse_trigger(decode_blob(blob, encoding, TriggerData)),
        )
        self._projects: dict[int, tuple[str, str]] = {}
        self.flows_with_runs: set[tuple[int, str]] = set()  # these stay listed after their deletion
        self.triggers: dict[str, AzkabanTrigger] = {}  # by workflow key

    def refresh_definitions(self, connection: sa.Connection) -> None:
        self._projects = {row.id: (row.name, row.last_modified_by) for row in connection.execute(self._projects_query)}
        self._definitions.refresh_values(connection)
        self._triggers.refresh_values(connection)
        self.triggers = {trigger.workflow: trigger for _, trigger in sorted(self._triggers.values.items())}

    def build_workflows(self) -> Iterator[Workflow]:
        # A flow whose definition cannot be decoded is listed with the default definition.
        definitions = dict.fromkeys(self._definitions.decode_errors, FlowDefinition()) | self._definitions.values
        listed_flows = self.flows_with_runs.union(
            flow
            for flow, definition in definitions.items()
            if not definition.embedded_flow or build_workflow_key(*flow) in self.triggers
        )
        return (
            self._build_workflow(project, flow, definitions.get((project, flow)))
            for project, flow in sorted(listed_flows)
        )

    def get_warnings(self) -> list[str]:
        return [
            *(f"trigger {key[0]}: cannot decode data: {error}" for key, error in self._triggers.decode_errors.items()),
            *(
                f"flow {key[1]!r} of project {key[0]}: cannot decode json: {error}"
                for key, error in self._definitions.decode_errors.items()
            ),
        ]

    def _build_workflow(self, project_id: int, flow_id: str, definition: FlowDefinition | None) -> Workflow:
        key = build_workflow_key(project_id, flow_id)
        project, uploader = self._projects.get(project_id, (str(project_id), ""))
        trigger = self.triggers.get(key)
        periods = trigger.periods if trigger else ()
        if definition is None or definition.is_locked:
            workflow_state = WorkflowState.DELETED if definition is None else WorkflowState.PAUSED
            periods = tuple(SchedulePeriod(period.since, ScheduleState.OFF, period.schedule) for period in periods[:1])
        else:
            workflow_state = (
                WorkflowState.PAUSED if trigger and periods and not trigger.is_ready else WorkflowState.ACTIVE
            )
        return Workflow(
            key,
            flow_id,
            project,
            owner=trigger.owner if trigger else uploader,
            state=workflow_state,
            schedule_periods=periods,
            url=self._ui_url and f"{self._ui_url}/manager?{urlencode({'project': project, 'flow': flow_id})}",
            run_url=self._ui_url and f"{self._ui_url}/executor?execid={{run}}",
        )
