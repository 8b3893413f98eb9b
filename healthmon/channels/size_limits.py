"""Rendering of a message within a size limit that applies to the encoded result."""

import sys
from collections.abc import Callable, Iterator

_MIN_CONTENT_BYTES = 200


def generate_bodies(render_body: Callable[[int], bytes], max_bytes: int) -> Iterator[bytes]:
    """Yield a body of at most `max_bytes`, then ever smaller ones for a receiver that rejects it as too large.

    `render_body` takes the number of bytes to truncate the content to. Its result can be several times that size,
    because of escaping. Nothing is yielded if the smallest body exceeds `max_bytes`.
    """
    content_bytes = sys.maxsize
    while content_bytes >= _MIN_CONTENT_BYTES:
        body = render_body(content_bytes)
        if len(body) <= max_bytes:
            yield body
            max_bytes = len(body) // 2
        content_bytes = int(0.95 * min(content_bytes, len(body)) * max_bytes / max(len(body), 1))
