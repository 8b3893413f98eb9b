"""Tests of the store's backup and restore."""

import sqlite3
import subprocess
from contextlib import closing

from dev.testing.servers import find_program
from healthmon.utils.units import HOUR
from tests.service.harness import ServiceHarness


def assert_resumes_from_backup(original_url, create_backup, restored_url):
    harness = ServiceHarness(original_url)
    harness.start_replica()
    harness.add_run("pay")
    harness.run_jobs()
    create_backup()
    harness.add_run("ship")
    harness.run_jobs()
    harness.stop_replicas()
    harness.settings = harness.settings.model_copy(update={"store": restored_url})
    harness.restart_replica(downtime=60)
    assert harness.pager.notifications == [("page", ["pay"]), ("page", ["ship"]), ("page", ["ship"])]
    harness.run_jobs(9 * HOUR)
    harness.stop_replicas()
    assert harness.mail.notifications == [("digest", ["pay", "ship"])]


def test_service_resumes_from_a_copy_of_a_running_sqlite_store(tmp_path):
    def create_backup():
        with closing(sqlite3.connect(tmp_path / "a.db")) as live, closing(sqlite3.connect(tmp_path / "b.db")) as copy:
            live.backup(copy)

    assert_resumes_from_backup(f"sqlite:///{tmp_path}/a.db", create_backup, f"sqlite:///{tmp_path}/b.db")


def test_service_resumes_from_a_dump_of_a_running_postgresql_store(postgres, tmp_path):
    urls, dump = [postgres.create_database(), postgres.create_database()], tmp_path / "copy.dump"
    live, empty = (url.replace("+psycopg", "") for url in urls)

    def create_backup():
        subprocess.run([find_program("pg_dump"), "-Fc", "-f", dump, live], check=True)
        subprocess.run([find_program("pg_restore"), "-d", empty, dump], check=True)

    assert_resumes_from_backup(urls[0], create_backup, urls[1])
