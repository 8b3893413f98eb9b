"""Detection of a failure that a webhook's receiver reports in the body of a 2xx response."""

import json
from typing import Any

from healthmon.config.channels import SuccessSettings
from healthmon.errors import DeliveryError

# The only fields whose meaning is the same at every gateway. `code`, for example, may be 0, 1 or 200 on success.
_DEFAULT_FAILURE_FLAGS = ("ok", "success")
_DEFAULT_CODE_FIELD, _DEFAULT_SUCCESS_CODES = "errcode", (0, 200)
_MAX_QUOTED_INTEGER = 999_999


def check_response_body(body: bytes, success: SuccessSettings | None) -> None:
    """Raise DeliveryError if `body` does not match `success`, or without `success`, if it reports a failure."""
    try:
        document = json.loads(body)
    except (ValueError, RecursionError):
        document = None
    if success is None:
        if field := _find_failure_field(document):
            raise DeliveryError(
                f"the response reports a failure: `{field}` is {_describe_value(document[field])}; "
                "check the receiver's log, or set `success` if this response means success"
            )
        return
    if success.regex and not success.regex.search(body.decode(errors="replace")):
        raise DeliveryError("the response does not match `success.regex`; check the receiver's log")
    for path, expected_values in success.fields.items():
        value = _get_field(document, path)
        if _format_value(value) not in map(_format_value, expected_values):
            raise DeliveryError(
                f"the response does not match `success.fields`: `{path}` is {_describe_value(value)}, "
                f"expected {' or '.join(map(_format_value, expected_values))}; check the receiver's log"
            )


def _find_failure_field(document: Any) -> str | None:
    if not isinstance(document, dict):
        return None
    code = document.get(_DEFAULT_CODE_FIELD)
    if isinstance(code, int) and code not in _DEFAULT_SUCCESS_CODES:
        return _DEFAULT_CODE_FIELD
    return next((field for field in _DEFAULT_FAILURE_FLAGS if document.get(field) is False), None)


def _get_field(document: Any, path: str) -> Any:
    """Return the value at the dotted `path` of object keys and array indexes, or None if it is missing."""
    for key in path.split("."):
        if isinstance(document, list):
            document = {str(index): item for index, item in enumerate(document)}
        document = document.get(key) if isinstance(document, dict) else None
    return document


def _format_value(value: Any) -> str:
    """Return `value` as text, so that 0 equals "0" and differs from false."""
    return value if isinstance(value, str) else json.dumps(value)


def _describe_value(value: Any) -> str:
    """Describe `value` for an error message. A string or a long number may repeat a secret of the request."""
    if isinstance(value, int) and abs(value) <= _MAX_QUOTED_INTEGER:
        return json.dumps(value)
    return "missing" if value is None else "another value"
