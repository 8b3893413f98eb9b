"""A harness for indicator and alert tests, which reveals complete runs to the pollers poll by poll."""

from datetime import UTC, datetime
from functools import partial
from itertools import count
from types import SimpleNamespace

import msgspec
from msgspec.structs import replace

from healthmon.alerting.engine import AlertEngine
from healthmon.config.settings import Settings
from healthmon.errors import SourceError
from healthmon.incidents.silences import build_silence
from healthmon.indicators.point_in_time import get_last_change_time, reconstruct_run
from healthmon.model.alert_state import AlertEngineState
from healthmon.model.changes import ChangeSet, StoredRuns
from healthmon.model.health import SchedulerHealth
from healthmon.model.incidents import Acknowledgement
from healthmon.model.runs import Failure, Role, Run, RunState, Task, TaskState
from healthmon.model.sources import Batch, SourceState
from healthmon.model.status import WorkflowSnapshot
from healthmon.model.workflows import Dialect, Link, LinkKind, Schedule, SchedulePeriod, ScheduleState, Workflow
from healthmon.reports.indicators import serialize_workflow
from healthmon.service.context import ServiceContext
from healthmon.service.poller import Poller
from healthmon.sources.run_summary import summarise_run
from healthmon.store.alerts import decode_incident, encode_incident
from healthmon.topology.fleet import Fleet
from healthmon.utils.signing import TokenSigner
from healthmon.utils.units import DAY, HOUR, MINUTE

MIDNIGHT = datetime(2026, 6, 10, tzinfo=UTC).timestamp()
DAILY, HOURLY = "0 0 0 * * ?", "0 0 * * * ?"


def parse_test_time(time_of_day, day_offset=0):
    hours, minutes = map(int, time_of_day.split(":"))
    return MIDNIGHT + day_offset * DAY + hours * HOUR + minutes * MINUTE


def build_periods(cron, schedule_state=ScheduleState.ON, zone="UTC"):
    return (SchedulePeriod(0.0, schedule_state, Schedule(Dialect.QUARTZ, cron, zone)),) if cron else ()


def copy_through_json(record, record_type):
    return msgspec.json.decode(msgspec.json.encode(record), type=record_type)


class FakeSourceStore:
    """A SourceStore in memory, which returns records through JSON and queues the findings in `findings`."""

    def __init__(self, source):
        self._state, self._workflows, self._snapshots, self._runs = SourceState(source), {}, {}, {}
        self.findings = []

    def save_poll(self, lease, state, cursor, changes):
        self._state = state
        self._workflows |= {key: changes.snapshots[key].workflow for key in changes.redefined}
        self._snapshots |= changes.snapshots
        self.findings += changes.findings
        for run in changes.runs:
            self._runs.setdefault(run.workflow, {})[run.key] = run
        for key in changes.removed:
            for table in self._workflows, self._snapshots, self._runs:
                table.pop(key, None)

    def load_source(self):
        snapshots = {key: replace(snapshot, workflow=self._workflows[key]) for key, snapshot in self._snapshots.items()}
        state, snapshots = copy_through_json((self._state, snapshots), tuple[SourceState, dict[str, WorkflowSnapshot]])
        return state, None, ChangeSet(snapshots, set(snapshots))

    def load_stored_runs(self, query):
        histories = {
            key: copy_through_json(list(self._runs.get(key, {}).values()), list[Run]) for key in query.workflows
        }
        old_runs = {
            (workflow, key): copy_through_json(run, Run)
            for workflow, key in query.old_runs
            if (run := self._runs.get(workflow, {}).get(key))
        }
        return StoredRuns(histories.items(), old_runs)


class AlertHarness:
    """Drives pollers and the alert engine in simulated time. The first `run_until` starts polling at `start`.

    There is one source, `main`, unless `sources` is configured.
    """

    def __init__(self, start=MIDNIGHT - 10 * MINUTE, **config):
        defaults = {"sources": [{"name": "main"}], "poll": 60, "digest": {"timezone": "UTC"}}
        self.settings = Settings.model_validate(defaults | config)
        self.now = start - self.settings.poll
        self.engine = None
        self.outgoing = []
        self.incidents = {}
        self.silences = []
        self.is_unreadable = False
        self.lag = 0.0
        self.health = None  # a function from a timestamp to a SchedulerHealth
        self._stores = {source.name: FakeSourceStore(source.name) for source in self.settings.sources}
        self._load_sources()
        self._source_by_workflow, self._workflows, self._runs = {}, {}, {}
        self._keys = count(1)
        self._acknowledgements = []

    def add_workflow(self, name, cron=None, *, core=False, upstreams=(), source="main", **fields):
        fields = {
            "project": "shop",
            "tags": ("core",) if core else (),
            "schedule_periods": build_periods(cron),
            "links": tuple(Link(LinkKind.WAITS_FOR, other) for other in upstreams),
        } | fields
        self._source_by_workflow[name], self._workflows[name] = (
            source,
            Workflow(name, fields.pop("title", name), **fields),
        )

    def update_workflow(self, name, **fields):
        self._workflows[name] = replace(self._workflows[name], **fields)

    def delete_workflow(self, name):
        del self._workflows[name]

    def add_run(
        self, name, submit_time, minutes=10, state="succeeded", *, start_delay=0, waits=None, tasks=None, **fields
    ):
        """Add and return a run that lasts `minutes`, or never ends if None. `waits` is (upstreams, end time, state)."""
        started = work_start_time = submit_time + start_delay + 1
        tasks = list(tasks or ())
        if waits:
            upstreams, work_start_time, outcome = waits
            tasks.append(
                Task("wait", TaskState(outcome), started, work_start_time, role=Role.WAIT, upstreams=tuple(upstreams))
            )
            if outcome != "succeeded":
                minutes, state = 0, "failed"
        ended = None if minutes is None or work_start_time is None else work_start_time + minutes * MINUTE
        if not tasks or (waits and waits[2] == "succeeded"):
            tasks.append(Task("load", TaskState(state if ended else "running"), work_start_time, ended))
        fields = {"fire_time": None if "origin" in fields and fields["origin"] != "backfill" else submit_time} | fields
        run = Run(
            str(next(self._keys)), name, RunState(state if ended else "running"), submit_time, started, ended, **fields
        )
        return self.put_run(summarise_run(run, tasks))

    def add_run_history(self, name, time_of_day="0:00", minutes=10, *, days=10, interval=DAY, waits=None):
        for offset in range(1, int(days * DAY / interval) + 1):
            fire_time = parse_test_time(time_of_day) - offset * interval
            self.add_run(
                name, fire_time, minutes, waits=waits and (waits[0], fire_time + waits[1] * MINUTE, "succeeded")
            )

    def add_rerun(self, run, restart_time, minutes=10, state="succeeded"):
        ended = restart_time + minutes * MINUTE
        failure = Failure(
            run.ended, restart_time, next(task for task in run.tasks if task.state in ("failed", "blocked"))
        )
        rerun = replace(
            run, state=RunState(state), restarted=restart_time, ended=ended, failures=(*run.failures, failure)
        )
        rerun = summarise_run(rerun, [Task("load", TaskState(state), restart_time, ended)])
        self._runs[rerun.key, "rerun", restart_time] = rerun, restart_time, None
        return rerun

    def put_run(self, run):
        self._runs[run.key] = run, 0.0, None
        return run

    def simulate_heartbeats(self, down_from=float("inf"), down_until=float("inf")):
        self.health = lambda now: SchedulerHealth(last_seen_time=down_from if down_from < now < down_until else now)

    def add_silence(self, duration, **match):
        self.silences = [*self.silences, build_silence({k: [v] for k, v in match.items()}, duration, "", "", self.now)]

    def acknowledge_incidents(self):
        self._acknowledgements = [
            Acknowledgement(incident_id, self.now, "ops") for incident_id in self.engine.incidents.open
        ]

    def restart_service(self):
        """Rebuild the pollers, the fleet and the engine from the stored records."""
        self._load_sources()
        incidents = [decode_incident(encode_incident(incident)) for incident in self.incidents.values()]
        engine_state = copy_through_json(self.engine.state, AlertEngineState)
        self.engine = AlertEngine(self.fleet, incidents, engine_state, TokenSigner("test"), self.now)

    def skip_to(self, timestamp):
        """Simulate healthmon downtime until `timestamp`, followed by a restart."""
        self.now = timestamp - self.settings.poll
        self.restart_service()

    def run_until(self, timestamp):
        while self.now + self.settings.poll <= timestamp:
            self.now += self.settings.poll
            findings = [finding for name in self._pollers for finding in self._poll_source(name)]
            self.engine = self.engine or AlertEngine(self.fleet, (), AlertEngineState(), TokenSigner("test"), self.now)
            result = self.engine.run_step(findings, self.now, self.silences, self._acknowledgements)
            self._acknowledgements = []
            self.incidents |= result.incidents
            self.outgoing += result.messages
            if self.engine.is_digest_due(self.now):
                self.outgoing += self.engine.build_due_digests(self.now)
        return self

    def list_messages(self, message_type=None):
        """Return the messages of `message_type`, or all except digests if it is None."""
        return [m for m, _ in self.outgoing if (m.type == message_type if message_type else m.type != "digest")]

    def summarize_messages(self):
        return [
            (f"{datetime.fromtimestamp(m.at, UTC):%H:%M}", m.type.value, *(i.workflow for i in m.incidents))
            for m in self.list_messages()
        ]

    def get_snapshot(self, name):
        return self.fleet.snapshots[self._source_by_workflow[name], name]

    def get_indicators(self, name):
        return serialize_workflow(self.fleet, self.get_snapshot(name))

    def _load_sources(self):
        self.fleet, self._pollers = Fleet(self.settings), {}
        context = ServiceContext(self.settings, None, TokenSigner("test"), self.fleet, lambda: self.now)
        for source in self.settings.sources:
            store = self._stores[source.name]
            state, _, changes = store.load_source()
            self.fleet.apply_changes(state, changes)
            self._pollers[source.name] = Poller(context, source, None, self._open_source, store)

    def _open_source(self, settings):
        read_batch = partial(self._read_batch, settings.name)
        return SimpleNamespace(kind="test", description="", read_batch=read_batch, close=lambda: None)

    def _read_batch(self, source, cursor, now, since):
        if self.is_unreadable:
            raise SourceError("refused")
        read_time = now - self.lag
        catalog = tuple(
            workflow for name, workflow in self._workflows.items() if self._source_by_workflow[name] == source
        )
        runs = tuple(self._generate_changed_runs(source, read_time))
        return Batch(read_time, catalog, runs, health=self.health and self.health(read_time)), ""

    def _poll_source(self, source):
        self._pollers[source].poll_source()
        # The poller reports an exception as the source's error.
        assert self.fleet.sources[source].error == ("refused" if self.is_unreadable else "")
        findings, self._stores[source].findings = self._stores[source].findings, []
        return findings

    def _generate_changed_runs(self, source, now):
        for key, (run, visible_from, reported) in list(self._runs.items()):
            if self._source_by_workflow[run.workflow] == source and now >= visible_from:
                if (visible_run := reconstruct_run(run, now)) and visible_run != reported:
                    self._runs[key] = run, visible_from, visible_run
                    yield visible_run
                if visible_run and get_last_change_time(run) <= now:
                    del self._runs[key]
