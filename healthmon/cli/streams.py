"""The filter that keeps control characters in a scheduler's text out of standard output and standard error."""

import sys
from typing import Any, TextIO

from healthmon.utils.text import sanitize_text


class _SanitizingStream:
    def __init__(self, stream: TextIO) -> None:
        self.unfiltered_stream = stream

    def write(self, text: str) -> int:
        self.unfiltered_stream.write(sanitize_text(text))
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.unfiltered_stream, name)


def sanitize_standard_streams() -> None:
    sys.stdout, sys.stderr = (stream and _SanitizingStream(stream) for stream in (sys.stdout, sys.stderr))


def get_unfiltered_stream(stream: TextIO) -> TextIO:
    """Return `stream` without its filter, for a writer of escape sequences that sanitizes its own input."""
    return getattr(stream, "unfiltered_stream", stream)
