"""The decoder of Azkaban's blobs, which are JSON and usually gzipped.

Only the fields that an `AzkabanDocument` declares are decoded.
"""

from functools import cache
from typing import Any, TypeVar

import msgspec
import sqlalchemy as sa

from healthmon.sources.decompression import decompress_data

MAX_BLOB_BYTES = 32 * 2**20

_GZIP_ENCODING = 2
# Far enough below the year 9999 that date arithmetic cannot overflow.
_MAX_EPOCH_MILLISECONDS = 253402300799_000 // 2

T = TypeVar("T")


class AzkabanDocument(msgspec.Struct, rename="camel", gc=False):
    pass


class BlobDecodeError(Exception):
    """A blob cannot be decoded. The message never quotes the blob, which may contain secrets."""


def limit_blob_size(column: sa.ColumnElement[Any]) -> sa.ColumnElement[Any]:
    """Return a SQL expression for `column` that is empty if the blob exceeds `MAX_BLOB_BYTES`."""
    return sa.case((sa.func.length(column) > MAX_BLOB_BYTES, sa.func.substr(column, 1, 0)), else_=column)


def decode_blob(blob: bytes, encoding: int | None, document_type: type[T]) -> T:
    if not blob:
        raise BlobDecodeError(f"blob is empty or too large; expected from 1 byte to {MAX_BLOB_BYTES >> 20} MB")
    try:
        data = decompress_data(blob, MAX_BLOB_BYTES) if encoding == _GZIP_ENCODING else blob
        decoded: T = _get_decoder(document_type).decode(data)  # type: ignore[arg-type]
    except RecursionError:
        raise BlobDecodeError("blob's JSON is nested too deeply: the recursion limit was exceeded") from None
    except (ValueError, msgspec.DecodeError) as error:
        raise BlobDecodeError(str(error)[:200]) from None
    return decoded


def to_epoch_seconds(milliseconds: int | None) -> float | None:
    """Convert epoch `milliseconds` to seconds. Return None if unset (Azkaban writes -1 or NULL) or out of range."""
    return milliseconds / 1000 if milliseconds and 0 < milliseconds < _MAX_EPOCH_MILLISECONDS else None


@cache
def _get_decoder(document_type: type) -> msgspec.json.Decoder[Any]:
    return msgspec.json.Decoder(document_type, strict=False)  # triggers store their numbers as strings
