"""Builders of sample channels, incidents and messages."""

import re

import pytest
from pydantic import TypeAdapter

from healthmon.channels import create_channel
from healthmon.config.channels import ChannelSettings
from healthmon.errors import DeliveryError
from healthmon.model.messages import IncidentSummary, Message, MessageType

SAMPLE_TIMESTAMP = 1_700_000_000
parse_settings = TypeAdapter(ChannelSettings, config={"hide_input_in_errors": True}).validate_python


def build_channel(**options):
    return create_channel(parse_settings(options))


def build_incident(id="i1", workflow="ods_orders", kind="failed"):
    run_url = "https://ds.example.com/run/7"
    return IncidentSummary(
        id,
        kind,
        "warehouse",
        "trade",
        workflow,
        "load",
        True,
        ("ads_gmv",),
        run_url,
        f"{workflow} {kind}",
        SAMPLE_TIMESTAMP,
    )


def build_message(type="page", **fields):
    defaults = {
        "id": "m1",
        "at": SAMPLE_TIMESTAMP,
        "team": "trade",
        "title": "ods_orders failed",
        "text": "It holds up ads_gmv.",
    }
    return Message(type=MessageType(type), **{**defaults, "incidents": (build_incident(),), **fields})


def capture_delivery_error(channel, message, delivered=()):
    with pytest.raises(DeliveryError) as raised:
        channel.send_message(message, delivered)
    return raised.value


def build_storm(incident_count=20_000, type="page", name="订单汇总"):
    """Return a message with one line for each of `incident_count` incidents, as the message builder formats it."""
    incidents = tuple(build_incident(f"i{number}", f"{name}_{number}") for number in range(incident_count))
    text = "\n".join(f"- {incident.title} (holds up <ads_gmv> & 😀)" for incident in incidents)
    return build_message(type, title=f"{incident_count} incidents", text=text, incidents=incidents)


def count_reported_lines(text):
    """Return the number of a storm's lines that `text` contains, plus the number that its note says were left out."""
    return text.count("😀)") + int(re.search(r"Lines left out: (\d+)", text)[1])
