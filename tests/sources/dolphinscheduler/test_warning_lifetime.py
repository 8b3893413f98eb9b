"""Tests that a DolphinScheduler warning lasts long enough to reach a scrape and the daily digest."""

from contextlib import closing

import pytest

from healthmon.config.settings import Settings
from healthmon.service.replica import Replica
from tests.sources.dolphinscheduler.installation import SHANGHAI, get_timestamp


def add_unreadable_schedule(installation):
    installation.add_workflow(1)
    installation.add_schedule(1, timezone_id="Mars/Olympus")


def add_unreadable_dependency(installation):
    installation.add_workflow(1, "w", tasks={"w": {"task_type": "DEPENDENT", "task_params": "{"}})


def add_unreadable_run(installation):
    installation.add_workflow(1)
    installation.update_run(installation.add_run(1, 0, 1), start_time="yesterday")


@pytest.fixture
def warning_poller(installation, tmp_path):
    """Return a function that polls the service at a time in minutes, and returns the source's warnings."""
    source = {"name": "ds", "url": installation.url, "timezone": SHANGHAI}
    settings = Settings.model_validate({"sources": [source], "store": f"sqlite:///{tmp_path / 'store.db'}"})
    now = get_timestamp(0)
    with closing(Replica(settings, lambda: now)) as replica:
        replica.rebalance_leases()

        def poll_warnings(minutes):
            nonlocal now
            now = get_timestamp(minutes)
            replica.poll_source("ds")
            return replica.context.fleet.sources["ds"].warnings

        yield poll_warnings


@pytest.mark.parametrize("add_unreadable_row", [add_unreadable_schedule, add_unreadable_dependency, add_unreadable_run])
def test_a_warning_lasts_until_the_next_digest_while_its_row_is_unreadable(
    installation, warning_poller, add_unreadable_row
):
    add_unreadable_row(installation)
    assert [len(warning_poller(minutes)) for minutes in (2, 3, 4, 60, 23 * 60)] == [1] * 5


def test_a_warning_about_a_definition_lasts_until_its_correction(installation, warning_poller):
    add_unreadable_schedule(installation)
    assert warning_poller(2) == warning_poller(48 * 60) != ()
    installation.update_rows("t_ds_schedules", {"timezone_id": "Mars/Olympus"}, timezone_id=SHANGHAI, update_time=3)
    assert not warning_poller(48 * 60 + 1)
