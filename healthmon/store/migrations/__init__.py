"""The function that upgrades a store of any earlier release to the current format."""

from pathlib import Path

import sqlalchemy as sa
from alembic import command
from alembic.config import Config
from alembic.runtime.migration import MigrationContext
from alembic.script import ScriptDirectory

from healthmon.errors import StoreError
from healthmon.store.locks import MIGRATION_LOCK_ID, is_serve_running

# Airflow keeps its own version in Alembic's default table.
VERSION_TABLE = "healthmon_version"


def migrate_store(connection: sa.Connection, name: str, *, is_dry_run: bool = False) -> None:
    """Apply the pending migrations in the transaction of `connection`. `name` identifies the store in errors.

    With `is_dry_run`, only check that the database is empty or has a known format.
    """
    if connection.dialect.name == "postgresql":
        connection.execute(sa.select(sa.func.pg_advisory_xact_lock(MIGRATION_LOCK_ID)))
    config = Config(attributes={"connection": connection})
    config.set_main_option("script_location", str(Path(__file__).parent).replace("%", "%%"))
    scripts = ScriptDirectory.from_config(config)
    current_revision = MigrationContext.configure(
        connection, opts={"version_table": VERSION_TABLE}
    ).get_current_revision()
    if current_revision is None and (table_names := sa.inspect(connection).get_table_names()):
        raise StoreError(
            f"store: {name} contains the unknown table {table_names[0]!r}; "
            "expected an empty database or a healthmon store"
        )
    if current_revision is not None and current_revision not in {
        script.revision for script in scripts.walk_revisions()
    }:
        raise StoreError(
            f"store: {name} has format {current_revision} from a newer healthmon; "
            f"expected {scripts.get_current_head()} or earlier, so upgrade healthmon"
        )
    if current_revision != scripts.get_current_head() and not is_dry_run:
        if current_revision and is_serve_running(connection):
            raise StoreError(
                f"the store {name} has format {current_revision}, and an older `healthmon serve` is using it; "
                f"stop every replica, so that this release can migrate it to format {scripts.get_current_head()}"
            )
        command.upgrade(config, "head")
