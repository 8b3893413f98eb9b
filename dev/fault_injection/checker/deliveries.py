"""The checks of repeated messages, message sizes and daily digests."""

from collections import Counter, defaultdict
from collections.abc import Iterator

from dev.fault_injection.checker.parsing import list_first_deliveries, split_backlog
from dev.fault_injection.checker.records import CampaignEvidence, Delivery

MAX_DIGEST_DELAY = 3600  # plus the time for which a channel was rejecting messages


def check_repeats(evidence: CampaignEvidence) -> Iterator[str]:
    """Check that a channel receives a message id again only across a crash."""
    delivery_counts: Counter[str] = Counter()
    last_indexes: dict[tuple[str, str | None], int] = {}
    for delivery in evidence.deliveries:
        channel, key = delivery.channel, (delivery.channel, delivery.message_id)
        index = delivery_counts[channel]
        is_repeat = delivery.message_id and key in last_indexes
        if is_repeat and not any(
            last_indexes[key] <= crash[channel] <= index for crash in evidence.crash_delivery_counts
        ):
            yield f"repeated message: {channel} received {delivery.title!r} again, with no crash in between"
        last_indexes[key] = index
        delivery_counts[channel] += 1


def check_message_sizes(evidence: CampaignEvidence) -> Iterator[str]:
    for channel, size in dict.fromkeys(evidence.oversized_messages):
        yield f"oversized message: {channel} rejected a request of {size} bytes"


def check_digests(evidence: CampaignEvidence) -> Iterator[str]:
    """Check that each digest of the teams in `evidence.digest_times` arrives, and on no channel twice."""
    deliveries_by_team: dict[str | None, list[Delivery]] = defaultdict(list)
    for delivery in list_first_deliveries(evidence.deliveries):
        for part in split_backlog(delivery):
            deliveries_by_team[part.digest_team].append(delivery)
    for team, due_times in evidence.digest_times.items():
        remaining_deliveries = deliveries_by_team[team]
        for due_time in due_times:
            deadline = due_time + MAX_DIGEST_DELAY
            for outage in evidence.channel_outages:
                if outage.start_time < deadline:
                    deadline += max(0.0, outage.end_time - max(outage.start_time, due_time))
            by_channel = {item.channel: item for item in remaining_deliveries if due_time <= item.time <= deadline}
            remaining_deliveries = [item for item in remaining_deliveries if item is not by_channel.get(item.channel)]
            if not by_channel:
                yield f"lost digest: {team} received none between {due_time:.0f} and {deadline:.0f}"
        for delivery in remaining_deliveries:
            yield f"extra digest: {team} received one on {delivery.channel} at {delivery.time:.0f}"
