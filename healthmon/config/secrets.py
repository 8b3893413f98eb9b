"""Extraction of the secrets in the settings, so that they can be redacted from any text."""

import re
from collections.abc import Iterator
from urllib.parse import unquote

from pydantic import BaseModel, SecretStr

from healthmon.config.settings import Settings
from healthmon.db.urls import format_redacted_url, parse_database_url

_URL_PASSWORD_PATTERN = re.compile(
    r"://[^/:@]*:([^/]+)@|[?&]\w*(?:pass|pwd|token|key|secret)\w*=([^&]+)", re.IGNORECASE
)
_HTTP_HOST_PATTERN = re.compile(r"https?://(?:[^/]*@)?([^/?]*)", re.IGNORECASE)
# A part of a URL, header or body template that looks generated: it has a digit, or is longer than most words.
_TOKEN_PATTERN = re.compile(r"(?=[\w+~-]*\d)[\w+~-]{8,}|[\w+~-]{16,}")


def list_secrets(settings: Settings) -> set[str]:
    """Return the secret values in `settings`, and those parts of them that another program may quote alone.

    A password that equals a user, host or database name is omitted. Those names are shown, and masking them would
    reveal the password.
    """
    secrets, public_names = set(), set()
    for url in map(parse_database_url, filter(None, [settings.store, *(source.url for source in settings.sources)])):
        public_names.update(re.split(r"[:/@]", format_redacted_url(url)))
        secrets.update([url.password or "", (url.username or "").partition(":")[2]])
        secrets.update(*(values for name, values in url.normalized_query.items() if "password" in name))
    for value in _iterate_secret_values(settings):
        public_names.update(*(re.split(r"[.:]", host) for host in _HTTP_HOST_PATTERN.findall(value)))
        secrets.update([value, *_TOKEN_PATTERN.findall(unquote(value))])
        secrets.update(unquote(match[1] or match[2]) for match in _URL_PASSWORD_PATTERN.finditer(value))
    return secrets - public_names


def _iterate_secret_values(value: object) -> Iterator[str]:
    match value:
        case SecretStr():
            yield value.get_secret_value()
        case BaseModel():
            yield from _iterate_secret_values([getattr(value, name) for name in type(value).model_fields])
        case dict():
            yield from _iterate_secret_values(list(value.values()))
        case list() | tuple():
            for item in value:
                yield from _iterate_secret_values(item)
