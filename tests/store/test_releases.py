"""Tests that the store of each release opens and resumes."""

import gzip
import json
from contextlib import closing

import pytest

from dev.simulator.simulation import Simulation
from healthmon.reports.indicators import build_report
from healthmon.store import alerts, tables
from healthmon.store.source_state import SourceStore, sync_fleet
from healthmon.topology.fleet import Fleet
from tests.demo.small_fleet import DAY
from tests.store.make_fixture import (
    END_TIME,
    FIXTURE_DIRECTORY,
    SCENARIO,
    FixturePagerChannel,
    poll_and_send,
    start_replica,
)


@pytest.mark.parametrize("release", sorted(FIXTURE_DIRECTORY.iterdir()), ids=lambda directory: directory.name)
def test_the_store_of_each_release_opens_without_data_loss_and_resumes(release, tmp_path):
    (tmp_path / "store.db").write_bytes(gzip.decompress((release / "store.db.gz").read_bytes()))
    expected, pager = json.loads((release / "figures.json").read_text()), FixturePagerChannel()
    with Simulation(SCENARIO).install_database(f"sqlite:///{tmp_path / 'ds.db'}") as simulation:
        simulation.advance_to(END_TIME)
        with closing(start_replica(tmp_path, simulation, pager)) as replica:
            store, fleet = replica.context.store, Fleet(replica.context.settings)
            sync_fleet(store, fleet)
            actual = build_report(fleet, END_TIME)["workflows"]
            assert [{key: new[key] for key in old} for old, new in zip(expected, actual, strict=True)] == expected
            runs = SourceStore(store, "ds").iter_histories([item["key"] for item in expected])
            assert sum(len(history) for _, history in runs) > 150
            with store.begin_read() as connection:
                empty_tables = [
                    table.name
                    for table in tables.metadata.sorted_tables
                    if not connection.execute(table.select()).first()
                ]
                assert empty_tables == ["sessions"]  # format 0001 had no stored sessions
                assert [silence.reason for silence in alerts.load_active_silences(connection, END_TIME)] == [
                    "migration"
                ]
                assert {"ods", "dwd", "logs"} <= {item.name for item in alerts.load_incidents_since(connection, 0)}

            poll_and_send(replica)
            assert not replica.get_health_error()
            assert (pager.messages[0].type, pager.messages[0].incidents[0].workflow) == ("page", "dwd")
            assert [item.acknowledgement.author for item in replica.alert_leader.alerter.paging_incidents] == ["ops"]
            simulation.advance_to(END_TIME + DAY / 2)
            poll_and_send(replica)
            assert [message.type for message in pager.messages if message.type != "update"] == ["page", "digest"]
