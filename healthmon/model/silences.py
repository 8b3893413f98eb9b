"""The stored record of a silence."""

from healthmon.model.base import Record


class Silence(Record, frozen=True):
    id: str
    match: dict[str, tuple[str, ...]]  # the keys of a `Match`
    start: float
    until: float
    reason: str = ""
    author: str = ""
