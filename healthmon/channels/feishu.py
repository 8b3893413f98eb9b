"""The Feishu and Lark custom bot channel."""

import time
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from healthmon.channels.chat_bot import ChatBotChannel, compute_signature
from healthmon.config.channels import FeishuSettings


class FeishuChannel(ChatBotChannel):
    service_name = "Feishu"
    min_send_interval = 0.65  # the limit is 100 messages a minute
    max_size_bytes = 20_000
    code_fields = ("code", "StatusCode")
    rate_limit_delays: ClassVar[Mapping[int, float]] = {9499: 15, 11232: 15}
    permanent_errors: ClassVar[Mapping[int, str]] = {
        19001: "check the token in `url`",
        19007: "the bot is disabled or was removed; enable it in the group's settings",
        19021: "check `secret` and the host clock",
        19022: "check the bot's allowed IP addresses",
        19024: "check `keyword`",
    }

    def __init__(self, settings: FeishuSettings) -> None:
        super().__init__(settings)
        self._secret = settings.secret.get_secret_value() if settings.secret else None

    def build_body(self, text: str, mentions: Sequence[str]) -> dict[str, Any]:
        tags = " ".join(f'<at user_id="{user}"></at>' for user in mentions)
        body = {"msg_type": "text", "content": {"text": f"{text}\n{tags}" if tags else text}}
        if self._secret:
            timestamp = str(int(time.time()))
            # Unlike DingTalk, Feishu puts the timestamp in the HMAC key and signs an empty string.
            body |= {"timestamp": timestamp, "sign": compute_signature(f"{timestamp}\n{self._secret}", "")}
        return body
