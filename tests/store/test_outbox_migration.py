"""Tests that an incident that was paged under store format 0001 gets its recoveries after the upgrade."""

import gzip
from contextlib import closing

import pytest

from dev.simulator.simulation import Simulation
from dev.testing.servers import execute_sql
from healthmon.config.settings import Settings
from healthmon.service.replica import Replica
from tests.demo.small_fleet import DAY
from tests.service.harness import FakeChannel, build_fake_channel_config
from tests.store.make_fixture import END_TIME, FIXTURE_DIRECTORY, SCENARIO, poll_and_send
from tests.store.test_migration_0002 import copy_to_postgresql

# In the fixture, the incident of `ods` is closed, and the page of `dwd` is pending for the channel `pager`.
CLOSED_PAGE_ID, OPEN_PAGE_ID = "767119e454c32c25", "2b5a3e19ad62b6d0"


def add_outbox_row(url, message_id, channel, sent):
    values = f"'{message_id}', '{channel}', {END_TIME - 600}, {sent}, 1, 0, '', 0, cast('[]' as blob)"
    columns = "message, channel, queued, sent, attempts, retry_at, error, in_flight, done"
    execute_sql(url, f"insert into outbox ({columns}) values ({values})")


@pytest.fixture(params=["sqlite", "postgres"])
def store_url(request, tmp_path):
    """A store in which the page of `dwd` was diverted to `mail`, and a page of the closed incident is still pending."""
    (tmp_path / "store.db").write_bytes(gzip.decompress((FIXTURE_DIRECTORY / "0.1.0" / "store.db.gz").read_bytes()))
    url = f"sqlite:///{tmp_path / 'store.db'}"
    add_outbox_row(url, OPEN_PAGE_ID, "mail", END_TIME - 600)
    add_outbox_row(url, CLOSED_PAGE_ID, "chat", "null")
    if request.param == "sqlite":
        return url
    return copy_to_postgresql(url, request.getfixturevalue("postgres").create_database())


def test_each_channel_that_was_paged_before_the_upgrade_receives_the_recovery(store_url, tmp_path):
    channels = {name: FakeChannel() for name in ("pager", "mail", "chat", "new")}
    settings = {
        "sources": [{"name": "ds", "url": f"sqlite:///{tmp_path / 'ds.db'}"}],
        "store": store_url,
        "core": SCENARIO.fleet.build_core_rules(),
        "channels": {name: build_fake_channel_config(name) for name in channels},
        "teams": [{"name": "renamed", "page": "new"}],
    }
    with Simulation(SCENARIO).install_database(settings["sources"][0]["url"]) as simulation:
        simulation.advance_to(END_TIME)
        replica = Replica(Settings.model_validate(settings), lambda: float(simulation.now), channels=channels)
        with closing(replica):
            replica.rebalance_leases()
            poll_and_send(replica)
            simulation.advance_to(END_TIME + DAY)
            poll_and_send(replica)
    assert channels["pager"].notifications == [("page", ["dwd"]), ("recovery", ["dwd"])]
    assert channels["mail"].notifications == [("recovery", ["dwd"])]
    assert channels["mail"].messages[0].team == "data"
    assert channels["chat"].notifications == []
