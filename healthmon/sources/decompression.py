"""Decompression of a scheduler's stored data, with a limit on the output size."""

import zlib


def decompress_data(data: bytes, max_bytes: int) -> bytes:
    """Decompress gzip or zlib `data`. Raise ValueError if it is invalid or the output exceeds `max_bytes`."""
    stream = zlib.decompressobj(zlib.MAX_WBITS | 32)  # accept a gzip or a zlib header
    try:
        decompressed = stream.decompress(data, max_bytes + 1)
    except zlib.error:
        raise ValueError(f"compressed data is corrupt: {len(data)} bytes are not a valid gzip or zlib stream") from None
    if len(decompressed) > max_bytes:
        raise ValueError(f"decompressed size exceeds the limit of {max_bytes / 2**20:g} MB")
    if not stream.eof:
        raise ValueError(f"compressed data is truncated: no end-of-stream marker in {len(data)} bytes")
    return decompressed
