"""Tests that findings with one root cause produce one page."""

from healthmon.model.runs import Origin, Role, Run, RunState, Task, TaskState
from healthmon.model.workflows import Link, LinkKind, ScheduleState, WorkflowState
from healthmon.utils.units import HOUR
from tests.support.alert_harness import DAILY, HOURLY, AlertHarness, build_periods, parse_test_time


def test_failed_upstream_and_twenty_downstream_workflows_are_one_incident():
    harness = AlertHarness()
    harness.add_workflow("ods", DAILY, owner="etl", run_url="https://ds.example.com/runs/{run}")
    failed = harness.add_run("ods", parse_test_time("0:00"), state="failed")
    for index in range(20):
        upstream = "ods" if index < 5 else f"dwd{index - 5}"
        harness.add_workflow(f"dwd{index}", DAILY, core=index >= 15, upstreams=[upstream])
        harness.add_run(
            f"dwd{index}", parse_test_time("0:00"), waits=([upstream], failed.ended + 90 * (index // 5), "blocked")
        )
    assert harness.run_until(parse_test_time("1:00")).summarize_messages() == [("00:11", "page", "ods")]
    (page,) = harness.list_messages()
    (incident,) = page.incidents
    assert (incident.kind, incident.task, incident.core, len(incident.affected)) == ("failed", "load", True, 20)
    for expected_text in "ods", "load", "2026-06-10", "etl", "dwd19", f"https://ds.example.com/runs/{failed.key}":
        assert expected_text in page.text


def test_a_failed_sub_workflow_and_its_parents_are_one_incident():
    harness = AlertHarness()
    harness.add_workflow("z_child")
    child = harness.add_run("z_child", parse_test_time("0:00"), state="failed", parent="a_top", fire_time=None)
    for name, child_name in ("m_middle", "z_child"), ("a_top", "m_middle"):
        harness.add_workflow(name, core=name == "a_top", links=(Link(LinkKind.CONTAINS, child_name),))
        task = Task(
            "sub", TaskState.FAILED, parse_test_time("0:00"), child.ended, role=Role.CHILD, upstreams=(child_name,)
        )
        harness.add_run(name, parse_test_time("0:00"), state="failed", tasks=[task])
    assert harness.run_until(parse_test_time("0:30")).summarize_messages() == [("00:11", "page", "z_child")]


def test_a_task_out_of_retries_pages_before_its_run_ends_unless_a_branch_handles_it():
    harness = AlertHarness()
    for name in "doomed", "handled":
        harness.add_workflow(name, core=True)
        task = Task(
            "load", TaskState.FAILED, parse_test_time("0:00"), parse_test_time("0:05"), handled=name == "handled"
        )
        harness.add_run(name, parse_test_time("0:00"), 60, "failed" if name == "doomed" else "succeeded", tasks=[task])
    assert harness.run_until(parse_test_time("2:00")).summarize_messages() == [("00:05", "page", "doomed")]


def test_waiting_for_a_failed_upstream_and_an_unstarted_one_names_the_failed_one():
    harness = AlertHarness()
    harness.add_workflow("a", DAILY)
    harness.add_workflow("b", "0 0 5 * * ?")
    harness.add_workflow("report", DAILY, core=True, upstreams=["a", "b"])
    harness.add_run_history("report", waits=(["a", "b"], 1))
    harness.add_run("a", parse_test_time("0:00"), state="failed")
    harness.add_run("report", parse_test_time("0:00"), waits=(["a", "b"], None, "running"), state="succeeded")
    assert harness.run_until(parse_test_time("3:00")).summarize_messages() == [("00:11", "page", "a")]
    assert [finding.kind for finding in harness.get_snapshot("report").status.findings] == ["blocked"]
    assert harness.get_indicators("report")["blocking"]["runs"] == 1


def build_dependency_harness(upstream_hour, baseline_wait_minutes):
    harness = AlertHarness()
    harness.add_workflow("up", f"0 0 {upstream_hour} * * ?")
    harness.add_run_history("up", f"{upstream_hour}:00")
    harness.add_run("up", parse_test_time(f"{upstream_hour}:00"))
    harness.add_workflow("report", DAILY, core=True, upstreams=["up"])
    harness.add_run_history("report", waits=(["up"], baseline_wait_minutes))
    return harness


def test_wait_of_baseline_duration_is_not_blocked():
    harness = build_dependency_harness(3, 191)
    harness.add_run("report", parse_test_time("0:00"), waits=(["up"], parse_test_time("3:11"), "succeeded"))
    assert not harness.run_until(parse_test_time("4:00")).incidents
    assert harness.get_indicators("report")["blocking"]["runs"] == 0


def test_waiting_workflow_is_the_root_cause_if_its_upstream_has_completed():
    harness = build_dependency_harness(0, 11)
    harness.add_run("report", parse_test_time("0:00"), waits=(["up"], parse_test_time("1:00"), "succeeded"))
    assert harness.run_until(parse_test_time("2:00")).summarize_messages() == [
        ("00:16", "page", "report"),
        ("01:00", "recovery", "report"),
    ]
    assert harness.list_messages()[0].incidents[0].kind == "blocked"


def test_run_waiting_for_a_paused_upstream_joins_the_upstream_incident():
    harness = build_dependency_harness(0, 11).run_until(parse_test_time("23:52", -1))
    harness.update_workflow("up", state=WorkflowState.PAUSED, schedule_periods=build_periods(DAILY, ScheduleState.OFF))
    harness.add_run("report", parse_test_time("0:00"), waits=(["up"], None, "running"))
    assert harness.run_until(parse_test_time("2:00")).summarize_messages() == [("23:56", "page", "up")]


def test_stuck_run_and_later_discarded_runs_send_one_page():
    harness = AlertHarness()
    harness.add_workflow("sync", HOURLY, core=True)
    harness.add_run_history("sync", days=1, interval=HOUR)
    stuck_run = harness.add_run("sync", parse_test_time("0:00"), None)
    for hour in 1, 2, 3:
        harness.put_run(
            Run(
                f"d{hour}",
                "sync",
                RunState.DISCARDED,
                parse_test_time(f"{hour}:00"),
                fire_time=parse_test_time(f"{hour}:00"),
            )
        )
    assert harness.run_until(parse_test_time("3:30")).summarize_messages() == [("00:41", "page", "sync")]
    assert f"run {stuck_run.key}" in harness.list_messages()[0].title
    assert harness.get_indicators("sync")["fires"]["missed"] == 3


def test_a_dependency_in_the_config_crosses_schedulers():
    sources = [{"name": "main"}, {"name": "old"}]
    harness = AlertHarness(
        sources=sources, depends_on=[{"workflow": "report", "on": {"source": "old", "workflow": "dump"}}]
    )
    harness.add_workflow("dump", source="old")
    harness.add_workflow("report", core=True)
    harness.add_run("dump", parse_test_time("0:00"), state="failed")
    harness.add_run("report", parse_test_time("1:00"), state="failed")
    assert harness.run_until(parse_test_time("2:00")).summarize_messages() == [("00:11", "page", "dump")]


def test_downstream_failure_pages_when_its_upstream_was_killed_manually():
    harness = AlertHarness()
    harness.add_workflow("up")
    harness.add_workflow("report", core=True, upstreams=["up"])
    harness.add_run("up", parse_test_time("0:00"), state="killed")
    harness.add_run("report", parse_test_time("0:00"), waits=(["up"], parse_test_time("0:11"), "blocked"))
    assert harness.run_until(parse_test_time("1:00")).summarize_messages() == [("00:11", "page", "report")]


def test_backfill_killed_and_manual_runs_of_a_scheduled_workflow_never_page():
    harness = AlertHarness()
    harness.add_workflow("scheduled", "0 0 12 * * ?", core=True)
    harness.add_workflow("on_demand", core=True)
    harness.add_run("scheduled", parse_test_time("0:00"), state="failed", origin=Origin.BACKFILL)
    harness.add_run("scheduled", parse_test_time("0:00"), state="failed", origin=Origin.MANUAL)
    harness.add_run("scheduled", parse_test_time("0:00"), state="killed")
    harness.add_run("on_demand", parse_test_time("0:00"), state="failed", origin=Origin.MANUAL)
    assert harness.run_until(parse_test_time("1:00")).summarize_messages() == [("00:11", "page", "on_demand")]
    reasons = {decision.reason for incident in harness.incidents.values() for decision in incident.decisions}
    assert reasons == {"backfill", "manual", "paged"}


def test_a_cycle_of_20000_workflows_is_one_incident():
    harness = AlertHarness(parse_test_time("0:09"))
    workflow_count = 20_000
    for index in range(workflow_count):
        harness.add_workflow(f"w{index}", core=index == 7, upstreams=[f"w{(index + 1) % workflow_count}"])
        if index < workflow_count - 1:
            harness.add_run(
                f"w{index}", parse_test_time("0:09"), waits=([f"w{index + 1}"], parse_test_time("0:10"), "blocked")
            )
    harness.add_run(f"w{workflow_count - 1}", parse_test_time("0:00") - 1, state="failed")
    assert harness.run_until(parse_test_time("0:10")).summarize_messages() == [
        ("00:10", "page", f"w{workflow_count - 1}")
    ]
    assert len(harness.fleet.graph.core) == workflow_count
    assert len(harness.list_messages()[0].text) < 2000
