"""Delivery of messages to external services, with one module for each channel type."""

from collections import Counter
from collections.abc import Mapping
from importlib import import_module
from math import ceil

from healthmon.channels.base import Channel
from healthmon.config.channels import AppriseSettings, ChannelSettings, ChatBotSettings
from healthmon.errors import UsageError
from healthmon.utils.units import MINUTE

# By channel type, which is also the module name. Modules are imported on demand: importing Apprise takes seconds.
_CHANNEL_CLASS_NAMES = {
    "log": "LogChannel",
    "webhook": "WebhookChannel",
    "email": "EmailChannel",
    "alertmanager": "AlertmanagerChannel",
    "pagerduty": "PagerDutyChannel",
    "dingtalk": "DingTalkChannel",
    "wecom": "WeComChannel",
    "feishu": "FeishuChannel",
    "apprise": "AppriseChannel",
}


def create_channel(settings: ChannelSettings) -> Channel:
    """Create the channel for `settings` without connecting. Raises UsageError if Apprise rejects its URL."""
    module = import_module(f"{__name__}.{settings.type}")
    channel: Channel = getattr(module, _CHANNEL_CLASS_NAMES[settings.type])(settings)
    return channel


def create_channels(settings_by_name: Mapping[str, ChannelSettings]) -> dict[str, Channel]:
    """Create all channels. Those that post to the same bot get an equal share of its rate limit."""
    channels = {}
    for name, settings in settings_by_name.items():
        try:
            channels[name] = create_channel(settings)
        except UsageError as error:
            raise UsageError(f"channel {name}: {error}") from None
    bot_urls = {
        name: settings.url
        for name, settings in settings_by_name.items()
        if isinstance(settings, ChatBotSettings | AppriseSettings)
    }
    channel_counts = Counter(bot_urls.values())
    for name, url in bot_urls.items():
        sends_per_minute = ceil(MINUTE / channels[name].min_send_interval)
        channels[name].min_send_interval *= sends_per_minute / max(1, sends_per_minute // channel_counts[url])
    return channels
