"""Tests of least-privilege grants and of unreadable databases."""

from contextlib import closing
from pathlib import Path

import pytest
import sqlalchemy as sa
from msgspec.structs import replace

from dev.testing.servers import execute_sql
from healthmon.config.sources import SourceSettings
from healthmon.errors import SourceError
from healthmon.sources import open_source
from healthmon.sources.database import Database
from tests.sources.dolphinscheduler.installation import (
    FAILURE,
    VERSIONS,
    DolphinSchedulerPoller,
    build_dependent_task,
    get_timestamp,
)

GRANTS_DIRECTORY = Path(__file__).parents[3] / "deploy" / "grants"


@pytest.fixture
def restricted_database_factory():
    """A factory that opens a database as the role `healthmon`, with only the shipped grants."""
    cleanup_statements = []

    def open_restricted_database(installation, *revokes):
        script = (GRANTS_DIRECTORY / f"dolphinscheduler-{installation.engine.name}.sql").read_text()
        with installation.engine.connect().execution_options(no_parameters=True) as connection:
            if installation.engine.name == "postgresql":
                connection.exec_driver_sql(
                    "do $$ begin create role healthmon; exception when duplicate_object then null; end $$; "
                    "alter role healthmon login password 'watching'"
                )
                connection.exec_driver_sql(script)
                cleanup_statements.append((installation.url, "drop owned by healthmon"))
            else:
                connection.exec_driver_sql("drop user if exists healthmon")
                connection.exec_driver_sql("create user healthmon identified by 'watching'")
                for statement in connection.exec_driver_sql(script).scalars().all():
                    connection.exec_driver_sql(statement)
                cleanup_statements.append((installation.url, "drop user healthmon"))
            for statement in revokes:
                connection.exec_driver_sql(statement)
        url = sa.make_url(installation.url).set(username="healthmon", password="watching")
        return closing(Database(url.render_as_string(hide_password=False)))

    yield open_restricted_database
    for url, statement in cleanup_statements:
        execute_sql(url, statement)


@pytest.mark.parametrize(
    ("server", "version"),
    [*((server, version) for server in ("postgres", "mariadb") for version in VERSIONS), ("mysql8", "3.2.2")],
)
def test_the_shipped_grants_are_sufficient_and_exclude_secret_columns(
    installation_factory, restricted_database_factory, server, version
):
    installation = installation_factory(version, server)
    installation.add_workflow(1, "w>a", tasks={"w": build_dependent_task(2, 3)})
    installation.add_schedule(1, fired=0)
    run = installation.add_run(1, 0, 1, FAILURE)
    installation.add_task(run, "w", 0, 1, FAILURE)
    installation.restart_run(run, 2)
    installation.add_task(run, "w", 2, 3, FAILURE)
    installation.add_run(2, 0, 1, is_sub_process=1, test_flag=1)
    with restricted_database_factory(installation) as database:
        owner, role = (
            DolphinSchedulerPoller(connected_database, timezone=None).poll_source(get_timestamp(4))
            for connected_database in (installation.database, database)
        )
        assert (role.source.description, role.runs, role.workflows) == (
            owner.source.description,
            owner.runs,
            owner.workflows,
        )
        assert replace(role.health, database=None) == replace(owner.health, database=None)
        assert len(role.runs) == len(role.workflows) == 2
        assert database.get_column_names("t_ds_user") == {"id", "user_name"}
        assert not database.get_column_names("t_ds_task_instance") & {"task_params", "environment_config", "var_pool"}


@pytest.mark.parametrize(
    ("revoked_privilege", "expected_name"),
    [
        ("select on qrtz_triggers", "qrtz_triggers"),
        ("select (workflow_instance_id) on t_ds_task_instance", "t_ds_task_instance.workflow_instance_id"),
    ],
)
def test_the_error_names_the_table_or_column_of_a_missing_grant(
    installation_factory, restricted_database_factory, revoked_privilege, expected_name
):
    installation = installation_factory("3.4.1", "postgres")
    with (
        restricted_database_factory(installation, f"revoke {revoked_privilege} from healthmon") as database,
        pytest.raises(SourceError, match=expected_name),
    ):
        DolphinSchedulerPoller(database).poll_source(get_timestamp(0))


def test_health_tables_are_optional(installation_factory, restricted_database_factory):
    installation = installation_factory("3.2.2", "postgres")
    revoke = "revoke select on qrtz_scheduler_state, t_ds_jdbc_registry_data, t_ds_task_group from healthmon"
    with restricted_database_factory(installation, revoke) as database:
        health = DolphinSchedulerPoller(database).poll_source(get_timestamp(0)).health
    assert (health.last_seen_time, health.servers, health.pools, health.backlog) == (None, (), (), 0)


def test_version_1_is_rejected(tmp_path):
    url = f"sqlite:///{tmp_path}/old.db"
    execute_sql(url, "create table t_ds_process_instance (id integer, process_definition_id integer)")
    with pytest.raises(SourceError, match=r"1\.x"):
        open_source(SourceSettings(name="ds", url=url, timezone="UTC"))
