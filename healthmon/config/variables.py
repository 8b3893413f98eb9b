"""Substitution of `${NAME}` variables in the values of the config file."""

import os
import re
from urllib.parse import quote

_REFERENCE_PATTERN = re.compile(r"\$\$\{|\$\{(?:([A-Za-z_][A-Za-z0-9_]*)\})?")
_CREDENTIALS_PATTERN = re.compile(r"[^/]*://([^/?#]*)@")
_CREDENTIAL_OPTION_PATTERN = re.compile(
    r"(?:jdbc|postgres|mysql|mariadb).*[?&;](?:user|\w*password)\\?=[^&]*", re.IGNORECASE
)


def substitute_variables(text: str) -> str:
    """Replace each `${NAME}` in `text` by its environment value, percent-encoded within the credentials of a URL."""
    url = _CREDENTIALS_PATTERN.match(text)

    def resolve_reference(reference: re.Match[str]) -> str:
        if reference[0] == "$${":
            return "${"
        if not (name := reference[1]):
            raise ValueError("invalid variable reference; expected ${NAME} with no default, or $${ for a literal ${")
        if name not in os.environ:
            raise ValueError(f"the environment variable {name} is not set; set it, or write $${{ for a literal ${{")
        if url and reference.start() in range(*url.span(1)):
            # Without a colon in the URL's own text, the variable may hold USER:PASSWORD.
            return quote(os.fsencode(os.environ[name]), safe="" if ":" in url[1] else ":")
        if _CREDENTIAL_OPTION_PATTERN.fullmatch(text, endpos=reference.start()):
            return quote(os.fsencode(os.environ[name]), safe="")
        return os.environ[name]

    return _REFERENCE_PATTERN.sub(resolve_reference, text)
