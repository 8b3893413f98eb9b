"""Signed, expiring tokens for the links with which a page's recipient views and acknowledges its incidents."""

import hashlib
import hmac

from itsdangerous import BadData, URLSafeSerializer

from healthmon.utils.units import DAY

LINK_TTL_SECONDS = 2 * DAY


class TokenSigner:
    def __init__(self, secret: str) -> None:
        self._secret = secret
        self._serializer = URLSafeSerializer(secret, "acknowledge", signer_kwargs={"digest_method": hashlib.sha256})

    def create_token(self, message_id: str, now: float) -> str:
        return self._serializer.dumps([message_id, int(now + LINK_TTL_SECONDS)])

    def verify_token(self, token: str, now: float) -> str | None:
        """Return the message id in `token`, or None if its signature is invalid or it has expired."""
        try:
            message_id, expiry_time = self._serializer.loads(token)
        except BadData:
            return None
        return str(message_id) if now < expiry_time else None

    def compute_digest(self, text: str) -> str:
        """Return a short keyed hash of `text`, which identifies it without revealing it."""
        return hmac.new(self._secret.encode(), text.encode(), hashlib.sha256).hexdigest()[:16]
