"""The generator of the secrets that a campaign plants."""

from random import Random

from dev.fault_injection.checker.records import CampaignEvidence


class SecretGenerator:
    def __init__(self, evidence: CampaignEvidence, seed: int) -> None:
        self._evidence, self._random = evidence, Random(f"secrets {seed}")

    def create_secret(self, description: str) -> str:
        """Return 32 random hexadecimal digits, which no escaping changes, and register them with the checker."""
        secret = self._random.randbytes(16).hex()
        self._evidence.secrets[secret] = description
        return secret
