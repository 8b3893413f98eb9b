"""Predicates that read sets of ids in few database pages."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import pairwise
from typing import Any, TypeVar

import sqlalchemy as sa

Column = sa.ColumnElement[Any]
Condition = sa.ColumnElement[bool]
Range = tuple[int, int]  # both ends are included
T = TypeVar("T")

_MAX_RANGES = 200  # SQLite limits the depth of an expression, and query planners handle long ones poorly
_MAX_CLUSTER_GAP = 32  # scanning this many rows reads fewer pages than another index lookup


def read_max_id(connection: sa.Connection, column: Column, below: int | None = None) -> int:
    """Return the maximum of `column`, among values less than `below` if given, or 0 if there are no rows."""
    query = sa.select(sa.func.max(column))
    return connection.scalar(query if below is None else query.where(column < below)) or 0


def merge_ranges(ranges: Iterable[Range], max_gap: int = 0, max_ranges: int = _MAX_RANGES) -> list[Range]:
    """Return at most `max_ranges` ranges that cover `ranges`, merging all that are at most `max_gap` ids apart."""
    merged: list[Range] = []
    for low, high in sorted(ranges):
        if merged and low - merged[-1][1] <= max_gap + 1:
            merged[-1] = merged[-1][0], max(high, merged[-1][1])
        else:
            merged.append((low, high))
    if len(merged) <= max_ranges:
        return merged
    distances = sorted(next_range[0] - previous_range[1] - 1 for previous_range, next_range in pairwise(merged))
    return merge_ranges(merged, distances[-max_ranges], max_ranges)


def build_range_filter(column: Column, ranges: Iterable[Range]) -> Condition:
    """Return a condition that `column` is in one of `ranges`. Above `_MAX_RANGES`, the closest ranges are merged."""
    return sa.or_(
        sa.false(),
        *(
            column.between(_build_integer_literal(low), _build_integer_literal(high))
            for low, high in merge_ranges(ranges)
        ),
    )


def build_in_filter(column: Column, ids: Iterable[int]) -> Condition:
    """Return an IN condition with `ids` as literals, so that no driver's limit on bind parameters applies."""
    return column.in_(sa.bindparam(None, sorted(ids), sa.BigInteger, expanding=True, literal_execute=True))


def build_id_filter(column: Column, ids: Collection[int]) -> Condition:
    """Return a condition for exactly `ids` on an indexed `column`: ranges for clusters, an IN list for other ids."""
    sorted_ids = sorted(ids)
    gaps = [(low, high) for low, high in pairwise(sorted_ids) if high - low > _MAX_CLUSTER_GAP + 1]
    clusters = zip(sorted_ids[:1] + [high for _, high in gaps], [low for low, _ in gaps] + sorted_ids[-1:], strict=True)
    ranges = sorted(
        (cluster for cluster in clusters if cluster[0] < cluster[1]), key=lambda cluster: cluster[0] - cluster[1]
    )[:_MAX_RANGES]
    isolated_ids = set(ids).difference(*(range(low, high + 1) for low, high in ranges))
    if not ranges:
        return build_in_filter(column, isolated_ids)
    index_filter = (
        sa.or_(build_range_filter(column, ranges), build_in_filter(column, isolated_ids))
        if isolated_ids
        else build_range_filter(column, ranges)
    )
    # Adding 0 makes the IN list a filter, so the planner cannot use it for one index lookup per id.
    return sa.and_(index_filter, build_in_filter(column + _build_integer_literal(0), ids))


def split_into_chunks(items: Sequence[T], chunk_size: int) -> Iterator[Sequence[T]]:
    return (items[start : start + chunk_size] for start in range(0, len(items), chunk_size))


def _build_integer_literal(value: int) -> Column:
    return sa.literal(value, sa.BigInteger, literal_execute=True)
