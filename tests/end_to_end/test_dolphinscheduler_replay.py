"""The notifications that `replay` sends for the rows that real DolphinScheduler servers wrote in the live scenario."""

import json
from collections import defaultdict
from datetime import datetime

import pytest

from tests.live.dolphinscheduler.stages import RECORDED_DIALECTS, get_recording_name
from tests.support.commands import run_json_command
from tests.support.recordings import load_recording, read_expected_results

HOUR = 3600
CORE_WORKFLOWS = [
    *("ads_gmv", "ads_retention", "retry_succeeds", "retry_fails", "exit_137", "timed_out", "stopped", "paused"),
    *("stopped_then_rerun", "paused_then_resumed", "succeeded_then_rerun", "backfilled", "partial_start"),
    *("failing_parent", "conditions", "switch", "disabled_last_task", "schedule_expired", "master_killed"),
]


def expect_failure(reason):
    return pytest.mark.xfail(strict=True, raises=AssertionError, reason=reason)


@pytest.fixture(scope="module", params=RECORDED_DIALECTS)
def release(request):
    return request.param


@pytest.fixture(scope="module")
def run_replay(request, release, tmp_path_factory):
    dialect = RECORDED_DIALECTS[release]
    server = request.getfixturevalue("mariadb" if dialect == "mysql" else "postgres")

    def run_replay(stage, core_workflows):
        """Replay from before the first fire time until two hours after `stage`, and return messages by workflow."""
        name, url = get_recording_name(stage, release, dialect), server.create_database()
        load_recording(url, name)
        expected_results = read_expected_results(name)
        config = {"sources": [{"name": "warehouse", "url": url}], "core": [{"workflow": core_workflows}], "poll": "5s"}
        config_path = tmp_path_factory.mktemp("replay") / "healthmon.yaml"
        config_path.write_text(json.dumps(config))
        end_time = datetime.fromisoformat(expected_results["recorded_at"]).timestamp() + 2 * HOUR
        replay = run_json_command(
            "replay", "--config", config_path, "--since", expected_results["fire_time"], now=end_time
        )
        notifications = defaultdict(list)
        for message in replay["messages"]:
            for incident in message["incidents"] if message["type"] in ("page", "recovery") else ():
                notifications[incident["workflow"]].append({"type": message["type"], **incident})
        return notifications

    return run_replay


@pytest.fixture(scope="module")
def notifications(run_replay):
    return run_replay("final", CORE_WORKFLOWS)


def list_types(notifications, workflow):
    return [notification["type"] for notification in notifications[workflow]]


def test_failed_ods_task_sends_one_page_and_its_rerun_one_recovery(run_replay):
    notifications = run_replay("repaired", ["ads_gmv", "ads_retention"])
    assert notifications.keys() == {"ods_orders"}
    page, recovery = notifications["ods_orders"]
    assert (page["type"], page["task"], recovery["type"], recovery["id"]) == ("page", "load", "recovery", page["id"])
    assert sorted(page["affected"]) == ["ads_gmv", "ads_retention", "dwd_orders", "dws_sales"]


@pytest.mark.parametrize(
    ("workflow", "task"),
    [("retry_fails", "load"), ("timed_out", "load"), ("disabled_last_task", "load"), ("switch", "incremental_load")],
)
def test_failure_sends_one_page_that_names_the_task(notifications, workflow, task):
    assert [(each["type"], each["kind"], each["task"]) for each in notifications[workflow]] == [
        ("page", "failed", task)
    ]


@pytest.mark.parametrize(
    "workflow", ["retry_succeeds", "stopped_then_rerun", "paused_then_resumed", "succeeded_then_rerun", "master_killed"]
)
def test_run_that_completes_without_a_failure_sends_nothing(notifications, workflow):
    assert notifications[workflow] == []


def test_handled_failure_pages_only_where_the_scheduler_fails_the_run(notifications, release):
    assert [each["task"] for each in notifications["conditions"]] == (["check"] if release == "3.1.1" else [])


def test_exit_137_sends_one_page(request, notifications, release):
    if release >= "3.3":
        request.applymarker(expect_failure("the rows equal those of a manual stop, and no rule expects a completion"))
    assert list_types(notifications, "exit_137") == ["page"]


@expect_failure("no rule expects a completion")
@pytest.mark.parametrize("workflow", ["stopped", "paused"])
def test_interrupted_run_that_nobody_resumes_sends_one_page(notifications, workflow):
    assert list_types(notifications, workflow) == ["page"]


@expect_failure("a backfill does not resolve the failure of its logical date")
def test_backfill_of_the_failed_date_sends_a_recovery(run_replay):
    assert list_types(run_replay("repaired", ["backfilled"]), "backfilled") == ["page", "recovery"]


@expect_failure("any later success resolves a failure, even one that omits the failed task")
def test_partial_start_sends_no_recovery(run_replay):
    assert list_types(run_replay("repaired", ["partial_start"]), "partial_start") == ["page"]


@expect_failure("an expired schedule is not treated as disabled")
def test_expired_schedule_sends_one_page(notifications):
    assert [(each["type"], each["kind"]) for each in notifications["schedule_expired"]] == [("page", "disabled")]


@expect_failure("each alternative of an OR dependency is treated as required")
def test_failed_alternative_of_a_satisfied_dependency_sends_nothing(run_replay):
    assert not run_replay("repaired", ["either_upstream"])


@expect_failure("tasks that no worker accepts open no incident")
def test_loss_of_the_only_worker_sends_one_page(run_replay):
    notifications = run_replay("worker-down", ["worker_killed"])
    assert [each["type"] for workflow in notifications for each in notifications[workflow]] == ["page"]
