"""Delivery of a message as one event for each incident."""

import time
from collections.abc import Callable, Sequence

from healthmon.channels.incident_fields import get_incidents
from healthmon.errors import DeliveryError, DeliveryErrorKind
from healthmon.model.messages import IncidentSummary, Message

# A longer attempt would delay the channel's later messages, and a crash would lose its progress.
_MAX_ATTEMPT_SECONDS = 30.0


def send_incident_events(
    message: Message, delivered: Sequence[str], send_event: Callable[[IncidentSummary], None]
) -> None:
    """Call `send_event` for each incident of `message` that is not in `delivered`.

    A rejected event does not stop the others. A DeliveryError lists the incidents that have been sent.
    """
    incidents, sent_ids = get_incidents(message), dict.fromkeys(delivered)
    deadline = time.monotonic() + _MAX_ATTEMPT_SECONDS
    last_error = None
    for incident in incidents:
        if incident.id in sent_ids:
            continue
        if time.monotonic() > deadline:
            last_error = DeliveryError(f"sent {len(sent_ids):,} of {len(incidents):,} incidents; the others follow")
            break
        try:
            send_event(incident)
            sent_ids[incident.id] = None
        except DeliveryError as error:
            last_error = error
            if error.kind is not DeliveryErrorKind.REJECTED:
                break
    if last_error:
        last_error.delivered = tuple(sent_ids)
        raise last_error
