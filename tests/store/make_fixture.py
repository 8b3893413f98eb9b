"""The generator of this release's store fixture: run `python -m tests.store.make_fixture` before each release."""

import gzip
import json
import sqlite3
import tempfile
from contextlib import closing
from importlib.metadata import version
from pathlib import Path

from dev.simulator.simulation import Simulation
from healthmon.channels.base import Channel
from healthmon.config.settings import Settings
from healthmon.demo.faults import DroppedFireFault, FailureFault, Remediation
from healthmon.errors import DeliveryError
from healthmon.incidents.silences import build_silence
from healthmon.reports.indicators import build_report
from healthmon.service.replica import Replica
from healthmon.store import alerts
from tests.demo.small_fleet import DAY, FIRE_TIME, HOUR, build_small_scenario

FIXTURE_DIRECTORY = Path(__file__).with_name("fixtures")
SCENARIO = build_small_scenario(
    FailureFault("ods", FIRE_TIME - DAY, "load", Remediation(HOUR)),
    DroppedFireFault("logs", FIRE_TIME - HOUR // 2),
    FailureFault("dwd", FIRE_TIME, "build"),
    FailureFault("logs", FIRE_TIME + 1800),
)
END_TIME = FIRE_TIME + 2000


class FixturePagerChannel(Channel):
    def __init__(self):
        self.messages, self.is_down = [], False

    def send_message(self, message, done=()):
        if self.is_down:
            raise DeliveryError("no answer")
        self.messages.append(message)


def start_replica(directory, simulation, pager):
    """Return a replica that uses the store and the scheduler database in `directory`."""
    settings = {
        "sources": [{"name": "ds", "url": f"sqlite:///{directory / 'ds.db'}"}],
        "store": f"sqlite:///{directory / 'store.db'}",
        "poll": "5m",
        "core": SCENARIO.fleet.build_core_rules(),
        "channels": {"pager": {"type": "log"}},
        "teams": [{"name": "data", "page": "pager", "digest": "pager"}],
        "digest": {"timezone": "Asia/Shanghai"},
    }
    replica = Replica(Settings.model_validate(settings), lambda: float(simulation.now), channels={"pager": pager})
    replica.rebalance_leases()
    return replica


def poll_and_send(replica):
    replica.poll_source("ds")
    for sender in replica.alert_leader.senders:
        while sender.send_next_message() == 0:
            pass


def main():
    with (
        tempfile.TemporaryDirectory() as name,
        Simulation(SCENARIO).install_database(f"sqlite:///{name}/ds.db") as simulation,
    ):
        directory, pager = Path(name), FixturePagerChannel()
        with closing(start_replica(directory, simulation, pager)) as replica:
            for now in range(FIRE_TIME - DAY - HOUR, END_TIME - 300, 300):
                simulation.advance_to(now)
                pager.is_down = now > FIRE_TIME  # the last page stays in the outbox
                poll_and_send(replica)
            simulation.advance_to(END_TIME)
            replica.pollers["ds"].poll_source()  # the findings of this poll stay in the queue
            with replica.context.store.begin_write() as connection:
                alerts.save_silence(
                    connection, build_silence({"workflow": ["logs"]}, DAY, "migration", "ops", END_TIME)
                )
                alerts.enqueue_acknowledgements(
                    connection,
                    [incident.id for incident in replica.alert_leader.alerter.paging_incidents],
                    "ops",
                    END_TIME,
                )
            indicators = build_report(replica.context.fleet, END_TIME)["workflows"]
        with closing(sqlite3.connect(directory / "store.db")) as store:
            store.execute("vacuum into ?", [str(directory / "copy.db")])
        release_directory = FIXTURE_DIRECTORY / version("healthmon")
        release_directory.mkdir(parents=True, exist_ok=True)
        (release_directory / "store.db.gz").write_bytes(gzip.compress((directory / "copy.db").read_bytes(), mtime=0))
        (release_directory / "figures.json").write_text(json.dumps(indicators, indent=1) + "\n")


if __name__ == "__main__":
    main()
