"""Faults of the service's own database."""

import resource
import sqlite3
from contextlib import closing

import sqlalchemy as sa

from dev.fault_injection.faults.host import interrupt_next_step
from dev.fault_injection.harness import CampaignHarness


def lock_store(harness: CampaignHarness) -> None:
    if harness.store_server:
        with sa.create_engine(harness.store_url, poolclass=sa.NullPool).connect() as connection:
            connection.exec_driver_sql("lock table sources")
            _run_during_store_outage(harness)
    else:
        with closing(sqlite3.connect(harness.store_file, timeout=30)) as sqlite_connection:
            sqlite_connection.execute("begin exclusive")
            _run_during_store_outage(harness)


def stop_store(harness: CampaignHarness) -> None:
    assert harness.store_server
    interrupt_next_step(harness)
    harness.store_server.stop()
    if len(harness.replicas) > 1:
        harness.record_crash()  # the leader cannot record its last delivery, so the other replica may repeat it
    _run_during_store_outage(harness)
    harness.store_server.start()


def exhaust_store_disk(harness: CampaignHarness) -> None:
    pid = harness.replicas[0].process.pid
    limits = resource.prlimit(pid, resource.RLIMIT_FSIZE)
    interrupt_next_step(harness)
    resource.prlimit(pid, resource.RLIMIT_FSIZE, (0, limits[1]))
    _run_during_store_outage(harness)
    resource.prlimit(pid, resource.RLIMIT_FSIZE, limits)


def _run_during_store_outage(harness: CampaignHarness) -> None:
    harness.plant_outages(harness.source_names)
    harness.expect_unhealthy_service()
    harness.advance_time(should_wait_for_poll=False)
