"""The checker, which compares what a campaign planted with what its receivers got. It imports no product code."""

from collections.abc import Iterator

from dev.fault_injection.checker.alerts import AlertChecker
from dev.fault_injection.checker.deliveries import check_digests, check_message_sizes, check_repeats
from dev.fault_injection.checker.leaks import check_secrets
from dev.fault_injection.checker.records import CampaignEvidence


def find_violations(evidence: CampaignEvidence) -> Iterator[str]:
    """Yield a description of each violated guarantee. It starts with the kind of violation and a colon."""
    yield from AlertChecker(evidence).find_violations()
    yield from check_repeats(evidence)
    yield from check_message_sizes(evidence)
    yield from check_digests(evidence)
    yield from check_secrets(evidence)
