"""The simulation, which writes a scenario into a scheduler's database up to a given time."""

from pathlib import Path
from typing import Self
from zlib import crc32

import sqlalchemy as sa

from dev.simulator.dolphinscheduler.versions import get_legacy_name, parse_schema_version
from dev.simulator.dolphinscheduler.writer import DayCheckpoint, VersionedWriter
from dev.simulator.tables import VersionedTableWriter
from dev.simulator.timeline import TracedTimeline
from dev.testing.catalogs import build_driver_url, create_schema
from healthmon.demo.faults import SimulationScenario

DEFAULT_SCHEMA = "dolphinscheduler-3.2.2-postgresql"

# The only table that is not the scheduler's. It lets another process resume the simulation.
_CLOCK_TABLE = sa.Table(
    "simulation_clock",
    sa.MetaData(),
    sa.Column("now", sa.BigInteger),
    sa.Column("fingerprint", sa.BigInteger),
    sa.Column("marks", sa.JSON),
)


class Simulation:
    """A simulated scheduler database. Not thread-safe.

    After `advance_to(target_time)`, the database holds the rows that the scheduler would have at `target_time`.
    """

    def __init__(self, scenario: SimulationScenario) -> None:
        self.scenario = scenario
        self.now = scenario.start - 1
        self._engine: sa.Engine | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def timeline(self) -> TracedTimeline:
        """The events under the installed scheduler version, which are the input of the test oracle."""
        return self._writer.timeline

    def get_workflow_key(self, workflow: str) -> str:
        return str(self._writer.definitions.get_workflow_code(workflow))

    def install_database(self, url: str, catalog: str | Path = DEFAULT_SCHEMA) -> Self:
        """Create the scheduler's tables and definitions in the empty database at `url`.

        `catalog` is a catalog's name, or the path of a catalog file that is named after its schema.
        """
        schema = Path(catalog).name.removesuffix(".json.gz")
        engine = self._connect_database(url, schema)
        if sa.inspect(engine).get_table_names():
            raise ValueError(f"cannot install schema {schema!r}: the database is not empty; pass the url of a new one")
        if engine.dialect.name == "sqlite":
            with engine.connect() as connection:
                connection.exec_driver_sql("PRAGMA journal_mode = WAL")  # so that a reader never blocks a step
        create_schema(url, catalog)
        _CLOCK_TABLE.create(engine)
        self._tables = VersionedTableWriter(engine, get_legacy_name)
        with self._tables.begin_transaction() as connection:
            connection.execute(
                _CLOCK_TABLE.insert().values(now=self.now, fingerprint=self._compute_fingerprint(schema))
            )
            self._writer.definitions.write_rows(self._tables)
            self._writer.update_rows(self._tables, self.now)
        return self

    def attach_database(self, url: str, schema: str = DEFAULT_SCHEMA) -> Self:
        """Resume in a database that an identical simulation wrote, by replaying its last days without writing."""
        engine = self._connect_database(url, schema)
        with engine.connect() as connection:
            clock_row = (
                connection.execute(_CLOCK_TABLE.select()).one()
                if sa.inspect(engine).has_table(_CLOCK_TABLE.name)
                else None
            )
        if clock_row is None or clock_row.fingerprint != self._compute_fingerprint(schema):
            raise ValueError(
                f"cannot attach: the database was not written by a simulation of this fleet with "
                f"start={self.scenario.start}, seed={self.scenario.seed} and schema={schema!r}"
            )
        self._tables = VersionedTableWriter(engine, get_legacy_name)
        self.now = clock_row.now
        self._writer.resume_from([DayCheckpoint(*checkpoint) for checkpoint in clock_row.marks or ()], self.now)
        return self

    def advance_to(self, target_time: float) -> None:
        """Advance the database to `target_time` in one transaction."""
        timestamp = int(target_time)
        if timestamp < self.now:
            raise ValueError(f"target_time {timestamp} is before the current simulation time {self.now}")
        with self._tables.begin_transaction() as connection:
            self._writer.insert_rows(self._tables, timestamp, timestamp)
            connection.execute(_CLOCK_TABLE.update().values(now=timestamp, marks=self._writer.checkpoints))
            self._writer.update_rows(self._tables, timestamp)
        self.now = timestamp

    def close(self) -> None:
        if self._engine:
            self._engine.dispose()

    def _connect_database(self, url: str, schema: str) -> sa.Engine:
        self._writer = VersionedWriter(self.scenario, parse_schema_version(schema))
        self._engine = sa.create_engine(build_driver_url(url), pool_pre_ping=True)
        return self._engine

    def _compute_fingerprint(self, schema: str) -> int:
        scenario = self.scenario
        return crc32(repr((schema, scenario.start, scenario.seed, list(scenario.fleet.workflows))).encode())
