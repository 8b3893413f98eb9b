"""Detection of the channels that were renamed, or given another destination, since the last start."""

import re

import sqlalchemy as sa
from pydantic import SecretStr

from healthmon.config.channels import ChannelSettings
from healthmon.config.settings import LOG_CHANNEL, Settings
from healthmon.store import open_alerts, outbox, tables
from healthmon.store.bulk_writes import upsert_rows
from healthmon.utils.signing import TokenSigner

_DESTINATION_FIELDS = ("type", "url", "routing_key", "to", "labels")


def sync_channel_registry(connection: sa.Connection, settings: Settings, signer: TokenSigner) -> set[str]:
    """Store the channels of `settings`, and move the open alerts and pending messages of renamed channels.

    Return the names of the current and former channels that do not track incidents.
    """
    stored = {row.name: row for row in connection.execute(tables.channels.select())}
    fingerprints = {name: _compute_fingerprint(channel, signer) for name, channel in settings.channels.items()}
    changed_names = {
        name for name, value in fingerprints.items() if name not in stored or stored[name].fingerprint != value
    }
    new_names: dict[str, str] = {}
    alert_channels: dict[str, list[str]] = {}
    for name, previous in stored.items():
        if previous.fingerprint == fingerprints.get(name):
            continue
        # A channel that already had the same destination is a successor only if the name is gone.
        same_destination = [other for other, value in fingerprints.items() if value == previous.fingerprint]
        successors = [other for other in same_destination if other in changed_names]
        if new_name := next(iter(successors or (same_destination if name not in fingerprints else ())), None):
            new_names[name], alert_channels[name] = new_name, [new_name]
        elif name in fingerprints and previous.tracks_incidents:
            # The new destination may not have the open alerts. A recovery for a removed channel is reported.
            alert_channels[name] = [name, f"{name} (previous destination)"]
    if new_names:
        outbox.rename_channels(connection, new_names)
    open_alerts.reassign_alerts(connection, alert_channels)
    rows = [(name, fingerprints[name], channel.tracks_incidents) for name, channel in settings.channels.items()]
    upsert_rows(connection, tables.channels, rows)
    text_channels = connection.scalars(sa.select(tables.channels.c.name).where(~tables.channels.c.tracks_incidents))
    return {LOG_CHANNEL, *text_channels} - {name for name, _, tracks_incidents in rows if tracks_incidents}


def _compute_fingerprint(channel: ChannelSettings, signer: TokenSigner) -> str:
    """Return a keyed hash of the destination of `channel`.

    Passwords are omitted: they change without changing the destination, and a weak one could be guessed from a hash.
    """
    parts = []
    for field_name in _DESTINATION_FIELDS:
        value = getattr(channel, field_name, None)
        for item in value if isinstance(value, tuple) else [value]:
            text = item.get_secret_value() if isinstance(item, SecretStr) else str(item)
            parts.append(re.sub(r"(://[^/:@]*):[^/]*@", r"\1@", text))
    return signer.compute_digest("\n".join(sorted(parts)))
