"""Tests of DolphinScheduler's health readings."""

import json

from healthmon.model.health import Heartbeat, Pool
from tests.sources.dolphinscheduler.installation import SUBMITTED, get_timestamp

WORKER = "10.0.0.2:1234"


def get_epoch_millis(minutes):
    return int(get_timestamp(minutes) * 1000)


def register_server(installation, key, payload):
    value = json.dumps({"reportTime": get_epoch_millis(0), "cpuUsage": 0.25, "memoryUsage": 0.5, **payload})
    if installation.version == (3, 1):
        installation.insert_row("t_ds_mysql_registry_data", key=key, data=value, type=1)
        return
    installation.insert_row(
        "t_ds_jdbc_registry_data",
        data_key=key,
        data_value=value,
        data_type=1,
        last_term=get_epoch_millis(0),
        client_id=1,
    )


def test_check_ins_commands_and_tasks_are_counted(each_server_installation):
    installation = each_server_installation
    for name, last_seen_minute in (
        (f"m1{get_epoch_millis(-99)}", -9),
        (f"m1{get_epoch_millis(-5)}", 0),
        (f"m2{get_epoch_millis(-99)}", -3),
    ):
        installation.insert_row(
            "qrtz_scheduler_state",
            sched_name="DolphinScheduler",
            instance_name=name,
            last_checkin_time=get_epoch_millis(last_seen_minute),
            checkin_interval=5000,
        )
    installation.add_workflow(1, "a b c")
    for minute in (-7, -2):
        installation.insert_row("t_ds_command", process_definition_code=1, command_type=6, start_time=minute)
    run = installation.add_run(1, -10)
    installation.add_task(run, "a", -10)
    installation.add_task(run, "b", None, state=SUBMITTED, submit_time=-8)
    installation.add_task(run, "c", -10, -9)
    health = installation.start_poller(0).health
    assert health.servers == (
        Heartbeat("master", "m1", True, get_timestamp(0)),
        Heartbeat("master", "m2", False, get_timestamp(-3)),
    )
    assert (health.last_seen_time, health.backlog, health.backlog_since) == (get_timestamp(0), 2, get_timestamp(-7))
    assert (health.tasks_running, health.tasks_queued, health.queued_since) == (1, 1, get_timestamp(-8))
    assert (health.database is None) == installation.url.startswith("sqlite")


def test_health_fields_without_data_are_empty(installation):
    health = installation.start_poller(0).health
    assert (health.last_seen_time, health.servers, health.backlog_since, health.queued_since) == (None, (), None, None)


def test_worker_pool_usage_is_read_from_each_registry_format(installation_factory):
    cases = {
        "3.1.2": ({"serverStatus": 2, "workerWaitingTaskCount": 4}, (True, 1.0, None, None)),
        "3.2.2": ({"serverStatus": "NORMAL", "threadPoolUsage": 12, "diskUsage": 0}, (False, None, 12, None)),
        "3.4.1": ({"serverStatus": "BUSY", "threadPoolUsage": 0.9, "diskUsage": 0.4}, (True, 0.9, None, 0.4)),
    }
    for version, (payload, expected) in cases.items():
        installation = installation_factory(version, "mariadb")
        register_server(installation, f"/nodes/worker/{WORKER}", payload)
        register_server(installation, "/nodes/worker", {})
        (worker,) = installation.start_poller(0).health.servers
        assert (worker.host, worker.alive, worker.cpu_ratio, worker.memory_ratio) == (WORKER, True, 0.25, 0.5)
        assert (worker.overloaded, worker.threads_ratio, worker.threads_busy, worker.disk_ratio) == expected


def test_a_server_removed_from_the_registry_is_reported_dead_for_an_hour(installation):
    register_server(installation, f"/nodes/worker/{WORKER}", {})
    poller = installation.start_poller(0)
    installation.delete_rows("t_ds_jdbc_registry_data")
    assert poller.poll_source(get_timestamp(1)).health.servers == (
        Heartbeat("worker", WORKER, False, get_timestamp(0)),
    )
    assert poller.poll_source(get_timestamp(61)).health.servers == ()


def test_a_task_that_waits_for_a_slot_does_not_wait_for_a_worker(installation):
    installation.add_workflow(1)
    task = installation.add_task(installation.add_run(1, -10), "a", None, state=SUBMITTED, submit_time=-10)
    group = installation.insert_row("t_ds_task_group", name="spark", group_size=2, use_size=2)
    for task_id, status in ((task, -1), (90, 1), (91, 2)):
        installation.insert_row("t_ds_task_group_queue", task_id=task_id, group_id=group, status=status)
    health = installation.start_poller(0).health
    assert (health.pools, health.tasks_queued, health.queued_since) == ((Pool("spark", 2, 2, 1),), 1, None)


def test_from_3_3_queued_runs_are_the_backlog_unless_later_ones_have_started(installation_factory):
    installation = installation_factory("3.4.1")
    installation.add_workflow(1)
    installation.add_run(1, None, state=SUBMITTED, accepted=-900)
    installation.add_run(1, -60, -50)
    for minute in (-9, -4):
        installation.add_run(1, None, state=SUBMITTED, accepted=minute)
    health = installation.start_poller(0).health
    assert (health.backlog, health.backlog_since) == (2, get_timestamp(-9))
