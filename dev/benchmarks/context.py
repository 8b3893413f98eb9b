"""The options and running installations that the parts of one benchmark run share."""

import cProfile
import gc
import json
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from dev.benchmarks.installations.base import ZONE, BenchmarkInstallation, InstallationSpec, start_installation_copy
from healthmon.cli import GC_THRESHOLDS

FLEET_SIZES = {"S": 150, "M": 2_000, "L": 20_000, "2L": 40_000}
SOURCE_NAME = "bench"
POLL_SECONDS = 15


@contextmanager
def isolate_garbage_collection() -> Iterator[None]:
    """Apply the CLI's garbage collection thresholds, and exclude the simulator's objects from collection."""
    gc.collect()
    gc.freeze()
    gc.set_threshold(*GC_THRESHOLDS)
    yield
    gc.unfreeze()


@dataclass
class BenchmarkContext:
    fleet: str
    seed: int
    days: int
    data_directory: Path
    temporary_directory: Path
    is_profiling: bool
    _installations: dict[InstallationSpec, BenchmarkInstallation] = field(default_factory=dict)
    _exit_stack: ExitStack = field(default_factory=ExitStack)

    def build_spec(
        self, installation_type: type[BenchmarkInstallation], *, size_factor: int = 1, history_factor: int = 1
    ) -> InstallationSpec:
        return InstallationSpec(
            installation_type, FLEET_SIZES[self.fleet] * size_factor, self.seed, self.days * history_factor
        )

    def get_goal(self, **goals_by_fleet: float) -> float | None:
        return goals_by_fleet.get(self.fleet)

    def get_installation(self, spec: InstallationSpec) -> BenchmarkInstallation:
        """Return a running copy of `spec`. Consecutive parts share it, and only one copy runs at a time."""
        if spec not in self._installations:
            self.close()
            self._installations[spec] = self._exit_stack.enter_context(
                start_installation_copy(spec, self.data_directory)
            )
        return self._installations[spec]

    def close(self) -> None:
        self._installations.clear()
        self._exit_stack.close()

    def write_config(self, installation: BenchmarkInstallation, store: str, **settings: Any) -> Path:
        """Write a config file with the installation's core rules and `settings`, and return its path.

        Config files of one installation with the same `store` name share a store.
        """
        path = self.temporary_directory / f"{installation.spec}-{store}.yaml"
        defaults = {
            "sources": [{"name": SOURCE_NAME, **installation.build_source_config()}],
            "store": f"sqlite:///{installation.host.data_directory.parent / store}.db",
            "poll": f"{POLL_SECONDS}s",
            "core": installation.build_core_rules(),
            "digest": {"timezone": ZONE},
        }
        path.write_text(json.dumps(defaults | settings, indent=1))
        return path

    @contextmanager
    def start_profiler(self, name: str) -> Iterator[cProfile.Profile | ExitStack]:
        """Yield a reusable context manager that profiles the enclosed code if `is_profiling` is set."""
        if not self.is_profiling:
            yield ExitStack()
            return
        yield (profile := cProfile.Profile())
        profile.dump_stats(path := self.data_directory / f"{name}.prof")
        print(f"wrote {path}", file=sys.stderr)
