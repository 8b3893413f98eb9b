"""The context of one request, with query parameter parsing and pagination."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TypeVar

from healthmon.errors import UsageError
from healthmon.notifications.i18n import MessageFormatter
from healthmon.topology.fleet import Fleet
from healthmon.utils.json_types import Json
from healthmon.utils.units import format_iso_time
from healthmon.web.backend import WebBackend
from healthmon.web.fleet_summary import FleetSummary

T = TypeVar("T")

DEFAULT_PAGE_SIZE = 50
MAX_PAGE_SIZE = 500


@dataclass(frozen=True)
class Pagination:
    number: int
    size: int
    total: int

    @property
    def offset(self) -> int:
        return (self.number - 1) * self.size

    def slice_items(self, items: Sequence[T]) -> Sequence[T]:
        return items[self.offset : self.offset + self.size]

    def to_json(self) -> Json:
        return {
            "number": self.number,
            "size": self.size,
            "total": self.total,
            "last": _count_pages(self.total, self.size),
        }


@dataclass(frozen=True)
class RequestContext:
    backend: WebBackend
    fleet_summary: FleetSummary
    now: float
    values: Mapping[str, str]  # query, body and path parameters
    user: str | None  # None if the request is unauthenticated
    is_local_user: bool = False  # the user needs no session

    @property
    def fleet(self) -> Fleet:
        return self.backend.fleet

    @cached_property
    def formatter(self) -> MessageFormatter:
        return MessageFormatter("en", self.backend.settings.zone)

    @property
    def author(self) -> str:
        return self.get_parameter("by").strip() or self.user or "web"

    def get_parameter(self, name: str) -> str:
        return self.values.get(name, "")

    def parse_choice(self, name: str, options: Collection[str]) -> str:
        """Return the parameter `name`, which must be in `options` and defaults to the first option."""
        value = self.get_parameter(name) or next(iter(options))
        if value not in options:
            raise UsageError(f"`{name}` must be one of {', '.join(options)}; got {value[:40]!r}")
        return value

    def parse_pagination(self, total: int, size: int = DEFAULT_PAGE_SIZE, max_size: int = MAX_PAGE_SIZE) -> Pagination:
        return Pagination(
            self._parse_positive_integer("page", 1, 1_000_000),
            self._parse_positive_integer("size", size, max_size),
            total,
        )

    def _parse_positive_integer(self, name: str, default: int, maximum: int) -> int:
        text = self.get_parameter(name) or str(default)
        if not (text.isdecimal() and len(text) < 10 and 1 <= int(text) <= maximum):
            raise UsageError(f"`{name}` must be an integer from 1 to {maximum}, got {text[:20]!r}")
        return int(text)


def format_timestamp(timestamp: float | None) -> str | None:
    return format_iso_time(timestamp) if timestamp else None


def _count_pages(total: int, size: int) -> int:
    return max(1, math.ceil(total / size))
