"""Drives an XXL-JOB admin through its HTTP API, and records what happened. It imports nothing from healthmon.

Each step states the runs that it causes. A run is recorded only once the admin's API lists its log rows with the
stated result codes.
"""

import math
import signal
import time
from collections import Counter
from datetime import datetime

APPLICATION_NAME = "warehouse"
SECOND_FIRE_DELAY = 10
FIXED_RATE_SECONDS = 15

# The (trigger_code, handle_code) of a log row. None matches any code.
OPEN = (200, 0)
SUCCEEDED = (200, 200)
FAILED = (200, 500)
TIMED_OUT = (200, 502)
DISPATCH_FAILED = (500, 0)
SUCCEEDED_AFTER_DISPATCH_TIMEOUT = (500, 200)
SUCCEEDED_AFTER_ANY_DISPATCH = (None, 200)


def wait_until(get_value, description, timeout=180):
    """Return the first true result of `get_value`. It polls once a second, since each call is an API request."""
    deadline = time.monotonic() + timeout
    while not (value := get_value()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"timed out after {timeout} s waiting for {description}")
        time.sleep(1)
    return value


def choose_fire_time(lead_seconds):
    """Return an epoch time at least `lead_seconds` ahead whose minute also contains the second fire time."""
    return math.ceil((time.time() + lead_seconds) / 20) * 20


class XxlJobScenario:
    """Call the public methods in the order in which they are defined."""

    def __init__(self, admin, executors, schedule_zone):
        self._admin, self._executors, self._schedule_zone = admin, executors, schedule_zone
        self.jobs = {}
        self._event_times = {}

    def register_executor(self):
        if self._admin.find_group(APPLICATION_NAME):
            raise RuntimeError(f"the admin already has the group {APPLICATION_NAME!r}; expected a fresh database")
        self._group_id = self._admin.create_group(APPLICATION_NAME, self._executors.access_token)
        self._executor = self._executors.start_executor(APPLICATION_NAME)
        self._wait_for_addresses(self._executor)
        self._create_job("warm_up", "succeed")
        self._warm_up_executors(self._executor)

    def create_jobs(self, fire_time):
        """Create the jobs, most of which fire once a day at the epoch time `fire_time`."""
        once, twice = [fire_time], [fire_time, fire_time + SECOND_FIRE_DELAY]
        self._create_job("ads_revenue", "succeed")
        self._create_job("dwd_orders", "succeed", childJobId=self._get_id("ads_revenue"))
        self._create_job("ods_orders", "fail_once", once, childJobId=self._get_id("dwd_orders"))
        self._create_job("retry_succeeds", "fail_once", once, executorFailRetryCount=2)
        self._create_job("retries_exhausted", "fail", once, executorFailRetryCount=2)
        self._create_job("timed_out", "wait_for_release", once, executorTimeout=2)
        self._create_job("missing_handler", "not_deployed", once)
        self._create_job("killed", "wait_for_release", twice)
        self._create_job("killed_and_retried", "wait_for_release", once, executorFailRetryCount=1)
        self._create_job("serial_execution", "wait_for_release", twice)
        self._create_job("discard_later", "wait_for_release", twice, executorBlockStrategy="DISCARD_LATER")
        self._create_job("cover_early", "wait_for_release", twice, executorBlockStrategy="COVER_EARLY")
        self._create_job("result_lost", "wait_for_release", once)
        self._create_job("expired_cron", "succeed", once, is_recurring=False)
        self._create_job("stopped_child", "succeed", [fire_time + 12 * 3600])
        self._create_job("parent_of_stopped", "succeed", once, childJobId=self._get_id("stopped_child"))
        self._create_job("fixed_rate", "succeed", scheduleType="FIX_RATE", scheduleConf=FIXED_RATE_SECONDS)
        self._create_job("dispatch_timeout", "succeed")
        self._create_job("connection_refused", "succeed")
        self._create_job(
            "sharded", "fail_second_shard", executorRouteStrategy="SHARDING_BROADCAST", executorFailRetryCount=1
        )
        self._create_job("executor_shutdown", "wait_for_release")
        self._create_job("still_open", "wait_for_release")

    def run_scheduled_jobs(self):
        self._admin.start_schedule(self._get_id("fixed_rate"))
        self._record_run("ods_orders", "scheduled", "failed", FAILED, blocked=2)
        self._record_run("retry_succeeds", "scheduled", "succeeded", FAILED, SUCCEEDED)
        self._record_run("retries_exhausted", "scheduled", "failed", FAILED, FAILED, FAILED)
        self._record_run("timed_out", "scheduled", "failed", TIMED_OUT)
        self._record_run("missing_handler", "scheduled", "failed", DISPATCH_FAILED)
        self._record_run("expired_cron", "scheduled", "succeeded", SUCCEEDED)
        self._record_run("parent_of_stopped", "scheduled", "succeeded", SUCCEEDED)
        self._record_run("stopped_child", "triggered", "succeeded", SUCCEEDED)
        self._stop_schedule("stopped_child")
        self._stop_schedule("fixed_rate")

    def run_block_strategies(self):
        for name, second_row in (("serial_execution", OPEN), ("discard_later", DISPATCH_FAILED)):
            self._wait_for_rows(name, OPEN, second_row)
            self._executors.release_job(self._get_id(name))
            self._record_run(name, "scheduled", "succeeded", SUCCEEDED)
        self._record_run("serial_execution", "scheduled", "succeeded", SUCCEEDED)
        self._record_run("discard_later", "scheduled", "discarded", DISPATCH_FAILED)
        self._record_run("cover_early", "scheduled", "failed", FAILED)
        self._executors.release_job(self._get_id("cover_early"))
        self._record_run("cover_early", "scheduled", "succeeded", SUCCEEDED)

    def kill_runs(self):
        """Kill a run that has another queued behind it, and a run that has a retry left."""
        self._admin.kill_run(self._wait_for_rows("killed", OPEN, OPEN)[0]["id"])
        self._record_event("killed")
        self._record_run("killed", "scheduled", "killed", FAILED)
        self._record_run("killed", "scheduled", "killed", FAILED)
        self._admin.kill_run(self._wait_for_rows("killed_and_retried", OPEN)[0]["id"])
        self._wait_for_rows("killed_and_retried", FAILED, OPEN)
        self._executors.release_job(self._get_id("killed_and_retried"))
        self._record_run("killed_and_retried", "scheduled", "succeeded", FAILED, SUCCEEDED)

    def rerun_failed_parent(self):
        self._record_event("rerun")
        self._admin.trigger_job(self._get_id("ods_orders"))
        self._record_run("ods_orders", "manual", "succeeded", SUCCEEDED)
        self._record_run("dwd_orders", "triggered", "succeeded", SUCCEEDED)
        self._record_run("ads_revenue", "triggered", "succeeded", SUCCEEDED)

    def suspend_executor(self):
        """Suspend the executor, so that a dispatch times out."""
        self._executor.process.send_signal(signal.SIGSTOP)
        self._admin.trigger_job(self._get_id("dispatch_timeout"))
        self._wait_for_rows("dispatch_timeout", DISPATCH_FAILED)

    def resume_executor(self):
        """Resume the executor, which then runs the job whose dispatch timed out."""
        self._executor.process.send_signal(signal.SIGCONT)
        self._record_run("dispatch_timeout", "manual", "succeeded", SUCCEEDED_AFTER_DISPATCH_TIMEOUT)

    def kill_executor(self):
        """Kill the only executor, and dispatch to it both before and after the admin has deregistered it."""
        self._wait_for_rows("result_lost", OPEN)
        self._executor.process.kill()
        self._executor.process.wait()
        self._record_event("executor_killed")
        self._admin.trigger_job(self._get_id("connection_refused"))
        self._record_run("connection_refused", "manual", "failed", DISPATCH_FAILED)
        self._wait_for_addresses()
        self._record_event("executor_deregistered")
        fire_time = choose_fire_time(20)
        names = ("no_executor_a", "no_executor_b", "no_executor_c")
        for name in names:
            self._create_job(name, "succeed", [fire_time])
        for name in names:
            self._record_run(name, "scheduled", "failed", DISPATCH_FAILED)

    def start_replacement_executors(self):
        """Start two executors at new addresses, broadcast to both, and shut one down during a run."""
        self._executor, second_executor = (self._executors.start_executor(APPLICATION_NAME) for _ in range(2))
        self._wait_for_addresses(self._executor, second_executor)
        self._record_event("executors_registered")
        self._warm_up_executors(self._executor, second_executor)
        self._admin.trigger_job(self._get_id("sharded"))
        self._record_run("sharded", "manual", "failed", SUCCEEDED, FAILED, FAILED)
        job_id = self._get_id("executor_shutdown")
        self._admin.trigger_job(job_id, second_executor.address)
        wait_until(lambda: self._executors.has_started(job_id), "executor_shutdown to start")
        second_executor.process.terminate()
        self._record_run("executor_shutdown", "manual", "failed", FAILED)
        self._wait_for_addresses(self._executor)

    def wait_for_lost_result(self):
        """Wait until the admin fails the killed executor's run, which it does ten minutes after the dispatch."""
        self._record_run("result_lost", "scheduled", "failed", FAILED, timeout=15 * 60)

    def leave_runs_open(self):
        """Leave one run running and another queued behind it."""
        for _ in range(2):
            self._admin.trigger_job(self._get_id("still_open"))
            self._record_run("still_open", "manual", "open", OPEN)

    def build_expected_results(self):
        """Return the record of the scenario, after checking that the admin lists no row outside it."""
        for _ in self._list_unrecorded_rows("fixed_rate"):
            self._record_run("fixed_rate", "scheduled", "succeeded", SUCCEEDED)
        for name, job in self.jobs.items():
            if rows := self._list_unrecorded_rows(name):
                raise RuntimeError(f"job {name!r} has log rows that no step caused: {rows}")
            job["is_schedule_enabled"] = bool(self._admin.get_job(self._group_id, job["id"])["triggerStatus"])
            job["expected_counts"] = _count_outcomes(job["runs"])
        return {"application": APPLICATION_NAME, "event_times": self._event_times, "jobs": self.jobs}

    def _create_job(self, name, handler, fire_times=(), *, is_recurring=True, **fields):
        if fire_times:
            first = datetime.fromtimestamp(fire_times[0], self._schedule_zone)
            seconds = ",".join(str(fire_time % 60) for fire_time in fire_times)
            date = "* * ?" if is_recurring else f"{first.day} {first.month} ? {first.year}"
            fields |= {"scheduleType": "CRON", "scheduleConf": f"{seconds} {first.minute} {first.hour} {date}"}
        job_id = self._admin.create_job(self._group_id, name, handler, **fields)
        self.jobs[name] = {"id": job_id, "handler": handler, "fire_times": list(fire_times), "runs": []}
        if fire_times:
            self._admin.start_schedule(job_id)
            next_fire_time = self._admin.get_job(self._group_id, job_id)["triggerNextTime"] // 1000
            if next_fire_time != fire_times[0]:
                raise RuntimeError(
                    f"job {name!r} next fires at {next_fire_time}, expected {fire_times[0]}; "
                    f"check that the zone of the admin's JVM is {self._schedule_zone}"
                )

    def _warm_up_executors(self, *executors):
        """Run a job on each of `executors`, since a JVM's first request can outlast the admin's dispatch timeout."""
        for executor in executors:
            self._admin.trigger_job(self._get_id("warm_up"), executor.address)
            self._record_run("warm_up", "manual", "succeeded", SUCCEEDED_AFTER_ANY_DISPATCH)

    def _stop_schedule(self, name):
        self._admin.stop_schedule(self._get_id(name))
        self._record_event(f"{name}_stopped")

    def _get_id(self, name):
        return self.jobs[name]["id"]

    def _record_event(self, name):
        self._event_times[name] = int(time.time())

    def _record_run(self, name, origin, state, *expected_codes, blocked=0, timeout=180):
        """Record a run of job `name` that consists of its next log rows, which must reach `expected_codes`."""
        rows = self._wait_for_rows(name, *expected_codes, timeout=timeout)
        attempts = [
            {
                "log_id": row["id"],
                "shard": row["executorShardingParam"],
                "trigger_code": row["triggerCode"],
                "handle_code": row["handleCode"],
            }
            for row in rows
        ]
        self.jobs[name]["runs"].append({"origin": origin, "state": state, "blocked": blocked, "attempts": attempts})

    def _wait_for_rows(self, name, *expected_codes, timeout=180):
        def get_matching_rows():
            rows = self._list_unrecorded_rows(name)[: len(expected_codes)]
            return len(rows) == len(expected_codes) and all(map(_has_codes, rows, expected_codes)) and rows

        return wait_until(get_matching_rows, f"rows of job {name!r} with the codes {expected_codes}", timeout)

    def _list_unrecorded_rows(self, name):
        recorded_ids = {attempt["log_id"] for run in self.jobs[name]["runs"] for attempt in run["attempts"]}
        return [
            row for row in self._admin.list_logs(self._group_id, self._get_id(name)) if row["id"] not in recorded_ids
        ]

    def _wait_for_addresses(self, *executors):
        expected = {executor.address for executor in executors}
        wait_until(
            lambda: set(self._admin.find_group(APPLICATION_NAME)["registryList"] or ()) == expected,
            f"the registered executors to be {sorted(expected)}",
            timeout=300,
        )


def _has_codes(row, expected_codes):
    trigger_code, handle_code = expected_codes
    return trigger_code in (None, row["triggerCode"]) and handle_code == row["handleCode"]


def _count_outcomes(runs):
    """Return the run and task counts of one job. A task is one shard, judged by its last attempt."""
    run_counts = Counter("killed" if run["state"] == "discarded" else run["state"] for run in runs)
    task_counts = dict.fromkeys(("succeeded", "failed", "retried", "blocked"), 0)
    for run in runs:
        task_counts["blocked"] += run["blocked"]
        for shard in {attempt["shard"] for attempt in run["attempts"]}:
            handle_codes = [attempt["handle_code"] for attempt in run["attempts"] if attempt["shard"] == shard]
            task_counts["retried"] += len(handle_codes) > 1
            if run["state"] in ("succeeded", "failed"):
                task_counts["succeeded" if handle_codes[-1] == 200 else "failed"] += 1
    return {
        "runs": {state: run_counts[state] for state in ("succeeded", "failed", "killed", "open")},
        "tasks": task_counts,
    }
