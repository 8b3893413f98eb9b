"""Faults of the schedulers' databases and of cron's spool."""

import os
import signal
import time

from dev.fault_injection.checker.records import Symptom
from dev.fault_injection.environment import WAREHOUSE, get_source_name
from dev.fault_injection.harness import CampaignHarness
from dev.fault_injection.installations import CronInstallation
from dev.fault_injection.workload import HOUR


def restart_source(harness: CampaignHarness) -> None:
    server = harness.random.choice(harness.source_servers)
    harness.plant_outages(name for name, login in harness.logins.items() if login.server is server)
    harness.step_time()
    server.stop()
    time.sleep(harness.random.uniform(0, 1.5))
    server.start()
    for source in harness.sources.values():
        source.installation.close_connections()


def reject_source_logins(harness: CampaignHarness) -> None:
    name, login = harness.random.choice(list(harness.logins.items()))
    harness.plant_outages([name])
    login.set_locked(True)
    login.terminate_sessions()
    advance_without_source(harness, name)
    login.set_locked(False)


def suspend_source(harness: CampaignHarness) -> None:
    name, login = harness.random.choice(list(harness.logins.items()))
    harness.plant_outages([name])
    # MariaDB is one process, so the simulated scheduler cannot write to it either, and the time must not advance.
    pids, harness.is_scheduler_running = login.list_server_pids(), login.is_postgres
    for pid in pids:
        os.kill(pid, signal.SIGSTOP)
    try:
        harness.expect_unhealthy_service()
        if login.is_postgres:
            advance_without_source(harness, name)
    finally:
        for pid in pids:
            os.kill(pid, signal.SIGCONT)
    harness.is_scheduler_running = True


def restore_source_backup(harness: CampaignHarness) -> None:
    for symptom in Symptom.SOURCE_DOWN, Symptom.SCHEDULER_DOWN:
        harness.plant_outages([WAREHOUSE], symptom)
    harness.scheduler.create_backup()
    harness.advance_time(should_wait_for_poll=True)
    harness.is_scheduler_running = False
    harness.scheduler.restore_backup(harness.clock_offset)
    harness.wait_for_poll()
    harness.is_scheduler_running = True
    harness.step_time()


def purge_source(harness: CampaignHarness) -> None:
    harness.scheduler.purge_runs(harness.now - harness.random.choice([60, HOUR, 4 * HOUR]))
    harness.advance_time(should_wait_for_poll=True)


def upgrade_source(harness: CampaignHarness) -> None:
    harness.plant_outages([WAREHOUSE])
    harness.scheduler.upgrade_schema(harness.clock_offset)
    harness.advance_time(should_wait_for_poll=True)


def unmount_spool(harness: CampaignHarness) -> None:
    source = harness.sources[get_source_name("cron")]
    assert isinstance(source.installation, CronInstallation)
    harness.plant_outages([source.name])
    source.installation.set_spool_mounted(False)
    advance_without_source(harness, source.name)
    source.installation.set_spool_mounted(True)


def advance_without_source(harness: CampaignHarness, name: str) -> None:
    """Advance the time, and wait for the polls of every source except `name`."""
    harness.unreadable_sources.add(name)
    harness.advance_time(should_wait_for_poll=True)
    harness.unreadable_sources.clear()
