"""The result tables that the benchmarks print."""

from collections.abc import Callable
from dataclasses import dataclass, field

ValueFormatter = Callable[[float], str]


def format_seconds(value: float) -> str:
    return f"{value * 1000:.3g} ms" if value < 0.9995 else f"{value:.3g} s"


def format_count(value: float) -> str:
    return f"{value:,.0f}"


def format_megabytes(value: float) -> str:
    return f"{value / 1e6:,.0f} MB"


def _format_ratio(value: float) -> str:
    return f"1/{1 / value:,.{0 if value <= 0.1 else 1}f}" if 0 < value < 0.5 else f"{value:.2f}×"


@dataclass
class ResultTable:
    title: str = ""
    columns: tuple[str, str] = ("healthmon", "peer")
    rows: list[tuple[str, ...]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    has_failure: bool = False  # a correctness check failed or the part raised an exception

    def add_row(
        self,
        label: str,
        format_value: ValueFormatter,
        value: float,
        reference_value: float | None = None,
        *,
        limit: float | None = None,
        max_ratio: float | None = None,
    ) -> None:
        """Add a measurement. Its optional goal is an absolute `limit`, or `max_ratio` times `reference_value`."""
        goal = format_value(limit) if limit else ""
        if max_ratio and reference_value:
            goal, limit = _format_ratio(max_ratio), max_ratio * reference_value
        reference_cells = (
            (format_value(reference_value), _format_ratio(value / reference_value)) if reference_value else ("", "")
        )
        self.rows.append(
            (
                label,
                format_value(value),
                *reference_cells,
                goal,
                ("yes" if value <= limit else "**no**") if limit else "",
            )
        )

    def check_equal(self, label: str, actual: object, expected: object) -> None:
        """Record a failure unless `actual` equals `expected`, so that a fast but incorrect result does not pass."""
        if actual == expected:
            self.notes.append(f"Checked {label}: {actual}.")
        else:
            self.record_failure(f"{label}: expected {expected}, got {actual}")

    def record_failure(self, reason: str) -> None:
        self.has_failure = True
        self.notes.append(f"**WRONG, so these figures do not count:** {reason}")

    def __str__(self) -> str:
        rows = [("measure", *self.columns, "ratio", "goal", "met"), ("---",) * 6, *self.rows]
        lines = [f"| {' | '.join(row)} |" for row in rows]
        return "\n".join([f"### {self.title}", "", *lines, "", *(f"- {note}" for note in self.notes), ""])
