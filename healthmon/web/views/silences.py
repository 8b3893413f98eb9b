"""The view of silences and maintenance windows."""

from healthmon.config.settings import WorkflowMatcher
from healthmon.model.silences import Silence
from healthmon.store import alerts
from healthmon.utils.json_types import Json
from healthmon.web.request_context import RequestContext, format_timestamp

_MAX_MATCH_COMPARISONS = 100_000  # per request, for counting the workflows that silences match


def build_silences_view(context: RequestContext) -> Json:
    with context.backend.store.begin_read() as connection:
        active_silences = sorted(
            alerts.load_active_silences(connection, context.now), key=lambda silence: -silence.start
        )
    page = context.parse_pagination(len(active_silences))
    max_counted_silences = max(1, _MAX_MATCH_COMPARISONS // max(1, len(context.fleet_summary.snapshots)))
    return {
        "page": page.to_json(),
        "silences": [
            serialize_silence(context, silence, count_matches=index < max_counted_silences)
            for index, silence in enumerate(page.slice_items(active_silences))
        ],
        "maintenance": [
            {
                "match": window.match.model_dump(exclude_defaults=True),
                "days": window.days,
                "from": f"{window.start:%H:%M}",
                "to": f"{window.end:%H:%M}",
                "reason": window.reason,
            }
            for window in context.backend.settings.maintenance
        ],
    }


def serialize_silence(context: RequestContext, silence: Silence, *, count_matches: bool = True) -> Json:
    is_match = WorkflowMatcher(**silence.match).is_match
    return {
        "id": silence.id,
        "match": silence.match,
        "start": format_timestamp(silence.start),
        "until": format_timestamp(silence.until),
        "reason": silence.reason,
        "by": silence.author,
        "covers": sum(is_match(snapshot.source, snapshot.workflow) for snapshot in context.fleet_summary.snapshots)
        if count_matches
        else None,
    }
