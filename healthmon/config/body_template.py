"""Validation and rendering of a webhook's `body` template.

Every value is escaped for the body's format, so that a name cannot alter the body's structure.
"""

import json
from collections.abc import Callable
from typing import Any
from urllib.parse import quote_plus

from jinja2 import ChainableUndefined, TemplateSyntaxError, meta
from jinja2.sandbox import ImmutableSandboxedEnvironment
from markupsafe import Markup, escape

from healthmon.model.messages import IncidentSummary, Message, MessageType

_BODY_FORMATS: dict[str, tuple[str, Callable[[str], str]]] = {
    "json": ("application/json", lambda text: json.dumps(text, ensure_ascii=False)[1:-1]),
    "form": ("application/x-www-form-urlencoded", quote_plus),
    "xml": ("application/xml; charset=utf-8", escape),
    "text": ("text/plain; charset=utf-8", str),
}
_TRUNCATION_DEFAULTS = {"omitted_incident_count": 0}  # only a truncated payload has this field
_SAMPLE_INCIDENT = IncidentSummary(
    "1", "failed", "source", "project", "workflow", "task", True, ("other",), "url", "title", 0
)
_SAMPLE_MESSAGE = Message("1", MessageType.PAGE, 0, "team", "title", "text", (_SAMPLE_INCIDENT,))


class BodyTemplate:
    """A compiled `body` template.

    Every method can raise ValueError. Its message never quotes the template, which may contain a gateway's API key.
    """

    def __init__(self, source: str, body_format: str) -> None:
        self._is_json = body_format == "json"
        self.content_type, self._escape_text = _BODY_FORMATS[body_format]
        environment = ImmutableSandboxedEnvironment(undefined=ChainableUndefined, finalize=self._format_value)
        try:
            self._template = environment.from_string(source)
        except TemplateSyntaxError as error:
            raise ValueError(f"line {error.lineno} of `body` is not valid Jinja2: {error.message}") from None
        self._variables = meta.find_undeclared_variables(environment.parse(source))

    def validate_template(self) -> None:
        """Check the variable names and render a sample, so that errors occur at config load, not at the first page."""
        known_variables = _SAMPLE_MESSAGE.build_payload() | _TRUNCATION_DEFAULTS
        if unknown_variables := sorted(self._variables - known_variables.keys()):
            raise ValueError(
                f"`body` uses the unknown variable {unknown_variables[0]!r}; "
                f"expected one of {', '.join(known_variables)}"
            )
        self.render_body(known_variables)

    def render_body(self, payload: dict[str, Any]) -> bytes:
        try:
            body = self._template.render(_TRUNCATION_DEFAULTS | payload)
        except Exception as error:  # a template's expressions can raise anything
            raise ValueError(f"`body` cannot be rendered ({type(error).__name__}); check its expressions") from None
        if self._is_json:
            try:
                json.loads(body)
            except json.JSONDecodeError as error:
                raise ValueError(
                    f'`body` renders invalid JSON on line {error.lineno}; quote values like "{{{{ title }}}}", '
                    "or set `format`"
                ) from None
        return body.encode()

    def _format_value(self, value: Any) -> str:
        if self._is_json and isinstance(value, Markup):  # from the `tojson` filter
            return value
        if isinstance(value, bool):
            return json.dumps(value)
        return self._escape_text("" if value is None else str(value))
