"""Conversion of pydantic validation errors to messages with a location in the file and a fix."""

import re
from difflib import get_close_matches
from types import NoneType, UnionType
from typing import Annotated, Any, Union, get_args, get_origin

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from healthmon.config.settings import Settings
from healthmon.config.yaml_document import ConfigError, KeyPath, YamlNode

_MAPPING_EXPECTED = "expected `key: value` entries; check the indentation, and the space after each colon"
_MESSAGES_BY_ERROR_TYPE = {
    "missing": "this key is required, but is missing or empty",
    "model_type": _MAPPING_EXPECTED,
    "model_attributes_type": _MAPPING_EXPECTED,
    "dict_type": _MAPPING_EXPECTED,
    "string_type": "expected a scalar value; quote it if it contains brackets, braces or a colon",
    "bool_parsing": "expected true or false, got {input!r}",
    "int_parsing": "expected an integer, got {input!r}",
    "float_parsing": "expected a number, got {input!r}",
    "greater_than": "expected a value greater than {gt:.10g}, got {input!r}",
    "greater_than_equal": "expected at least {ge:.10g}, got {input!r}",
    "less_than": "expected a value less than {lt:.10g}, got {input!r}",
    "less_than_equal": "expected at most {le:.10g}, got {input!r}",
    "union_tag_not_found": "the key {discriminator} is required, but is missing or empty",
}


def convert_validation_error(error: ValidationError, root: YamlNode) -> ConfigError:
    # A misspelt key also causes a missing-key error. Prefer the unknown-key error, which is more specific.
    error_details = min(error.errors(), key=lambda error_details: error_details["type"] != "extra_forbidden")
    path, node, section = _resolve_location(error_details["loc"], root)
    reason = _format_reason(error_details, section)
    if not path and (
        section_match := re.fullmatch(r"(\w+): (.*)", reason)
    ):  # cross-section errors have a section prefix
        path, node, reason = (section_match[1],), root.children.get(section_match[1], root), section_match[2]
        node = _find_last_quoted_node(node, reason) or node
    if isinstance(node.value, str) and (node.is_from_environment or re.search("@|://|.{100}", node.value)):
        reason = reason.replace(repr(node.value), "<redacted>").replace(repr(node.value.strip()), "<redacted>")
    return ConfigError(reason, node.line, path)


def _format_reason(error_details: ErrorDetails, section: type[BaseModel]) -> str:
    error_type, value, context = error_details["type"], error_details["input"], error_details.get("ctx", {})
    if error_type == "extra_forbidden":
        keys = [field.alias or name for name, field in section.model_fields.items()]
        return f"unknown key; {_format_suggestion(error_details['loc'][-1], keys)}"
    if error_type == "literal_error":
        received = repr(value) if isinstance(value, str) else f"of type {type(value).__name__}"
        return f"unknown value {received}; {_format_suggestion(value, _extract_quoted_strings(context['expected']))}"
    if error_type == "union_tag_invalid":
        expected_tags = _extract_quoted_strings(context["expected_tags"])
        return f"unknown {context['discriminator']}; {_format_suggestion(context['tag'], expected_tags)}"
    if error_type == "too_short":  # also for a SecretStr, which pydantic validates like a list
        unit = "characters" if isinstance(value, str) else "entry"
        return f"expected at least {context['min_length']} {unit}, got {len(value)}"
    if error_type in _MESSAGES_BY_ERROR_TYPE:
        return _MESSAGES_BY_ERROR_TYPE[error_type].format(input=value, **context)
    return re.sub(r"^(Input|String|Value) should", "the value must", error_details["msg"].removeprefix("Value error, "))


def _extract_quoted_strings(text: str) -> list[str]:
    return re.findall(r"'([^']*)'", text)


def _format_suggestion(value: object, choices: list[str]) -> str:
    normalized_value = str(value)[:100].lower()
    close_matches = sorted(
        get_close_matches(normalized_value, choices, n=2), key=lambda choice: abs(len(choice) - len(normalized_value))
    )
    return f"did you mean {close_matches[0]}?" if close_matches else f"expected one of {', '.join(choices)}"


def _resolve_location(location: KeyPath, node: YamlNode) -> tuple[KeyPath, YamlNode, type[BaseModel]]:
    """Return the key path of `location` in the file, the nearest node, and the innermost section class.

    Pydantic's location also contains union tags, and an index where a single value was coerced to a list.
    """
    path: KeyPath = ()
    section: type[BaseModel] = Settings
    annotation: Any = Settings
    for part in location:
        union_members = _get_union_members(annotation)
        if len(union_members) > 1:
            annotation = next(
                (candidate for candidate in union_members if part in _get_discriminator_tags(candidate)), Any
            )
            continue
        if _is_section(union_members[0]):
            section = union_members[0]
            fields = {field.alias or name: field.annotation for name, field in section.model_fields.items()}
            annotation = fields.get(str(part), Any)
        else:
            annotation = next((inner for inner in reversed(get_args(union_members[0])) if inner is not Ellipsis), Any)
        if part in node.children or (isinstance(part, str) and isinstance(node.value, dict)):
            path, node = (*path, part), node.children.get(part, node)
    return path, node, section


def _get_union_members(annotation: Any) -> list[Any]:
    if get_origin(annotation) is Annotated:
        return _get_union_members(get_args(annotation)[0])
    if get_origin(annotation) in (Union, UnionType):
        return [
            candidate
            for member in get_args(annotation)
            if member is not NoneType
            for candidate in _get_union_members(member)
        ]
    return [annotation]


def _is_section(annotation: Any) -> bool:
    return isinstance(annotation, type) and issubclass(annotation, BaseModel)


def _get_discriminator_tags(candidate: Any) -> list[object]:
    fields = candidate.model_fields.values() if _is_section(candidate) else ()
    return [tag for field in fields for tag in get_args(field.annotation)]


def _find_last_quoted_node(node: YamlNode, reason: str) -> YamlNode | None:
    if isinstance(node.value, str):
        return node if repr(node.value) in reason else None
    return next(
        filter(None, (_find_last_quoted_node(child, reason) for child in reversed(node.children.values()))), None
    )
