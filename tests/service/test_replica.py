"""Tests of a replica's polling, alerting, delivery and leases."""

import gzip
import threading
import time

import pytest
from msgspec.structs import replace

from dev.testing.servers import execute_sql, wait_until
from healthmon.config.settings import Settings
from healthmon.errors import StoreError
from healthmon.export import exposition
from healthmon.model.runs import RunState
from healthmon.service import replica as replica_module
from healthmon.store import outbox
from healthmon.utils.units import DAY, HOUR
from tests.service.harness import FakeSource, SimulatedCrash

PAY_NOTIFICATIONS = [("page", ["pay"])]


def raise_crash():
    raise SimulatedCrash


def terminate_sessions(url):
    other_sessions = "from pg_stat_activity where datname = current_database() and pid <> pg_backend_pid()"
    execute_sql(url, f"select pg_terminate_backend(pid, 5000) {other_sessions}")


def test_a_first_start_sends_one_page_for_active_failures_and_none_for_resolved_ones(harness_factory):
    harness = harness_factory(sources="ab")
    harness.add_run("ship")
    harness.add_run("ship", RunState.SUCCEEDED)
    harness.add_run("pay")
    harness.add_run("ship", source="b")
    harness.now += 2 * HOUR
    harness.start_replica()
    harness.run_jobs()
    assert harness.pager.notifications == [("page", ["pay", "ship"])]


def test_a_restart_repeats_no_page_and_pages_for_failures_during_the_downtime(harness):
    harness.start_replica()
    harness.add_run("pay")
    harness.run_jobs()
    harness.stop_replicas()
    harness.add_run("ship")
    harness.start_replica()
    harness.restart_replica(downtime=60)
    assert harness.pager.notifications == [*PAY_NOTIFICATIONS, ("page", ["ship"])]


def test_a_failure_resolved_during_downtime_appears_only_in_the_digest(harness):
    harness.start_replica()
    harness.stop_replicas()
    harness.add_run("pay")
    harness.add_run("pay", RunState.SUCCEEDED)
    harness.restart_replica(downtime=10 * HOUR)
    assert harness.pager.notifications == []
    assert harness.mail.notifications == [("digest", ["pay"])]


def test_an_alert_step_does_not_wait_for_the_metrics_to_render(harness, monkeypatch):
    replica = harness.start_replica()
    rendering_event, release_event = threading.Event(), threading.Event()
    monkeypatch.setattr(exposition, "generate_latest", lambda _: (rendering_event.set(), release_event.wait(), b"")[2])
    harness.now += 60
    rendering_thread, action_thread = (
        threading.Thread(target=target) for target in (replica.evaluate_alerts, replica.apply_alert_rules)
    )
    rendering_thread.start()
    try:
        assert rendering_event.wait(10)
        action_thread.start()
        action_thread.join(10)
        assert not action_thread.is_alive()
    finally:
        release_event.set()
        rendering_thread.join()


def test_no_counter_decreases_between_a_start_and_the_first_poll(harness):
    harness.start_replica()
    harness.stop_replicas()
    harness.replicas.append(replica := replica_module.Replica(harness.settings))
    replica.rebalance_leases()
    replica.alert_leader = None  # as on a replica that only polls
    replica.evaluate_alerts()
    assert b'healthmon_polls_total{source="a"} 0' not in gzip.decompress(replica.exposition.compressed_body)


@pytest.mark.parametrize(("poll_count", "expected"), [(2, []), (3, [("page", [None]), ("recovery", [None])])])
def test_a_source_that_cannot_be_read_pages_from_the_third_poll(harness, poll_count, expected):
    harness.start_replica()
    harness.sources["a"].error = "refused"
    for _ in range(poll_count):
        harness.run_jobs()
    harness.sources["a"].error = ""
    harness.run_jobs()
    assert harness.pager.notifications == expected


def test_a_slow_read_is_not_reported_as_replication_lag(harness, monkeypatch):
    harness.start_replica()
    source, read = harness.sources["a"], harness.sources["a"].read_batch

    def read_slowly(*arguments):
        harness.now += 400
        return read(*arguments)

    monkeypatch.setattr(source, "read_batch", read_slowly)
    harness.run_jobs()
    assert harness.pager.notifications == []
    source.lag = 600
    harness.run_jobs()
    assert harness.pager.notifications == [("page", [None])]


def test_a_failure_in_an_interrupted_read_is_paged_after_a_restart(harness):
    harness.start_replica()
    source = harness.sources["a"]
    source.fails_after_first_batch = True
    harness.add_run("pay")
    harness.run_jobs()
    source.fails_after_first_batch, source.error = False, ""
    harness.restart_replica()
    assert harness.pager.notifications == PAY_NOTIFICATIONS


def test_a_source_that_fails_during_catch_up_blocks_no_page_or_digest(harness):
    harness.start_replica()
    harness.sources["a"].fails_after_first_batch = True
    harness.add_run("pay")
    for seconds in 15, 15, 15, 9 * HOUR:
        harness.run_jobs(seconds)
    assert harness.pager.notifications[0] == ("page", [None, "pay"])
    assert [kind for kind, _ in harness.mail.notifications] == ["digest"]


def test_one_digest_is_sent_per_day_even_without_incidents_or_after_downtime(harness):
    harness.start_replica()
    harness.run_jobs(9 * HOUR)
    harness.restart_replica()
    harness.add_run("logs")
    harness.run_jobs()
    harness.restart_replica(downtime=DAY + 3 * HOUR)
    harness.run_jobs(HOUR)
    assert harness.mail.notifications == [("digest", []), ("digest", ["logs"])]
    assert harness.pager.notifications == []


def test_an_unavailable_mail_server_delays_no_page_and_receives_its_backlog_as_one_summary(harness):
    harness.start_replica()
    harness.mail.is_down = True
    harness.run_jobs(9 * HOUR)
    harness.run_jobs(DAY)
    harness.add_run("pay")
    harness.run_jobs()
    assert harness.pager.notifications == [("delivery_report", [None]), *PAY_NOTIFICATIONS]
    harness.mail.is_down = False
    harness.run_jobs(HOUR)
    [summary] = harness.mail.messages
    assert summary.title.startswith("2 messages that could not be delivered")


def test_an_undeliverable_page_fails_over_to_the_teams_other_channel(harness):
    harness.start_replica()
    harness.pager.is_down = True
    harness.add_run("pay")
    for _ in range(8):
        harness.run_jobs(60)
    assert harness.mail.notifications == PAY_NOTIFICATIONS


def test_a_send_interrupted_by_a_crash_is_repeated_with_the_same_id_after_long_downtime(harness):
    harness.start_replica()
    harness.pager.on_delivery = raise_crash
    harness.add_run("pay")
    with pytest.raises(SimulatedCrash):
        harness.run_jobs()
    harness.add_run("ship")
    harness.restart_replica(downtime=HOUR)
    first, repeated, other = harness.pager.messages
    assert first == repeated
    assert other.incidents[0].workflow == "ship"


def test_a_clock_that_steps_back_delays_no_page(harness):
    harness.start_replica()
    harness.add_run("pay")
    harness.run_jobs()
    harness.add_run("ship")
    harness.run_jobs(-600)
    assert harness.pager.notifications == [*PAY_NOTIFICATIONS, ("page", ["ship"])]


def test_a_suspended_process_does_not_report_its_source_as_down(harness):
    replica = harness.start_replica()
    harness.now += HOUR
    replica.evaluate_alerts()
    harness.run_jobs()
    assert harness.pager.notifications == []


def test_a_stalled_poll_pages(harness):
    replica = harness.start_replica()
    for _ in range(6):
        harness.now += 60
        replica.evaluate_alerts()
    harness.run_jobs()
    assert harness.pager.notifications == [("page", [None]), ("recovery", [None])]


def test_a_run_that_ends_just_after_the_poll_time_is_counted_at_the_next_poll(harness):
    replica = harness.start_replica()
    harness.add_run("logs")
    harness.run_jobs(-1)
    harness.run_jobs()
    assert replica.context.fleet.snapshots["a", "logs"].indicators.window.failed == 1


def test_a_failure_reported_again_by_a_restored_database_is_counted_once(harness):
    replica = harness.start_replica()
    harness.add_run("pay")
    runs = harness.sources["a"].runs
    for repeated_run in replace(runs[0], state=RunState.RUNNING, ended=None), runs[0]:
        harness.run_jobs()
        runs.append(repeated_run)
    harness.run_jobs()
    [finding] = replica.context.fleet.snapshots["a", "pay"].status.findings
    assert (finding.count, finding.is_flapping) == (1, False)


def test_a_poll_is_retried_after_a_store_error(harness):
    replica = harness.start_replica()
    url = harness.settings.store
    execute_sql(url, "create trigger full before insert on findings begin select raise(abort, 'disk is full'); end")
    harness.add_run("pay")
    harness.run_jobs()
    assert "disk is full" in replica.get_health_error()
    assert not replica.is_ready()
    execute_sql(url, "drop trigger full")
    harness.run_jobs()
    assert replica.is_ready()
    assert harness.pager.notifications == PAY_NOTIFICATIONS


def test_a_stalled_job_makes_the_replica_unhealthy(harness, monkeypatch):
    replica = harness.start_replica()
    assert replica.get_health_error() == ""
    later = time.monotonic() + replica_module.MIN_STALL_SECONDS + 1
    monkeypatch.setattr(time, "monotonic", lambda: later)
    replica.rebalance_leases()
    replica.evaluate_alerts()
    assert replica.get_health_error().startswith("the poll of a job has not completed within")
    assert replica.is_alerting()  # the stall pages as `source_down`
    assert not replica.is_heartbeat_allowed()


def test_a_store_error_stops_alerting_even_while_a_source_is_down(harness):
    replica = harness.start_replica()
    harness.sources["a"].error = "refused"
    for _ in range(3):
        harness.run_jobs()
    assert b"healthmon_alerting{} 1" in gzip.decompress(replica.exposition.compressed_body)
    trigger = "create trigger full before update on sources begin select raise(abort, 'disk is full'); end"
    execute_sql(harness.settings.store, trigger)
    harness.run_jobs()
    metrics = gzip.decompress(replica.exposition.compressed_body)
    assert b'kind="source_down"' in metrics
    assert b"healthmon_alerting{} 0" in metrics


def test_a_purge_of_the_schedulers_rows_changes_no_counter(harness):
    harness.start_replica()
    harness.add_run("logs")
    harness.run_jobs()
    harness.sources["a"].runs.clear()
    replica = harness.restart_replica()
    assert b'workflow="logs",outcome="failed"} 1\n' in gzip.decompress(replica.exposition.compressed_body)


def test_replicas_share_the_sources_and_send_one_page_and_one_digest(harness_factory, postgres):
    harness = harness_factory(postgres.create_database(), sources="abcd")
    first, second = harness.start_replica(), harness.start_replica()
    harness.run_jobs()
    wait_until(lambda: harness.run_jobs() or len(second.pollers) == 2)
    assert sorted([*first.pollers, *second.pollers]) == list("abcd")
    harness.add_run("pay", source=next(iter(second.pollers)))
    harness.run_jobs()
    harness.run_jobs()
    assert harness.pager.notifications == PAY_NOTIFICATIONS
    harness.stop_replicas(first)
    wait_until(lambda: harness.run_jobs() or (len(second.pollers) == 4 and second.alert_leader))
    harness.run_jobs(9 * HOUR)
    assert [kind for kind, _ in harness.pager.notifications].count("page") == 1
    assert harness.mail.notifications == [("digest", ["pay"])]


def start_other_replica(harness, sources):
    """Start a replica whose config differs from that of `harness` only in `sources`."""
    harness.sources = {name: harness.sources.get(name) or FakeSource() for name in {*harness.sources, *sources}}
    config = harness.settings.model_dump(exclude_unset=True)
    config["sources"] = [{"name": name, "url": "sqlite:///unused"} for name in sources]
    harness.settings = Settings.model_validate(config)
    return harness.start_replica()


@pytest.mark.parametrize("source_lists", [("a", "ab"), ("ab", "a")], ids=["joins", "is joined"])
def test_a_source_that_only_one_replica_has_pages(harness_factory, postgres, source_lists):
    harness = harness_factory(postgres.create_database())
    replicas = {sources: start_other_replica(harness, sources) for sources in source_lists}
    wait_until(lambda: harness.run_jobs() or replicas["ab"].is_heartbeat_allowed())
    harness.add_run("pay", source="b")
    harness.add_run("ship", source="a")
    harness.run_jobs()
    harness.run_jobs()
    assert sorted(name for _, names in harness.pager.notifications for name in names) == ["pay", "ship"]
    harness.stop_replicas(replicas["ab"])
    wait_until(lambda: harness.run_jobs() or replicas["a"].is_heartbeat_allowed())


def test_the_heartbeat_stops_while_no_replica_has_all_sources(harness_factory, postgres):
    harness = harness_factory(postgres.create_database())
    old, new = start_other_replica(harness, "a"), start_other_replica(harness, "b")
    wait_until(lambda: harness.run_jobs() or new.alert_leader)
    harness.add_run("pay", source="b")
    harness.run_jobs()
    assert harness.pager.notifications == PAY_NOTIFICATIONS
    for replica in old, new:
        assert not replica.is_heartbeat_allowed()
        assert b"healthmon_alerting{} 0" in gzip.decompress(replica.exposition.compressed_body)
        assert replica.is_ready()  # so that a rolling update can finish
    harness.stop_replicas(old)
    wait_until(lambda: harness.run_jobs() or new.is_heartbeat_allowed())


def test_a_replica_that_lost_its_locks_writes_and_sends_nothing(harness_factory, postgres):
    harness = harness_factory(url := postgres.create_database())
    suspended_replica = harness.start_replica()
    harness.pager.is_down = True
    harness.add_run("pay")
    harness.run_jobs()
    harness.replicas.remove(suspended_replica)
    terminate_sessions(url)
    harness.start_replica()
    harness.replicas.append(suspended_replica)
    harness.pager.is_down = False
    harness.add_run("ship")
    harness.now += 10 * HOUR
    snapshot_query = "select (select array_agg(s::text) from sources s), (select array_agg(o::text) from outbox o)"
    before = execute_sql(url, snapshot_query)
    suspended_replica.poll_source("a")
    suspended_replica.evaluate_alerts()
    for sender in suspended_replica.alert_leader.senders:
        with pytest.raises(StoreError):
            sender.send_next_message()
    assert execute_sql(url, snapshot_query) == before
    assert harness.pager.notifications == harness.mail.notifications == []
    suspended_replica.rebalance_leases()
    suspended_replica.evaluate_alerts()
    assert (suspended_replica.pollers, suspended_replica.alert_leader, suspended_replica.get_health_error()) == (
        {},
        None,
        "",
    )


def test_a_delivery_is_not_repeated_if_the_store_disconnects_before_it_is_recorded(harness_factory, postgres):
    harness = harness_factory(url := postgres.create_database())
    replica = harness.start_replica()
    harness.pager.on_delivery = lambda: terminate_sessions(url)
    harness.add_run("pay")
    with pytest.raises(StoreError):
        harness.run_jobs()
    harness.run_jobs()
    harness.run_jobs()
    assert harness.pager.notifications == PAY_NOTIFICATIONS
    with replica.context.store.begin_read() as connection:
        assert outbox.load_backlogs(connection) == {}
