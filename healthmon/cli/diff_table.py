"""The terminal table that `healthmon diff` prints."""

from rich import box
from rich.table import Table
from rich.text import Text

from healthmon.cli.output import create_console
from healthmon.reports.comparison.compared_workflows import ComparedSource, ComparedWorkflow
from healthmon.reports.comparison.pairing import get_full_name
from healthmon.reports.comparison.results import ComparisonResult, PairComparison, SourceComparison
from healthmon.reports.comparison.summary import count_results
from healthmon.utils.text import sanitize_line
from healthmon.utils.units import format_duration, format_iso_time

_MAX_ROWS = 30
_STYLES = {
    ComparisonResult.DIFFERS: "red",
    ComparisonResult.UNPROVEN: "yellow",
    ComparisonResult.READY: "green",
    ComparisonResult.SWITCHED: "dim",
}


def print_table(old: ComparedSource, new: ComparedSource, comparison: SourceComparison, *, show_all: bool) -> None:
    terminal, tolerances, max_rows = create_console(), comparison.tolerances, None if show_all else _MAX_ROWS
    period = f"the {format_duration(comparison.window)} up to {format_iso_time(comparison.timestamp)}"
    terminal.print(f"Old: {old.name} ({old.kind}). New: {new.name} ({new.kind}). Over {period}", style="bold")
    findings = comparison.list_findings()
    if findings:
        table = _create_table("Workflow", "Finding", "")
        for workflow, difference in findings[:max_rows]:
            table.add_row(
                _format_name(workflow), Text(difference.kind, "red"), Text(sanitize_line(difference.text, 400))
            )
        terminal.print(table)
    listed_pairs = [
        pair
        for pair in comparison.pairs
        if show_all or pair.result in (ComparisonResult.DIFFERS, ComparisonResult.UNPROVEN)
    ]
    if listed_pairs:
        terminal.print(
            _build_pairs_table(
                sorted(listed_pairs, key=lambda pair: list(ComparisonResult).index(pair.result))[:max_rows]
            )
        )
    unused = [workflow for workflow in comparison.only_old if not comparison.is_in_use(workflow)]
    for title, workflows in ("Only on old, and not in use", unused), ("Only on new", comparison.only_new):
        if workflows:
            names = ", ".join(_format_name(workflow).plain for workflow in workflows[:max_rows])
            terminal.print(f"{title} ({len(workflows):,}): {names}")
    counts = count_results(comparison)
    dry_run_count = sum(
        pair.result is ComparisonResult.READY and pair.statistics.dry_run_count > 0 for pair in comparison.pairs
    )
    terminal.print(
        f"{counts['ready']:,} of {counts['pairs']:,} pairs are ready to switch"
        + (f" ({dry_run_count:,} ran dry, and were compared on timing alone)" if dry_run_count else "")
        + f"; {counts['differs']:,} differ, {counts['unproven']:,} unproven, {counts['switched']:,} switched."
        + f" No partner: {counts['only_old']:,} old, {counts['only_new']:,} new.",
        style="bold",
    )
    terminal.print(
        f"Ready takes {tolerances.min_runs} good runs on both sides,"
        f" starts within {format_duration(tolerances.start_offset_seconds)}"
        f" and runtimes within {tolerances.runtime_ratio:g} times. Scripts and SQL are not compared."
        + ("" if show_all else " Add --all to list everything."),
        style="dim",
    )


def _build_pairs_table(pairs: list[PairComparison]) -> Table:
    table = _create_table("Pair", "Verdict")
    for heading in "Both ran", "Only old", "Only new", "Offset", "Runtime":
        table.add_column(heading, justify="right", no_wrap=True)
    for old, new, statistics, _, result in pairs:
        name = _format_name(old)
        if new.workflow.name != old.workflow.name:
            name.append(f" -> {sanitize_line(new.workflow.name)}", "dim")
        offset = statistics.median_offset
        table.add_row(
            name,
            Text(result + " (dry)" * bool(statistics.dry_run_count), _STYLES[result]),
            *(
                f"{count:,}"
                for count in (statistics.matched_count, statistics.only_old_count, statistics.only_new_count)
            ),
            "-" if offset is None else ("-" if offset < 0 else "+") + format_duration(offset),
            "-" if statistics.runtime_ratio is None else f"{statistics.runtime_ratio:.2f}x",
        )
    return table


def _create_table(*headings: str) -> Table:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for heading in headings:
        table.add_column(heading, overflow="fold")
    return table


def _format_name(workflow: ComparedWorkflow) -> Text:
    return Text(sanitize_line(get_full_name(workflow.workflow)))
