"""The views of sent digests."""

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import HTMLResponse, Response

from healthmon.model.messages import DeliveryOutcome, Message, MessageType
from healthmon.store import list_queries, outbox
from healthmon.utils.json_types import Json
from healthmon.utils.time_of_day import find_next_occurrence
from healthmon.web.request_context import RequestContext, format_timestamp

# The email HTML requires inline styles, so it is served in a separate sandbox.
_MAIL_CONTENT_SECURITY_POLICY = (
    "default-src 'none'; style-src 'unsafe-inline'; frame-ancestors 'self'; "
    "sandbox allow-popups allow-popups-to-escape-sandbox"
)


def build_digests_view(context: RequestContext) -> Json:
    settings = context.backend.settings
    with context.backend.store.begin_read() as connection:
        page = context.parse_pagination(list_queries.count_digests(connection))
        headings = list_queries.list_digests(connection, page.offset, page.size)
    next_send_times = (
        find_next_occurrence([settings.digest.at], settings.get_team_zone(team), context.now)
        for team in settings.routed_teams
    )
    return {
        "next_at": format_timestamp(min(next_send_times)),
        "page": page.to_json(),
        "digests": [{**heading._asdict(), "at": format_timestamp(heading.at)} for heading in headings],
    }


def build_digest_view(context: RequestContext) -> Json:
    message = _find_digest(context)
    with context.backend.store.begin_read() as connection:
        deliveries = outbox.load_message_deliveries(connection, message.id)
    return {
        "digest": {
            "at": format_timestamp(message.at),
            **{key: getattr(message, key) for key in ("id", "team", "title", "text")},
        },
        "deliveries": [
            {
                "channel": delivery.channel,
                "sent": format_timestamp(
                    delivery.finished_at if delivery.outcome is DeliveryOutcome.DELIVERED else None
                ),
                "attempts": delivery.attempt_count,
                "error": delivery.error,
                "outcome": delivery.outcome,
            }
            for delivery in deliveries
        ],
    }


def serve_digest_html(context: RequestContext, request: Request) -> Response:
    return HTMLResponse(_find_digest(context).html, headers={"Content-Security-Policy": _MAIL_CONTENT_SECURITY_POLICY})


def serve_digest_csv(context: RequestContext, request: Request) -> Response:
    message = _find_digest(context)
    disposition = f'attachment; filename="healthmon-{context.formatter.format_date(message.at)}.csv"'
    # Excel detects UTF-8 only if the file starts with a byte order mark.
    body = (message.csv or "").removeprefix("\ufeff").encode("utf-8-sig")
    return Response(body, media_type="text/csv", headers={"Content-Disposition": disposition})


def _find_digest(context: RequestContext) -> Message:
    with context.backend.store.begin_read() as connection:
        message = outbox.find_message(connection, context.get_parameter("id"))
    if message is None or message.type is not MessageType.DIGEST:
        raise HTTPException(
            404, f"`id`: digest {context.get_parameter('id')[:40]!r} not found; expected one newer than `retention`"
        )
    return message
