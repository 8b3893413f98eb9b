"""Layout computations for the SVG charts and graphs in the templates."""

import math
from collections.abc import Sequence
from typing import NamedTuple
from unicodedata import east_asian_width

from healthmon.utils.json_types import Json
from healthmon.utils.text import sanitize_line

BOX_WIDTH, BOX_HEIGHT = 184, 46
_COLUMN_WIDTH, _ROW_HEIGHT = BOX_WIDTH + 10, BOX_HEIGHT + 32
_MAX_LABEL_COLUMNS = 25
_TICK_SECONDS = (1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 10800, 21600, 43200, 86400)


class GraphLayout(NamedTuple):
    width: int
    height: int
    boxes: list[tuple[int, int, Json]]
    arrows: list[str]  # SVG paths


def compute_graph_layout(graph: Json) -> GraphLayout:
    """Lay out `graph` top to bottom and left-aligned, so that a narrow viewport shows the root cause unscrolled."""
    rows = graph["rows"]
    boxes = [
        (1 + x * _COLUMN_WIDTH, 1 + y * _ROW_HEIGHT, node) for y, row in enumerate(rows) for x, node in enumerate(row)
    ]
    top_anchors = {node["id"]: (x + BOX_WIDTH // 2, y) for x, y, node in boxes}
    arrows = []
    for upstream, downstream in graph["edges"]:
        (x1, top), (x2, y2) = top_anchors[upstream], top_anchors[downstream]
        y1, y2 = top + BOX_HEIGHT, y2 - 6
        arrows.append(f"M{x1} {y1}C{x1} {y2} {x2} {y1} {x2} {y2}")
    return GraphLayout(
        max(map(len, rows)) * _COLUMN_WIDTH - 8, (len(rows) - 1) * _ROW_HEIGHT + BOX_HEIGHT + 2, boxes, arrows
    )


def truncate_label(name: str) -> str:
    """Truncate `name` to `_MAX_LABEL_COLUMNS` display columns, because SVG does not wrap text.

    The middle is removed, because related names differ in their prefix or suffix.
    """
    name = sanitize_line(name, len(name))
    if _get_display_width(name) <= _MAX_LABEL_COLUMNS:
        return name
    end_length = _MAX_LABEL_COLUMNS // 2
    while _get_display_width(truncated := f"{name[:end_length]}…{name[-end_length:]}") > _MAX_LABEL_COLUMNS:
        end_length -= 1
    return truncated


def compute_axis_ticks(max_seconds: float) -> Sequence[int]:
    """Return evenly spaced round durations from zero to the first one above `max_seconds`."""
    step = next((step for step in _TICK_SECONDS if 4 * step > max_seconds), math.ceil(max_seconds / 3 / 86400) * 86400)
    return range(0, (int(max_seconds // step) + 2) * step, step)


def _get_display_width(text: str) -> int:
    return sum(2 if east_asian_width(character) in ("W", "F") else 1 for character in text)
