"""Run the benchmarks of healthmon and the reference exporters on real servers. Each part prints a Markdown table."""

import argparse
import signal
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

from dev.benchmarks import commands, polling, reference_exporters, service, web_and_dashboards
from dev.benchmarks.context import FLEET_SIZES, BenchmarkContext
from dev.benchmarks.installations.airflow import AirflowBenchmarkInstallation
from dev.benchmarks.installations.base import InstallationSpec, build_installation
from dev.benchmarks.installations.dolphinscheduler import (
    DolphinSchedulerBenchmarkInstallation,
    DolphinSchedulerOnMariaDBBenchmarkInstallation,
)
from dev.benchmarks.installations.other_schedulers import (
    AzkabanBenchmarkInstallation,
    BusyXxlJobBenchmarkInstallation,
    CronBenchmarkInstallation,
    InHouseBenchmarkInstallation,
    XxlJobBenchmarkInstallation,
)
from dev.benchmarks.results import ResultTable


class BenchmarkPart(NamedTuple):
    measure: Callable[..., None]  # takes the context, the result table and the specs
    fleets: str  # the fleet sizes at which a full run measures this part
    build_specs: Callable[[BenchmarkContext], list[InstallationSpec]] = lambda context: [
        context.build_spec(DolphinSchedulerBenchmarkInstallation)
    ]


def _create_spec_builder(*installation_types: type) -> Callable[[BenchmarkContext], list[InstallationSpec]]:
    return lambda context: [context.build_spec(installation_type) for installation_type in installation_types]


def _build_scaling_specs(context: BenchmarkContext) -> list[InstallationSpec]:
    return [
        context.build_spec(
            DolphinSchedulerBenchmarkInstallation, size_factor=size_factor, history_factor=history_factor
        )
        for size_factor, history_factor in ((1, 1), (2, 1), (1, 10))
    ]


# Parts run in this order, so that consecutive parts can share a copy of an installation.
PARTS = {
    "start": BenchmarkPart(commands.measure_startup, "S", _create_spec_builder()),
    "check": BenchmarkPart(commands.measure_check, "S L"),
    "report": BenchmarkPart(commands.measure_report, "S L"),
    "replay": BenchmarkPart(commands.measure_replay, "S L"),
    "diff": BenchmarkPart(commands.measure_diff, "S L"),
    "backfill": BenchmarkPart(commands.measure_backfill, "S L"),
    "service": BenchmarkPart(service.measure_service, "S L"),
    "web": BenchmarkPart(web_and_dashboards.measure_web_pages, "S L"),
    "dashboards": BenchmarkPart(web_and_dashboards.measure_dashboards, "L"),
    "poll": BenchmarkPart(polling.measure_dolphinscheduler, "S L"),
    "scaling": BenchmarkPart(polling.measure_scaling, "M", _build_scaling_specs),
    "mariadb": BenchmarkPart(
        polling.measure_dolphinscheduler, "M", _create_spec_builder(DolphinSchedulerOnMariaDBBenchmarkInstallation)
    ),
    "airflow-service": BenchmarkPart(service.measure_service, "L", _create_spec_builder(AirflowBenchmarkInstallation)),
    "airflow-poll": BenchmarkPart(polling.measure_airflow, "M L", _create_spec_builder(AirflowBenchmarkInstallation)),
    "sources": BenchmarkPart(
        polling.measure_without_reference,
        "M",
        _create_spec_builder(
            AzkabanBenchmarkInstallation,
            XxlJobBenchmarkInstallation,
            InHouseBenchmarkInstallation,
            CronBenchmarkInstallation,
        ),
    ),
    "busy-xxljob": BenchmarkPart(
        polling.measure_without_reference, "M", _create_spec_builder(BusyXxlJobBenchmarkInstallation)
    ),
}


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m dev.benchmarks", description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"{', '.join(PARTS)} (default: all)")
    parser.add_argument("--fleet", choices=FLEET_SIZES, help="default: the fleets at which each part has goals")
    parser.add_argument("--seed", type=int, default=1, help="random seed of the fleet, faults and poll times")
    parser.add_argument("--days", type=int, default=30, help="days of history to build")
    parser.add_argument("--data", type=Path, default=Path("build/bench"), help="cache directory of built databases")
    parser.add_argument("--build", action="store_true", help="build what the parts need, and measure nothing")
    parser.add_argument("--profile", action="store_true", help="write cProfile files into --data; invalidates timings")
    arguments = parser.parse_args()
    if unknown_parts := set(arguments.parts) - PARTS.keys():
        parser.error(f"unknown PART {min(unknown_parts)!r}; expected one of {', '.join(PARTS)}")
    return arguments


def _run_part(context: BenchmarkContext, name: str) -> bool:
    """Run part `name`, print its table and return whether it passed. An exception does not stop the other parts."""
    table = ResultTable(
        f"{name}, fleet {context.fleet}, seed {context.seed}{', slowed by the profiler' * context.is_profiling}"
    )
    start_time = time.monotonic()
    try:
        PARTS[name].measure(context, table, *PARTS[name].build_specs(context))
    except Exception as error:
        traceback.print_exc()
        table.record_failure(f"part {name!r} raised {type(error).__name__}")
    print(table, flush=True)
    print(f"{name} took {time.monotonic() - start_time:.0f} s", file=sys.stderr)
    return not table.has_failure


def main() -> int:
    arguments = _parse_arguments()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the servers are stopped
    names = [name for name in PARTS if name in (arguments.parts or PARTS)]
    data_directory, is_correct = arguments.data.absolute(), True
    data_directory.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="healthmon-bench-") as temporary_directory:
        plan = [
            (
                BenchmarkContext(
                    fleet,
                    arguments.seed,
                    arguments.days,
                    data_directory,
                    Path(temporary_directory),
                    arguments.profile,
                ),
                [name for name in names if fleet in (arguments.fleet or PARTS[name].fleets).split()],
            )
            for fleet in FLEET_SIZES
        ]
        for context, part_names in plan:
            for spec in (spec for name in part_names for spec in PARTS[name].build_specs(context)):
                build_installation(spec, data_directory)
            if "airflow-poll" in part_names and context.fleet in polling.AIRFLOW_REFERENCE_FLEETS:
                reference_exporters.install_airflow_exporter(data_directory)
        for context, part_names in () if arguments.build else plan:
            with closing(context):
                is_correct &= all([_run_part(context, name) for name in part_names])  # noqa: C419
    return int(not is_correct)


if __name__ == "__main__":
    sys.exit(main())
