"""The digest's early warnings: shrinking deadline margins and drifting runtimes."""

from collections.abc import Sequence
from statistics import median

from healthmon.model.alert_state import DeadlineMargins
from healthmon.model.status import WorkflowSnapshot
from healthmon.model.workflows import WorkflowState
from healthmon.notifications.i18n import MessageFormatter
from healthmon.utils.text import sanitize_line
from healthmon.utils.units import MINUTE

_DRIFT_RATIO_THRESHOLD = 1.3
_MIN_DRIFT_SECONDS = 5 * MINUTE
_LOW_MARGIN_SECONDS = 15 * MINUTE
_RECENT_MARGIN_COUNT = 3


def build_risk_lines(
    snapshots: Sequence[WorkflowSnapshot], margins: DeadlineMargins, formatter: MessageFormatter
) -> list[str]:
    """Return the digest lines for decreasing deadline margins, then for runtime drift, each most severe first."""
    margin_risks, drift_risks = [], []
    for snapshot in snapshots:
        if snapshot.workflow.state is not WorkflowState.ACTIVE:
            continue
        if margin_history := [margin for _, margin in margins.get(snapshot.source, {}).get(snapshot.workflow.key, ())]:
            name, latest = sanitize_line(snapshot.workflow.name), margin_history[-1]
            baseline_margin = (
                median(margin_history[:-_RECENT_MARGIN_COUNT]) if len(margin_history) > _RECENT_MARGIN_COUNT else 0.0
            )
            if latest >= 0 and max(latest, median(margin_history[-_RECENT_MARGIN_COUNT:])) < baseline_margin / 2:
                line = formatter.format_message(
                    "%(name)s finished %(margin)s before its deadline; it used to have %(baseline)s",
                    name=name,
                    margin=formatter.format_duration(latest),
                    baseline=formatter.format_duration(baseline_margin),
                )
                margin_risks.append((latest, line))
            elif 0 <= latest < _LOW_MARGIN_SECONDS:
                margin_risks.append(
                    (
                        latest,
                        formatter.format_message(
                            "%(name)s finished only %(margin)s before its deadline",
                            name=name,
                            margin=formatter.format_duration(latest),
                        ),
                    )
                )
        indicators = snapshot.indicators
        if indicators and indicators.drift and indicators.baseline and indicators.drift >= _DRIFT_RATIO_THRESHOLD:
            growth = indicators.baseline * (indicators.drift - 1)
            if growth >= _MIN_DRIFT_SECONDS:
                percent = round(100 * (indicators.drift - 1))
                drift_risks.append(
                    (
                        -growth,
                        formatter.format_message(
                            "%(name)s now takes %(percent)s%% longer than it did earlier in the month",
                            name=sanitize_line(snapshot.workflow.name),
                            percent=percent,
                        ),
                    )
                )
    return [line for _, line in (*sorted(margin_risks), *sorted(drift_risks))]
