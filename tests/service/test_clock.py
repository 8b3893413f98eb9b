"""Tests of the service's clock."""

import pytest

from healthmon.service.clock import ServiceClock


class FakeClockHost:
    def __init__(self):
        self.skew, self.monotonic_time = 0, 0
        self.clock = ServiceClock(lambda: 10_000 + self.monotonic_time + self.skew, lambda: self.monotonic_time)


@pytest.mark.parametrize("step", [3600, -3600])
def test_a_host_clock_step_is_ignored_while_the_server_time_differs(step):
    host = FakeClockHost()
    host.clock.record_server_time("a", 10_000)
    assert host.clock() == 10_000
    host.skew, host.monotonic_time = step, 15
    assert host.clock() == 10_015
    host.monotonic_time = 9000
    assert host.clock() == 19_000


def test_the_host_time_is_used_when_the_server_clock_is_ahead():
    host = FakeClockHost()
    host.clock.record_server_time("a", 13_600)
    assert host.clock() == 10_000


def test_the_server_time_is_used_when_the_host_starts_behind_the_stored_time():
    host = FakeClockHost()
    host.clock.record_past_time(13_000)
    host.clock.record_server_time("a", 13_600)
    assert host.clock() == 13_600


def test_the_store_server_time_is_used_only_until_a_source_server_time_is_recorded():
    host = FakeClockHost()
    assert host.clock() == 10_000
    host.clock.record_server_time(None, 9000)
    assert host.clock() == 9000
    host.clock.record_server_time("a", 8000)
    assert host.clock() == 8000
