"""The locks by which healthmon processes detect each other. They must be the same in every release."""

from pathlib import Path

import filelock
import sqlalchemy as sa

# Keys of PostgreSQL advisory locks. Every replica holds the membership lock in shared mode.
LEASE_LOCK_CLASS, MEMBERSHIP_LOCK_CLASS, MIGRATION_LOCK_ID = 0x686D01, 0x686D02, 0x686D6F6E
SOURCE_LOCK_CLASS = 0x686D03  # a replica holds one such lock in shared mode for each source in its config


def create_file_lock(store_path: Path) -> filelock.BaseFileLock:
    """Return the lock that `healthmon serve` holds on the SQLite store at `store_path`."""
    return filelock.FileLock(f"{store_path}.lock", thread_local=False)


def is_serve_running(connection: sa.Connection) -> bool:
    """Return whether a `healthmon serve` process holds its lock on the store of `connection`."""
    if connection.dialect.name == "postgresql":
        return not connection.scalar(sa.select(sa.func.pg_try_advisory_xact_lock(MEMBERSHIP_LOCK_CLASS, 0)))
    try:
        with create_file_lock(Path(connection.engine.url.database or "")).acquire(timeout=0):
            return False
    except filelock.Timeout:
        return True
