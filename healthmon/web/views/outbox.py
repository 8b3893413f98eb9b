"""The view of the messages that have not been delivered."""

from healthmon.model.messages import group_delivered_channels
from healthmon.store import outbox
from healthmon.utils.json_types import Json
from healthmon.web.request_context import RequestContext, format_timestamp

_MAX_TEXT_LENGTH = 4000


def build_outbox_view(context: RequestContext) -> Json:
    with context.backend.store.begin_read() as connection:
        deliveries = outbox.load_unfinished_deliveries(connection)
        pending = [delivery for delivery in deliveries if not delivery.outcome]
        page = context.parse_pagination(len(pending), size=20, max_size=100)
        listed = page.slice_items(pending)
        messages = outbox.load_messages(connection, {delivery.message_id for delivery in listed})
        backlogs = outbox.load_backlogs(connection)
    delivered_channels = group_delivered_channels(deliveries)
    return {
        "page": page.to_json(),
        "channels": [
            {
                "channel": name,
                "count": backlog.depth,
                "oldest": format_timestamp(backlog.oldest),
                "error": backlog.error or None,
            }
            for name, backlog in sorted(backlogs.items())
        ],
        "deliveries": [
            {
                "id": delivery.id,
                "message": delivery.message_id,
                "type": delivery.type.value,
                "team": delivery.team,
                "title": delivery.title,
                "text": messages[delivery.message_id].text[:_MAX_TEXT_LENGTH],
                "channel": delivery.channel,
                "fallback_for": delivery.fallback_for or None,
                "queued": format_timestamp(delivery.queued_at),
                "attempts": delivery.attempt_count,
                "attempted": format_timestamp(delivery.attempted_at),
                "error": delivery.error or None,
                "delivered_to": delivered_channels.get(delivery.message_id, []),
            }
            for delivery in listed
        ],
    }
