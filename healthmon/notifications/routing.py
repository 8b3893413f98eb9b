"""Selection of a message's channels, and the rate limit on each team's messages."""

from collections.abc import Collection, Iterable, Sequence

from healthmon.config.settings import LOG_CHANNEL, Settings, Team
from healthmon.model.alert_state import AlertEngineState, RateLimitState
from healthmon.model.messages import MessageType
from healthmon.utils.units import DAY, HOUR, MINUTE

RATE_LIMIT_MESSAGES = 3
RATE_LIMIT_WINDOW = 10 * MINUTE
BATCH_INTERVAL = 5 * MINUTE


def get_next_send_time(rate_limit: RateLimitState) -> float:
    return rate_limit.send_times[-1] + BATCH_INTERVAL if rate_limit.is_batching else 0.0


def record_notification(rate_limit: RateLimitState, now: float) -> None:
    """Record a message sent at `now` in `rate_limit`.

    Batching starts at `RATE_LIMIT_MESSAGES` messages within `RATE_LIMIT_WINDOW`, and ends after a whole window without
    a message.
    """
    is_still_batching = rate_limit.is_batching and now - rate_limit.send_times[-1] < RATE_LIMIT_WINDOW
    rate_limit.send_times = [
        *(timestamp for timestamp in rate_limit.send_times if now - timestamp < RATE_LIMIT_WINDOW),
        now,
    ][-RATE_LIMIT_MESSAGES:]
    rate_limit.is_batching = is_still_batching or len(rate_limit.send_times) >= RATE_LIMIT_MESSAGES


def select_digest_channels(settings: Settings, team: Team) -> tuple[str, ...]:
    return team.digest or settings.default_team.digest or (LOG_CHANNEL,)


def select_alert_channels(
    settings: Settings,
    engine_state: AlertEngineState,
    team: Team,
    message_type: MessageType,
    *,
    escalated: bool,
    suppress_calls: bool,
    now: float,
) -> tuple[str, ...]:
    """Return the channels for a message to `team`, and record its voice calls in `engine_state`.

    A voice channel that must not be called is replaced by the team's text channels.
    """
    configured_channels = _list_configured_channels(settings, team, escalated)
    text_channels = _filter_text_channels(settings, configured_channels)
    voice_channels = [name for name in configured_channels if name not in text_channels]
    fallback = select_text_channels(settings, team, escalated=escalated)
    if not voice_channels or message_type is MessageType.RECOVERY:
        return fallback or (LOG_CHANNEL,)
    # Without a fallback channel, exceed the call budget rather than drop the page.
    called_channels = [
        name
        for name in voice_channels
        if not fallback or (not suppress_calls and _has_call_budget(settings, engine_state, name, message_type, now))
    ]
    for name in called_channels:
        engine_state.call_times[name] = [
            *(timestamp for timestamp in engine_state.call_times.get(name, ()) if now - timestamp < DAY),
            now,
        ]
    return (*called_channels, *(text_channels if len(called_channels) == len(voice_channels) else fallback))


def select_text_channels(settings: Settings, team: Team, *, escalated: bool) -> tuple[str, ...]:
    """Return the page channels of `team` that are not voice channels, or else its escalation or digest channels."""
    return (
        _filter_text_channels(settings, _list_configured_channels(settings, team, escalated))
        or _filter_text_channels(settings, team.escalate.to if team.escalate else ())
        or _filter_text_channels(settings, team.digest)
    )


def _list_configured_channels(settings: Settings, team: Team, escalated: bool) -> tuple[str, ...]:
    escalation = team.escalate.to if team.escalate and escalated else ()
    return tuple(dict.fromkeys((*(team.page or settings.default_team.page), *escalation)))


def _filter_text_channels(settings: Settings, names: Iterable[str]) -> tuple[str, ...]:
    return tuple(name for name in names if name not in settings.channels or not settings.channels[name].voice)


def _has_call_budget(
    settings: Settings, engine_state: AlertEngineState, name: str, message_type: MessageType, now: float
) -> bool:
    channel, calls = settings.channels[name], engine_state.call_times.get(name, [])
    reserved_calls = int(message_type is MessageType.UPDATE)  # the last call of the budget is reserved for a page
    limits = (HOUR, channel.calls_per_hour), (DAY, channel.calls_per_day)
    return all(
        sum(now - timestamp < period for timestamp in calls) < max(1, max_calls - reserved_calls)
        for period, max_calls in limits
    )


def find_team_by_name(settings: Settings, name: str) -> Team:
    """Return the team `name`. If the config no longer has it, return the default team under that name."""
    team = next((team for team in settings.routed_teams if team.name == name), None)
    return team or settings.default_team.model_copy(update={"name": name})


def is_log_channel(settings: Settings, name: str) -> bool:
    return settings.channels[name].type == "log" if name in settings.channels else name == LOG_CHANNEL


def is_tracking_channel(settings: Settings, name: str) -> bool:
    return name in settings.channels and settings.channels[name].tracks_incidents


def select_recovery_channels(
    settings: Settings, team: Team, notified_channels: Collection[str] | None, team_channels: Sequence[str]
) -> tuple[str, ...]:
    """Return the channels for the recovery of an incident of which `notified_channels` have a page or an update.

    `notified_channels` is None if the outbox has no record of the page. `team_channels` then get the recovery. They
    also replace a voice channel, which is not called for a recovery, and get it if no channel has received the page.
    """
    if notified_channels is None:
        return tuple(sorted(team_channels))
    text_channels = _filter_text_channels(settings, notified_channels)
    channels = {name for name in notified_channels if name in text_channels or is_tracking_channel(settings, name)}
    if not notified_channels or len(text_channels) < len(notified_channels):
        # A resolve event without an open alert would notify nobody.
        channels |= {name for name in team_channels if not is_tracking_channel(settings, name)}
    return tuple(sorted(channels)) or list_fallback_groups(settings, team, MessageType.RECOVERY)[0]


def list_fallback_groups(settings: Settings, team: Team, message_type: MessageType) -> list[tuple[str, ...]]:
    """Return the groups of channels to try in turn when no channel has delivered a message to `team`.

    A page or an update first goes to the channels of `team` and the default team's page channels, except voice ones.
    Every other group is one channel: the team's before other teams', and text before tracking before voice channels.
    """
    default_team, is_urgent = settings.default_team, message_type in (MessageType.PAGE, MessageType.UPDATE)
    escalation = team.escalate.to if team.escalate else ()
    own_channels = (
        (*team.digest, *team.page, *default_team.digest, *default_team.page)
        if message_type is MessageType.DIGEST
        else (*team.page, *(escalation if is_urgent else ()), *team.digest, *default_team.page)
    )
    page_channels = [name for other_team in settings.routed_teams for name in other_team.page]
    candidates = [
        name
        for name in dict.fromkeys((*own_channels, *page_channels, *settings.channels))
        if _is_fallback_candidate(settings, name, message_type)
    ]

    def compute_sort_key(name: str) -> tuple[bool, ...]:
        is_foreign, channel = name not in own_channels, settings.channels[name]
        # A message that is not urgent opens an alert only if no text channel works.
        return channel.tracks_incidents and not is_urgent, is_foreign, channel.voice, channel.tracks_incidents

    candidates.sort(key=compute_sort_key)
    first_group = _filter_text_channels(settings, (name for name in candidates if is_urgent and name in own_channels))
    groups = [first_group, *((name,) for name in candidates if name not in first_group)]
    return list(filter(None, groups)) or [(LOG_CHANNEL,)]


def _is_fallback_candidate(settings: Settings, name: str, message_type: MessageType) -> bool:
    if is_log_channel(settings, name):
        return False  # it accepts every message, but nobody may read it
    channel = settings.channels[name]
    if channel.tracks_incidents and message_type in (MessageType.RECOVERY, MessageType.DIGEST):
        return False
    return message_type is MessageType.PAGE or not channel.voice
