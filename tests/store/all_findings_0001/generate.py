"""The generator of a format 0001 store that has every type of finding, both open and resolved.

It uses the modules of release 0.1.0. In a checkout of that release, run `PYTHONPATH=. python PATH/TO/generate.py`.
It writes `store.db.gz`, and `expected.json.gz` with that release's indicators and its next notifications.
"""

import gzip
import json
import sqlite3
import tempfile
from contextlib import closing
from datetime import UTC, datetime
from pathlib import Path

from healthmon.alerts.silences import new_silence
from healthmon.report import report
from msgspec.structs import replace
from tests.service.bench import Bench
from tests.support.world import World, at, spans

from healthmon.errors import SourceError
from healthmon.model import DAY, HOUR, MINUTE, Batch, Failure, Origin, Presence, RunState, SchedulerHealth, Switch
from healthmon.store import alerts

MAIN_SOURCE = "main/eu"  # format 0001 joined its keys with slashes
OUTAGE_SOURCES = ("heartbeat", "backlog", "start_stall", "poll_error", "poll_stall", "replica_lag")
START_TIME, REPAIR_TIME, END_TIME = at("20:50", -1), at("22:15", -1), at("2:10")
FAULT_TIMES = {"resolved": at("21:00", -1), "open": at("1:00")}  # the same faults start at both times
NO_CHANGE_SECONDS = 20 * MINUTE


def format_clock_time(timestamp):
    return f"{datetime.fromtimestamp(timestamp, UTC):%H:%M}"


CONFIG = {
    "poll": 60,
    "core": [
        {"tag": "core"},
        {"workflow": "margin", "done_by": "00:30"},
        *(
            rule
            for prefix, fault_time in FAULT_TIMES.items()
            for rule in (
                {"workflow": f"{prefix}/breached", "done_by": format_clock_time(fault_time + 30 * MINUTE)},
                {"workflow": f"{prefix}/at_risk", "done_by": format_clock_time(fault_time + 100 * MINUTE)},
                {"workflow": f"{prefix}/stale", "max_age": "12h"},
            )
        ),
    ],
    "channels": {"pager": {"type": "log"}, "mail": {"type": "log", "voice": True}},
    "teams": [{"name": "data/eu", "page": "pager", "digest": "pager", "escalate": {"after": "30m", "to": "mail"}}],
    "digest": {"at": "00:45", "timezone": "UTC"},
}


def get_outage_start(now):
    """Return the start time of the outage that is in progress at `now`, or None."""
    if FAULT_TIMES["resolved"] <= now < REPAIR_TIME:
        return FAULT_TIMES["resolved"]
    return FAULT_TIMES["open"] if now >= FAULT_TIMES["open"] else None


class TimelineSource:
    kind, description = "sql", "scripted"

    def __init__(self, name, timeline):
        self._name, self._timeline = name, timeline

    def read(self, cursor, now, since):
        name, timeline, outage_start = self._name, self._timeline, get_outage_start(now)
        if outage_start and name == "poll_error":
            raise SourceError("connection refused")
        now = outage_start if outage_start and name == "replica_lag" else now
        health = {
            "heartbeat": SchedulerHealth(last_beat=outage_start or now, beat_timeout=45.0),
            "backlog": SchedulerHealth(backlog=5 if outage_start else 0, backlog_since=outage_start),
        }.get(name)
        catalog = tuple(item for key, item in timeline._workflows.items() if timeline._source_of[key] == name)
        return Batch(now, catalog, tuple(timeline._news(name, now)), health=health), "0"

    def close(self):
        pass


def add_faults(timeline, prefix, fault_time):
    """Add a workflow for each type of finding. Return the runs that do not succeed."""
    runs = []

    def add_workflow(name, minutes=10, source=MAIN_SOURCE, core=True, after=(), offset=0, scheduled=True):
        key, fire_time = f"{prefix}/{name}", datetime.fromtimestamp(fault_time + offset, UTC)
        cron = f"0 {fire_time.minute} {fire_time.hour} * * ?" if scheduled else None
        timeline.workflow(key, cron, core=core, after=after, source=source)
        for day in range(1, 11) if scheduled else ():
            timeline.run(key, fault_time + offset - day * DAY, minutes + day % 2)
        return key

    def add_run(key, minutes=5, state="failed", offset=0, **fields):
        runs.append(timeline.run(key, fault_time + offset, minutes, state, **fields))
        return runs[-1]

    failed = add_workflow("failed")
    add_run(failed, business_time=fault_time - DAY, stops=(Failure(fault_time + 20, fault_time + 30),))
    add_run(add_workflow("inherited", after=[failed]), waits=([failed], fault_time + 6 * MINUTE, "blocked"))
    add_run(add_workflow("breached", after=[failed]), waits=([failed], fault_time + DAY, "succeeded"))
    repaired = add_workflow("repaired")
    timeline.rerun(timeline.run(repaired, fault_time, 5, "failed"), fault_time + 20 * MINUTE)
    add_run(add_workflow("needs_rerun", after=[repaired]), waits=([repaired], fault_time + 6 * MINUTE, "blocked"))
    add_run(add_workflow("backfill", scheduled=False), origin=Origin.BACKFILL)
    manual = add_workflow("manual", offset=-6 * HOUR)
    timeline.run(manual, fault_time - 6 * HOUR)
    add_run(manual, origin=Origin.MANUAL)
    add_run(add_workflow("blocked", after=[manual]), waits=([manual], fault_time + DAY, "succeeded"))
    flapping = add_workflow("flapping", scheduled=False)
    add_run(flapping, origin=Origin.TRIGGERED)
    add_run(flapping, offset=20 * MINUTE, origin=Origin.TRIGGERED)
    add_workflow("missed", offset=10 * MINUTE)
    add_workflow("at_risk", 70, offset=20 * MINUTE)
    add_run(add_workflow("slow", 35), None)
    add_run(add_workflow("stuck"), None)
    add_run(add_workflow("silenced"), 40)
    timeline.run(add_workflow("stale", scheduled=False, after=[manual]), fault_time - 12 * HOUR, origin=Origin.MANUAL)
    for name in "paused", "deleted", "broken", "demoted":
        add_workflow(name, scheduled=False)
    for index in range(3):
        add_workflow(f"unstarted_{index}", source="start_stall")
    return runs


def disable_workflows(timeline, prefix):
    timeline.change(f"{prefix}/paused", presence=Presence.PAUSED)
    timeline.change(f"{prefix}/broken", presence=Presence.BROKEN, problem=f"cannot import /dags/{prefix}.py")
    timeline.change(f"{prefix}/demoted", tags=())
    timeline.delete(f"{prefix}/deleted")


def repair_workflows(timeline, runs):
    timeline.workflow("resolved/deleted", core=True, source=MAIN_SOURCE)
    timeline.change("resolved/paused", presence=Presence.ACTIVE)
    timeline.change("resolved/broken", presence=Presence.ACTIVE, problem="")
    timeline.change("resolved/demoted", tags=("core",))
    for run in runs:
        if run.is_open or run.ended > REPAIR_TIME:
            timeline.put(replace(run, state=RunState.SUCCEEDED, ended=REPAIR_TIME, tasks=(), idle=()))
    for key in timeline._workflows:
        if key.startswith("resolved/"):
            timeline.run(key, REPAIR_TIME, 1)


def run_jobs(service, seconds=MINUTE):
    service.now += seconds
    [replica] = service.replicas
    for name in service.sources:
        if name != "poll_stall" or not get_outage_start(service.now) or service.now > END_TIME:
            replica.poll(name)
    for sender in replica.duty.senders:
        while sender.send_next() == 0:
            pass


def acknowledge_incident(service, name):
    with service.replicas[0].context.store.write() as connection:
        ids = [incident.id for incident in alerts.incidents_since(connection, service.now) if incident.name == name]
        alerts.acknowledge(connection, ids, "ops", service.now)


def write_store(store_url):
    """Run the scenario until `END_TIME`, and return the running service."""
    timeline, service = World(), Bench(store_url, (MAIN_SOURCE, *OUTAGE_SOURCES), **CONFIG)
    service.now, service.sources = START_TIME, {name: TimelineSource(name, timeline) for name in service.sources}
    runs = {prefix: add_faults(timeline, prefix, fault_time) for prefix, fault_time in FAULT_TIMES.items()}
    timeline.workflow("margin", "0 0 0 * * ?", source=MAIN_SOURCE)
    timeline.run("margin", at("0:00"))
    timeline.workflow("unverified", source=MAIN_SOURCE, spans=spans("0 0 19 * * ?", Switch.UNPROVEN))
    for day in -9, -1:
        timeline.run("unverified", at("19:00", day))
    for name in "expired_acknowledgement", "never_open", "queued", "unsent":
        timeline.workflow(name, core=True, source=MAIN_SOURCE)
    for start_time in at("23:00", -1), at("0:10"):
        timeline.run("expired_acknowledgement", start_time, 5, "failed")
    timeline.run("never_open", at("23:30", -1), 0.1, "failed")
    timeline.run("never_open", at("23:30", -1) + 20, 0.1)
    timeline.run("unsent", END_TIME - 8 * MINUTE, 1, "failed")
    timeline.run("queued", END_TIME - MINUTE, 0.5, "failed")
    replica = service.start()
    with replica.context.store.write() as connection:
        alerts.save_silence(connection, new_silence({"workflow": ["*/silenced"]}, DAY, "upgrade", "ops", START_TIME))
    actions = {
        FAULT_TIMES["resolved"]: lambda: disable_workflows(timeline, "resolved"),
        REPAIR_TIME: lambda: repair_workflows(timeline, runs["resolved"]),
        at("23:20", -1): lambda: acknowledge_incident(service, "expired_acknowledgement"),
        FAULT_TIMES["open"]: lambda: disable_workflows(timeline, "open"),
        at("1:20"): lambda: acknowledge_incident(service, "open/missed"),
        END_TIME - 8 * MINUTE: lambda: setattr(service.pager, "down", True),
    }
    while service.now < END_TIME - MINUTE:
        if service.now in actions:
            actions[service.now]()
        run_jobs(service)
    service.now = END_TIME
    replica.pollers[MAIN_SOURCE].poll()  # its findings stay in the queue, as does the acknowledgement
    acknowledge_incident(service, "open/stuck")
    return service


def read_expected_values(service):
    """Return the release's indicators, and the notifications that follow a restart if nothing changes."""
    context = service.replicas[0].context
    expected = {
        "config": CONFIG,
        "now": END_TIME,
        "indicators": report(context.fleet, END_TIME)["workflows"],
    }
    service.pager.down, service.pager.messages = False, []
    service.restart()
    while service.now < END_TIME + NO_CHANGE_SECONDS:
        run_jobs(service)
    notifications = [(item.id, message.type) for message in service.pager.messages for item in message.incidents]
    return expected | {"next_notifications": notifications}


def main():
    output_directory = Path(__file__).parent
    with tempfile.TemporaryDirectory() as directory:
        service = write_store(f"sqlite:///{directory}/store.db")
        with closing(sqlite3.connect(f"{directory}/store.db")) as store:
            store.execute("vacuum into ?", [f"{directory}/copy.db"])
        (output_directory / "store.db.gz").write_bytes(gzip.compress(Path(directory, "copy.db").read_bytes(), mtime=0))
        expected = json.dumps(read_expected_values(service))
        (output_directory / "expected.json.gz").write_bytes(gzip.compress(expected.encode(), mtime=0))
        service.stop()


if __name__ == "__main__":
    main()
