"""Exception classes whose messages are shown to the user.

A message is one line with the cause and the fix, and never contains a secret.
"""

from collections.abc import Sequence
from enum import StrEnum


class HealthmonError(Exception):
    exit_status = 1


class UsageError(HealthmonError):
    """An error in the config file or in the command-line arguments."""

    exit_status = 2


class SourceError(HealthmonError):
    """A scheduler's database cannot be read, or its contents cannot be parsed."""


class StoreError(HealthmonError):
    """healthmon's own database cannot be used."""


class NoStoreError(StoreError):
    """The service has not created its database yet."""


class ScheduleError(HealthmonError):
    """A schedule cannot be evaluated."""


class DeliveryErrorKind(StrEnum):
    TRANSIENT = "transient"  # a retry may succeed: a timeout, a connection error, a server error or a rate limit
    PERMANENT = "permanent"  # every message will fail until the config or the receiver changes
    REJECTED = "rejected"  # this message will always fail, but other messages may succeed


class DeliveryError(HealthmonError):
    """Delivery failed for at least one recipient. `reason` never contains the channel's URL or a secret."""

    def __init__(
        self,
        reason: str,
        kind: DeliveryErrorKind = DeliveryErrorKind.TRANSIENT,
        *,
        retry_after: float = 0,
        delivered: Sequence[str] = (),
        may_have_arrived: bool = False,
    ) -> None:
        super().__init__(reason)
        self.kind = kind
        self.retry_after = retry_after  # minimum seconds before the channel's next attempt, with any message
        self.delivered = tuple(delivered)  # recipients or incidents that the next attempt must skip
        self.may_have_arrived = may_have_arrived  # the receiver may have accepted it without confirming that
