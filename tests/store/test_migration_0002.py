"""Tests of the migration from format 0001, on stores that release 0.1.0 wrote."""

import gzip
import json
from collections import Counter
from contextlib import closing, contextmanager
from pathlib import Path
from typing import get_args

import filelock
import msgspec
import pytest
import sqlalchemy as sa
from alembic import command
from alembic.config import Config
from msgspec.structs import replace

from dev.testing.servers import execute_sql
from healthmon.errors import StoreError
from healthmon.model import findings
from healthmon.model.alert_state import AlertEngineState
from healthmon.model.health import Heartbeat, SchedulerHealth
from healthmon.model.incidents import Acknowledgement, DecisionReason, IncidentFacts, IncidentGroup, RootCauseType
from healthmon.model.indicators import WorkflowIndicators
from healthmon.model.messages import Message, MessageType
from healthmon.model.runs import Run, RunState
from healthmon.model.silences import Silence
from healthmon.model.sources import SourceState
from healthmon.model.status import WorkflowStatus
from healthmon.model.workflows import ScheduleState, Workflow, WorkflowState
from healthmon.reports.indicators import build_report
from healthmon.store import alerts, migrations
from healthmon.store.database import Store
from healthmon.store.migrations import alert_records_0002, rewriting, source_records_0002
from healthmon.store.source_state import sync_fleet
from healthmon.topology.fleet import Fleet
from healthmon.utils.units import DAY, HOUR, MINUTE
from tests.service.harness import FakeSource, ServiceHarness

ALL_FINDINGS_DIRECTORY = Path(__file__).with_name("all_findings_0001")
RELEASE_DIRECTORY = Path(__file__).with_name("fixtures") / "0.1.0"
EXPECTED = json.loads(gzip.decompress((ALL_FINDINGS_DIRECTORY / "expected.json.gz").read_bytes()))
MAIN_SOURCE = "main/eu"
SOURCE_NAMES = (MAIN_SOURCE, "heartbeat", "backlog", "start_stall", "poll_error", "poll_stall", "replica_lag")
FAULT_TIME = EXPECTED["now"] - 70 * MINUTE  # when the faults of the open findings started
# By table: the record's column in format 0001 and in format 0002, and the record's type.
STORED_RECORDS = {
    "sources": ("body", "state", SourceState),
    "workflows": ("body", "body", Workflow),
    "statuses": ("body", "body", tuple[WorkflowStatus | None, WorkflowIndicators | None]),
    "runs": ("body", "body", Run),
    "findings": ("body", "body", list[findings.Finding]),
    "incidents": ("body", "body", None),
    "acknowledgements": ("body", "body", Acknowledgement),
    "silences": ("body", "body", Silence),
    "messages": ("body", "body", Message),
    "settings where name = 'alerts'": ("body", "value", AlertEngineState),
}


@pytest.fixture(params=["sqlite", "postgres"])
def restore_store(request, tmp_path, monkeypatch):
    """Return a function that restores a fixture's store in format 0001, and returns its URL."""
    monkeypatch.setattr(rewriting, "BATCH_SIZE", 37)  # so that the larger tables take several batches

    def restore_fixture(directory=ALL_FINDINGS_DIRECTORY):
        (tmp_path / "store.db").write_bytes(gzip.decompress((directory / "store.db.gz").read_bytes()))
        url = f"sqlite:///{tmp_path / 'store.db'}"
        if request.param == "sqlite":
            return url
        return copy_to_postgresql(url, request.getfixturevalue("postgres").create_database())

    return restore_fixture


@contextmanager
def begin_transaction(url):
    with sa.create_engine(url, poolclass=sa.NullPool).begin() as connection:
        yield connection


def copy_to_postgresql(sqlite_url, url):
    with begin_transaction(sqlite_url) as source, begin_transaction(url) as target:
        config = Config(attributes={"connection": target})
        config.set_main_option("script_location", str(Path(migrations.__file__).parent))
        command.upgrade(config, "0001")
        metadata = sa.MetaData()
        metadata.reflect(target, only=lambda name, _: name != migrations.VERSION_TABLE)
        for table in metadata.sorted_tables:
            target.execute(table.insert(), source.execute(table.select()).mappings().all())
        for name in "findings", "acknowledgements", "outbox":
            target.exec_driver_sql(f"select setval('{name}_id_seq', max(id)) from {name}")
    return url


def read_rows(url):
    with begin_transaction(url) as connection:
        names = sa.inspect(connection).get_table_names()
        return {name: set(connection.exec_driver_sql(f"select * from {name}")) for name in names}


def read_bodies(url, table, column):
    return [bytes(body) for (body,) in execute_sql(url, f"select {column} from {table}")]


def count_values(value, path=()):
    """Return the count of each pair of a key path and a scalar in JSON `value`, except for zero and empty values."""
    if isinstance(value, dict):
        return sum((count_values(item, (*path, key)) for key, item in value.items()), Counter())
    if isinstance(value, list):
        return sum((count_values(item, path) for item in value), Counter())
    return Counter([(path, value)] if value else [])


def count_numbers(bodies):
    values = (item for body in bodies for item in count_values(json.loads(body)).elements())
    return Counter(value for _, value in values if type(value) in (int, float))


def create_harness(url):
    harness = ServiceHarness(url, SOURCE_NAMES, **EXPECTED["config"])
    harness.now = EXPECTED["now"]
    return harness


def load_store(harness):
    """Migrate the store, and return its fleet, incidents and engine state."""
    fleet = Fleet(harness.settings)
    with closing(Store(harness.settings.store)) as store:
        sync_fleet(store, fleet)
        with store.begin_read() as connection:
            return fleet, alerts.load_incidents_since(connection, 0), alerts.load_engine_state(connection)


@pytest.mark.parametrize("directory", [RELEASE_DIRECTORY, ALL_FINDINGS_DIRECTORY], ids=lambda path: path.name)
def test_every_record_is_converted_and_no_field_is_dropped(restore_store, directory):
    url = restore_store(directory)
    old_bodies = {table: read_bodies(url, table, column) for table, (column, _, _) in STORED_RECORDS.items()}
    Store(url).close()
    for table, (_, column, record_type) in STORED_RECORDS.items():
        bodies = read_bodies(url, table, column)
        assert len(bodies) == len(old_bodies[table]) > 0
        assert count_numbers(old_bodies[table]) - count_numbers(bodies) == {}, table
        for body in bodies:
            # Decoding ignores unknown fields, so encode the record again and compare.
            if record_type:
                encoded = msgspec.json.encode(msgspec.json.decode(body, type=record_type))
            else:
                encoded = alerts.encode_incident(alerts.decode_incident(body))
            assert count_values(json.loads(encoded)) == count_values(json.loads(body)), table


def test_a_heartbeat_keeps_its_time():
    old_state = {"name": "main", "health": {"servers": [{"role": "master", "host": "m1", "alive": True, "at": 5.0}]}}
    state = msgspec.convert(source_records_0002.convert_source_state(old_state), SourceState)
    assert state.health.servers == (Heartbeat("master", "m1", True, 5.0),)


def test_source_records_keep_their_values(restore_store):
    fleet, _, _ = load_store(create_harness(restore_store()))
    actual = build_report(fleet, EXPECTED["now"])["workflows"]
    assert len(actual) == len(EXPECTED["indicators"])
    actual_by_key = {row["key"]: row for row in actual}
    for expected in EXPECTED["indicators"]:
        assert {name: actual_by_key[expected["key"]][name] for name in expected} == expected
    assert fleet.sources["heartbeat"].health == SchedulerHealth(last_seen_time=FAULT_TIME, heartbeat_timeout=45)
    assert fleet.sources["backlog"].backlog_stall_time == FAULT_TIME
    assert fleet.sources["start_stall"].has_start_stall
    periods = fleet.get_workflow((MAIN_SOURCE, "unverified")).schedule_periods
    assert ScheduleState.UNVERIFIED in {period.state for period in periods}


def test_findings_are_converted_to_their_classes(restore_store):
    _, incidents, _ = load_store(create_harness(restore_store()))
    stored = [finding for incident in incidents for finding in incident.findings.values()]
    open_findings = {(f.workflow or f.source, type(f)): f for f in stored if f.resolved_at is None}
    open_classes = {finding_class for _, finding_class in open_findings}
    assert len(open_classes) == 13
    assert open_classes == {type(f) for f in stored if f.resolved_at} <= set(get_args(findings.Finding))
    expected_fields = {
        ("open/failed", findings.FailedFinding): {
            "occurred_at": FAULT_TIME + 301,
            "sequence_time": FAULT_TIME,
            "logical_date": FAULT_TIME - DAY,
            "task": "load",
        },
        ("open/flapping", findings.FailedFinding): {"started_at": FAULT_TIME + 301, "count": 2, "is_flapping": True},
        ("open/inherited", findings.InheritedFailureFinding): {"upstreams": ("open/failed",)},
        ("open/stuck", findings.SlowFinding): {
            "effective_start_time": FAULT_TIME + 1,
            "expected_runtime": 10.5 * MINUTE,
            "is_stuck": True,
        },
        ("open/blocked", findings.BlockedFinding): {"upstreams_inactive_since": FAULT_TIME + 1},
        ("open/broken", findings.DisabledFinding): {"import_error": "cannot import /dags/open.py"},
        ("open/breached", findings.DeadlineFinding): {
            "deadline": FAULT_TIME + 30 * MINUTE,
            "blocking_workflow": (MAIN_SOURCE, "open/failed"),
            "is_breached": True,
        },
        ("open/at_risk", findings.DeadlineFinding): {"deadline": FAULT_TIME + 100 * MINUTE, "is_breached": False},
        ("open/stale", findings.StaleFinding): {
            "max_age": 12 * HOUR,
            "deadline": FAULT_TIME + 601,
            "upstreams": ("open/manual",),
        },
        ("poll_error", findings.SourceDownFinding): {"symptom": "poll_error", "error": "connection refused"},
        ("poll_stall", findings.SourceDownFinding): {"symptom": "poll_stall", "error": ""},
        ("replica_lag", findings.SourceDownFinding): {"symptom": "replica_lag", "error": ""},
        ("heartbeat", findings.SchedulerDownFinding): {"symptom": "heartbeat_timeout", "started_at": FAULT_TIME},
        ("backlog", findings.SchedulerDownFinding): {"symptom": "backlog_stall"},
        ("start_stall", findings.SchedulerDownFinding): {"symptom": "start_stall"},
    }
    for key, fields in expected_fields.items():
        assert {name: getattr(open_findings[key], name) for name in fields} == fields, key


def test_string_keys_are_converted_to_typed_keys(restore_store):
    _, incidents, engine_state = load_store(create_harness(restore_store()))
    by_name = {incident.name or incident.source: incident for incident in incidents if incident.closed_at is None}
    expected_groups = {
        "open/failed": IncidentGroup(RootCauseType.WORKFLOW, MAIN_SOURCE, "open/failed"),
        "open/backfill": IncidentGroup(RootCauseType.BACKFILL, MAIN_SOURCE, "open/backfill"),
        "open/manual": IncidentGroup(RootCauseType.MANUAL_RUN, MAIN_SOURCE, "open/manual"),
        "open/broken": IncidentGroup(RootCauseType.IMPORT_ERROR, MAIN_SOURCE, "cannot import /dags/open.py"),
        "poll_error": IncidentGroup(RootCauseType.SOURCE_DOWN, "poll_error", ""),
        "heartbeat": IncidentGroup(RootCauseType.SCHEDULER_DOWN, "heartbeat", ""),
    }
    assert {name: by_name[name].group for name in expected_groups} == expected_groups
    breached_ref = MAIN_SOURCE, "open/breached"
    expected_facts = {
        "open/failed": IncidentFacts(
            affected_core_workflows=frozenset({breached_ref, (MAIN_SOURCE, "open/inherited")}),
            breaches=frozenset({(breached_ref, FAULT_TIME + 10 * MINUTE, FAULT_TIME + 30 * MINUTE)}),
            has_failed=True,
        ),
        "open/repaired": IncidentFacts(frozenset({(MAIN_SOURCE, "open/needs_rerun")}), needs_rerun=True),
        "expired_acknowledgement": IncidentFacts(acknowledgement_expired_at=FAULT_TIME - 44 * MINUTE, has_failed=True),
        "heartbeat": IncidentFacts(outage_start_times=frozenset({FAULT_TIME})),
    }
    assert {name: by_name[name].notifications["data/eu"].notified_facts for name in expected_facts} == expected_facts
    assert by_name["open/missed"].acknowledgement.author == "ops"
    assert {decision.reason for incident in incidents for decision in incident.decisions} >= {
        DecisionReason.BATCHED,
        DecisionReason.NOT_SEVERE,
        DecisionReason.RESOLVED,
        DecisionReason.ACKNOWLEDGEMENT_EXPIRED,
    }
    assert engine_state.margins[MAIN_SOURCE]["margin"] == [(FAULT_TIME - 30 * MINUTE, 1199)]
    assert engine_state.rate_limits["data/eu"][MessageType.UPDATE].is_batching


def test_a_notified_outage_keeps_its_exact_start_time():
    finding = {"source": "a", "workflow": "", "kind": "source_down", "since": 10.123456, "at": 11.0, "detail": "lag"}
    incident = {"source": "a", "workflow": "", "group": "a//source_down", "findings": {"a//source_down": finding}}
    incident["notices"] = {"data": {"wanted": 11.0, "paged": 11.0, "told": ["a//source_down/10.123"]}}
    converted = alert_records_0002.convert_incident(incident, ["a"])["incident"]
    assert converted["notifications"]["data"]["notified_facts"]["outage_start_times"] == [10.123456]


class HealthReportingSource(FakeSource):
    is_scheduler_healthy = False  # until this is set, the stored health stays in effect

    def read_batch(self, cursor, now, since):
        batch, cursor = super().read_batch(cursor, now, since)
        return replace(batch, health=SchedulerHealth(now) if self.is_scheduler_healthy else None), cursor


def repair_source(source, snapshots, now):
    """Make `source` healthy and its workflows active, and complete an existing and a new run of each."""
    source.error, source.lag, source.is_scheduler_healthy = "", 0, True
    source.catalog = tuple(
        replace(snapshot.workflow, state=WorkflowState.ACTIVE, import_error="", tags=("core",))
        for snapshot in snapshots
    )
    for snapshot in snapshots:
        runs = [*snapshot.status.open_runs, Run("new", snapshot.workflow.key, RunState.RUNNING, now, now, None, now)]
        source.runs += [replace(run, state=RunState.SUCCEEDED, ended=now, tasks=(), wait_intervals=()) for run in runs]


def pop_notifications(harness):
    messages, harness.pager.messages = harness.pager.messages, []
    return sorted([incident.id, message.type] for message in messages for incident in message.incidents)


def test_no_notification_repeats_and_every_paged_incident_recovers(restore_store):
    harness = create_harness(restore_store())
    fleet, incidents, _ = load_store(harness)
    for name in SOURCE_NAMES:
        source = harness.sources[name] = HealthReportingSource()
        workflows = (snapshot.workflow for snapshot in fleet.list_snapshots(name))
        source.catalog = tuple(workflow for workflow in workflows if workflow.state is not WorkflowState.DELETED)
    harness.sources["poll_error"].error = "connection refused"
    harness.sources["replica_lag"].lag = harness.now - FAULT_TIME
    harness.start_replica()
    try:
        for _ in range(4):
            harness.run_jobs(5 * MINUTE)
        # The release's own messages after a restart: the unsent page, the queued finding's page, and one recovery.
        notifications = pop_notifications(harness)
        assert notifications == sorted(EXPECTED["next_notifications"])

        for name, source in harness.sources.items():
            repair_source(source, fleet.list_snapshots(name), harness.now)
        for _ in range(14):
            harness.run_jobs(5 * MINUTE)
    finally:
        harness.stop_replicas()
    paged_ids = {incident.id for incident in incidents if incident.has_paged and incident.closed_at is None}
    paged_ids |= {incident_id for incident_id, _ in notifications}
    assert len(paged_ids) > 20
    assert sorted(pop_notifications(harness) + [item for item in notifications if item[1] != "page"]) == [
        [incident_id, "recovery"] for incident_id in sorted(paged_ids)
    ]


def test_an_interrupted_migration_changes_nothing_and_can_be_repeated(restore_store, monkeypatch):
    url = restore_store()
    expected_rows = read_rows(url)

    def interrupt_migration(*_arguments):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(alert_records_0002, "convert_engine_state", interrupt_migration)  # after every other table
        with pytest.raises(KeyboardInterrupt):
            Store(url)
    assert read_rows(url) == expected_rows
    _, incidents, _ = load_store(create_harness(url))
    assert len(incidents) == len(expected_rows["incidents"])


@contextmanager
def hold_serve_lock(url):
    """Hold the lock that `healthmon serve` of release 0.1.0 holds."""
    if url.startswith("sqlite"):
        with filelock.FileLock(f"{sa.make_url(url).database}.lock"):
            yield
    else:
        with begin_transaction(url) as connection:
            connection.exec_driver_sql(f"select pg_advisory_lock_shared({0x686D02}, 0)")
            yield
            connection.exec_driver_sql("select pg_advisory_unlock_all()")


def test_the_migration_is_refused_while_the_release_is_running(restore_store):
    url = restore_store()
    expected_rows = read_rows(url)
    with hold_serve_lock(url), pytest.raises(StoreError, match="format 0001, and an older `healthmon serve` is using"):
        Store(url)
    assert read_rows(url) == expected_rows
    Store(url).close()


@pytest.mark.parametrize("statement", ["update sources set body = body", "update settings set body = body"])
def test_a_reconnected_replica_of_the_release_cannot_commit_a_poll_or_an_alert_step(restore_store, statement):
    url = restore_store()
    execute_sql(url, statement)
    Store(url).close()
    with pytest.raises(sa.exc.DBAPIError, match="body"):
        execute_sql(url, statement)
