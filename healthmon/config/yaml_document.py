"""A YAML parser that returns strings, lists and mappings with their line numbers.

Scalars remain strings, because the setting's type determines whether `010`, `no` or `9:00` is a number, a boolean or a
name.
"""

from codecs import BOM_UTF16_BE, BOM_UTF16_LE
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from ruamel.yaml import YAML, events
from ruamel.yaml.error import MarkedYAMLError
from ruamel.yaml.reader import ReaderError

from healthmon.config.variables import substitute_variables

MAX_DEPTH = 20
MAX_EXPANDED_SIZE = 4_000_000  # characters, with all aliases expanded
_NODE_SIZE_OVERHEAD = 20  # added per node, so that the size limit also bounds the node count
_CONFUSABLE_CHARACTERS = "\N{NO-BREAK SPACE}\N{IDEOGRAPHIC SPACE}\N{FULLWIDTH COLON}"

KeyPath = tuple[str | int, ...]


class ConfigError(Exception):
    """An error at a line and key path of a YAML file. `reason` never quotes the file, which may contain passwords."""

    def __init__(self, reason: str, line: int | None = None, path: KeyPath = ()) -> None:
        super().__init__(reason)
        self.line = line
        self.path = path


@dataclass(frozen=True)
class YamlNode:
    value: Any  # a str, list or dict, or None for an empty value
    line: int
    children: dict[str | int, "YamlNode"] = field(default_factory=dict)
    size: int = _NODE_SIZE_OVERHEAD
    is_from_environment: bool = False

    @cached_property
    def height(self) -> int:
        return max((child.height + 1 for child in self.children.values()), default=0)


def parse_document(content: bytes) -> YamlNode:
    try:
        text = content.decode("utf-16" if content.startswith((BOM_UTF16_LE, BOM_UTF16_BE)) else "utf-8")
        return _YamlTreeBuilder(text).build_document()
    except (UnicodeDecodeError, ReaderError):
        raise ConfigError("invalid file encoding; expected UTF-8 without control characters") from None
    except MarkedYAMLError as error:
        raise _convert_syntax_error(error, text) from None
    except (AssertionError, ValueError, OverflowError):  # raised for an invalid %YAML version or \U escape
        raise ConfigError("invalid YAML 1.2; single-quote values that contain a backslash") from None


def _convert_syntax_error(error: MarkedYAMLError, text: str) -> ConfigError:
    line = error.problem_mark.line + 1
    if r"'\t'" in error.problem:
        return ConfigError("invalid tab character in YAML; use spaces", line)
    if any(char in "".join(text.splitlines()[max(line - 2, 0) : line]) for char in _CONFUSABLE_CHARACTERS):
        return ConfigError("this or the previous line has a non-breaking or full-width space or colon; use ASCII", line)
    reason = f"invalid YAML at column {error.problem_mark.column + 1}"
    if error.context_mark and error.context_mark.line + 1 != line:
        reason += f", in the node that starts on line {error.context_mark.line + 1}"
    return ConfigError(f"{reason}; check the indentation, and single-quote values that contain punctuation", line)


class _YamlTreeBuilder:
    """A builder of a YamlNode tree from parser events, which stops parsing as soon as a limit is exceeded."""

    def __init__(self, text: str) -> None:
        self._text, self._events = text, YAML(typ="safe", pure=True).parse(text)
        self._anchors: dict[str, YamlNode] = {}

    def build_document(self) -> YamlNode:
        root = YamlNode({}, 1)
        for event in self._events:
            if isinstance(event, events.DocumentStartEvent):
                document = self._build_node(next(self._events), ())
                if root.value and document.value:
                    raise ConfigError(
                        "found a second YAML document, expected one; remove the preceding ---", document.line
                    )
                root = document if document.value else root
        return root

    def _build_node(self, event: Any, path: KeyPath) -> YamlNode:
        line = event.start_mark.line + 1
        if isinstance(event, events.AliasEvent):
            if event.anchor not in self._anchors:
                raise ConfigError("the alias has no preceding anchor; quote a value that begins with *", line, path)
            _check_depth(len(path) + self._anchors[event.anchor].height, line, path)
            return self._anchors[event.anchor]
        if event.tag is not None and not event.tag.startswith("tag:yaml.org,2002:"):
            raise ConfigError("YAML tags are not supported; quote a value that begins with !", line, path)
        _check_depth(len(path), line, path)
        if isinstance(event, events.ScalarEvent):
            node = _build_scalar(event, line, path)
        elif isinstance(event, events.SequenceStartEvent):
            node = self._build_sequence(line, path)
        else:
            node = self._build_mapping(line, path, is_flow_style=event.flow_style)
        if node.size > MAX_EXPANDED_SIZE:
            raise ConfigError(
                f"the value exceeds {MAX_EXPANDED_SIZE:,} characters with aliases expanded; use fewer aliases",
                line,
                path,
            )
        if event.anchor:
            self._anchors[event.anchor] = node
        return node

    def _iterate_collection_events(self) -> Iterator[Any]:
        while not isinstance(event := next(self._events), events.CollectionEndEvent):
            yield event

    def _build_sequence(self, line: int, path: KeyPath) -> YamlNode:
        nodes = [
            self._build_node(event, (*path, index)) for index, event in enumerate(self._iterate_collection_events())
        ]
        items = [item for item in nodes if item.value is not None]
        if nodes and not items:
            return YamlNode(None, line)
        size = sum(item.size for item in items) + _NODE_SIZE_OVERHEAD
        return YamlNode([item.value for item in items], line, dict(enumerate(items)), size)

    def _build_mapping(self, line: int, path: KeyPath, is_flow_style: bool) -> YamlNode:
        entries: dict[str | int, YamlNode] = {}
        for key in self._iterate_collection_events():
            key_line = key.start_mark.line + 1
            if not isinstance(key, events.ScalarEvent):
                raise ConfigError("a key must be a scalar; quote a value that contains braces", key_line, path)
            if key.value in entries:
                reason = f"duplicate key, first set on line {entries[key.value].line}; keys must be unique"
                raise ConfigError(reason, key_line, (*path, key.value))
            value = next(self._events)
            if is_flow_style and ":" not in self._text[key.end_mark.index : value.start_mark.index]:
                reason = (
                    "an entry in { } is not `key: value`; write several values as [a, b], and quote one with a comma"
                )
                raise ConfigError(reason, key_line, path)
            entries[key.value] = replace(self._build_node(value, (*path, key.value)), line=key_line)
        size = sum(entry.size for entry in entries.values()) + _NODE_SIZE_OVERHEAD
        if size <= MAX_EXPANDED_SIZE and (merge_node := entries.pop("<<", None)):
            entries = _get_merged_entries(merge_node, path) | entries
        non_empty_entries = {key: entry for key, entry in entries.items() if entry.value is not None}
        if entries and not non_empty_entries:
            return YamlNode(None, line)  # not {}, with which a blank rule would match every workflow
        return YamlNode({key: entry.value for key, entry in non_empty_entries.items()}, line, non_empty_entries, size)


def _check_depth(depth: int, line: int, path: KeyPath) -> None:
    if depth > MAX_DEPTH:
        raise ConfigError(f"the nesting depth is {depth}; expected at most {MAX_DEPTH} levels", line, path[:3])


def _get_merged_entries(merge_node: YamlNode, path: KeyPath) -> dict[str | int, YamlNode]:
    """Return the entries that the merge key `<<` adds. Of several mappings, the first takes precedence."""
    parents = list(merge_node.children.values()) if isinstance(merge_node.value, list) else [merge_node]
    if not all(isinstance(parent.value, dict) for parent in parents):
        raise ConfigError("only mappings can be merged; expected a value like <<: *defaults", merge_node.line, path)
    return {key: entry for parent in reversed(parents) for key, entry in parent.children.items()}


def _build_scalar(event: Any, line: int, path: KeyPath) -> YamlNode:
    if not event.value or (not event.style and event.value in ("~", "null")):
        return YamlNode(None, line)
    try:
        text = substitute_variables(event.value)
    except ValueError as error:
        raise ConfigError(str(error), line, path) from None
    return YamlNode(text, line, size=len(text) + _NODE_SIZE_OVERHEAD, is_from_environment=text != event.value)
