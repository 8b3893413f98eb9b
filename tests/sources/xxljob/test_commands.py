"""Tests of `report` and `replay` on XXL-JOB's rows."""

import json
import subprocess
import sys

from healthmon.utils.units import DAY, HOUR, format_iso_time
from tests.support.recordings import load_recording, read_expected_results, read_manifest

BASE_TIME = 1767225600  # 2026-01-01 00:00 UTC


def run_json_command(*arguments):
    command = [sys.executable, "-m", "healthmon", *map(str, arguments), "--format", "json"]
    return json.loads(subprocess.run(command, capture_output=True, check=True).stdout)


def count_fire_outcomes(url, report_time, *options):
    report = run_json_command("report", url, "--at", report_time, "--window", "30d", *options)
    return {
        job["key"]: tuple(job["fires"][key] for key in ("on_time", "late", "missed")) for job in report["workflows"]
    }


def test_each_minute_without_a_row_in_a_recorded_month_is_a_missed_fire_time(mariadb):
    url = mariadb.create_database()
    load_recording(url, "xxljob-clinic")
    actual = count_fire_outcomes(url, read_manifest("xxljob-clinic")["as_of"])
    for job in read_expected_results("xxljob-clinic")["every_minute_jobs"]["rows"]:
        on_time_count = job["minutes_with_a_row"]
        assert actual[str(job["job_id"])] == (on_time_count, 0, job["minutes_in_span"] - on_time_count)


def test_failed_dispatches_are_on_time_and_newly_enabled_jobs_have_no_misses(mariadb):
    url = mariadb.create_database()
    load_recording(url, "xxljob-wallet")
    actual = count_fire_outcomes(url, read_manifest("xxljob-wallet")["recorded_at"])
    assert actual["99"] == (79, 0, 4)
    assert tuple(map(sum, zip(*actual.values(), strict=True))) == (89, 0, 4)


def test_a_fixed_rate_is_evaluated_by_run_intervals_and_a_misfire_run_is_late(xxl):
    xxl.insert_job(2, edited=BASE_TIME - 5, schedule_type="FIX_RATE", schedule_conf="600")
    for second in (600, 1200, 2400, 3000, 3600):
        xxl.insert_log_row(2, BASE_TIME + second)
    xxl.insert_log_row(1, BASE_TIME)
    xxl.insert_log_row(1, BASE_TIME + HOUR + 200, kind="misfire")
    assert count_fire_outcomes(xxl.url, format_iso_time(BASE_TIME + HOUR + 300), "--timezone", "Asia/Shanghai") == {
        "1": (1, 1, 0),
        "2": (5, 0, 1),
    }


def test_the_fire_times_of_an_expired_cron_are_counted_up_to_a_late_last_run(xxl):
    xxl.insert_job(2, cron="0 0 9-11 1 1 ? 2026", edited=BASE_TIME)
    xxl.expire_schedule(2)
    xxl.insert_log_row(2, BASE_TIME + HOUR)
    xxl.insert_log_row(2, BASE_TIME + 3 * HOUR + 600, kind="misfire")
    assert count_fire_outcomes(xxl.url, format_iso_time(BASE_TIME + DAY), "--timezone", "Asia/Shanghai")["2"] == (
        1,
        1,
        1,
    )


def test_four_failed_rows_page_once_and_a_row_without_a_result_is_slow_once(xxl, tmp_path):
    xxl.insert_job(2)
    for hour in range(-8, 5):
        xxl.insert_log_row(2, BASE_TIME + hour * HOUR, 0 if hour == 1 else 200, duration=60)
        for attempt in range(4 if hour == 3 else 1):
            kind = "retry" if attempt else "cron"
            xxl.insert_log_row(
                1, BASE_TIME + hour * HOUR + 10 * attempt, 500 if hour == 3 else 200, kind=kind, retries=3 - attempt
            )
    config = tmp_path / "healthmon.yaml"
    source = {"name": "jobs", "url": xxl.url, "timezone": "Asia/Shanghai"}
    config.write_text(json.dumps({"sources": [source], "core": [{"project": "etl"}]}))
    replay = run_json_command(
        "replay",
        "--config",
        config,
        "--since",
        format_iso_time(BASE_TIME),
        "--until",
        format_iso_time(BASE_TIME + DAY / 5),
    )
    pages = [message for message in replay["messages"] if message["type"] == "page"]
    assert [(incident["kind"], incident["workflow"]) for page in pages for incident in page["incidents"]] == [
        ("slow", "job 2"),
        ("failed", "job 1"),
    ]
