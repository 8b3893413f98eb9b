"""The `healthmon replay` command."""

from collections import Counter

from rich import box
from rich.table import Table
from rich.text import Text

from healthmon.analysis.replay import replay_history
from healthmon.cli.output import create_console, print_json, show_progress
from healthmon.config.settings import Settings
from healthmon.model.messages import MessageType
from healthmon.notifications.i18n import MessageFormatter
from healthmon.utils.units import format_percent

_COLOURS = {MessageType.PAGE: "red", MessageType.UPDATE: "yellow", MessageType.RECOVERY: "green"}

_REPLAYED_TYPES = MessageType.PAGE, MessageType.UPDATE, MessageType.RECOVERY, MessageType.DIGEST


def run_replay(settings: Settings, since: float, until: float, output_format: str) -> None:
    with show_progress() as report_progress:
        result = replay_history(settings, since, until, report_progress)
    counts = Counter(message.type for message in result.messages)
    reduction = 1 - len(result.messages) / result.failure_count if result.failure_count else None
    if output_format == "json":
        summary = {"failures": result.failure_count, "incidents": len(result.incidents), "reduction": reduction}
        sent_counts = {kind.value: counts[kind] for kind in _REPLAYED_TYPES}
        print_json(
            {
                "messages": [message.build_payload() for message in result.messages],
                "summary": {**summary, "sent": sent_counts},
            }
        )
        return
    terminal, formatter = create_console(), MessageFormatter("en", settings.zone)
    table = Table("Time", "Team", "Type", "Message", box=box.SIMPLE_HEAD, pad_edge=False)
    for message in result.messages:
        kind = Text(message.type.value, _COLOURS.get(message.type, "dim"))
        table.add_row(formatter.format_time(message.at), Text(message.team), kind, Text(message.title))
    if result.messages:
        terminal.print(table)
    terminal.print(f"Failures seen: {result.failure_count:,} failed, blocked or missed runs and tasks")
    terminal.print(f"Incidents: {len(result.incidents):,}")
    other_counts = ", ".join(f"{counts[kind]:,} {kind.value}" for kind in _REPLAYED_TYPES[1:])
    terminal.print(f"Pages sent: {counts[MessageType.PAGE]:,} (other messages: {other_counts})")
    terminal.print(f"Reduction: {format_percent(reduction)} fewer messages than one alert per failure", style="bold")
