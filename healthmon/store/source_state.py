"""Queries for each source's state, workflows and runs."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from operator import attrgetter

import msgspec
import sqlalchemy as sa

from healthmon.model.changes import ChangeSet, RunId, StoredRunQuery, StoredRuns
from healthmon.model.indicators import WorkflowIndicators
from healthmon.model.runs import Run
from healthmon.model.sources import SourceState
from healthmon.model.status import WorkflowSnapshot, WorkflowStatus
from healthmon.model.workflows import Workflow
from healthmon.store import tables
from healthmon.store.bulk_writes import upsert_rows
from healthmon.store.database import Store
from healthmon.store.leases import Lease
from healthmon.topology.fleet import Fleet

_RUN_BATCH_SIZE = 20_000
_KEY_BATCH_SIZE = 200

_encode_json = msgspec.json.Encoder().encode
_decode_run = msgspec.json.Decoder(Run).decode
_decode_workflow = msgspec.json.Decoder(Workflow).decode
_decode_source_state = msgspec.json.Decoder(SourceState).decode
_decode_status_and_indicators = msgspec.json.Decoder(tuple[WorkflowStatus | None, WorkflowIndicators | None]).decode


class SourceStore:
    """The stored state, workflows and runs of one source."""

    def __init__(self, store: Store, source: str) -> None:
        self._store, self._source = store, source

    def load_source(self) -> tuple[SourceState, str | None, ChangeSet]:
        """Return the source's state, its cursor, and the changes that define all of its workflows."""
        sources = tables.sources
        query = sa.select(sources.c.state, sources.c.cursor).where(sources.c.name == self._source)
        with self._store.begin_read() as connection:
            if (row := connection.execute(query).first()) is None:
                return SourceState(self._source), None, ChangeSet()
            return _decode_source_state(row.state), row.cursor, _load_changes_after(connection, self._source, 0, {})

    def save_poll(self, lease: Lease, state: SourceState, cursor: str | None, changes: ChangeSet) -> None:
        with lease.begin_write() as connection:
            _save_poll(connection, state, cursor, changes)

    def load_stored_runs(self, query: StoredRunQuery) -> StoredRuns:
        old_runs: dict[RunId, Run] = {}
        for start in range(0, len(query.old_runs), _KEY_BATCH_SIZE):
            workflows, keys = map(set, zip(*query.old_runs[start : start + _KEY_BATCH_SIZE], strict=True))
            runs = self._select_runs(tables.runs.c.workflow.in_(workflows), tables.runs.c.key.in_(keys))
            old_runs |= {(run.workflow, run.key): run for run in runs}
        return StoredRuns(self.iter_histories(query.workflows), old_runs)

    def iter_histories(self, workflows: Sequence[str]) -> Iterator[tuple[str, list[Run]]]:
        """Yield the key and all runs of each of `workflows`."""
        for start in range(0, len(workflows), _KEY_BATCH_SIZE):
            histories: dict[str, list[Run]] = {key: [] for key in workflows[start : start + _KEY_BATCH_SIZE]}
            for run in self._select_runs(tables.runs.c.workflow.in_(list(histories))):
                histories[run.workflow].append(run)
            yield from histories.items()

    def load_runs_since(self, workflow: str, timestamp: float) -> list[Run]:
        """Return the runs of `workflow` that are open or finished at or after `timestamp`."""
        ended_at = tables.runs.c.ended_at
        return self._select_runs(tables.runs.c.workflow == workflow, sa.func.coalesce(ended_at, timestamp) >= timestamp)

    def _select_runs(self, *conditions: sa.ColumnElement[bool]) -> list[Run]:
        query = sa.select(tables.runs.c.body).where(tables.runs.c.source == self._source, *conditions)
        with self._store.begin_read() as connection:
            return list(map(_decode_run, connection.scalars(query).all()))


def _save_poll(connection: sa.Connection, state: SourceState, cursor: str | None, changes: ChangeSet) -> None:
    name, revision = state.name, state.revision
    upsert_rows(connection, tables.sources, [(name, cursor, _encode_json(state))])
    workflow_rows = [(name, key, revision, _encode_json(changes.snapshots[key].workflow)) for key in changes.redefined]
    upsert_rows(connection, tables.workflows, workflow_rows)
    status_rows = [
        (name, key, revision, _encode_json((snapshot.status, snapshot.indicators)))
        for key, snapshot in changes.snapshots.items()
    ]
    upsert_rows(connection, tables.statuses, status_rows)
    runs = sorted(changes.runs, key=attrgetter("workflow"))  # so that each page of the index is visited once
    for start in range(0, len(runs), _RUN_BATCH_SIZE):
        latest_runs = {(run.workflow, run.key): run for run in runs[start : start + _RUN_BATCH_SIZE]}
        rows = [
            (name, *key, None if run.is_open else run.effective_end_time, _encode_json(run))
            for key, run in latest_runs.items()
        ]
        upsert_rows(connection, tables.runs, rows)
    if changes.findings:
        body = _encode_json(changes.findings)
        connection.execute(tables.findings.insert().values(source=name, revision=revision, body=body))
    if changes.removed:
        for column in tables.workflows.c.key, tables.statuses.c.key, tables.runs.c.workflow:
            delete_statement = column.table.delete().where(
                column.table.c.source == name, column == sa.bindparam("gone")
            )
            connection.execute(delete_statement, [{"gone": key} for key in changes.removed])


def load_source_states(connection: sa.Connection) -> list[SourceState]:
    return list(map(_decode_source_state, connection.scalars(sa.select(tables.sources.c.state))))


def sync_fleet(store: Store, fleet: Fleet, skip: Collection[str] = ()) -> None:
    """Apply to `fleet` the changes that other replicas wrote since its revisions, except for the sources in `skip`."""
    with store.begin_read() as connection:
        for state in load_source_states(connection):
            cached_state = fleet.sources.get(state.name)
            if cached_state is None or state.name in skip or state.revision == cached_state.revision:
                continue
            cached_snapshots = {snapshot.workflow.key: snapshot for snapshot in fleet.list_snapshots(state.name)}
            base_revision = (
                cached_state.revision if cached_state.revision < state.revision else 0
            )  # the store was restored
            changes = _load_changes_after(connection, state.name, base_revision, cached_snapshots)
            if len(keys := cached_snapshots.keys() | changes.snapshots.keys()) != state.workflows:
                key_query = sa.select(tables.workflows.c.key).where(tables.workflows.c.source == state.name)
                changes.removed = keys.difference(connection.scalars(key_query))
            fleet.apply_changes(state, changes)


def _load_changes_after(
    connection: sa.Connection, source: str, revision: int, cached_snapshots: Mapping[str, WorkflowSnapshot]
) -> ChangeSet:
    def load_bodies(table: sa.Table) -> list[sa.Row[str, bytes]]:
        query = sa.select(table.c.key, table.c.body).where(table.c.source == source, table.c.revision > revision)
        return list(connection.execute(query))

    workflows = {key: _decode_workflow(body) for key, body in load_bodies(tables.workflows)}
    snapshots = {
        key: WorkflowSnapshot(
            source, workflows.get(key) or cached_snapshots[key].workflow, *_decode_status_and_indicators(body)
        )
        for key, body in load_bodies(tables.statuses)
    }
    return ChangeSet(snapshots, redefined=set(workflows))
