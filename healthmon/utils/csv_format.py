"""CSV serialization whose text cells have no control characters and are not evaluated as formulas."""

import csv
import io
from collections.abc import Iterable, Sequence

from healthmon.utils.text import sanitize_line


def format_csv(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    buffer = io.StringIO()
    writer = csv.writer(buffer)
    writer.writerow(header)
    writer.writerows(map(_sanitize_cell, row) for row in rows)
    return buffer.getvalue()


def _sanitize_cell(cell: object) -> object:
    """Replace the control characters in `cell`, and prefix it with an apostrophe if it would be a formula."""
    if not isinstance(cell, str):
        return cell
    text = sanitize_line(cell, None)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text
