"""A simulated DolphinScheduler on a real PostgreSQL, with restore, purge and upgrade operations."""

from functools import cache

import sqlalchemy as sa

from dev.simulator.simulation import Simulation
from dev.testing.catalogs import get_catalog_path
from dev.testing.servers import Postgres, execute_sql
from healthmon.demo.faults import SimulationScenario
from healthmon.demo.tables import LocalTimeCache

_VERSIONS = ("3.1.2", "3.2.2", "3.4.1")
CLOCK_OVERRIDE_OPTION = "search_path=public,pg_catalog"  # the server option that `shift_clock` needs
LIVE_DATABASE, _BACKUP_DATABASE, _STAGING_DATABASE = "scheduler", "backup", "upgraded"


def shift_clock(url: str, seconds: float) -> None:
    """Offset the time of the database at `url` by `seconds`, by shadowing the built-in `clock_timestamp()`."""
    with _get_engine(url).begin() as connection:
        connection.exec_driver_sql(
            "create or replace function public.clock_timestamp() returns timestamptz language sql "
            f"as $$ select pg_catalog.clock_timestamp() + make_interval(secs => {seconds}) $$"
        )


@cache
def _get_engine(url: str) -> sa.Engine:
    return sa.create_engine(url, pool_pre_ping=True)


class CampaignScheduler:
    def __init__(self, server: Postgres, scenario: SimulationScenario, now: float) -> None:
        self.server, self._scenario, self._version_index = server, scenario, 0
        self._purged_until = 0
        self.url: str = server.build_url(LIVE_DATABASE)
        self.simulation = self._install_simulation(LIVE_DATABASE, now)
        self.create_backup()

    def close(self) -> None:
        self.simulation.close()

    def create_backup(self) -> None:
        self.server.execute(
            f"drop database if exists {_BACKUP_DATABASE}",
            f"alter database {LIVE_DATABASE} allow_connections false",
            f"select pg_terminate_backend(pid) from pg_stat_activity where datname = '{LIVE_DATABASE}'",
            f"create database {_BACKUP_DATABASE} template {LIVE_DATABASE}",
            f"alter database {LIVE_DATABASE} allow_connections true",
        )

    def restore_backup(self, clock_offset: float) -> None:
        """Replace the database with the backup. The simulation rewrites the lost rows when it next advances."""
        self.server.execute(f"create database {_STAGING_DATABASE} template {_BACKUP_DATABASE}")
        self._swap_database(clock_offset)

    def upgrade_schema(self, clock_offset: float) -> None:
        self._version_index += 1
        self._install_simulation(_STAGING_DATABASE, self.simulation.now).close()
        self._delete_purged_runs(self.server.build_url(_STAGING_DATABASE))
        self._swap_database(clock_offset)
        self.create_backup()

    def purge_runs(self, before: float) -> None:
        """Delete the successful runs that ended earlier than `before`, as the scheduler's cleanup does."""
        self._purged_until = max(self._purged_until, int(before))
        self._delete_purged_runs(self.url)

    def _delete_purged_runs(self, url: str) -> None:
        entity = "workflow" if _VERSIONS[self._version_index] >= "3.3" else "process"
        cutoff = LocalTimeCache(self._scenario.fleet.zone)[self._purged_until]
        expired_ids_query = f"select id from t_ds_{entity}_instance where state = 7 and end_time < '{cutoff}'"
        execute_sql(
            url,
            f"with gone as (delete from t_ds_{entity}_instance where id in ({expired_ids_query}) returning id) "
            f"delete from t_ds_task_instance where {entity}_instance_id in (select id from gone)",
        )

    def _install_simulation(self, database: str, now: float) -> Simulation:
        self.server.execute(f"create database {database}")
        simulation = Simulation(self._scenario).install_database(
            self.server.build_url(database), get_catalog_path(self._schema)
        )
        simulation.advance_to(now)
        return simulation

    def _swap_database(self, clock_offset: float) -> None:
        shift_clock(self.server.build_url(_STAGING_DATABASE), clock_offset)
        _get_engine(self.server.build_url(_STAGING_DATABASE)).dispose()
        self.simulation.close()
        self.server.execute(
            f"drop database {LIVE_DATABASE} with (force)",
            f"alter database {_STAGING_DATABASE} rename to {LIVE_DATABASE}",
        )
        self.simulation = Simulation(self._scenario).attach_database(self.url, self._schema)

    @property
    def _schema(self) -> str:
        return f"dolphinscheduler-{_VERSIONS[self._version_index]}-postgresql"
