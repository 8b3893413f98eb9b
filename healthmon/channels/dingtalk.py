"""The DingTalk custom bot channel."""

import time
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar
from urllib.parse import urlencode

from healthmon.channels.chat_bot import MENTION_ALL, ChatBotChannel, compute_signature, is_mobile_number
from healthmon.config.channels import DingTalkSettings
from healthmon.utils.units import MINUTE


class DingTalkChannel(ChatBotChannel):
    service_name = "DingTalk"
    min_send_interval = 3.2  # the limit is 20 messages a minute; exceeding it blocks the bot for 10 minutes
    max_size_bytes = 20_000
    rate_limit_delays: ClassVar[Mapping[int, float]] = {410100: 10 * MINUTE, 130101: 10 * MINUTE}
    permanent_errors: ClassVar[Mapping[int, str]] = {
        90030: "the organization's monthly quota of webhook calls is exhausted; raise it or use another channel",
        310000: "check `secret`, `keyword`, the bot's allowed IP addresses and the host clock",
        **dict.fromkeys((300001, 300005, 400101), "check the token in `url`"),
        400013: "the group was dissolved; set `url` to a bot of another group",
        400102: "the bot is disabled; ask an administrator to enable it",
        400106: "the bot does not exist; add it to the group and update `url`",
    }
    rejections: ClassVar[Mapping[int, str]] = {
        430101: "it contains a link that DingTalk considers unsafe; check `public_url` and the source's `ui`",
        **dict.fromkeys((430102, 430103, 430104), "the content filter matched; check the names in the message"),
        460101: "the message exceeds the size limit",
    }

    def __init__(self, settings: DingTalkSettings) -> None:
        super().__init__(settings)
        self._secret = settings.secret.get_secret_value() if settings.secret else None

    def build_url(self) -> str:
        url = super().build_url()
        if not self._secret:
            return url
        timestamp_ms = round(time.time() * 1000)
        signature_params = {
            "timestamp": timestamp_ms,
            "sign": compute_signature(self._secret, f"{timestamp_ms}\n{self._secret}"),
        }
        return f"{url}{'&' if '?' in url else '?'}{urlencode(signature_params)}"

    def build_body(self, text: str, mentions: Sequence[str]) -> dict[str, Any]:
        users = [mention for mention in mentions if mention != MENTION_ALL]
        return {
            "msgtype": "text",
            "text": {"content": text},
            "at": {
                "atMobiles": [user for user in users if is_mobile_number(user)],
                "atUserIds": [user for user in users if not is_mobile_number(user)],
                "isAtAll": MENTION_ALL in mentions,
            },
        }
