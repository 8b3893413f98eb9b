"""Run the whole fault campaign. The exit status is 1 if any guarantee was violated."""

import argparse
import math
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor, as_completed
from dataclasses import replace
from pathlib import Path

from dev.fault_injection.environment import CampaignConfig
from dev.fault_injection.runner import AUTUMN_START_TIME, SPRING_START_TIME, CampaignResult, run_campaign

_POSTGRES = {"has_postgres_store": True}
_REPLICAS = {"has_postgres_store": True, "replica_count": 2, "fault_count": 40}
_CONFIGURATIONS = [
    CampaignConfig("1. SQLite, spring", SPRING_START_TIME, ("airflow",), ("xxljob",), has_storm=True),
    CampaignConfig("2. SQLite, autumn", AUTUMN_START_TIME, (), ("sql",), has_cron_source=True),
    CampaignConfig("3. PostgreSQL, spring", SPRING_START_TIME, ("sql",), ("azkaban",), has_storm=True, **_POSTGRES),
    CampaignConfig("4. PostgreSQL, autumn", AUTUMN_START_TIME, (), ("airflow",), has_cron_source=True, **_POSTGRES),
    CampaignConfig("5. Two replicas, spring", SPRING_START_TIME, ("sql",), ("xxljob",), has_storm=True, **_REPLICAS),
    CampaignConfig("6. Two replicas, autumn", AUTUMN_START_TIME, ("airflow",), ("azkaban",), **_REPLICAS),
]


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m dev.fault_injection", description=__doc__)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--faults", type=int, help="the number of faults in each configuration")
    parser.add_argument("--only", type=int, nargs="+", choices=range(1, 7), help="the configurations to run")
    parser.add_argument("--max-seconds", type=float, default=math.inf, help="skip the faults that remain after this")
    options = parser.parse_args()
    configs = [
        replace(
            config,
            fault_count=options.faults or config.fault_count,
            seed=10 * options.seed + number,
            max_seconds=options.max_seconds,
        )
        for number, config in enumerate(_CONFIGURATIONS, 1)
        if number in (options.only or [number])
    ]
    started_at = time.monotonic()
    with ProcessPoolExecutor(len(configs)) as pool:
        results = [
            _print_result(future.result())
            for future in as_completed(pool.submit(run_campaign, config) for config in configs)
        ]
    fault_counts = sum((result.fault_counts for result in results), Counter[str]())
    print(f"\n{fault_counts.total()} faults in {time.monotonic() - started_at:.0f} s: {_format_counts(fault_counts)}")
    print(_format_counts(sum((result.event_counts for result in results), Counter[str]())))
    kinds = Counter(violation.partition(":")[0] for result in results for violation in result.violations)
    print(f"{kinds.total()} violations", _format_counts(kinds), sep=": " if kinds else "")
    return any(result.violations for result in results)


def _print_result(result: CampaignResult) -> CampaignResult:
    durations = result.failover_durations
    failover_summary = f"; {len(durations)} failovers within {max(durations):.0f} s" if durations else ""
    print(
        f"{result.campaign_config.name}: {result.fault_counts.total()} faults "
        f"in {result.simulated_hours:.0f} simulated hours{failover_summary}"
    )
    if result.violations:
        log_path = Path(tempfile.mkdtemp(prefix="healthmon-campaign-"), "log")
        log_path.write_text(result.log)
        print(*(f"  {problem}" for problem in result.violations), f"  see {log_path}", sep="\n", flush=True)
    return result


def _format_counts(counts: Counter[str]) -> str:
    return ", ".join(f"{name.replace('_', ' ')} {count}" for name, count in sorted(counts.items()))


if __name__ == "__main__":
    sys.exit(main())
