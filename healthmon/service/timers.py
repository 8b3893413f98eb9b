"""Interval jobs on APScheduler.

They continue after a clock step, and a job that hangs does not block process exit.
"""

import logging
import threading
import time
from collections.abc import Callable
from datetime import UTC, datetime, timedelta

from apscheduler.schedulers.background import BackgroundScheduler
from apscheduler.triggers.base import BaseTrigger

logger = logging.getLogger(__name__)


class IntervalScheduler:
    """Run jobs at fixed intervals. Each job first runs at startup, and its executions never overlap."""

    def __init__(self) -> None:
        self._scheduler = BackgroundScheduler(timezone=UTC, job_defaults={"misfire_grace_time": None})
        self._job_threads: dict[str, threading.Thread] = {}
        self._stop_event = threading.Event()
        self._clock_monitor = threading.Thread(target=self._monitor_clock, daemon=True)

    def add_job(self, seconds: float, name: str, job: Callable[[], None]) -> None:
        self._scheduler.add_job(
            self._start_job_thread,
            _IntervalTrigger(seconds),
            args=(name, job),
            id=name,
            name=name,
            next_run_time=_get_current_time(),
        )

    def trigger_job(self, name: str) -> None:
        if job := self._scheduler.get_job(name):
            job.modify(next_run_time=_get_current_time())

    def start_jobs(self) -> None:
        self._scheduler.start()
        self._clock_monitor.start()

    def stop_jobs(self) -> None:
        self._stop_event.set()
        self._clock_monitor.join()
        self._scheduler.shutdown()

    def _start_job_thread(self, name: str, job: Callable[[], None]) -> None:
        """Run `job` in a daemon thread, unless its previous execution is still running.

        In APScheduler's thread pool, a job that hangs would occupy a worker and block process exit.
        """
        if name not in self._job_threads or not self._job_threads[name].is_alive():
            self._job_threads[name] = threading.Thread(target=_run_job, args=(name, job), name=name, daemon=True)
            self._job_threads[name].start()

    def _monitor_clock(self) -> None:
        """Trigger each job whose next run time is more than one interval in the future.

        APScheduler uses the wall clock, so a backward step would delay every job by the size of the step.
        """
        while not self._stop_event.wait(1.0):
            for job in self._scheduler.get_jobs():
                if job.next_run_time > _get_current_time() + job.trigger.interval:
                    self.trigger_job(job.id)


class _IntervalTrigger(BaseTrigger):  # type: ignore[misc]
    """An interval trigger that omits the fire times skipped by a forward clock step, which APScheduler's would list."""

    def __init__(self, seconds: float) -> None:
        self.interval = timedelta(seconds=seconds)

    def get_next_fire_time(self, previous_fire_time: datetime | None, now: datetime) -> datetime:
        next_fire_time = (previous_fire_time or now) + self.interval
        return next_fire_time if next_fire_time > now else now + self.interval


def _run_job(name: str, job: Callable[[], None]) -> None:
    try:
        job()
    except Exception:
        logger.exception("the %s job failed", name)


def _get_current_time() -> datetime:
    return datetime.fromtimestamp(time.time(), UTC)
