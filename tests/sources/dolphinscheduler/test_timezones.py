"""Tests of the detection of DolphinScheduler's time zone."""

from datetime import UTC, datetime

import pytest

from healthmon.errors import SourceError
from tests.sources.dolphinscheduler.installation import MIDNIGHT, SHANGHAI, DolphinSchedulerPoller, get_timestamp

HOURLY, DAILY = "0 0 * * * ? *", "0 0 0 * * ? *"
NEW_YORK = "America/New_York"


def add_fired_schedule(installation, code, crontab=DAILY, last_run=0, **columns):
    """Insert a workflow with one run, and a schedule whose trigger last fired at minute 0."""
    installation.add_workflow(code)
    installation.add_schedule(code, crontab, fired=0, **columns)
    installation.add_run(code, 5, 6, fire_time=last_run)


def detect_zone(installation, timezone=None):
    return DolphinSchedulerPoller(installation.database, timezone=timezone).source.description.split(", ")[1]


def convert_utc_to_minutes(*utc):
    return (datetime(*utc, tzinfo=UTC).timestamp() - MIDNIGHT) / 60


def test_the_zone_is_detected_from_quartz_and_a_conflicting_setting_is_rejected(each_server_installation):
    add_fired_schedule(each_server_installation, 1)
    description = DolphinSchedulerPoller(each_server_installation.database, timezone=None).source.description
    releases = (
        "3.3 to 3.4" if each_server_installation.has_new_engine else "{}.{}".format(*each_server_installation.version)
    )
    assert description == f"{releases} layout, Asia/Shanghai (proven)"
    with pytest.raises(SourceError, match=r"`timezone` is UTC, but .* UTC\+08:00, a difference of 8 hours"):
        detect_zone(each_server_installation, "UTC")


def test_the_server_offset_is_detected_when_it_differs_from_the_schedule_zone(installation):
    installation.zone = "UTC"
    add_fired_schedule(installation, 1, HOURLY)
    assert detect_zone(installation) == "UTC (proven)"
    with pytest.raises(SourceError, match="8 hours"):
        detect_zone(installation, SHANGHAI)


def test_the_timezone_setting_is_required_if_no_trigger_has_fired(installation):
    installation.add_workflow(1)
    installation.add_schedule(1)
    assert detect_zone(installation, SHANGHAI) == "Asia/Shanghai (as set)"
    with pytest.raises(SourceError, match="set `timezone`"):
        detect_zone(installation)


def test_the_zone_is_detected_from_a_queued_command(installation):
    add_fired_schedule(installation, 1, HOURLY, last_run=-360)
    installation.insert_row("t_ds_command", process_definition_code=1, command_type=6, schedule_time=0)
    assert detect_zone(installation) == "Asia/Shanghai (proven)"


def test_misfires_do_not_cause_another_zone_to_be_detected(installation):
    for code in (1, 2):
        add_fired_schedule(installation, code, HOURLY, last_run=-60)
    add_fired_schedule(installation, 3, DAILY, last_run=-1440)
    assert detect_zone(installation, SHANGHAI) == "Asia/Shanghai (as set)"
    with pytest.raises(SourceError, match="cannot be detected"):
        detect_zone(installation)
    add_fired_schedule(installation, 4)
    assert detect_zone(installation) == "Asia/Shanghai (proven)"


def test_detection_ignores_an_outlier_trigger_a_backfill_and_a_child_run(installation):
    add_fired_schedule(installation, 1, HOURLY, last_run=-600)
    for code in (2, 3):
        add_fired_schedule(installation, code)
        installation.add_run(code, 7, 8, origin="COMPLEMENT_DATA", fire_time=60)
        installation.add_run(code, 7, 8, fire_time=120, is_sub_process=1)
    assert detect_zone(installation) == detect_zone(installation, SHANGHAI) == "Asia/Shanghai (proven)"


def test_without_quartz_data_a_future_start_time_rejects_the_setting(installation):
    installation.add_workflow(1)
    installation.add_run(1, 0, 1)
    with pytest.raises(SourceError, match=r"`timezone` is UTC, .* 8\.0 hours"):
        installation.start_poller(1, timezone="UTC")


def test_a_zone_conflict_detected_after_startup_raises_a_source_error(installation):
    poller = installation.start_poller(-10, timezone="Asia/Tokyo")
    add_fired_schedule(installation, 1)
    with pytest.raises(SourceError, match="a difference of 1 hour;"):
        poller.poll_source(get_timestamp(60))


def test_daily_runs_keep_their_fire_times_across_both_dst_transitions(installation):
    installation.zone = NEW_YORK
    fire_times = [
        convert_utc_to_minutes(2026, 3, 7, 12),
        convert_utc_to_minutes(2026, 3, 8, 11),
        convert_utc_to_minutes(2026, 10, 31, 11),
        convert_utc_to_minutes(2026, 11, 1, 12),
    ]
    installation.add_workflow(1)
    installation.add_schedule(1, "0 0 7 * * ? *", timezone_id=NEW_YORK, fired=fire_times[-1])
    for fire_time in fire_times:
        installation.add_run(1, fire_time, fire_time + 5)
    poller = DolphinSchedulerPoller(installation.database, timezone=None).poll_source(
        get_timestamp(fire_times[-1] + 10), history_seconds=400 * 86400
    )
    assert sorted(run.fire_time for run in poller.runs.values()) == [
        get_timestamp(fire_time) for fire_time in fire_times
    ]


def test_an_ambiguous_dst_time_resolves_to_the_fire_time_of_the_schedule(installation):
    installation.zone = NEW_YORK
    first, second = convert_utc_to_minutes(2026, 11, 1, 5, 30), convert_utc_to_minutes(2026, 11, 1, 6, 30)
    installation.add_workflow(1)
    installation.add_workflow(2)
    installation.add_schedule(1, "0 30 1 * * ? *", timezone_id=NEW_YORK)
    installation.add_schedule(2, "0 30 * * * ? *", timezone_id="UTC")
    runs = [
        installation.add_run(2, first, first + 40),
        installation.add_run(1, second, second + 5),
        installation.add_run(2, second, second + 5),
    ]
    records = installation.start_poller(second + 10, timezone=NEW_YORK).runs
    assert [(records[run].fire_time, records[run].started, records[run].ended) for run in runs] == [
        (get_timestamp(first), get_timestamp(first), get_timestamp(first + 40)),
        (get_timestamp(second), get_timestamp(second), get_timestamp(second + 5)),
        (get_timestamp(second), get_timestamp(second), get_timestamp(second + 5)),
    ]
