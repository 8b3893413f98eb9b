"""The generator of docs/metrics.md from the metric definitions: `python -m dev.generators.metrics_page`."""

from pathlib import Path
from typing import Any

from healthmon.export.metrics import METRIC_GROUPS, MetricGroup

PAGE_PATH = Path(__file__).parents[2] / "docs" / "metrics.md"

_INTRODUCTION = """\
<!-- Generated from healthmon/export/metrics.py by `python -m dev.generators.metrics_page`. -->
# Metrics

`healthmon serve` exports these at `/metrics`, with the usual `process_*` metrics on Linux. A scrape is answered from
memory, and reaches no database. [Grafana dashboards](grafana.md) and the [Falcon push](falcon.md) use the same series.

- **What is not known is absent, never 0.** That covers a ratio with nothing to divide by, a source's figures until its
  history is loaded, and a scheduler's health while its database cannot be read.
- **Counters** end in `_total`; all else is a gauge. A workflow's counters start at 0 once history is loaded, and
  survive restarts.
- **The `window` label** is `1h`, `24h` or the configured `window` (`7d` by default). "The window" is the last of these.
- **Names.** Where two workflows of a project share a name, each gets its key: `load (9182)`. A deleted workflow's
  series go, and its runs stay in the roll-ups.
- **Size.** A workflow has 12 series at most, and a core one two more for each task. `metrics: {workflows: core}` keeps
  `healthmon_workflow_*` for core workflows only; roll-ups still count all.
- **Replicas.** Scrape every one. Each exports the sources that it polls, and the one on duty exports incidents and the
  outbox. Two may overlap at a takeover, so drop `instance` with `max` before you add anything up:
  `sum(max by (source) (healthmon_source_blocked_runs{window="24h"}))`.
"""


def render_page() -> str:
    return "\n".join([_INTRODUCTION, *map(_render_section, METRIC_GROUPS)])


def _render_section(group: MetricGroup[Any]) -> str:
    labels = ", ".join(f"`{label}`" for label in group.labels) or "none"
    rows = [
        f"| `{group.prefix}{metric.name}{f'{{{metric.label}}}' if metric.label else ''}` | {metric.help} |\n"
        for metric in group.metrics
    ]
    return f"## {group.title}\n\nLabels of all: {labels}.\n\n| Metric | Meaning |\n|---|---|\n{''.join(rows)}"


if __name__ == "__main__":
    PAGE_PATH.write_text(render_page())
