"""The channel that writes messages to healthmon's own log."""

import logging
from collections.abc import Sequence

from healthmon.channels.base import Channel
from healthmon.channels.text import join_title_and_text
from healthmon.config.channels import LogSettings
from healthmon.model.messages import Message, MessageType

logger = logging.getLogger(__name__)


class LogChannel(Channel):
    def __init__(self, settings: LogSettings | None = None) -> None:
        """Ignore `settings`, because this channel has no options."""

    def send_message(self, message: Message, delivered: Sequence[str] = ()) -> None:
        is_urgent = message.type in (MessageType.PAGE, MessageType.UPDATE)
        # Indent lines and remove control characters, to prevent injection of log lines and terminal escapes.
        lines = (
            "".join(char if char.isprintable() else " " for char in line)
            for line in join_title_and_text(message).splitlines()
        )
        level = logging.WARNING if is_urgent else logging.INFO
        logger.log(level, "%s for %s: %s", message.type.value, message.team, "\n    ".join(lines))
