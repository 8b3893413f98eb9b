"""Tests that a live service and a replay of the same interval send the same messages."""

from contextlib import closing
from datetime import date

import pytest

from dev.simulator.random_faults import generate_upstream_delays
from dev.simulator.simulation import Simulation
from dev.testing.catalogs import get_catalog_path
from healthmon.analysis.replay import replay_history
from healthmon.channels.base import Channel
from healthmon.config.settings import Settings
from healthmon.demo.faults import SimulationScenario
from healthmon.demo.random_faults import generate_random_faults
from healthmon.demo.timeline import get_midnight
from healthmon.demo.warehouse import generate_warehouse_fleet
from healthmon.service.replica import Replica

DAY, HOUR, POLL_INTERVAL = 86400, 3600, 60
START = get_midnight(date(2026, 5, 4), "Asia/Shanghai")
SINCE = START + 8 * DAY - HOUR
UNTIL = SINCE + 11 * HOUR


class MessageRecordingChannel(Channel):
    def __init__(self):
        self.messages = []

    def send_message(self, message, delivered=()):
        self.messages.append(message)


def summarize_messages(messages):
    return [
        (
            message.at,
            message.type,
            message.team,
            sorted((incident.kind, incident.workflow, sorted(incident.affected)) for incident in message.incidents),
        )
        for message in messages
    ]


def run_live_and_replay(version, seed, directory):
    fleet = generate_warehouse_fleet(40, seed, core_share=0.4)
    faults = [
        *generate_random_faults(fleet, SINCE + HOUR // 2, UNTIL, seed, rate=0.8),
        *generate_upstream_delays(fleet, SINCE + HOUR // 2, UNTIL, seed, fault_count=2),
    ]
    url = f"sqlite:///{directory / 'scheduler.db'}"
    settings = Settings.model_validate(
        {
            "sources": [{"name": "warehouse", "url": url}],
            "store": f"sqlite:///{directory / 'store.db'}",
            "poll": POLL_INTERVAL,
            "core": fleet.build_core_rules(),
            "digest": {"timezone": fleet.zone},
        }
    )
    recorder = MessageRecordingChannel()
    with Simulation(SimulationScenario(fleet, START, faults, seed)).install_database(
        url, get_catalog_path(f"dolphinscheduler-{version}-postgresql")
    ) as simulation:
        simulation.advance_to(SINCE)
        with closing(Replica(settings, clock=lambda: float(simulation.now), channels={"log": recorder})) as replica:
            replica.rebalance_leases()
            for now in range(SINCE, UNTIL + 1, POLL_INTERVAL):
                simulation.advance_to(now)
                replica.poll_source("warehouse")
                while not replica.alert_leader.senders[0].send_next_message():
                    pass
    return summarize_messages(recorder.messages), summarize_messages(replay_history(settings, SINCE, UNTIL).messages)


@pytest.mark.parametrize(("version", "seed"), [("3.1.2", 4), ("3.2.2", 2)])
def test_a_live_service_and_a_replay_produce_the_same_messages(version, seed, tmp_path):
    live, replayed = run_live_and_replay(version, seed, tmp_path)
    assert {kind for _, kind, *_ in live} >= {"page", "recovery", "digest"}
    assert live == replayed
