"""Base classes of installations whose runs follow from a formula.

SQL can therefore write the runs in bulk, and the expected counts are known.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from random import Random
from typing import Any, NamedTuple

import sqlalchemy as sa

from dev.benchmarks.installations.base import UTC_OFFSET, BenchmarkInstallation, InstallationSpec, RunOutcomeCounts
from dev.simulator.tables import VersionedTableWriter
from dev.testing.servers import execute_sql
from healthmon.demo.warehouse import MIDNIGHT_SHARE, WORKFLOWS_PER_PROJECT

MINUTE, HOUR, DAY = 60, 3600, 86400
TASK_COUNT = 10
HOURLY_SHARE, CORE_SHARE = 0.06, 0.05
FAILURE_MODULUS, RETRY_MODULUS = 101, 53
_JITTER = 5
_MAX_RUN_SECONDS = HOUR


class SyntheticJob(NamedTuple):
    id: int
    period: int
    offset_seconds: int  # after local midnight
    task_seconds: int  # the nominal duration of each task; 0 for a job that ends immediately

    @property
    def name(self) -> str:
        return f"job_{self.id}"

    @property
    def project(self) -> int:
        return 1 + self.id // WORKFLOWS_PER_PROJECT

    @property
    def crontab(self) -> str:
        hour, minute = divmod(self.offset_seconds // MINUTE, 60)
        return f"{minute if self.period > MINUTE else '*'} {hour if self.period > HOUR else '*'} * * *"

    @property
    def quartz_cron(self) -> str:
        return f"{0 if self.period > 1 else '*'} {self.crontab[:-1]}?"

    def list_fire_times(self, after: int, until: int) -> range:
        return range(after + 1 + (self.offset_seconds - UTC_OFFSET - after - 1) % self.period, until + 1, self.period)


class SyntheticRun(NamedTuple):
    """A run that starts at its fire time, with sequential tasks numbered from 0.

    The field names are the columns of the table `planned`.
    """

    due: int
    job: int
    step: int
    fails_at: int  # the index of the failing task, or TASK_COUNT
    retried: int  # 1 if its first task fails once
    ended: int

    @classmethod
    def from_job(cls, job: SyntheticJob, fire_time: int) -> "SyntheticRun":
        run_hash = fire_time // job.period + 7919 * job.id
        step = job.task_seconds and job.task_seconds + run_hash % _JITTER
        fails_at = TASK_COUNT if run_hash % FAILURE_MODULUS else run_hash % TASK_COUNT
        return cls(
            fire_time,
            job.id,
            step,
            fails_at,
            int(not run_hash % RETRY_MODULUS),
            fire_time + step * min(TASK_COUNT, fails_at + 1),
        )

    @property
    def is_failing(self) -> bool:
        return self.fails_at < TASK_COUNT


class SyntheticInstallation(BenchmarkInstallation):
    def __init__(self, spec: InstallationSpec, host: Any, build_time: int) -> None:
        super().__init__(spec, host, build_time)
        rng = Random(spec.seed)
        self.jobs = [_draw_job(rng, job_id) for job_id in range(1, spec.workflow_count + 1)]
        self._open_runs: dict[int, SyntheticRun] = {}
        self._last_id = 0

    def write_definitions(self) -> None:
        raise NotImplementedError

    def write_runs(self, runs: dict[int, SyntheticRun], timestamp: int) -> None:
        """Insert or update `runs`, keyed by id. `self.now` is still the timestamp of the previous write."""
        raise NotImplementedError

    def build_core_rules(self) -> list[dict[str, str]]:
        return [{"workflow": job.name} for job in self.jobs[: self.spec.workflow_count : round(1 / CORE_SHARE)]]

    def install_database(self) -> None:
        self.write_definitions()
        self.now = self.start
        for day in range(1, self.spec.days + 1):
            self.advance_to(self.start + day * DAY)

    def attach_database(self) -> None:
        since = self.build_time - _MAX_RUN_SECONDS
        self._last_id = sum(len(job.list_fire_times(self.start, since)) for job in self.jobs)
        self._open_runs = {
            run_id: run
            for run_id, run in self._assign_run_ids(since, self.build_time).items()
            if run.ended > self.build_time
        }

    def advance_to(self, target_time: float) -> None:
        timestamp = int(target_time)
        runs = self._open_runs | self._assign_run_ids(self.now, timestamp)
        self.write_runs(runs, timestamp)
        self._open_runs, self.now = {run_id: run for run_id, run in runs.items() if run.ended > timestamp}, timestamp

    def count_expected_outcomes(self, timestamp: float) -> RunOutcomeCounts:
        since = int(timestamp) - 7 * DAY
        runs = self._iter_runs(max(self.start, since - _MAX_RUN_SECONDS), int(timestamp))
        counts_by_failure = Counter(run.is_failing for run in runs if since < run.ended <= timestamp)
        return RunOutcomeCounts(counts_by_failure[False], counts_by_failure[True])

    def _iter_runs(self, after: int, until: int) -> Iterator[SyntheticRun]:
        return (
            SyntheticRun.from_job(job, fire_time)
            for job in self.jobs
            for fire_time in job.list_fire_times(after, until)
        )

    def _assign_run_ids(self, after: int, until: int) -> dict[int, SyntheticRun]:
        runs = dict(enumerate(sorted(self._iter_runs(after, until)), self._last_id + 1))
        self._last_id += len(runs)
        return runs


class StagingTableInstallation(SyntheticInstallation):
    """An installation that stages runs in the table `planned`, which the SQL of `build_statements` reads."""

    def __init__(self, spec: InstallationSpec, host: Any, build_time: int) -> None:
        super().__init__(spec, host, build_time)
        self.engine = sa.create_engine(self.url)

    def build_statements(self, previous_time: int, timestamp: int) -> Sequence[str]:
        raise NotImplementedError

    def install_database(self) -> None:
        execute_sql(
            self.url,
            f"create table planned (id bigint, {', '.join(f'{name} bigint' for name in SyntheticRun._fields)})",
        )
        super().install_database()
        execute_sql(self.url, "truncate table planned")

    def insert_rows(self, table: str, rows: Sequence[dict[str, Any]]) -> None:
        tables = VersionedTableWriter(self.engine)
        with tables.begin_transaction():
            tables.insert_rows(table, rows)

    def write_runs(self, runs: dict[int, SyntheticRun], timestamp: int) -> None:
        execute_sql(self.url, "truncate table planned")
        self.insert_rows("planned", [{"id": run_id, **run._asdict()} for run_id, run in runs.items()])
        with self.engine.execution_options(no_parameters=True).begin() as connection:
            for statement in self.build_statements(self.now, timestamp):
                connection.exec_driver_sql(statement)

    def close(self) -> None:
        self.engine.dispose()


def _draw_job(rng: Random, job_id: int) -> SyntheticJob:
    """Return a random job with the same distribution of fire times as the demo's warehouse."""
    if rng.random() < HOURLY_SHARE:
        return SyntheticJob(job_id, HOUR, MINUTE * rng.choice([0, 0, 0, 5, 10, 15, 30]), rng.randint(5, 20))
    minutes = 0 if rng.random() < MIDNIGHT_SHARE else 5 * rng.randint(1, 46)
    return SyntheticJob(job_id, DAY, MINUTE * minutes, rng.randint(40, 160))
