"""Leases that assign work to replicas.

On PostgreSQL they are advisory locks. A SQLite store admits a single `serve` process.
"""

import threading
import zlib
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress

import filelock
import sqlalchemy as sa

from healthmon.errors import StoreError
from healthmon.store.database import Store
from healthmon.store.locks import LEASE_LOCK_CLASS, MEMBERSHIP_LOCK_CLASS, create_file_lock
from healthmon.store.replicas import ReplicaGroup, announce_sources, load_replica_group

RENEWAL_INTERVAL_SECONDS = 4.0
_IDLE_SESSION_TIMEOUT = "20s"  # then the server ends the session, which releases a suspended replica's locks


class Lease:
    """The exclusive right to write one part of the store.

    Writes use the session that holds the lock, so a replica that has lost the lock cannot write.
    """

    def __init__(self, store: Store, session: sa.Connection | None) -> None:
        self._store, self._session = store, session
        self._session_lock = threading.Lock()
        self.is_lost = False

    @contextmanager
    def begin_write(self) -> Iterator[sa.Connection]:
        with self._session_lock, self._store.translate_errors():
            if self.is_lost:
                raise StoreError(f"cannot write to the store {self._store}: this replica no longer holds the lease")
            if self._session is None:
                with self._store.begin_write() as connection:
                    yield connection
                return
            try:
                with self._session.begin():
                    yield self._session
            finally:
                # SQLAlchemy would otherwise reconnect implicitly, without the lock.
                if self.is_lost or self._session.invalidated:
                    self._end_session()

    def renew_lock(self) -> None:
        if self._session is not None and not self._session_lock.locked():
            with suppress(StoreError), self.begin_write() as connection:
                connection.execute(sa.select(1))

    def release_lock(self) -> None:
        """Release the lease without blocking. A write in progress ends the session when it finishes."""
        self.is_lost = True
        if self._session_lock.acquire(blocking=False):
            try:
                self._end_session()
            finally:
                self._session_lock.release()

    def _end_session(self) -> None:
        self.is_lost = True
        if self._session is not None and not self._session.closed:
            self._session.invalidate()
            self._session.close()


class LeaseManager:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._membership_lease: Lease | None = None
        self._file_lock = create_file_lock(store.path) if store.path else None
        if self._file_lock:
            with store.translate_errors():
                try:
                    self._file_lock.acquire(timeout=0)
                except filelock.Timeout:
                    raise StoreError(
                        f"store: {store.path} is locked by another `healthmon serve` process; stop that process, "
                        "or set `store` to a PostgreSQL URL to run several replicas"
                    ) from None

    def acquire_lease(self, name: str) -> Lease | None:
        if self._file_lock:
            return Lease(self._store, None)
        return self._try_acquire_lock(sa.func.pg_try_advisory_lock(LEASE_LOCK_CLASS, zlib.crc32(name.encode()) >> 1))

    def renew_membership(self, source_names: Collection[str]) -> ReplicaGroup:
        """Register this replica with its `source_names`, and return the group of the replicas that have the same ones.

        Each replica must call this at least every `RENEWAL_INTERVAL_SECONDS`.
        """
        if self._file_lock:
            return ReplicaGroup()
        if self._membership_lease:
            self._membership_lease.renew_lock()
        is_new_session = self._membership_lease is None or self._membership_lease.is_lost
        if is_new_session:
            self._membership_lease = self._try_acquire_lock(
                sa.func.pg_try_advisory_lock_shared(MEMBERSHIP_LOCK_CLASS, 0)
            )
        if self._membership_lease is None:
            return ReplicaGroup()
        try:
            with self._membership_lease.begin_write() as connection:
                if is_new_session:
                    announce_sources(connection, source_names)
                return load_replica_group(connection, source_names)
        except StoreError:
            self._membership_lease.release_lock()  # the next session announces the sources again
            raise

    def close(self) -> None:
        if self._membership_lease:
            self._membership_lease.release_lock()
        if self._file_lock:
            self._file_lock.release()

    def _try_acquire_lock(self, lock_expression: sa.ColumnElement[bool]) -> Lease | None:
        with self._store.translate_errors():
            session = self._store.engine.connect()
            lease = Lease(self._store, session)
            try:
                with lease.begin_write():
                    if session.scalar(sa.select(lock_expression)):
                        session.exec_driver_sql(f"set idle_session_timeout = '{_IDLE_SESSION_TIMEOUT}'")
                        return lease
            except StoreError:
                lease.release_lock()
                raise
            session.close()
            return None
