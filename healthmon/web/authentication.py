"""Authentication of requests by the token or by a session cookie."""

import hmac
import secrets

from starlette.concurrency import run_in_threadpool
from starlette.requests import Request

from healthmon.store import sessions
from healthmon.utils.units import DAY
from healthmon.web.backend import WebBackend
from healthmon.web.throttle import AuthenticationThrottle

SESSION_COOKIE_NAME = "healthmon_session"
SESSION_TTL_SECONDS = 14 * DAY


class Authenticator:
    """The checks of a request's credentials. Sessions are in the store, so all replicas agree on them."""

    def __init__(self, backend: WebBackend) -> None:
        self._token, self._store, self._clock = backend.token, backend.store, backend.clock
        self._throttle = AuthenticationThrottle()

    @property
    def is_throttled(self) -> bool:
        return self._throttle.is_active(self._clock())

    async def authenticate_user(self, request: Request) -> str | None:
        """Return the user name given at sign-in, which may be empty, or None if `request` is unauthenticated."""
        if self._token is None:
            return ""
        if SESSION_COOKIE_NAME in request.cookies:
            user_name = await run_in_threadpool(self._find_session_user, request.cookies[SESSION_COOKIE_NAME])
            if user_name is not None:
                return user_name
        return "" if await self.verify_bearer_token(request) else None

    async def verify_bearer_token(self, request: Request) -> bool:
        return await self.verify_token(parse_bearer_token(request), "the Authorization header", request)

    async def verify_token(self, candidate_token: str, location: str, request: Request) -> bool:
        """Return whether `candidate_token`, from `location` in `request`, is the token. Log and throttle failures."""
        if not (self._token and candidate_token):
            return False
        await self._throttle.delay_attempt(self._clock())
        if hmac.compare_digest(candidate_token.encode(), self._token.encode()):
            return True
        client_address = request.client.host[:100] if request.client else ""  # it may come from X-Forwarded-For
        self._throttle.record_failure(f"invalid token in {location} from {client_address!r}", self._clock())
        return False

    def create_session(self, user_name: str) -> str:
        """Store a session for `user_name`, and return the value of its cookie."""
        cookie, now = secrets.token_urlsafe(32), self._clock()
        with self._store.begin_write() as connection:
            key = self._derive_session_key(cookie)
            sessions.save_session(connection, key, user_name[:100], now + SESSION_TTL_SECONDS, now)
        return cookie

    def end_session(self, request: Request) -> None:
        with self._store.begin_write() as connection:
            sessions.delete_session(connection, self._derive_session_key(request.cookies.get(SESSION_COOKIE_NAME, "")))

    def _find_session_user(self, cookie: str) -> str | None:
        with self._store.begin_read() as connection:
            return sessions.find_session_user(connection, self._derive_session_key(cookie), self._clock())

    def _derive_session_key(self, cookie: str) -> str:
        """Return the stored key of `cookie`. It reveals no cookie, and changes when the token changes."""
        return hmac.digest((self._token or "").encode(), cookie.encode(), "sha256").hex()


def parse_bearer_token(request: Request) -> str:
    scheme, _, credentials = request.headers.get("authorization", "").partition(" ")
    return credentials.strip() if scheme.lower() == "bearer" else ""
