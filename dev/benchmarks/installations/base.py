"""The base class of installations, and the functions that build, cache and restore one."""

import json
import shutil
import sys
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from dev.benchmarks.servers import DATABASE, PASSWORD, READER_USER, BenchmarkHost
from healthmon.utils.units import DAY

ZONE = "Asia/Shanghai"
UTC_OFFSET = 8 * 3600
CACHE_TTL_SECONDS = 14 * int(DAY)  # faults are generated only this far ahead of the build time


class RunOutcomeCounts(NamedTuple):
    succeeded: int
    failed: int


@dataclass(frozen=True)
class InstallationSpec:
    installation_type: type["BenchmarkInstallation"]
    workflow_count: int
    seed: int
    days: int = 30

    @property
    def label(self) -> str:
        """The installation type's name in result tables and cache directory names."""
        return self.installation_type.__name__.removesuffix("BenchmarkInstallation")

    def __str__(self) -> str:
        return f"{self.label}-{self.workflow_count}-{self.days}d-seed{self.seed}"


class BenchmarkInstallation:
    host_type: type[BenchmarkHost]

    def __init__(self, spec: InstallationSpec, host: Any, build_time: int) -> None:
        self.spec, self.host, self.build_time = spec, host, build_time
        self.start = build_time - spec.days * int(DAY)
        self.now = build_time

    @property
    def url(self) -> str:
        """The database URL of the superuser."""
        return self.host.build_url(DATABASE)

    def build_source_config(self) -> dict[str, Any]:
        """Return the installation's entry under `sources`, without a name."""
        return {"url": self.host.build_url(DATABASE, READER_USER, PASSWORD), "timezone": ZONE}

    def build_core_rules(self) -> list[dict[str, str]]:
        raise NotImplementedError

    def install_database(self) -> None:
        """Write the definitions, and the history up to `build_time`."""
        raise NotImplementedError

    def attach_database(self) -> None:
        """Resume the simulation from `build_time`."""
        raise NotImplementedError

    def advance_to(self, target_time: float) -> None:
        raise NotImplementedError

    def count_expected_outcomes(self, timestamp: float) -> RunOutcomeCounts:
        """Return the expected run counts of the seven days up to `timestamp`, which must be close to `now`."""
        raise NotImplementedError

    def fail_core_workflow(self) -> str:
        """Make a core workflow fail, and return its name."""
        raise NotImplementedError

    def start_canary(self) -> str:
        """Ensure that a second core workflow is running, and return its name."""
        raise NotImplementedError

    def fail_last_retry(self, canary: str) -> None:
        """Mark the last attempt of `canary` as failed. The run's row is unchanged, as before the scheduler reacts."""
        raise NotImplementedError

    def close(self) -> None:
        pass

    @contextmanager
    def advance_in_background(self) -> Iterator[None]:
        """Advance the installation to the real time once per second, in a background thread."""
        stop_event = threading.Event()

        def advance_until_stopped() -> None:
            while not stop_event.wait(1):
                self.advance_to(time.time())

        self.advance_to(time.time())
        with ThreadPoolExecutor(1) as pool:
            future = pool.submit(advance_until_stopped)
            try:
                yield
            finally:
                stop_event.set()
            future.result()


def build_installation(spec: InstallationSpec, data_directory: Path) -> int:
    """Build an installation unless the cache has an unexpired one. Return the timestamp at which its history ends."""
    directory, build_time = data_directory / str(spec), int(time.time())
    build_time_path = directory / "built.json"
    if (
        build_time_path.exists()
        and (cached_build_time := json.loads(build_time_path.read_text())) > build_time - CACHE_TTL_SECONDS
    ):
        return cached_build_time
    print(f"building {spec}", file=sys.stderr)
    shutil.rmtree(directory, ignore_errors=True)
    directory.mkdir(parents=True)
    with spec.installation_type.host_type() as host:
        host.prepare_database()
        with closing(spec.installation_type(spec, host, build_time)) as installation:
            installation.install_database()
        host.finalize_data_directory()
        shutil.move(host.data_directory, directory / "data")
    build_time_path.write_text(json.dumps(build_time))
    print(f"built {spec} in {time.time() - build_time:.0f} s", file=sys.stderr)
    return build_time


@contextmanager
def start_installation_copy(spec: InstallationSpec, data_directory: Path) -> Iterator[BenchmarkInstallation]:
    """Yield a running copy of the cached installation, so that a benchmark may advance its clock or inject faults."""
    build_time, copy_start_time = build_installation(spec, data_directory), time.monotonic()
    with (
        spec.installation_type.host_type(data_directory / str(spec) / "data") as host,
        closing(spec.installation_type(spec, host, build_time)) as installation,
    ):
        installation.attach_database()
        print(f"started a copy of {spec} in {time.monotonic() - copy_start_time:.0f} s", file=sys.stderr)
        yield installation
