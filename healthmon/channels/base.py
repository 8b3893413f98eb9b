"""The base class of channels.

A channel makes one delivery attempt. The sender of the outbox does all waiting and retrying.
"""

from collections.abc import Sequence

from msgspec.structs import replace

from healthmon.model.messages import Message, MessageType


class Channel:
    min_send_interval = 0.0  # minimum seconds between two sends, enforced by the outbox
    tracks_incidents = False  # True if it opens and resolves each incident, so messages must not be merged
    refresh_interval: float | None = None

    def send_message(self, message: Message, delivered: Sequence[str] = ()) -> None:
        """Send `message`, skipping the recipients or incidents in `delivered`.

        Returns only after the receiver has confirmed the delivery. Raises DeliveryError otherwise, whose `kind` says
        whether to retry the message, and whether other messages can still be delivered.
        """
        raise NotImplementedError

    def send_test_message(self, page: Message) -> None:
        """Send `page` so that it reaches the receiver and leaves no alert open."""
        self.send_message(page)
        if self.tracks_incidents:
            self.send_message(replace(page, type=MessageType.RECOVERY))

    def refresh_alerts(self, open_pages: Sequence[Message]) -> None:
        """Resend the alerts of unresolved incidents. Called every `refresh_interval` seconds.

        `open_pages` has one page for each incident that was sent to this channel and has not recovered.
        """
