"""The migration from store format 0001, which release 0.1.0 wrote, to format 0002."""

import msgspec
import sqlalchemy as sa
from alembic import op

from healthmon.store.migrations import alert_records_0002 as alert_records
from healthmon.store.migrations import source_records_0002 as source_records
from healthmon.store.migrations.cursors_0002 import convert_cursor
from healthmon.store.migrations.outbox_0002 import upgrade_outbox
from healthmon.store.migrations.rewriting import rewrite_records

revision = "0002"
down_revision = "0001"

# Every poll writes `sources`, and every alert step writes `settings`. A 0.1.0 replica that was disconnected during the
# migration fails on their new column names, so it cannot add records of the old format.
_RENAMED_COLUMNS = (
    ("sources", "body", "state"),
    ("settings", "body", "value"),
    ("runs", "settled", "ended_at"),
    ("incidents", "opened", "opened_at"),
    ("incidents", "closed", "closed_at"),
    ("incidents", "core", "is_core"),
)


def upgrade() -> None:
    upgrade_outbox()
    for table_name, old_name, new_name in _RENAMED_COLUMNS:
        op.alter_column(table_name, old_name, new_column_name=new_name)
    op.drop_index("involvements_by_incident")
    op.rename_table("involvements", "incident_workflows")
    op.create_index("incident_workflows_by_incident", "incident_workflows", ["incident"])
    op.create_table(
        "sessions",
        sa.Column("key", sa.Text, primary_key=True),
        sa.Column("user_name", sa.Text, nullable=False),
        sa.Column("expires_at", sa.Double, nullable=False),
    )
    rewrite_records("sources", "state", source_records.convert_source_state)
    rewrite_records("workflows", "body", source_records.convert_workflow)
    rewrite_records("statuses", "body", source_records.convert_status_and_indicators)
    rewrite_records("runs", "body", source_records.convert_run)
    source_names = op.get_bind().exec_driver_sql("select name from sources").scalars().all()
    rewrite_records("findings", "body", alert_records.convert_findings)
    rewrite_records("acknowledgements", "body", alert_records.convert_acknowledgement)
    rewrite_records("silences", "body", alert_records.convert_silence)
    rewrite_records("incidents", "body", lambda incident: alert_records.convert_incident(incident, source_names))
    rewrite_records(
        "settings", "value", lambda state: alert_records.convert_engine_state(state, source_names), name="alerts"
    )
    _rewrite_cursors()


def _rewrite_cursors() -> None:
    """Convert each cursor that is a JSON object. A source that was never read has none."""
    connection, sources = op.get_bind(), sa.table("sources", sa.column("name"), sa.column("cursor"), sa.column("state"))
    for name, cursor, state in connection.execute(sources.select().where(sources.c.cursor.like("{%"))).all():
        new_cursor = convert_cursor(msgspec.json.decode(state)["kind"], msgspec.json.decode(cursor))
        connection.execute(
            sources.update().filter_by(name=name).values(cursor=msgspec.json.encode(new_cursor).decode())
        )
