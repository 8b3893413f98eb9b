"""The `healthmon backfill` command."""

import shlex
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, BinaryIO

import typer

from healthmon.cli.options import (
    ConfigOption,
    TimezoneOption,
    UrlArgument,
    parse_duration_option,
    parse_time_option,
    read_settings,
)
from healthmon.errors import UsageError
from healthmon.utils.units import format_duration, format_iso_time, parse_duration

_HEAD_BLOCK_SECONDS = parse_duration("3h")  # a running Prometheus may still write to this most recent range
_MIN_STEP, _MAX_STEP = parse_duration("5m"), parse_duration("1d")
_MAX_STEP_COUNT = 10_000


def run_backfill_command(
    url: UrlArgument = None,
    config: ConfigOption = None,
    timezone: TimezoneOption = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="FILE", help="[default: standard output]")
    ] = None,
    since: Annotated[str | None, typer.Option(metavar="TIME", help="[default: `history` before --until]")] = None,
    until: Annotated[str | None, typer.Option(metavar="TIME", help="[default: three hours ago]")] = None,
    step: Annotated[
        str | None, typer.Option(metavar="DURATION", help="Of the roll-ups.  [default: by the fleet's size]")
    ] = None,
    job: Annotated[str, typer.Option(metavar="NAME", help="The Prometheus job that scrapes healthmon.")] = "healthmon",
) -> None:
    """Write past metrics, for Prometheus to import."""
    settings, now = read_settings(config, url, timezone), int(time.time())
    end = min(parse_time_option("--until", until, settings), now) if until else now - _HEAD_BLOCK_SECONDS
    start = parse_time_option("--since", since, settings) if since else end - settings.history
    if start >= end:
        raise UsageError(
            f"--since must be before the end of the backfill, {format_iso_time(end)}, got {format_iso_time(start)}"
        )
    step_seconds = _parse_step(step, end - start) if step else None
    from healthmon.analysis.backfill import compute_backfill
    from healthmon.cli.output import show_progress

    with _open_output(output) as file, show_progress() as report_progress:
        result = compute_backfill(settings, start, end, job, step_seconds, report_progress)
        file.writelines(result.timeline.render_chunks())
    file_name = shlex.quote(str(output)) if output else "FILE"
    print(
        f"Wrote {result.timeline.sample_count:,} samples, with roll-ups every {format_duration(result.step)}. Next:\n"
        f"  promtool tsdb create-blocks-from openmetrics --max-block-duration=162h {file_name} PROMETHEUS_DATA_DIR\n"
        f"Prometheus deletes what is older than --storage.tsdb.retention.time (15d by default); "
        f"this goes back {format_duration(now - start)}.",
        file=sys.stderr,
    )


def _parse_step(text: str, duration: float) -> float:
    step = parse_duration_option("--step", text)
    if not _MIN_STEP <= step <= _MAX_STEP:
        raise UsageError(f"--step must be between 5m and 1d, got {text!r}")
    if duration / step > _MAX_STEP_COUNT:
        raise UsageError(
            f"--step: {text!r} exceeds the maximum of {_MAX_STEP_COUNT:,} steps; use a longer step or a later --since"
        )
    return step


@contextmanager
def _open_output(output: Path | None) -> Iterator[BinaryIO]:
    """Yield `output` opened for writing, or standard output if it is None.

    Open it before the computation, so that an invalid path is rejected immediately.
    """
    if output is None:
        yield sys.stdout.buffer
        return
    try:
        with output.open("wb") as file:
            yield file
    except OSError as error:
        raise UsageError(f"--output: cannot write {output}: {error.strerror}") from None
