"""The alert engine's stored state other than incidents: rate limits, digest times and recent history."""

import msgspec

from healthmon.model.messages import MessageType
from healthmon.model.workflows import Ref

# By source, then by workflow key: recent deadlines, each with the seconds from the completion to the deadline.
DeadlineMargins = dict[str, dict[str, list[tuple[float, float]]]]


class RateLimitState(msgspec.Struct, omit_defaults=True):
    """The rate limit state of one message type for one team."""

    send_times: list[float] = msgspec.field(default_factory=list)  # of the most recent messages
    is_batching: bool = False


class AlertEngineState(msgspec.Struct, omit_defaults=True):
    rate_limits: dict[str, dict[MessageType, RateLimitState]] = msgspec.field(default_factory=dict)  # by team
    call_times: dict[str, list[float]] = msgspec.field(default_factory=dict)  # of the last day, by voice channel
    digest_start_times: dict[str, float] = msgspec.field(default_factory=dict)  # start time of the next digest, by team
    fluctuations: dict[str, list[tuple[float, float]]] = msgspec.field(default_factory=dict)  # by team, per digest
    margins: DeadlineMargins = msgspec.field(default_factory=dict)
    core_rules: str = ""
    matched_core_refs: list[Ref] = msgspec.field(default_factory=list)  # the workflows that `core_rules` last matched
