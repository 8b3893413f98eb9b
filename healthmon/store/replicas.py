"""Comparison of the sources in the configs of the running replicas, which differ during a rolling config change."""

import zlib
from collections import defaultdict
from collections.abc import Collection
from typing import NamedTuple

import sqlalchemy as sa

from healthmon.store.locks import SOURCE_LOCK_CLASS

_SELECT_SOURCE_LOCKS = sa.text(
    "select pid, objid::bigint from pg_locks left join pg_stat_activity using (pid) "
    "where locktype = 'advisory' and classid = :lock_class "
    "and database = (select oid from pg_database where datname = current_database()) "
    "order by backend_start desc, pid"
)


class ReplicaGroup(NamedTuple):
    """The running replicas that have the same sources as this one."""

    size: int = 1
    can_lead: bool = True  # no other group has more sources, or as many and a newer replica
    has_all_sources: bool = True  # no other group has a source that this one lacks


def announce_sources(session: sa.Connection, source_names: Collection[str]) -> None:
    """Make `source_names` visible to the other replicas for as long as the PostgreSQL `session` lasts."""
    locks = [sa.func.pg_advisory_lock_shared(SOURCE_LOCK_CLASS, key) for key in _compute_lock_keys(source_names)]
    session.execute(sa.select(*locks))


def load_replica_group(session: sa.Connection, source_names: Collection[str]) -> ReplicaGroup:
    """Return the group of the replica that has announced `source_names`."""
    keys_by_session = defaultdict(set)  # newest first
    for process_id, key in session.execute(_SELECT_SOURCE_LOCKS, {"lock_class": SOURCE_LOCK_CLASS}):
        keys_by_session[process_id].add(key)
    own_keys, replica_keys = _compute_lock_keys(source_names), list(keys_by_session.values())
    return ReplicaGroup(
        size=replica_keys.count(own_keys),
        can_lead=max(replica_keys, key=len) == own_keys,
        has_all_sources=all(keys <= own_keys for keys in replica_keys),
    )


def _compute_lock_keys(source_names: Collection[str]) -> set[int]:
    return {zlib.crc32(name.encode()) >> 1 for name in source_names}
