"""Rendering of the Prometheus text format.

prometheus-client takes 4 s to render the series of a large fleet, and reuses nothing between scrapes.
"""

from collections.abc import Iterable, Iterator
from typing import Any

from healthmon.export.metrics import MetricGroup
from healthmon.export.samples import NUMBER_TYPES, GroupSubjects, MetricSubject

SURROGATE_HANDLER = "xmlcharrefreplace"  # a lone surrogate in one name must not fail a whole export


def format_labels(labels: Iterable[tuple[str, str]]) -> str:
    return ",".join([f'{name}="{_escape_label_value(value)}"' for name, value in labels])


def render_families(groups: Iterable[GroupSubjects]) -> Iterator[bytes]:
    """Yield the header and samples of each metric in `groups`; the format requires them to be contiguous."""
    for group, subjects in groups:
        rows = [subject.rendered_lines or _render_subject(group, subject) for subject in subjects]
        for metric, column in zip(group.metrics, zip(*rows, strict=True), strict=False):
            if samples := b"".join(column):
                name = group.prefix + metric.name
                yield f"# HELP {name} {metric.help}\n# TYPE {name} {metric.type}\n".encode()
                yield samples


def _render_subject(group: MetricGroup[Any], subject: MetricSubject) -> tuple[bytes, ...]:
    """Render, cache and return the lines of `subject` for each metric.

    This does not use `generate_samples`, so that the labels that all lines share are formatted only once.
    """
    labels = subject.label_text or format_labels(zip(group.labels, subject.label_values, strict=True))
    prefix, lines = group.prefix, []
    for name, _, get_value, label in group.metrics:
        value = get_value(subject.state)
        if value is None:
            text = ""
        elif isinstance(value, NUMBER_TYPES):
            text = f"{prefix}{name}{{{labels}}} {value:.15g}\n"
        else:
            line_prefix = f"{prefix}{name}{{{labels}{',' if labels else ''}{label}="
            text = "".join(
                [
                    f'{line_prefix}"{_escape_label_value(key)}"}} {sample_value:.15g}\n'
                    for key, sample_value in value.items()
                    if sample_value is not None
                ]
            )
        lines.append(text.encode("utf-8", SURROGATE_HANDLER))
    subject.rendered_lines = tuple(lines)
    return subject.rendered_lines


def _escape_label_value(value: str) -> str:
    return value.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n")
