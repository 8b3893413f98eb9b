"""The template renderer, with its filters and security headers."""

import base64
import hashlib
import re
from collections.abc import Mapping
from datetime import datetime
from http import HTTPStatus
from importlib.resources import files
from urllib.parse import urlencode

import jinja2
from jinja2.runtime import Context
from markupsafe import Markup, escape
from starlette.responses import HTMLResponse, Response

from healthmon.config.settings import Settings
from healthmon.utils.json_types import Json
from healthmon.utils.text import sanitize_line
from healthmon.utils.units import format_duration, format_percent
from healthmon.web import svg_layout
from healthmon.web.request_context import RequestContext


class TemplateRenderer:
    def __init__(self, settings: Settings, prefix: str, *, has_token: bool) -> None:
        self._zone, self._prefix = settings.zone, prefix
        # The style sheet is inlined, so that a signed link works without access to any other URL.
        style = files("healthmon.web").joinpath("templates/style.css").read_text("utf-8")
        digest = base64.b64encode(hashlib.sha256(style.encode()).digest()).decode()
        self._security_headers = {
            "Content-Security-Policy": f"default-src 'none'; style-src 'sha256-{digest}'; img-src data:; "
            "frame-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'",
            "Referrer-Policy": "same-origin",  # a signed link must not reach the scheduler's logs
            "X-Content-Type-Options": "nosniff",
            "Cache-Control": "no-store",
        }
        self._templates = jinja2.Environment(
            loader=jinja2.PackageLoader("healthmon.web"),
            autoescape=True,
            undefined=jinja2.StrictUndefined,
            trim_blocks=True,
            lstrip_blocks=True,
            auto_reload=False,
        )
        self._templates.globals.update(
            build_url=self._build_url,
            svg_layout=svg_layout,
            style=style,
            zone=str(settings.zone),
            has_token=has_token,
            is_token_generated=settings.token is None,
            get_status_phrase=lambda status: HTTPStatus(status).phrase,
        )
        self._templates.filters.update(
            format_time=self._format_time,
            format_percent=format_percent,
            format_duration=lambda seconds: "-" if seconds is None else format_duration(seconds),
            format_number="{:,}".format,
            format_name=sanitize_line,
            format_inline_code=_format_inline_code,
        )
        for name in self._templates.list_templates(["html"]):
            self._templates.get_template(name)  # precompile, so that the first request does not wait for compilation

    def render_page(
        self, template: str, data: Json, request_context: RequestContext | None = None, status: int = 200
    ) -> Response:
        html = self._templates.get_template(f"{template}.html").render(
            data,
            user=request_context.user if request_context else None,
            is_local_user=bool(request_context and request_context.is_local_user),
            request_values=request_context.values if request_context else {},
            today=datetime.fromtimestamp(request_context.now, self._zone) if request_context else None,
        )
        return HTMLResponse(html, status)

    def add_security_headers(self, response: Response) -> Response:
        for name, value in self._security_headers.items():
            response.headers.setdefault(name, value)
        return response

    def _build_url(self, path: str, base_query: Mapping[str, object] | None = None, **overrides: object) -> str:
        query = urlencode({name: value for name, value in {**(base_query or {}), **overrides}.items() if value})
        return self._prefix + path + (f"?{query}" if query else "")

    @jinja2.pass_context
    def _format_time(
        self, context: Context, timestamp: str | None, *, with_seconds: bool = False, with_date: bool = False
    ) -> str:
        """Format the ISO `timestamp` in the configured time zone, omitting today's date unless `with_date` is set."""
        if not timestamp:
            return "-"
        local_time = datetime.fromisoformat(timestamp).astimezone(self._zone)
        date_prefix = (
            ""
            if local_time.date() == context["today"].date() and not with_date
            else f"{local_time:%b} {local_time.day} "
        )
        return date_prefix + local_time.strftime("%H:%M:%S" if with_seconds else "%H:%M")


def _format_inline_code(text: str) -> Markup:
    """Escape `text` and convert its backtick-quoted setting names to `<code>` elements."""
    return Markup(re.sub("`([^`]+)`", r"<code>\1</code>", str(escape(text))))
