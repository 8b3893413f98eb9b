"""The samples of a metric group, independent of any output format."""

from collections.abc import Collection, Iterable, Iterator
from typing import Any, Final

import msgspec

from healthmon.export.metrics import MetricGroup

NUMBER_TYPES: Final = int, float  # `isinstance` with `int | float` would build a union for each sample
Labels = tuple[tuple[str, str], ...]  # pairs of name and value
Sample = tuple[str, Labels, float]  # metric name, labels and value


class MetricSubject(msgspec.Struct, gc=False):
    """One object that a metric group describes, such as a workflow. It is replaced when that object changes."""

    label_values: tuple[str, ...]
    state: Any  # the argument of each metric's `get_value`
    label_text: str = ""  # `label_values` in the text format, if the creator has it already
    rendered_lines: tuple[bytes, ...] = ()  # the cache of `text_format`, with one item for each metric


GroupSubjects = tuple[MetricGroup[Any], Collection[MetricSubject]]


def generate_samples(group: MetricGroup[Any], subjects: Iterable[MetricSubject]) -> Iterator[Sample]:
    metrics = [(group.prefix + name, get_value, label) for name, _, get_value, label in group.metrics]
    for subject in subjects:
        labels = tuple(zip(group.labels, subject.label_values, strict=True))
        for name, get_value, label in metrics:
            if isinstance(value := get_value(subject.state), NUMBER_TYPES):
                yield name, labels, value
            elif value:
                yield from [(name, (*labels, (label, key)), item) for key, item in value.items() if item is not None]
