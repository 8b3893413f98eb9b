"""Functions that build settings from a config file or from a single database URL."""

import re
from pathlib import Path

from pydantic import ValidationError

from healthmon.config.secrets import list_secrets
from healthmon.config.settings import Settings
from healthmon.config.sources import SourceSettings
from healthmon.config.validation_errors import convert_validation_error
from healthmon.config.yaml_document import ConfigError, KeyPath, YamlNode, parse_document
from healthmon.db.url_options import TIMEZONE_OPTION, get_option
from healthmon.db.urls import parse_database_url
from healthmon.errors import UsageError
from healthmon.utils.redaction import register_secrets
from healthmon.utils.timezones import parse_zone

MAX_CONFIG_BYTES = 300_000

_PRINTABLE_KEY_PATTERN = re.compile(r"[-\w. ]{1,100}")


def load_settings(path: Path) -> Settings:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_CONFIG_BYTES + 1)
    except OSError as error:
        raise UsageError(f"{path}: {error.strerror}; specify a readable config file with --config") from None
    try:
        if len(content) > MAX_CONFIG_BYTES:
            raise ConfigError(
                f"the config file exceeds {MAX_CONFIG_BYTES:,} bytes; match workflows by glob instead of listing them"
            )
        return _resolve_settings_paths(path.absolute().parent, _validate_document(parse_document(content)))
    except ConfigError as config_error:
        location = f"{path}:{config_error.line}" if config_error.line else str(path)
        raise UsageError(
            ": ".join(filter(None, [location, _format_key_path(config_error.path), str(config_error)]))
        ) from None


def build_settings_for_url(url: str, timezone: str | None) -> Settings:
    """Return the default settings with one source for `url`, named after its database or file."""
    try:
        parsed = parse_database_url(url)
        if (timezone := timezone or get_option(parsed, TIMEZONE_OPTION)) is not None:
            parse_zone(timezone)
    except ValueError as error:
        raise UsageError(str(error)) from None
    database = parsed.database or ""
    name = Path(database).stem if parsed.get_backend_name() == "sqlite" else database
    settings = Settings.model_validate(
        {"sources": [{"name": name[:100] or "source", "url": url, "timezone": timezone}]}
    )
    register_secrets(list_secrets(settings))
    return settings


def _validate_document(root: YamlNode) -> Settings:
    try:
        settings = Settings.model_validate(root.value)
    except ValidationError as error:
        raise convert_validation_error(error, root) from None
    for index, source in enumerate(settings.sources):
        if not source.url and source.kind != "cron":
            sources_node = root.children["sources"]
            reason = "this key is required, unless the source has `kind: cron`; add it"
            raise ConfigError(reason, sources_node.children.get(index, sources_node).line, ("sources", index, "url"))
    register_secrets(list_secrets(settings))
    return settings


def _format_key_path(path: KeyPath) -> str:
    """Format `path` like `sources[0].url`.

    A key with unusual characters is redacted, because it may be a malformed line that contains a secret.
    """
    parts = [
        f"[{part}]" if isinstance(part, int) else f".{part if _PRINTABLE_KEY_PATTERN.fullmatch(part) else '…'}"
        for part in path
    ]
    return "".join(parts).removeprefix(".")


def _resolve_settings_paths(base_directory: Path, settings: Settings) -> Settings:
    """Resolve the relative paths in `settings` against `base_directory`, the directory of the config file.

    This makes them independent of the working directory.
    """
    sources = tuple(_resolve_source_paths(base_directory, source) for source in settings.sources)
    return settings.model_copy(
        update={"store": _resolve_sqlite_url(base_directory, settings.store), "sources": sources}
    )


def _resolve_source_paths(base_directory: Path, source: SourceSettings) -> SourceSettings:
    paths = {
        "url": source.url and _resolve_sqlite_url(base_directory, source.url),
        "spool": source.spool and base_directory / source.spool,
        "crontabs": source.crontabs and tuple(base_directory / crontab for crontab in source.crontabs),
    }
    return source.model_copy(update={name: path for name, path in paths.items() if path})


def _resolve_sqlite_url(base_directory: Path, text: str) -> str:
    url = parse_database_url(text)
    if url.get_backend_name() != "sqlite" or url.database == ":memory:":
        return text
    return url.set(database=str(base_directory / (url.database or ""))).render_as_string()
