"""The `healthmon diff` command."""

from __future__ import annotations

import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from healthmon.cli.options import (
    ConfigOption,
    OutputFormat,
    TimeOption,
    WindowOption,
    override_window,
    parse_duration_option,
    parse_time_option,
    read_settings,
)
from healthmon.errors import UsageError

if TYPE_CHECKING:
    from healthmon.config.settings import Settings
    from healthmon.config.sources import SourceSettings

EXIT_STATUS_DIFFERENT = 3


def run_diff_command(
    old: Annotated[str, typer.Argument(help="The name of the source to migrate from.")],
    new: Annotated[str, typer.Argument(help="The name of the source to migrate to.")],
    config: ConfigOption = None,
    at: TimeOption = None,
    window: WindowOption = None,
    output_format: Annotated[OutputFormat, typer.Option("--format")] = OutputFormat.TABLE,
    map_file: Annotated[Path | None, typer.Option("--map", metavar="FILE", help="YAML: `old_name: new_name`.")] = None,
    ignore: Annotated[list[str] | None, typer.Option(metavar="GLOB", help="Exclude these workflows.")] = None,
    max_offset: Annotated[str, typer.Option(metavar="DURATION", help="Between the starts for a fire time.")] = "5m",
    max_ratio: Annotated[float, typer.Option(metavar="NUMBER", help="Between median runtimes, either way.")] = 1.5,
    min_runs: Annotated[int, typer.Option(metavar="COUNT", help="Successful runs required on both sources.")] = 3,
    show_all: Annotated[bool, typer.Option("--all", help="List every pair in the table.")] = False,
) -> None:
    """Compare the workflows that two sources mirror during a migration."""
    settings = override_window(read_settings(config), window)
    sources = _get_source_settings(settings, old), _get_source_settings(settings, new)
    if old == new:
        raise UsageError(f"OLD and NEW are the same source, {old!r}; expected two different source names")
    if not max_ratio >= 1:
        raise UsageError(f"--max-ratio: expected a number of at least 1, such as 1.5, got {max_ratio:g}")
    if min_runs < 1:
        raise UsageError(f"--min-runs: expected an integer of at least 1, got {min_runs}")
    offset = parse_duration_option("--max-offset", max_offset)
    timestamp = parse_time_option("--at", at, settings) if at else time.time()

    from healthmon.config.name_map import load_name_map

    renamings = load_name_map(map_file) if map_file else []

    from healthmon.analysis.diff import read_compared_source
    from healthmon.cli.diff_table import print_table
    from healthmon.cli.output import print_json, print_warning, show_progress
    from healthmon.reports.comparison.pairing import pair_workflows
    from healthmon.reports.comparison.results import compare_pairs
    from healthmon.reports.comparison.run_statistics import ComparisonTolerances
    from healthmon.reports.comparison.summary import serialize_comparison

    with show_progress() as report_progress:
        old_source, new_source = (
            read_compared_source(source, timestamp, settings.window, report_progress) for source in sources
        )
    pairing = pair_workflows(old_source, new_source, renamings, ignore or ())
    comparison = compare_pairs(pairing, timestamp, settings.window, ComparisonTolerances(offset, max_ratio, min_runs))
    if output_format is OutputFormat.JSON:
        print_json(serialize_comparison(old_source, new_source, comparison))
    else:
        print_table(old_source, new_source, comparison, show_all=show_all)
    for compared_source in old_source, new_source:
        for text in compared_source.warnings:
            print_warning(f"{compared_source.name}: {text}")
    raise typer.Exit(EXIT_STATUS_DIFFERENT if comparison.list_findings() else 0)


def _get_source_settings(settings: Settings, name: str) -> SourceSettings:
    sources = {source.name: source for source in settings.sources}
    if name not in sources:
        # The message omits `name`, since it may be a database URL with its password.
        raise UsageError(f"OLD and NEW must be names of sources in the config, which has {', '.join(sources)}")
    return sources[name]
