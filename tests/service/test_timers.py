"""Tests of the interval jobs, on real threads."""

import subprocess
import sys
import threading
import time
from datetime import datetime
from types import SimpleNamespace

import pytest
from apscheduler.schedulers import base

from healthmon.service import timers
from healthmon.utils.units import DAY

INTERVAL_SECONDS = 0.05
TIMEOUT_SECONDS = 10


@pytest.fixture
def scheduler():
    scheduler = timers.IntervalScheduler()
    scheduler.start_jobs()
    yield scheduler
    scheduler.stop_jobs()


def wait_for_executions(executions, count):
    assert all(executions.acquire(timeout=TIMEOUT_SECONDS) for _ in range(count))


def test_hung_jobs_do_not_overlap_or_block_another_job(scheduler):
    release_event, started_names, executions = threading.Event(), [], threading.Semaphore(0)
    names = [f"hung {number:02}" for number in range(12)]  # APScheduler's thread pool has 10 workers
    for name in names:
        scheduler.add_job(INTERVAL_SECONDS, name, lambda name=name: (started_names.append(name), release_event.wait()))
    scheduler.add_job(INTERVAL_SECONDS, "healthy", executions.release)
    wait_for_executions(executions, 5)
    assert sorted(started_names) == names
    release_event.set()


def test_a_job_that_raises_is_logged_and_runs_again(scheduler, caplog):
    executions = threading.Semaphore(0)
    scheduler.add_job(INTERVAL_SECONDS, "faulty", lambda: (executions.release(), 1 / 0))
    wait_for_executions(executions, 2)
    assert "the faulty job failed" in caplog.text and "ZeroDivisionError" in caplog.text


def test_a_triggered_job_runs_before_its_interval_ends(scheduler):
    executions = threading.Semaphore(0)
    scheduler.add_job(DAY, "daily", executions.release)
    wait_for_executions(executions, 1)
    for _ in range(100):  # a trigger is ignored until the first execution's thread has ended
        scheduler.trigger_job("daily")
        if executions.acquire(timeout=0.1):
            return
    pytest.fail("the triggered job did not run")


@pytest.mark.parametrize("step_seconds", [-DAY, 365 * DAY])
def test_a_clock_step_causes_no_stall_and_no_burst(scheduler, monkeypatch, step_seconds):
    executions, execution_times = threading.Semaphore(0), []
    scheduler.add_job(INTERVAL_SECONDS, "job", executions.release)
    scheduler.add_job(INTERVAL_SECONDS, "recorder", lambda: execution_times.append(time.monotonic()))
    wait_for_executions(executions, 1)

    class SteppedDatetime(datetime):
        @classmethod
        def now(cls, tz=None):
            return datetime.fromtimestamp(time.time() + step_seconds, tz)

    monkeypatch.setattr(base, "datetime", SteppedDatetime)
    monkeypatch.setattr(timers, "time", SimpleNamespace(time=lambda: time.time() + step_seconds))
    wait_for_executions(executions, 5)
    assert len(execution_times) <= (time.monotonic() - execution_times[0]) / INTERVAL_SECONDS + 3


def test_a_hung_job_does_not_block_process_exit():
    code = """
import threading
from healthmon.service.timers import IntervalScheduler
scheduler, started_event = IntervalScheduler(), threading.Event()
scheduler.add_job(1, "hung", lambda: (started_event.set(), threading.Event().wait()))
scheduler.start_jobs()
started_event.wait()
scheduler.stop_jobs()
"""
    assert subprocess.run([sys.executable, "-c", code], timeout=3 * TIMEOUT_SECONDS).returncode == 0
