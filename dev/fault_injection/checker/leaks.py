"""The search for planted secrets in the service's outputs."""

from collections.abc import Iterator

from dev.fault_injection.checker.records import CampaignEvidence

OUTPUT_NAMES = ("store", "log", "metrics", "web pages", "API", "messages")


def check_secrets(evidence: CampaignEvidence) -> Iterator[str]:
    """Check that no output has either half of a secret, which also detects a truncated one.

    An output that names no planted source or workflow is a violation too, because the search could find nothing in it.
    """
    known_names = {name.encode() for incident in evidence.incidents for name in (incident.source, incident.subject)}
    for name in OUTPUT_NAMES:
        content = evidence.outputs.get(name, b"")
        if not any(known_name in content for known_name in known_names):
            yield f"unreadable output: the {len(content)} bytes of the {name} name no planted source or workflow"
        for secret, description in evidence.secrets.items():
            middle = len(secret) // 2
            if secret[:middle].encode() in content or secret[middle:].encode() in content:
                yield f"leaked secret: {description} is in the {name}"
