"""Conversion of views and actions to routes that all apply the same checks in the same order."""

from collections.abc import Awaitable, Callable
from urllib.parse import quote

import msgspec
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, RedirectResponse, Response
from starlette.routing import Route

from healthmon.errors import StoreError, UsageError
from healthmon.utils.json_types import Json
from healthmon.web.access import AccessControl, is_proxied
from healthmon.web.authentication import SESSION_COOKIE_NAME, SESSION_TTL_SECONDS, Authenticator, parse_bearer_token
from healthmon.web.backend import WebBackend
from healthmon.web.fleet_summary import FleetSummary
from healthmon.web.render import TemplateRenderer
from healthmon.web.request_context import RequestContext
from healthmon.web.throttle import MAX_FAILURES, WINDOW_SECONDS

API_PREFIX = "/api/v1"
View = Callable[[RequestContext], Json]
Handler = Callable[[RequestContext, Request], Response]
_Endpoint = Callable[[Request], Awaitable[Response]]
_AsyncHandler = Callable[[RequestContext, Request], Awaitable[Response]]

_UNKNOWN_HOST_MESSAGE = "the `Host` header is not allowed; expected a local address or the host of `public_url`"
_INVALID_TOKEN_MESSAGE = "missing or invalid token; expected the header `Authorization: Bearer TOKEN`"
_THROTTLED_MESSAGE = f"invalid token; after {MAX_FAILURES} failures in {WINDOW_SECONDS} s, every token check is delayed"
_STORE_UNAVAILABLE_MESSAGE = "the store is unavailable; retry the request, and see the service log for the cause"


class RouteFactory:
    def __init__(self, backend: WebBackend) -> None:
        self._backend = backend
        self.access = AccessControl(backend.settings)
        self._authenticator = Authenticator(backend)
        self._renderer = TemplateRenderer(backend.settings, self.access.prefix, has_token=backend.token is not None)
        self._fleet_summary = FleetSummary(backend.fleet)

    def build_page_route(self, path: str, view: View, *, is_public: bool = False) -> Route:
        """Return a GET route that renders `view` as HTML: `build_NAME_view` uses the template `NAME.html`."""
        template = view.__name__.removeprefix("build_").removesuffix("_view")
        return self.build_route(
            "GET",
            path,
            lambda context, _: self._renderer.render_page(template, view(context), context),
            is_public=is_public,
        )

    def build_api_route(self, method: str, path: str, view: View) -> Route:
        return self.build_route(method, API_PREFIX + path, lambda context, _: JSONResponse(view(context)))

    def build_form_route(self, path: str, action: View, redirect_path: str, *, is_public: bool = False) -> Route:
        def submit_form(context: RequestContext, request: Request) -> Response:
            action(context)
            location = redirect_path.format_map({name: quote(part) for name, part in request.path_params.items()})
            return self._build_redirect(_append_query(location, request))

        return self.build_route("POST", path, submit_form, is_public=is_public)

    def add_probe_checks(self, route: Route) -> Route:
        """Return the probe `route` with a Host check on loopback, and with authentication of proxied scrapes.

        On other addresses, scrapers and kubelets use host names that are not in the config.
        """

        async def handle_request(request: Request) -> Response:
            if self.access.is_on_loopback and not self.access.is_allowed_host(request.headers):
                raise HTTPException(421, _UNKNOWN_HOST_MESSAGE)
            # The metrics contain workflow names, and a proxy may be public.
            is_protected = route.path == "/metrics" and is_proxied(request)
            if is_protected and await self._authenticator.authenticate_user(request) is None:
                raise self._build_authentication_error(request)
            response: Response = await route.endpoint(request)
            return response

        return Route(route.path, self._add_error_handling(handle_request))

    def build_route(self, method: str, path: str, handler: Handler, *, is_public: bool = False) -> Route:
        async def run_handler(context: RequestContext, request: Request) -> Response:
            return await run_in_threadpool(handler, context, request)

        return self._build_async_route(method, path, run_handler, is_public=is_public)

    def build_session_routes(self) -> list[Route]:
        cookie_path = self.access.prefix or "/"

        def show_form(context: RequestContext, request: Request) -> Response:
            """Render the form, with the token filled in if the URL is the one that `serve` prints."""
            if context.user is not None:
                return self._build_redirect("/")
            return self._render_sign_in_form(context.get_parameter("next"), 200, token=context.get_parameter("token"))

        async def sign_in(context: RequestContext, request: Request) -> Response:
            token = context.get_parameter("token")
            if not await self._authenticator.verify_token(token, "the sign-in form", request):
                status = 429 if self._authenticator.is_throttled else 401
                return self._render_sign_in_form(context.get_parameter("next"), status, is_token_invalid=True)
            response = self._build_redirect("/" + context.get_parameter("next").lstrip("/"))
            response.set_cookie(
                SESSION_COOKIE_NAME,
                await run_in_threadpool(self._authenticator.create_session, context.get_parameter("by").strip()),
                max_age=int(SESSION_TTL_SECONDS),
                path=cookie_path,
                secure=request.url.scheme == "https" or request.headers.get("origin", "").startswith("https:"),
                httponly=True,
            )
            return response

        def sign_out(context: RequestContext, request: Request) -> Response:
            if context.user is not None:
                self._authenticator.end_session(request)
            response = self._build_redirect("/")
            response.delete_cookie(SESSION_COOKIE_NAME, cookie_path)
            return response

        return [
            self.build_route("GET", "/sign-in", show_form, is_public=True),
            self._build_async_route("POST", "/sign-in", sign_in, is_public=True),
            self.build_route("POST", "/sign-out", sign_out, is_public=True),
        ]

    async def handle_not_found(self, request: Request, error: Exception) -> Response:
        return self._build_error_response(request, 404, f"no route matches the path {request.scope['path'][:100]!r}")

    def _build_async_route(self, method: str, path: str, handler: _AsyncHandler, *, is_public: bool) -> Route:
        async def handle_request(request: Request) -> Response:
            response = await handler(await self._authorize_request(request, is_public), request)
            return self._renderer.add_security_headers(response)

        return Route(path, self._add_error_handling(handle_request), methods=[method])

    def _add_error_handling(self, endpoint: _Endpoint) -> _Endpoint:
        async def handle_request(request: Request) -> Response:
            try:
                return await endpoint(request)
            except HTTPException as http_error:
                return self._build_error_response(request, http_error.status_code, http_error.detail)
            except UsageError as usage_error:
                return self._build_error_response(request, 400, str(usage_error))
            except StoreError:
                return self._build_error_response(request, 503, _STORE_UNAVAILABLE_MESSAGE)

        return handle_request

    async def _authorize_request(self, request: Request, is_public: bool) -> RequestContext:
        access, now = self.access, self._backend.clock()
        is_allowed_host = access.is_allowed_host(request.headers)
        if not is_allowed_host and (
            access.is_on_loopback or not await self._authenticator.verify_bearer_token(request)
        ):
            raise HTTPException(421, _UNKNOWN_HOST_MESSAGE)
        if request.method == "POST" and access.is_cross_site(request.headers):
            raise HTTPException(
                403, "cross-site POST request rejected; expected a same-origin `Origin` or `Sec-Fetch-Site`"
            )
        is_local_user = access.is_trusted_local_user(request)
        user = "" if is_local_user or not is_allowed_host else await self._authenticator.authenticate_user(request)
        if user is None and not is_public:
            raise self._build_authentication_error(request)
        parameters = await self._parse_body(request) if request.method == "POST" else request.query_params
        values = {**parameters, **request.path_params}
        if invalid_names := [name for name, value in values.items() if "\0" in value]:
            raise UsageError(f"parameter {invalid_names[0][:40]!r} contains a NUL character; expected text without NUL")
        if self._fleet_summary.version != self._backend.fleet.version:
            self._fleet_summary = FleetSummary(self._backend.fleet)
        return RequestContext(self._backend, self._fleet_summary, now, values, user, is_local_user)

    def _build_authentication_error(self, request: Request) -> HTTPException:
        if parse_bearer_token(request) and self._authenticator.is_throttled:
            return HTTPException(429, _THROTTLED_MESSAGE)
        return HTTPException(401, _INVALID_TOKEN_MESSAGE)

    def _render_sign_in_form(
        self, next_path: str, status: int, *, token: str = "", is_token_invalid: bool = False
    ) -> Response:
        data = {"next": next_path, "token": token, "is_token_invalid": is_token_invalid}
        return self._renderer.render_page("sign_in", data, status=status)

    async def _parse_body(self, request: Request) -> dict[str, str]:
        if not self._is_api_request(request):
            async with request.form(max_files=0) as form:
                return {name: str(value) for name, value in form.items()}
        try:
            return msgspec.json.decode(await request.body() or b"{}", type=dict[str, str])
        except (msgspec.DecodeError, UnicodeDecodeError):
            raise UsageError("invalid request body: expected a JSON object whose values are strings") from None

    def _build_error_response(self, request: Request, status: int, reason: str) -> Response:
        response: Response
        if self._is_api_request(request):
            response = JSONResponse({"error": reason}, status)
        elif status == 401:
            requested_path = (
                _append_query(self._get_unprefixed_path(request), request) if request.method == "GET" else "/"
            )
            response = self._render_sign_in_form(requested_path, status)
        else:
            response = self._renderer.render_page("refusal", {"status": status, "reason": reason}, status=status)
        if status == 401:
            response.headers["WWW-Authenticate"] = "Bearer"
        return self._renderer.add_security_headers(response)

    def _build_redirect(self, path: str) -> Response:
        """Return a 303 redirect to `path` under the URL prefix.

        The response escapes backslashes and control characters, so a path with one leading slash is same-origin.
        """
        return RedirectResponse(self.access.prefix + path, 303)

    def _get_unprefixed_path(self, request: Request) -> str:
        path: str = request.scope["path"]
        return path.removeprefix(self.access.prefix) if f"{path}/".startswith(f"{self.access.prefix}/") else path

    def _is_api_request(self, request: Request) -> bool:
        return self._get_unprefixed_path(request).startswith(API_PREFIX)


def _append_query(path: str, request: Request) -> str:
    return f"{path}?{request.query_params}" if request.query_params else path
