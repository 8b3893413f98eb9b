"""The cache of serialized DAGs, each fetched only when its hash changes."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

import sqlalchemy as sa

from healthmon.sources.airflow import serialized_dag
from healthmon.sources.airflow.schema import KEYS_PER_QUERY, AirflowSchema
from healthmon.sources.airflow.serialized_dag import DagDefinition
from healthmon.sources.id_queries import Column, split_into_chunks

MAX_VERSIONS = 30  # some DAGs get a new version at every parse
_DOCUMENTS_PER_QUERY = 200
_NO_DEFINITION = DagDefinition()


class DagVersion(NamedTuple):
    created_at: float
    updated_at: float  # later than `created` if the row was overwritten
    key: Any  # Airflow 3's version id; on Airflow 2, the DAG's id
    dag_hash: str
    definition: DagDefinition = _NO_DEFINITION


class DagDefinitionCache:
    def __init__(self, schema: AirflowSchema) -> None:
        self._schema = schema
        self._key_column = (
            schema.serialized_dag_table.c.dag_id
            if schema.major_version == 2
            else schema.serialized_dag_table.c.dag_version_id
        )
        self._versions: dict[str, tuple[DagVersion, ...]] = {}
        self._first_creation_times: dict[str, float] = {}

    def get_versions(self, dag_id: str) -> tuple[DagVersion, ...]:
        """Return the cached versions of `dag_id`, oldest first.

        They stay cached after their rows are deleted, which Airflow 2 does when a file fails to import.
        """
        return self._versions.get(dag_id, ())

    def get_definition(self, dag_id: str, version_id: Any = None) -> DagDefinition:
        """Return the definition of `version_id` if it is cached, or else the newest definition of `dag_id`."""
        versions = self.get_versions(dag_id)
        if version_id is not None:
            for version in versions:
                if version.key == version_id:
                    return version.definition
        return versions[-1].definition if versions else _NO_DEFINITION

    def has_version(self, dag_id: str, version_id: Any) -> bool:
        return any(version.key == version_id for version in self.get_versions(dag_id))

    def get_first_creation_time(self, dag_id: str) -> float | None:
        return self._first_creation_times.get(dag_id)

    def get_timezones(self) -> set[str]:
        return {
            timetable.schedule.zone for dag_id in self._versions if (timetable := self.get_definition(dag_id).timetable)
        }

    def retain_dags(self, dag_ids: Collection[str]) -> None:
        for dag_id in self._versions.keys() - dag_ids:
            del self._versions[dag_id], self._first_creation_times[dag_id]

    def refresh_versions(self, connection: sa.Connection, since: float, dag_ids: Collection[str] | None = None) -> None:
        """Check the hashes of `dag_ids` (all DAGs if None), and cache the versions in effect at or after `since`."""
        versions_by_dag: dict[str, list[DagVersion]] = defaultdict(list)
        for dag_id, *fields in self._read_version_headers(connection, dag_ids):
            versions_by_dag[dag_id].append(DagVersion(*fields))
        for dag_id, versions in versions_by_dag.items():
            versions.sort(key=lambda version: version.created_at)
            self._first_creation_times[dag_id] = versions[0].created_at
            superseded_count = sum(version.created_at <= since for version in versions[1:])
            versions_by_dag[dag_id] = versions[superseded_count:][-MAX_VERSIONS:]
        definitions = {
            (cached_version.key, cached_version.dag_hash): cached_version.definition
            for dag_id in versions_by_dag
            for cached_version in self.get_versions(dag_id)
        }
        missing_keys = [
            current_version.key
            for versions in versions_by_dag.values()
            for current_version in versions
            if (current_version.key, current_version.dag_hash) not in definitions
        ]
        definitions.update(self._fetch_definitions(connection, missing_keys))
        for dag_id, versions in versions_by_dag.items():
            self._versions[dag_id] = tuple(
                current_version._replace(definition=definitions[current_version.key, current_version.dag_hash])
                for current_version in versions
            )

    def _read_version_headers(
        self, connection: sa.Connection, dag_ids: Collection[str] | None
    ) -> Iterator[Sequence[Any]]:
        schema, table = self._schema, self._schema.serialized_dag_table
        created_column = table.c.last_updated if schema.major_version == 2 else table.c.created_at
        query = sa.select(
            table.c.dag_id,
            schema.build_epoch_expression(created_column),
            schema.build_epoch_expression(table.c.last_updated),
            self._key_column,
            table.c.dag_hash,
        )
        if dag_ids is None:
            yield from connection.execute(query)
            return
        dag_id_column: Column = table.c.dag_id
        if schema.major_version == 3:  # before 3.4, serialized_dag has no index on dag_id
            query, dag_id_column = (
                query.join(schema.version_table, schema.version_table.c.id == self._key_column),
                schema.version_table.c.dag_id,
            )
        for chunk in split_into_chunks(list(dag_ids), KEYS_PER_QUERY):
            yield from connection.execute(query.where(dag_id_column.in_(chunk)))

    def _fetch_definitions(
        self, connection: sa.Connection, keys: Sequence[Any]
    ) -> Iterator[tuple[tuple[Any, str], DagDefinition]]:
        table = self._schema.serialized_dag_table
        text = sa.cast(table.c.data, sa.Text)
        query = sa.select(self._key_column, table.c.dag_hash, table.c.dag_id, text, table.c.data_compressed)
        for chunk in split_into_chunks(keys, _DOCUMENTS_PER_QUERY):
            for key, dag_hash, dag_id, data, compressed in connection.execute(query.where(self._key_column.in_(chunk))):
                yield (key, dag_hash), serialized_dag.parse_definition(dag_id, data, compressed)
