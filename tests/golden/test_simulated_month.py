"""Golden outputs on the month of scenario.yaml: the commands on all of it, and the service on its last four days."""

import json
import re
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path
from zoneinfo import ZoneInfo

from ruamel.yaml import YAML

from dev.testing.receivers import start_webhook_receiver
from dev.testing.servers import execute_sql
from tests.golden import adapter
from tests.golden.driver import LIST_PATHS, Driver
from tests.golden.formatting import format_json

SCENARIO = YAML(typ="safe").load(Path(__file__).with_name("scenario.yaml"))
POLL_SECONDS = 120
SIMULATED_KINDS = {"failed", "missed", "blocked", "slow", "deadline", "scheduler_down"}
FILTER_PATHS = (
    "/incidents?state=core&size=1&page=2",
    "/workflows?show=trouble&sort=failure_rate&order=asc&size=2",
    "/workflows?q=ods&team=trade&project=trade&source=warehouse&show=core",
    "/workflows?sort=colour",
    "/workflow?source=warehouse&key=0",
    "/incidents/0",
    "/digests/0",
)


def parse_time(text):
    return int(datetime.fromisoformat(text).replace(tzinfo=ZoneInfo(SCENARIO["timezone"])).timestamp())


def build_config(database_url, receiver_url):
    channel_names = "trade_pager", "trade_manager", "platform_pager", "mail"
    return {
        "sources": [{"name": "warehouse", "url": database_url, "ui": "https://ds.example.com/ui"}],
        "poll": POLL_SECONDS,
        "core": [
            {"workflow": "ads_gmv", "done_by": "03:00"},
            {"workflow": "ads_retention", "done_by": "02:30"},
            {"workflow": "partner_feed", "max_age": "14h"},
        ],
        "channels": {name: {"type": "webhook", "url": f"{receiver_url}/{name}"} for name in channel_names},
        "teams": [
            {
                "name": "trade",
                "match": {"project": "trade"},
                "page": "trade_pager",
                "escalate": {"after": "30m", "to": "trade_manager"},
            },
            {"name": "platform", "page": "platform_pager", "digest": "mail", "language": "zh"},
        ],
        "maintenance": [{"match": {"workflow": "partner_feed"}, "days": "sat", "from": "07:00", "to": "08:00"}],
        "digest": {"at": "09:00", "timezone": SCENARIO["timezone"]},
    }


@contextmanager
def run_service(driver, advance_simulator, database_path):
    """Run the service through the last days, with a restart, an acknowledgement and a silence, and keep it open."""

    def poll_between(start_time, end_time=None):
        for timestamp in range(
            parse_time(f"2026-06-{start_time}"), parse_time(f"2026-06-{end_time or start_time}") + 1, POLL_SECONDS
        ):
            advance_simulator(timestamp)
            driver.poll_sources(timestamp)

    with driver.run_service():
        poll_between("27 08:58", "27 09:00")
        poll_between("28 00:58", "28 02:30")
        poll_between("28 09:00")
        # The source is unreadable for four polls. The simulator keeps its connection to the renamed file.
        moved_path = database_path.rename(database_path.with_suffix(".moved"))
        for timestamp in range(parse_time("2026-06-28 09:02"), parse_time("2026-06-28 09:10"), POLL_SECONDS):
            driver.poll_sources(timestamp)
        moved_path.rename(database_path)
        poll_between("28 09:10", "28 09:16")
        poll_between("29 00:54", "29 02:10")
        poll_between("29 09:00")
        poll_between("30 00:58", "30 01:20")
    with driver.run_service():
        poll_between("30 01:22", "30 02:00")
        (incident,) = [row for row in driver.list_incidents("core") if row["workflow"] == "ods_orders"]
        driver.post_json(f"/incidents/{incident['id']}/ack", {"by": "alice"})
        poll_between("30 02:02", "30 03:04")
        poll_between("30 08:40")
        # The simulator cannot take a workflow offline.
        execute_sql(
            f"sqlite:///{database_path}",
            "update t_ds_process_definition set release_state = 0 where name = 'partner_feed'",
        )
        poll_between("30 08:42", "30 08:54")
        silence = driver.post_json("/silences", {"project": "marketing", "for": "2h", "reason": "upgrade", "by": "bob"})
        driver.placeholders[silence["id"]] = "[silence]"
        poll_between("30 08:56")
        driver.collect_digests()
        poll_between("30 08:58", "30 09:02")
        yield


def collect_endpoints(driver, messages):
    driver.collect_metrics(with_metadata=True)
    driver.collect_views("lists", (*LIST_PATHS, *FILTER_PATHS))
    paths = driver.list_workflow_paths()
    driver.collect_views(
        "workflows",
        [
            paths["dwd_orders"],
            f"{paths['ods_orders']}&show=failures",
            f"{paths['ods_clicks']}&show=misfires",
            f"{paths['广告日报']}&show=blocked",
        ],
    )
    incidents = [*driver.list_incidents("open"), *driver.list_incidents("closed")]
    incident_by_kind = {row["kind"]: row for row in reversed(incidents)}
    driver.collect_views("incidents", [f"/incidents/{row['id']}" for _, row in sorted(incident_by_kind.items())])
    digest_path = f"/digests/{driver.get_json('/digests')['digests'][0]['id']}"
    driver.collect_views("digests", [digest_path])
    driver.collect_responses("pages-digests.txt", [f"{digest_path}/mail", f"{digest_path}/csv"])
    last_page = [message for message in messages if message["type"] == "page"][-1]
    public_paths = ["/healthz", "/readyz", re.search(r"/ack/\S+", last_page["text"])[0], "/", "/api/v1/overview"]
    driver.collect_responses("without-token.txt", public_paths, headers={"Authorization": ""})
    return {row["kind"] for row in incidents}


def test_simulated_month_matches_golden_files(tmp_path, assert_matches_golden):
    database_path = tmp_path / "scheduler.db"
    database_url = f"sqlite:///{database_path}"
    with start_webhook_receiver() as receiver, adapter.start_simulator(database_url, SCENARIO, parse_time) as advance:
        driver = Driver(tmp_path, build_config(database_url, receiver.url), parse_time("2026-06-27 08:58"))
        with run_service(driver, advance, database_path):
            service_kinds = collect_endpoints(driver, receiver.messages)
    notifications = [{"channel": request.path.rpartition("/")[2], **request.json} for request in receiver.accepted]
    notifications = json.loads(driver.replace_volatile_values(json.dumps(notifications, ensure_ascii=False)))
    driver.add_output("notifications.json", format_json(notifications))
    driver.collect_report("report")
    driver.collect_report("report-past", "--at", "2026-06-18T01:30", "--window", "17d")
    driver.collect_replay(parse_time("2026-06-01 00:00"))
    outputs = driver.outputs
    assert_matches_golden("simulated-month", outputs, outputs.keys())

    # An update of the golden files must not reduce what they cover.
    replayed = json.loads(outputs["replay.json"])["messages"]
    assert {incident["kind"] for message in replayed for incident in message["incidents"]} == SIMULATED_KINDS
    assert service_kinds >= {"failed", "scheduler_down", "source_down", "disabled"}
    for messages in replayed, notifications:
        assert {(message["team"], message["type"]) for message in messages} == {
            (team, kind) for team in ("trade", "platform") for kind in ("page", "update", "recovery", "digest")
        }
