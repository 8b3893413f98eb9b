"""Tests that the service posts open alerts again, since Alertmanager resolves an alert whose `endsAt` has passed."""

from datetime import datetime

import pytest

from dev.testing.receivers import start_webhook_receiver
from healthmon.model.runs import RunState
from healthmon.service.replica import Replica
from healthmon.utils.units import HOUR, MINUTE


@pytest.fixture
def receiver():
    with start_webhook_receiver() as receiver:
        yield receiver


@pytest.fixture
def harness(harness_factory, receiver, monkeypatch):
    """A service that has posted one alert to `receiver`, and sends no reminder for a day."""
    harness = harness_factory(
        channels={"alertmanager": {"type": "alertmanager", "url": receiver.url}},
        teams=[{"name": "data", "page": "alertmanager"}],
        alerts={"repeat": "1d"},
    )
    monkeypatch.setattr("time.time", lambda: harness.now)
    start_replica(harness)
    harness.add_run("pay")
    harness.run_jobs()
    assert is_firing(receiver, harness.now)
    return harness


def start_replica(harness):
    """Start a replica that opens the configured channels instead of the fake ones."""
    harness.replicas.append(Replica(harness.settings, lambda: harness.now, lambda source: harness.sources[source.name]))
    harness.run_jobs(0)


def is_firing(receiver, now):
    (alert,) = receiver.messages[-1]
    return datetime.fromisoformat(alert["endsAt"]).timestamp() > now


def test_an_open_alert_is_posted_every_minute_with_the_same_labels(harness, receiver):
    post_count = len(receiver.messages)
    for _ in range(12):
        harness.run_jobs(MINUTE / 4)
    assert len(receiver.messages) == post_count + 3
    assert all(alert["labels"] == receiver.messages[0][0]["labels"] for (alert,) in receiver.messages)


@pytest.mark.parametrize("is_restarted", [False, True])
def test_an_open_alert_is_renewed_beyond_its_six_hour_lifetime(harness, receiver, is_restarted):
    if is_restarted:
        harness.stop_replicas()
        start_replica(harness)
    for _ in range(7):
        harness.run_jobs(HOUR)
        assert is_firing(receiver, harness.now)


def test_a_resolved_alert_is_not_renewed(harness, receiver):
    harness.add_run("pay", RunState.SUCCEEDED)
    for _ in range(10):
        harness.run_jobs(MINUTE)
        assert not is_firing(receiver, harness.now)
