"""The soak test, which simulates months of a warehouse. Memory, store size and series count must stabilize."""

import argparse
import gzip
import multiprocessing
import resource
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import closing
from datetime import date
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NamedTuple

from dev.simulator.simulation import Simulation
from dev.testing.servers import execute_sql
from healthmon.channels.base import Channel
from healthmon.config.settings import Settings
from healthmon.demo.faults import SimulationScenario
from healthmon.demo.fleet import SimulatedFleet, SimulatedWorkflow
from healthmon.demo.random_faults import DAY, generate_random_faults
from healthmon.demo.timeline import get_midnight
from healthmon.demo.warehouse import generate_warehouse_fleet
from healthmon.model.messages import Message
from healthmon.service.replica import Replica

_RETENTION_DAYS = 30
_DELETION_DAY = 5
_POLL_INTERVAL = 2 * 3600
_MAX_GROWTH_RATIO = 0.1  # from ten days past the retention until the end
_SHORT_LIVED_PREFIX = "short_lived_"


class SoakSample(NamedTuple):
    day: int
    memory_mb: float
    store_mb: float
    series: int
    deleted_series: int


class NullChannel(Channel):
    def send_message(self, message: Message, delivered: Sequence[str] = ()) -> None:
        """Accept and discard `message`."""


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m dev.fault_injection.soak", description=__doc__)
    parser.add_argument("--workflows", type=int, default=2000)
    parser.add_argument("--days", type=int, default=90, choices=range(50, 360, 10), metavar="DAYS")
    options = parser.parse_args()
    samples = {}
    print(*SoakSample._fields, sep="\t")
    with tempfile.TemporaryDirectory(prefix="healthmon-soak-") as directory:
        for sample in _run_soak_test(Path(directory), options.workflows, options.days):
            samples[sample.day] = sample
            print(*sample, sep="\t", flush=True)
    baseline, last = samples[_RETENTION_DAYS + 10], samples[options.days]
    checks = {
        "peak memory is stable": last.memory_mb <= baseline.memory_mb * (1 + _MAX_GROWTH_RATIO),
        "the store has stopped growing": last.store_mb <= baseline.store_mb * (1 + _MAX_GROWTH_RATIO),
        "deleted workflows' series are removed": samples[0].deleted_series > last.deleted_series == 0,
    }
    for description, has_passed in checks.items():
        print(f"{description}: {'yes' if has_passed else 'NO'}")
    return not all(checks.values())


def _run_soak_test(directory: Path, workflow_count: int, days: int) -> Iterator[SoakSample]:
    url, store_path = f"sqlite:///{directory / 'scheduler.db'}", directory / "healthmon.db"
    # The simulator runs in a separate process, so that its memory is not counted.
    parent_connection, child_connection = multiprocessing.Pipe()
    multiprocessing.Process(
        target=_run_simulator, args=(child_connection, url, workflow_count, days), daemon=True
    ).start()
    child_connection.close()
    start, zone, core = parent_connection.recv()
    now = float(start)
    settings = {
        "sources": [{"name": "warehouse", "url": url, "timezone": zone}],
        "store": f"sqlite:///{store_path}",
        "poll": _POLL_INTERVAL,
        "retention": _RETENTION_DAYS * DAY,
        "core": core,
        "channels": {"sink": {"type": "log"}},
        "teams": [{"name": "data", "page": "sink", "digest": "sink"}],
    }
    with closing(Replica(Settings.model_validate(settings), lambda: now, channels={"sink": NullChannel()})) as replica:
        replica.rebalance_leases()
        for elapsed in range(0, days * DAY + 1, _POLL_INTERVAL):
            now = start + elapsed
            parent_connection.send(now)
            parent_connection.recv()
            if elapsed == _DELETION_DAY * DAY:
                _delete_short_lived_workflows(url)
            _run_jobs(replica)
            if elapsed % (10 * DAY) == 0:
                yield _collect_sample(elapsed // DAY, replica, store_path)


def _run_simulator(connection: Connection, url: str, workflow_count: int, days: int) -> None:
    permanent_fleet = generate_warehouse_fleet(workflow_count, seed=1)
    start = get_midnight(date(2026, 1, 1), permanent_fleet.zone)
    short_lived_workflows = [
        SimulatedWorkflow(f"{_SHORT_LIVED_PREFIX}{number}", "0 0 3 1-4 1 ? *")
        for number in range(workflow_count // 20 + 1)
    ]
    fleet = SimulatedFleet([*permanent_fleet.workflows.values(), *short_lived_workflows], permanent_fleet.zone)
    faults = generate_random_faults(permanent_fleet, start, start + days * DAY, seed=1)
    with Simulation(SimulationScenario(fleet, start, faults)).install_database(url) as simulation:
        connection.send((start, fleet.zone, fleet.build_core_rules()))
        while True:
            simulation.advance_to(connection.recv())
            connection.send(None)


def _delete_short_lived_workflows(url: str) -> None:
    from_clause = f"from t_ds_process_definition where name like '{_SHORT_LIVED_PREFIX}%'"
    execute_sql(
        url,
        f"delete from t_ds_schedules where process_definition_code in (select code {from_clause})",
        f"delete {from_clause}",
    )


def _run_jobs(replica: Replica) -> None:
    replica.poll_source("warehouse")
    replica.prune_store()
    for sender in replica.alert_leader.senders if replica.alert_leader else ():
        while sender.send_next_message() == 0:
            pass
    if error := replica.get_health_error() or replica.context.fleet.sources["warehouse"].error:
        sys.exit(error)


def _collect_sample(day: int, replica: Replica, store_path: Path) -> SoakSample:
    series = [
        line
        for line in gzip.decompress(replica.exposition.compressed_body).decode().splitlines()
        if not line.startswith("#")
    ]
    peak_kb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    deleted_count = sum(_SHORT_LIVED_PREFIX in line for line in series)
    return SoakSample(
        day, round(peak_kb / 1024, 1), round(store_path.stat().st_size / 2**20, 1), len(series), deleted_count
    )


if __name__ == "__main__":
    sys.exit(main())
