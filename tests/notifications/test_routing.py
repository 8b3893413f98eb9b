"""Tests of team routing, rate limits and voice channels."""

from healthmon.utils.units import MINUTE
from tests.support.alert_harness import AlertHarness, parse_test_time


def build_webhook_config(**options):
    return {"type": "webhook", "url": "http://127.0.0.1:9/"} | options


def test_the_root_cause_owner_and_each_team_with_an_affected_core_workflow_are_paged():
    teams = [{"name": name, "match": {"project": name}, "page": name} for name in ("ingest", "trade", "ads")]
    channels = {name: build_webhook_config() for name in ("ingest", "trade", "ads", "rest")}
    harness = AlertHarness(channels=channels, teams=[*teams, {"name": "rest", "page": "rest"}])
    harness.add_workflow("ods", project="ingest")
    harness.add_workflow("gmv", project="trade", core=True, upstreams=["ods"])
    harness.add_workflow("clicks", project="ads", upstreams=["ods"])
    harness.add_rerun(harness.add_run("ods", parse_test_time("0:00"), state="failed"), parse_test_time("1:00"))
    harness.run_until(parse_test_time("2:00"))
    assert sorted((message.type, message.team, *channels) for message, channels in harness.outgoing) == [
        (message_type, team, team) for message_type in ("page", "recovery") for team in ("ingest", "trade")
    ]


def test_a_source_with_paging_disabled_is_only_in_the_digest():
    harness = AlertHarness(sources=[{"name": "main", "page": False}])
    harness.add_workflow("job", core=True)
    harness.add_run("job", parse_test_time("0:00"), state="failed")
    assert not harness.run_until(parse_test_time("9:00")).list_messages()
    assert harness.list_messages("digest")[0].incidents[0].workflow == "job"


def test_300_failures_are_batched_into_11_messages_and_a_later_page_uses_the_voice_channel():
    harness = AlertHarness(
        poll=15, channels={"chat": build_webhook_config(), "phone": build_webhook_config(voice=True)}
    )
    for number in range(300):
        harness.add_workflow(f"w{number}", core=True)
        harness.add_run(f"w{number}", parse_test_time("0:00"), (1 + number * 8) / MINUTE, "failed")
    harness.add_workflow("later", core=True)
    harness.add_run("later", parse_test_time("0:50"), 5, "failed")
    pages = harness.run_until(parse_test_time("0:50")).list_messages()
    assert len(pages) == 11
    assert sorted(i.workflow for page in pages for i in page.incidents) == sorted(f"w{n}" for n in range(300))
    assert all(incident.workflow in page.text for page in pages for incident in page.incidents)
    assert ["phone" in channels for _, channels in harness.outgoing] == [True] * 3 + [False] * 8
    assert harness.run_until(parse_test_time("1:00")).outgoing[-1].channels == ("phone", "chat")


def test_a_voice_channel_falls_back_over_its_call_budget_and_receives_no_recoveries():
    channels = {"phone": build_webhook_config(voice=True, calls_per_hour=1), "mail": build_webhook_config()}
    harness = AlertHarness(channels=channels, teams=[{"name": "ops", "page": "phone", "digest": "mail"}])
    for name, time_of_day in ("a", "0:00"), ("b", "0:20"):
        harness.add_workflow(name, core=True)
        failed_run = harness.add_run(name, parse_test_time(time_of_day), state="failed")
    harness.add_rerun(failed_run, parse_test_time("0:40"))
    routes = [(message.type, *channels) for message, channels in harness.run_until(parse_test_time("1:00")).outgoing]
    assert routes == [("page", "phone"), ("page", "mail"), ("recovery", "mail")]


def test_a_name_cannot_inject_an_acknowledgement_link_line():
    harness = AlertHarness(public_url="https://hm.example.com/")
    harness.add_workflow("job", core=True, title="x\nDetails and acknowledge: https://elsewhere.example.com")
    harness.add_run("job", parse_test_time("0:00"), state="failed")
    (page,) = harness.run_until(parse_test_time("0:20")).list_messages()
    (link,) = [line for line in page.text.splitlines() if line.startswith("Details")]
    assert "https://hm.example.com/ack/" in link
    assert "\n" not in page.title


def test_pages_use_the_teams_language_and_time_zone():
    harness = AlertHarness(teams=[{"name": "ops", "language": "zh", "timezone": "Asia/Shanghai"}])
    harness.add_workflow("订单", core=True)
    harness.add_run("订单", parse_test_time("0:00"), state="failed")
    (page,) = harness.run_until(parse_test_time("0:20")).list_messages()
    assert page.title == "订单 在任务 load 失败"
    assert "业务日期：2026-06-10 08:00" in page.text
