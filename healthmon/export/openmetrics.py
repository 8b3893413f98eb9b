"""Timestamped samples in OpenMetrics format, for `promtool tsdb create-blocks-from openmetrics`."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cache

from healthmon.export.metrics import METRIC_GROUPS
from healthmon.export.samples import Labels, Sample
from healthmon.export.text_format import SURROGATE_HANDLER, format_labels

# The dashboards use a lookback of up to a day for this instance, instead of Prometheus's five minutes.
BACKFILL_INSTANCE = "backfill"


class OpenMetricsBuffer:
    """A buffer that groups samples by series, because OpenMetrics requires those of a series to be contiguous."""

    def __init__(self, job: str) -> None:
        self._target_labels = format_labels((("job", job), ("instance", BACKFILL_INSTANCE)))
        # By metric name and labels, one line of value and timestamp for each sample.
        self._points: defaultdict[str, defaultdict[Labels, bytearray]] = defaultdict(lambda: defaultdict(bytearray))
        self.sample_count = 0

    def add_samples(self, timestamp: float, samples: Iterable[Sample]) -> None:
        """Add `samples` at `timestamp`, which must ascend: promtool silently drops unordered ones."""
        point_format = b"%%.15g %d\n" % timestamp
        for name, labels, value in samples:
            self._points[name][labels] += point_format % value
            self.sample_count += 1

    def render_chunks(self) -> Iterator[bytes]:
        metrics_by_name = {group.prefix + metric.name: metric for group in METRIC_GROUPS for metric in group.metrics}
        format_labels_once = cache(format_labels)  # most label sets recur in a dozen metrics
        for name, points_by_labels in self._points.items():
            family, metric = name.removesuffix("_total"), metrics_by_name[name]
            yield f"# HELP {family} {metric.help}\n# TYPE {family} {metric.type}\n".encode()
            for labels, points in points_by_labels.items():
                line_prefix = f"{name}{{{self._target_labels},{format_labels_once(labels)}}} ".encode(
                    "utf-8", SURROGATE_HANDLER
                )
                yield line_prefix + points[:-1].replace(b"\n", b"\n" + line_prefix) + b"\n"
        yield b"# EOF\n"
