"""Benchmarks of the one-shot commands, each in a new process."""

import json
import subprocess
import time
from pathlib import Path
from statistics import median

from dev.benchmarks.context import SOURCE_NAME, BenchmarkContext
from dev.benchmarks.installations.base import BenchmarkInstallation, InstallationSpec, RunOutcomeCounts
from dev.benchmarks.results import ResultTable, format_seconds
from dev.benchmarks.service import HEALTHMON_EXECUTABLE, is_responding
from dev.testing.servers import HOST, find_free_port, run_process, wait_until
from healthmon.cli.diff import EXIT_STATUS_DIFFERENT
from healthmon.demo.scenarios import DEMO_ROOT_CAUSE
from healthmon.utils.units import WEEK, format_iso_time

_TIME_BUDGET_SECONDS, _MAX_RUNS = 4, 5


def _time_command(context: BenchmarkContext, *arguments: object) -> tuple[float, str]:
    """Return the command's median duration and its output. Repeat it up to `_MAX_RUNS` times within the time budget."""
    command, durations = [HEALTHMON_EXECUTABLE, *map(str, arguments)], []
    if context.is_profiling and "--config" in command:
        profiler = (
            HEALTHMON_EXECUTABLE.with_name("python"),
            "-m",
            "cProfile",
            "-o",
            context.data_directory / f"{arguments[0]}-{context.fleet}.prof",
        )
        command = [*profiler, *command]
    while sum(durations) < _TIME_BUDGET_SECONDS and len(durations) < _MAX_RUNS:
        start_time = time.perf_counter()
        result = subprocess.run(command, capture_output=True, text=True, stdin=subprocess.DEVNULL)
        durations.append(time.perf_counter() - start_time)
        if result.returncode not in (0, EXIT_STATUS_DIFFERENT):
            raise RuntimeError(
                f"healthmon {arguments[0]} exited with status {result.returncode}:\n{result.stderr[-2000:]}"
            )
    return median(durations), result.stdout


def _prepare_installation(context: BenchmarkContext, spec: InstallationSpec) -> tuple[BenchmarkInstallation, Path]:
    installation = context.get_installation(spec)
    installation.advance_to(time.time())
    return installation, context.write_config(installation, "unused")


def measure_startup(context: BenchmarkContext, table: ResultTable) -> None:
    elapsed_seconds, stdout = _time_command(context, "--help")
    table.add_row("`--help`", format_seconds, elapsed_seconds, limit=0.15)
    table.check_equal("that the help names `serve`", "serve" in stdout, True)
    (spool := context.temporary_directory / "spool").mkdir()
    table.add_row(
        "`wrap`", format_seconds, _time_command(context, "wrap", "--spool", spool, "job", "--", "true")[0], limit=0.15
    )
    table.check_equal("that `wrap` recorded its runs", any(spool.iterdir()), True)
    listen, log_path, start_time = (
        f"{HOST}:{find_free_port()}",
        context.temporary_directory / "demo.log",
        time.perf_counter(),
    )
    with (
        log_path.open("w") as output,
        run_process([HEALTHMON_EXECUTABLE, "demo", "--listen", listen], stdout=output, stderr=output),
    ):
        wait_until(lambda: is_responding(f"http://{listen}/readyz"))
        table.add_row("`demo` to /readyz", format_seconds, time.perf_counter() - start_time, limit=5)
        wait_until(lambda: DEMO_ROOT_CAUSE in log_path.read_text())
        table.add_row("`demo` to its first page to on-call", format_seconds, time.perf_counter() - start_time, limit=5)


def measure_check(context: BenchmarkContext, table: ResultTable, spec: InstallationSpec) -> None:
    elapsed_seconds, stdout = _time_command(context, "check", "--config", _prepare_installation(context, spec)[1])
    table.add_row("`check`", format_seconds, elapsed_seconds, limit=context.get_goal(S=1.5, L=5))
    table.check_equal("that it counts the workflows", f"{spec.workflow_count:,}" in stdout, True)


def measure_report(context: BenchmarkContext, table: ResultTable, spec: InstallationSpec) -> None:
    installation, config = _prepare_installation(context, spec)
    elapsed_seconds, stdout = _time_command(
        context, "report", "--config", config, "--at", format_iso_time(installation.now), "--format", "json"
    )
    table.add_row("`report`, 7 days", format_seconds, elapsed_seconds, limit=context.get_goal(S=2, L=60))
    runs = json.loads(stdout)["totals"]["runs"]
    table.check_equal(
        "runs",
        RunOutcomeCounts(runs["succeeded"], runs["failed"]),
        installation.count_expected_outcomes(installation.now),
    )


def measure_replay(context: BenchmarkContext, table: ResultTable, spec: InstallationSpec) -> None:
    installation, config = _prepare_installation(context, spec)
    period = "--since", format_iso_time(installation.now - WEEK), "--until", format_iso_time(installation.now)
    elapsed_seconds, stdout = _time_command(context, "replay", "--config", config, *period, "--format", "json")
    table.add_row("`replay`, 7 days", format_seconds, elapsed_seconds, limit=context.get_goal(S=3, L=180))
    messages = json.loads(stdout)["messages"]
    table.check_equal("digests", sum(message["type"] == "digest" for message in messages), 7)
    notified_workflows = {incident["workflow"] for message in messages for incident in message["incidents"]}
    table.notes.append(f"It gave {len(messages):,} messages about {len(notified_workflows):,} workflows.")


def measure_diff(context: BenchmarkContext, table: ResultTable, spec: InstallationSpec) -> None:
    installation = _prepare_installation(context, spec)[0]
    config = context.write_config(
        installation,
        "mirrored",
        sources=[{"name": name, **installation.build_source_config()} for name in (SOURCE_NAME, "mirror")],
    )
    elapsed_seconds, stdout = _time_command(
        context,
        "diff",
        SOURCE_NAME,
        "mirror",
        "--config",
        config,
        "--at",
        format_iso_time(installation.now),
        "--format",
        "json",
    )
    table.add_row(
        "`diff` of the fleet with itself", format_seconds, elapsed_seconds, limit=context.get_goal(S=3, L=180)
    )
    comparison = json.loads(stdout)
    table.check_equal(
        "pairs and differences", (comparison["totals"]["pairs"], len(comparison["findings"])), (spec.workflow_count, 0)
    )


def measure_backfill(context: BenchmarkContext, table: ResultTable, spec: InstallationSpec) -> None:
    output = get_backfill_path(context, spec)
    elapsed_seconds, _ = _time_command(
        context, "backfill", "--config", _prepare_installation(context, spec)[1], "--output", output
    )
    table.add_row("`backfill`, 30 days", format_seconds, elapsed_seconds, limit=context.get_goal(S=3, L=180))
    with output.open() as lines:
        names = {line.partition("{")[0] for line in lines}
    table.check_equal("that the file is whole", "# EOF\n" in names, True)


def get_backfill_path(context: BenchmarkContext, spec: InstallationSpec) -> Path:
    return context.temporary_directory / f"{spec}.openmetrics"
