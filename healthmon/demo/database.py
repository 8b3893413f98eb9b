"""The SQLite database into which `healthmon demo` writes its scenario."""

import sqlite3
from contextlib import closing
from pathlib import Path

import sqlalchemy as sa

from healthmon.demo.dolphinscheduler.definitions import DefinitionRows
from healthmon.demo.dolphinscheduler.writer import DolphinSchedulerWriter
from healthmon.demo.faults import SimulationScenario
from healthmon.demo.tables import TableWriter
from healthmon.demo.timeline import ScenarioTimeline

SCHEMA_PATH = Path(__file__).with_name("schema.sql")


class DemoDatabase:
    """A new database at `path` with the tables of DolphinScheduler 3.2.2. Not thread-safe."""

    def __init__(self, scenario: SimulationScenario, path: Path) -> None:
        with closing(sqlite3.connect(path)) as connection:
            # In WAL mode, a reader never blocks `advance_to`.
            connection.executescript(f"pragma journal_mode = wal; begin;\n{SCHEMA_PATH.read_text()}commit;")
        self._engine = sa.create_engine(sa.URL.create("sqlite", database=str(path)))
        self._tables = TableWriter(self._engine)
        definitions = DefinitionRows(scenario)
        self._writer = DolphinSchedulerWriter(ScenarioTimeline(scenario), definitions)
        with self._tables.begin_transaction():
            definitions.write_rows(self._tables)

    def advance_to(self, timestamp: float) -> None:
        """Write the rows that the scheduler would have at `timestamp`, in one transaction."""
        with self._tables.begin_transaction():
            self._writer.insert_rows(self._tables, int(timestamp), int(timestamp))
            self._writer.update_rows(self._tables, int(timestamp))

    def close(self) -> None:
        self._engine.dispose()
