"""Tests of the catalogs, the recording loader, the test servers and the no-skips hooks."""

import subprocess
import sys
from pathlib import Path

import pytest
import sqlalchemy as sa

from dev.testing.catalogs import CATALOG_DIRECTORY, create_schema
from dev.testing.servers import execute_sql
from healthmon.errors import UsageError
from tests.support.recordings import get_recording_path, load_recording, read_lines

ALL_CATALOGS = sorted(path.name.removesuffix(".json.gz") for path in CATALOG_DIRECTORY.iterdir())


@pytest.mark.parametrize("name", ALL_CATALOGS)
def test_every_catalog_can_be_created_on_sqlite_with_its_indexes(name, tmp_path):
    url = f"sqlite:///{tmp_path}/scheduler.db"
    create_schema(url, name)
    assert execute_sql(url, "select name from sqlite_master where type = 'index' and sql is not null")


def test_a_serial_id_is_the_rowid_on_sqlite_even_in_a_composite_key(tmp_path):
    url = f"sqlite:///{tmp_path}/scheduler.db"
    create_schema(url, "dolphinscheduler-3.2.2-mysql")
    [plan] = execute_sql(url, "explain query plan select * from t_ds_process_definition where id = 1")
    assert "INTEGER PRIMARY KEY" in plan.detail


def test_a_catalog_for_another_dialect_is_rejected(postgres):
    with pytest.raises(UsageError, match="describes mysql tables"):
        create_schema(postgres.build_url(), "dolphinscheduler-3.2.2-mysql")


@pytest.mark.parametrize("name", ["airflow-2.10.5-postgresql", "airflow-3.4.1-postgresql"])
@pytest.mark.parametrize("server", ["postgres", "mariadb", "mysql8", None])
def test_a_recording_loads_on_every_backend_and_new_ids_follow_it(name, server, request, tmp_path):
    url = request.getfixturevalue(server).create_database() if server else f"sqlite:///{tmp_path}/scheduler.db"
    load_recording(url, name)
    [(first_start,)] = execute_sql(url, "select min(start_date) from dag_run")
    assert str(first_start).startswith("2027-01-02 17:10:")
    jobs = read_lines(get_recording_path(name) / "job.jsonl.gz")
    [(new_id,)] = execute_sql(url, "insert into job (state) values ('new')", "select id from job where state = 'new'")
    assert new_id > max(int(job["id"]) for job in jobs)


def test_postgres_requires_a_password_from_other_users(postgres):
    postgres.execute("create user forgetful password 'right'")
    assert execute_sql(postgres.build_url(user="forgetful", password="right"), "select 1") == [(1,)]
    with pytest.raises(sa.exc.OperationalError, match="password authentication failed"):
        execute_sql(postgres.build_url(user="forgetful", password="wrong"), "select 1")


@pytest.mark.parametrize("source", ["def test_it(): pytest.skip('absent')", "pytest.importorskip('absent')"])
def test_a_skip_fails_the_run_when_skips_are_forbidden(source, tmp_path):
    (tmp_path / "test_skipping.py").write_text(f"import pytest\n{source}\n")
    result = subprocess.run(
        [sys.executable, "-m", "pytest", "-p", "tests.support.no_skips"],
        cwd=tmp_path,
        env={
            "HEALTHMON_NO_SKIPS": "1",
            "PYTHONPATH": str(Path(__file__).parents[2]),
            "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        },
        capture_output=True,
        text=True,
    )
    assert result.returncode != 0
    assert "HEALTHMON_NO_SKIPS=1 forbids skipping" in result.stdout
