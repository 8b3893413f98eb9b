"""A service harness whose channels are real, and post to the paths of one local HTTP server."""

import gzip

from dev.testing.receivers import WebhookResponse
from healthmon.config.settings import Settings
from healthmon.model.runs import RunState
from healthmon.model.workflows import Workflow
from healthmon.service.replica import Replica
from healthmon.store import outbox
from tests.service.harness import FakeSource, ServiceHarness

PAGE, RECOVERY = ("page", ["pay"]), ("recovery", ["pay"])


class DeliveryHarness(ServiceHarness):
    """`statuses` has the HTTP status of a failing endpoint, and `rejected_words` a word that makes one answer 400."""

    def __init__(self, store, receiver):
        super().__init__(store)
        self.receiver, self.config = receiver, {"store": store, "digest": {"at": "09:00", "timezone": "UTC"}}
        self.statuses, self.rejected_words, self.rejection_status = {}, {}, 400
        receiver.respond = self._build_response

    def build_webhook_config(self, endpoint, **options):
        return {"type": "webhook", "url": f"{self.receiver.url}/{endpoint}", **options}

    def build_pagerduty_config(self, endpoint, **options):
        return self.build_webhook_config(endpoint, type="pagerduty", routing_key=endpoint.ljust(32, "0"), **options)

    def start_service(self, teams, channels=(), sources=("a",), **settings):
        """Start or restart the service. Each channel of `teams` that is not in `channels` is a webhook of that name."""
        self.stop_replicas()
        names = [
            name
            for team in teams
            for name in (*team.get("page", ()), *team.get("digest", ()), *team.get("escalate", {}).get("to", ()))
        ]
        self.sources = {name: self.sources.get(name) or FakeSource() for name in sources}
        self.config |= {
            "sources": [{"name": name, "url": "sqlite:///unused"} for name in sources],
            "channels": {name: self.build_webhook_config(name) for name in names} | dict(channels),
            "teams": teams,
            **settings,
        }
        self.settings = Settings.model_validate(self.config)
        self.start_replica()

    def start_replica(self):
        self.replicas.append(Replica(self.settings, lambda: self.now, lambda source: self.sources[source.name]))
        self.run_jobs(0)
        return self.replicas[-1]

    def set_core_workflows(self, names):
        self.sources["a"].catalog = tuple(Workflow(name, name, tags=("core",)) for name in names)

    def run_steps(self, step_count=4, step_seconds=1):
        """Run the jobs several times, because each attempt on a fallback channel needs a step."""
        for _ in range(step_count):
            self.run_jobs(step_seconds)

    def fail_workflows(self, *names):
        for name in names:
            self.add_run(name, RunState.FAILED)
        self.run_steps()

    def recover_workflows(self, *names):
        for name in names:
            self.add_run(name, RunState.SUCCEEDED)
        self.run_steps()

    def list_payloads(self, endpoint):
        return [request.json for request in self.receiver.accepted if request.path.endswith(f"/{endpoint}")]

    def list_notifications(self, endpoint):
        """Return the type and the workflows of each message that the webhook `endpoint` accepted."""
        return [
            (payload["type"], [incident["workflow"] for incident in payload["incidents"]])
            for payload in self.list_payloads(endpoint)
        ]

    def count_alerts(self, endpoint):
        """Return the numbers of open and of resolved alerts of the PagerDuty stand-in `endpoint`."""
        is_open_by_key = {}
        for event in self.list_payloads(endpoint):
            if event["event_action"] == "trigger" or event["dedup_key"] in is_open_by_key:
                is_open_by_key[event["dedup_key"]] = event["event_action"] == "trigger"
        open_count = sum(is_open_by_key.values())
        return open_count, len(is_open_by_key) - open_count

    def load_pending_deliveries(self):
        with self.replicas[0].context.store.begin_read() as connection:
            return outbox.load_pending_deliveries(connection)

    def read_metrics(self):
        return gzip.decompress(self.replicas[0].exposition.compressed_body).decode().splitlines()

    def _build_response(self, request):
        endpoint = request.path.rpartition("/")[2]
        if (word := self.rejected_words.get(endpoint)) and word in request.body.decode():
            return WebhookResponse(self.rejection_status)
        return WebhookResponse(self.statuses.get(endpoint, 202))
