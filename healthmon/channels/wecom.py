"""The WeCom (WeChat Work) group bot channel."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from healthmon.channels.chat_bot import MENTION_ALL, ChatBotChannel, is_mobile_number
from healthmon.channels.text import count_utf8_bytes
from healthmon.utils.units import MINUTE


class WeComChannel(ChatBotChannel):
    service_name = "WeCom"
    min_send_interval = 3.2  # the limit is 20 messages a minute
    max_size_bytes = 2048
    rate_limit_delays: ClassVar[Mapping[int, float]] = {45009: MINUTE}
    permanent_errors: ClassVar[Mapping[int, str]] = {
        93000: "check the key in `url`, and that the bot is still in the group",
        93001: "the group does not allow bot messages; use another group",
        93004: "the bot is disabled; ask an administrator to enable it",
        93008: "the bot is not in the group; add it and update `url`",
    }
    rejections: ClassVar[Mapping[int, str]] = {
        40058: "a parameter is invalid or exceeds its size limit; check `mention`"
    }

    def measure_size(self, text: str, mentions: Sequence[str]) -> int:
        return count_utf8_bytes(text)

    def build_body(self, text: str, mentions: Sequence[str]) -> dict[str, Any]:
        users = ["@all" if mention == MENTION_ALL else mention for mention in mentions if not is_mobile_number(mention)]
        mobile_numbers = [mention for mention in mentions if is_mobile_number(mention)]
        return {
            "msgtype": "text",
            "text": {"content": text, "mentioned_list": users, "mentioned_mobile_list": mobile_numbers},
        }
