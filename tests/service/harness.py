"""A replica with a fake clock, a fake source and fake channels."""

from msgspec.structs import replace

from healthmon.channels.base import Channel
from healthmon.config.settings import Settings
from healthmon.errors import DeliveryError, SourceError
from healthmon.model.runs import Run, RunState
from healthmon.model.sources import Batch
from healthmon.model.workflows import Workflow
from healthmon.service.replica import Replica
from healthmon.utils.units import DAY

MIDNIGHT = 20_000 * DAY


class SimulatedCrash(BaseException):
    pass


def build_fake_channel_config(name):
    """Return the config of a channel that a FakeChannel replaces, so its URL is never requested."""
    return {"type": "webhook", "url": f"http://127.0.0.1:9/{name}"}


class FakeChannel(Channel):
    def __init__(self):
        self.messages = []
        self.is_down = False
        self.on_delivery = None  # called once, before the sender records the delivery

    def send_message(self, message, delivered=()):
        if self.is_down:
            raise DeliveryError("no response")
        self.messages.append(message)
        callback, self.on_delivery = self.on_delivery, None
        if callback:
            callback()

    @property
    def notifications(self):
        return [(message.type, [incident.workflow for incident in message.incidents]) for message in self.messages]


class FakeSource:
    """A source whose cursor counts the runs that it has reported."""

    kind, description = "sql", "scripted"

    def __init__(self):
        self.catalog = (*(Workflow(name, name, tags=("core",)) for name in ("pay", "ship")), Workflow("logs", "logs"))
        self.runs = []
        self.error = ""
        self.fails_after_first_batch = False
        self.lag = 0

    def read_batch(self, cursor, now, since):
        if self.error:
            raise SourceError(self.error)
        batch = Batch(now - self.lag, self.catalog, tuple(self.runs[int(cursor or 0) :]))
        if self.fails_after_first_batch:
            self.error, batch = "connection lost", replace(batch, is_behind=True)
        return batch, str(len(self.runs))

    def close(self):
        pass


class ServiceHarness:
    def __init__(self, store, sources=("a",), **settings):
        self.now = MIDNIGHT
        self.sources = {name: FakeSource() for name in sources}
        self.pager, self.mail = FakeChannel(), FakeChannel()
        self.replicas = []
        self.settings = Settings.model_validate(
            {
                "sources": [{"name": name, "url": "sqlite:///unused"} for name in sources],
                "store": store,
                "channels": {name: build_fake_channel_config(name) for name in ("pager", "mail")},
                "teams": [{"name": "data", "page": "pager", "digest": "mail"}],
                "digest": {"at": "09:00", "timezone": "UTC"},
                **settings,
            }
        )

    def start_replica(self):
        channels = {"pager": self.pager, "mail": self.mail}
        replica = Replica(self.settings, lambda: self.now, lambda source: self.sources[source.name], channels)
        self.replicas.append(replica)
        self.run_jobs(0)
        return replica

    def stop_replicas(self, replica=None):
        for running_replica in [replica] if replica else list(self.replicas):
            self.replicas.remove(running_replica)
            running_replica.close()

    def restart_replica(self, downtime=0):
        self.stop_replicas()
        self.now += downtime
        return self.start_replica()

    def add_run(self, workflow, state=RunState.FAILED, source="a"):
        runs = self.sources[source].runs
        self.now += 10
        runs.append(Run(str(len(runs)), workflow, state, self.now - 5, self.now - 5, self.now))

    def run_jobs(self, seconds=15):
        """Advance the clock by `seconds`, and run each job of each replica once."""
        self.now += seconds
        for replica in self.replicas:
            replica.rebalance_leases()
            for name in replica.context.fleet.sources:
                replica.poll_source(name)
            replica.evaluate_alerts()
            replica.prune_store()
            for sender in replica.alert_leader.senders if replica.alert_leader else ():
                while sender.send_next_message() == 0:
                    pass
