"""Sanitization of untrusted text for output."""

import re

# The control characters other than tab, LF and CR, the Unicode line separators, and the bidirectional overrides.
_UNSAFE_CHARACTERS = r"\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069"
_UNSAFE_IN_LINE = re.compile(rf"[\t\n\r{_UNSAFE_CHARACTERS}]+")
_UNSAFE_IN_TEXT = re.compile(rf"[{_UNSAFE_CHARACTERS}]+|\r(?!\n)")


def sanitize_line(text: str, max_length: int | None = 200) -> str:
    """Replace control characters in `text` by spaces, and truncate it to `max_length`.

    This prevents a name from a scheduler from injecting a line break or a bidirectional override.
    """
    text = _UNSAFE_IN_LINE.sub(" ", text)
    return text if max_length is None or len(text) <= max_length else text[: max_length - 1] + "…"


def sanitize_text(text: str) -> str:
    """Replace control characters in `text` by spaces, except for tabs and line endings."""
    return _UNSAFE_IN_TEXT.sub(" ", text)


def escape_json_text(text: str) -> str:
    """Replace control characters in the JSON `text` by escape sequences, which leaves its value unchanged."""
    return _UNSAFE_IN_TEXT.sub(lambda match: "".join(f"\\u{ord(character):04x}" for character in match[0]), text)
