"""The table definitions.

A record is stored as JSON in one binary column, usually `body`. The other columns exist only for lookups.
"""

import sqlalchemy as sa

metadata = sa.MetaData()
_Serial = sa.BigInteger().with_variant(sa.Integer(), "sqlite")


def _build_blob_column(name: str = "body") -> sa.Column[bytes]:
    return sa.Column(name, sa.LargeBinary, nullable=False)


settings = sa.Table("settings", metadata, sa.Column("name", sa.Text, primary_key=True), _build_blob_column("value"))

sources = sa.Table(
    "sources",
    metadata,
    sa.Column("name", sa.Text, primary_key=True),
    sa.Column("cursor", sa.Text),
    _build_blob_column("state"),
)

# `revision` is the source's revision at the time of the write, so that a replica reads only changed rows.
workflows = sa.Table(
    "workflows",
    metadata,
    sa.Column("source", sa.Text, primary_key=True),
    sa.Column("key", sa.Text, primary_key=True),
    sa.Column("revision", sa.BigInteger, nullable=False),
    _build_blob_column(),
    sa.Index("workflows_by_revision", "source", "revision"),
)

statuses = sa.Table(
    "statuses",
    metadata,
    sa.Column("source", sa.Text, primary_key=True),
    sa.Column("key", sa.Text, primary_key=True),
    sa.Column("revision", sa.BigInteger, nullable=False),
    _build_blob_column(),
    sa.Index("statuses_by_revision", "source", "revision"),
)

runs = sa.Table(
    "runs",
    metadata,
    sa.Column("source", sa.Text, primary_key=True),
    sa.Column("workflow", sa.Text, primary_key=True),
    sa.Column("key", sa.Text, primary_key=True),
    sa.Column("ended_at", sa.Double),  # null while the run is open
    _build_blob_column(),
    sa.Index("runs_by_age", "ended_at"),
)

# The queue from each source's poll to the alert engine.
findings = sa.Table(
    "findings",
    metadata,
    sa.Column("id", _Serial, primary_key=True),
    sa.Column("source", sa.Text, nullable=False),
    sa.Column("revision", sa.BigInteger, nullable=False),
    _build_blob_column(),
)

incidents = sa.Table(
    "incidents",
    metadata,
    sa.Column("id", sa.Text, primary_key=True),
    sa.Column("opened_at", sa.Double, nullable=False),
    sa.Column("closed_at", sa.Double),
    sa.Column("is_core", sa.Boolean, nullable=False),
    _build_blob_column(),
    sa.Index("incidents_by_end", "closed_at"),
)

# The workflows that have a finding in each incident.
incident_workflows = sa.Table(
    "incident_workflows",
    metadata,
    sa.Column("source", sa.Text, primary_key=True),
    sa.Column("workflow", sa.Text, primary_key=True),
    sa.Column("incident", sa.Text, primary_key=True),
    sa.Index("incident_workflows_by_incident", "incident"),
)

# The queue of users' acknowledgements to the alert engine.
acknowledgements = sa.Table(
    "acknowledgements", metadata, sa.Column("id", _Serial, primary_key=True), _build_blob_column()
)

silences = sa.Table(
    "silences",
    metadata,
    sa.Column("id", sa.Text, primary_key=True),
    sa.Column("until", sa.Double, nullable=False),
    _build_blob_column(),
)

# The web pages' signed-in users. `key` is a hash of the cookie.
sessions = sa.Table(
    "sessions",
    metadata,
    sa.Column("key", sa.Text, primary_key=True),
    sa.Column("user_name", sa.Text, nullable=False),
    sa.Column("expires_at", sa.Double, nullable=False),
)

messages = sa.Table(
    "messages",
    metadata,
    sa.Column("id", sa.Text, primary_key=True),
    sa.Column("at", sa.Double, nullable=False),
    sa.Column("type", sa.Text, nullable=False),
    sa.Column("team", sa.Text, nullable=False),
    sa.Column("title", sa.Text, nullable=False),
    _build_blob_column(),
    sa.Index("messages_by_age", "at"),
)

# The incidents of each message other than a digest.
incident_messages = sa.Table(
    "incident_messages",
    metadata,
    sa.Column("incident", sa.Text, primary_key=True),
    sa.Column("message", sa.Text, primary_key=True),
    sa.Index("incident_messages_by_message", "message"),
)

# One row for each message and channel. `Delivery` describes the columns.
_HAS_REPORT = sa.text("report_id is not null")
outbox = sa.Table(
    "outbox",
    metadata,
    sa.Column("id", _Serial, primary_key=True),
    sa.Column("message", sa.Text, nullable=False),
    sa.Column("channel", sa.Text, nullable=False),
    sa.Column("queued_at", sa.Double, nullable=False),
    sa.Column("fallback_for", sa.Text, nullable=False),
    sa.Column("attempt_count", sa.Integer, nullable=False, default=0),
    sa.Column("attempted_at", sa.Double),
    sa.Column("retry_at", sa.Double, nullable=False, default=0.0),
    sa.Column("error", sa.Text, nullable=False, default=""),
    sa.Column("is_refused", sa.Boolean, nullable=False, default=False),
    sa.Column("is_in_flight", sa.Boolean, nullable=False, default=False),
    sa.Column("delivered_recipients", sa.LargeBinary, nullable=False, default=b"[]"),
    sa.Column("has_recipient", sa.Boolean, nullable=False, default=False),
    _build_blob_column("resolved_ids"),
    sa.Column("is_obsolete", sa.Boolean, nullable=False, default=False),
    sa.Column("report_id", sa.Text),
    sa.Column("outcome", sa.Text),
    sa.Column("finished_at", sa.Double),
    sa.Column("dropped_by", sa.Text, nullable=False, default=""),
    sa.Index("outbox_by_channel", "finished_at", "channel"),
    sa.Index("outbox_by_message", "message"),
    sa.Index("outbox_by_report", "report_id", sqlite_where=_HAS_REPORT, postgresql_where=_HAS_REPORT),
)

# The channels that await the recovery of an incident.
open_alerts = sa.Table(
    "open_alerts",
    metadata,
    sa.Column("incident", sa.Text, primary_key=True),
    sa.Column("team", sa.Text, primary_key=True),
    sa.Column("channel", sa.Text, primary_key=True),
    sa.Column("message", sa.Text),  # the last one delivered; null if no delivery was confirmed
)

# Every channel that a config has had, without its secrets.
channels = sa.Table(
    "channels",
    metadata,
    sa.Column("name", sa.Text, primary_key=True),
    sa.Column("fingerprint", sa.Text, nullable=False),  # a keyed hash of its destination
    sa.Column("tracks_incidents", sa.Boolean, nullable=False),
)
