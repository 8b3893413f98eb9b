"""The `healthmon outbox` command, which lists, retries and drops the messages that have not been delivered."""

import time
from collections.abc import Collection
from contextlib import closing

from healthmon.config.settings import Settings
from healthmon.errors import UsageError
from healthmon.model.messages import Delivery, DeliveryOutcome, group_delivered_channels
from healthmon.notifications.i18n import MessageFormatter
from healthmon.notifications.incident_log import MAX_ERROR_LENGTH
from healthmon.store import outbox
from healthmon.store.database import Store
from healthmon.utils.text import sanitize_line


def list_deliveries(settings: Settings, delivery_ids: Collection[int], channel: str | None) -> None:
    """Print the pending deliveries that match `delivery_ids` and `channel`, with their text if ids are given."""
    formatter = MessageFormatter("en", settings.zone)
    with closing(Store(settings.store, create=False)) as store, store.begin_read() as connection:
        deliveries = _select_deliveries(outbox.load_pending_deliveries(connection, channel), delivery_ids)
        delivered_channels = group_delivered_channels(outbox.load_unfinished_deliveries(connection))
        messages = outbox.load_messages(connection, [item.message_id for item in deliveries] if delivery_ids else ())
    for delivery in deliveries:
        print(f"{_format_delivery(delivery)}\n  queued {formatter.format_time(delivery.queued_at)}")
        if delivery.error:
            print(f"  attempt {delivery.attempt_count} failed: {sanitize_line(delivery.error, MAX_ERROR_LENGTH)}")
        print(f"  delivered to {', '.join(delivered_channels.get(delivery.message_id, ['no channel']))}")
        for line in messages[delivery.message_id].text.splitlines() if delivery_ids else ():
            print(f"  | {sanitize_line(line, len(line))}")
    if not deliveries:
        print("No message is waiting.")


def change_deliveries(
    settings: Settings, delivery_ids: Collection[int], channel: str | None, author: str, *, drop: bool
) -> None:
    """Drop, or else retry, the pending deliveries that match `delivery_ids` and `channel`."""
    if not delivery_ids and channel is None:
        raise UsageError("expected an ID or --channel; `healthmon outbox` lists them")
    with closing(Store(settings.store, create=False)) as store, store.begin_write() as connection:
        deliveries = _select_deliveries(outbox.load_pending_deliveries(connection, channel), delivery_ids)
        if not deliveries:
            raise UsageError(f"--channel: no message is waiting for {channel!r}; `healthmon outbox` lists them")
        if drop:
            outbox.finish_deliveries(connection, deliveries, DeliveryOutcome.DROPPED, time.time(), author)
        else:
            outbox.retry_deliveries(connection, deliveries)
    for delivery in deliveries:
        print(f"{'dropped' if drop else 'retrying'} {_format_delivery(delivery)}")


def _select_deliveries(deliveries: list[Delivery], delivery_ids: Collection[int]) -> list[Delivery]:
    if unknown_ids := set(delivery_ids).difference(delivery.id for delivery in deliveries):
        raise UsageError(f"no waiting message has the ID {min(unknown_ids)}; `healthmon outbox` lists them")
    return [delivery for delivery in deliveries if not delivery_ids or delivery.id in delivery_ids]


def _format_delivery(delivery: Delivery) -> str:
    message_type = delivery.type.replace("_", " ")
    return f"{delivery.id}: {message_type} for {delivery.team} to {delivery.channel}: {sanitize_line(delivery.title)}"
