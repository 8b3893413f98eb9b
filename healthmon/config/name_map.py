"""The loader of the file that maps old workflow names to new ones for `healthmon diff`."""

from pathlib import Path
from typing import NamedTuple

from healthmon.config.yaml_document import ConfigError, YamlNode, parse_document
from healthmon.errors import UsageError

MAX_MAP_BYTES = 2_000_000


class NameMapping(NamedTuple):
    old_name: str
    new_name: str
    location: str  # `path:line` of the entry


def load_name_map(path: Path) -> list[NameMapping]:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_MAP_BYTES + 1)
    except OSError as error:
        raise UsageError(f"{path}: {error.strerror}; specify a readable file with --map") from None
    if len(content) > MAX_MAP_BYTES:
        raise UsageError(f"{path}: the --map file exceeds {MAX_MAP_BYTES:,} bytes; list only the names that changed")
    try:
        return _parse_name_mappings(parse_document(content), path)
    except ConfigError as config_error:
        raise UsageError(f"{path}{f':{config_error.line}' if config_error.line else ''}: {config_error}") from None


def _parse_name_mappings(root: YamlNode, path: Path) -> list[NameMapping]:
    mappings = []
    for node in root.children.values() if isinstance(root.value, list) else [root]:
        if not isinstance(node.value, dict):
            raise ConfigError("expected `old_name: new_name` pairs, with a space after the colon", node.line)
        for old_name, value_node in node.children.items():
            if not isinstance(value_node.value, str):
                raise ConfigError(
                    f"{old_name!r}: the new name must be a scalar; quote it if it contains brackets or a colon",
                    value_node.line,
                )
            mappings.append(NameMapping(str(old_name).strip(), value_node.value.strip(), f"{path}:{value_node.line}"))
    return mappings
