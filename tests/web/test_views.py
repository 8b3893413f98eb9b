"""Tests of the views, as JSON and as HTML."""

from contextlib import closing
from dataclasses import replace

import pytest
from msgspec import structs

from dev.testing.large_fleet import SPECIAL_CHARACTER_KEY, SPECIAL_CHARACTER_NAME, LargeFleetFixture
from healthmon.indicators.misfires import FireOutcome
from healthmon.model.health import SchedulerHealth
from healthmon.model.indicators import IndicatorCounts
from healthmon.reports.indicators import build_report
from healthmon.store.source_state import SourceStore, sync_fleet
from healthmon.topology.fleet import Fleet
from healthmon.utils.units import DAY
from healthmon.web import svg_layout
from healthmon.web.views.workflow_history import load_indicator_history
from healthmon.web.views.workflows import sanitize_url

PAGE_PATHS = ("/", "/incidents", "/workflows", "/deadlines", "/digests", "/silences")


def get_json(client, path, **params):
    return client.get(f"/api/v1{path}", params=params).raise_for_status().json()


def test_the_indicator_history_of_every_workflow_sums_to_its_counts(warehouse):
    fleet, archive = warehouse.context.fleet, SourceStore(warehouse.context.store, "warehouse")
    workflow_totals = []
    for snapshot in fleet.list_visible_snapshots():
        history, window = (
            load_indicator_history(archive, fleet.sources["warehouse"], snapshot),
            snapshot.indicators.window,
        )
        outcomes = [outcome for _, outcome in history.fire_outcomes]
        fire_counts = {
            outcome.name.lower(): outcomes.count(outcome)
            for outcome in FireOutcome
            if outcome is not FireOutcome.PENDING
        }
        total = structs.replace(IndicatorCounts.sum_counts(run_counts for _, run_counts in history.runs), **fire_counts)
        assert total == pytest.approx(window), snapshot.workflow.name
        assert history.runtime_sample[-1][1] == snapshot.indicators.last_runtime
        workflow_totals.append(total)
    total = IndicatorCounts.sum_counts(workflow_totals)
    assert min(total.failed, total.recovered, total.blocked_runs, total.missed) > 0


def test_a_workflow_lists_the_runs_counted_in_each_rate(warehouse, client_factory):
    client = client_factory(warehouse.build_backend())
    for row in get_json(client, "/workflows", size=10)["workflows"]:
        page = get_json(client, "/workflow", source=row["source"], key=row["key"], show="failures")
        runs, fire_counts = row["runs"], row["fires"]
        assert page["behind"]["counts"] == {
            "runs": runs["succeeded"] + runs["failed"] + runs["killed"] + runs["open"],
            "failures": runs["failed"] + runs["recovered"],
            "blocked": row["blocking"]["runs"],
            "misfires": fire_counts["late"] + fire_counts["missed"],
        }
        assert {run["outcome"] for run in page["behind"]["rows"]} <= {"failed", "failed_upstream", "recovered"}
        assert page["runtimes"]["baseline_seconds"] == row["runtime"]["baseline_seconds"]
        assert sum(marker["counts"].get("missed", 0) for marker in page["strip"]["fires"]) == fire_counts["missed"]


def test_a_workflow_that_fires_every_minute_lists_its_last_day(large_fleet, client_factory):
    page = get_json(client_factory(large_fleet.build_backend()), "/workflow", source="generated", key="minutely")
    assert (page["behind"]["seconds"], page["behind"]["counts"]["runs"]) == (86400, 1440)
    assert len(page["strip"]["fires"]) == 168


def test_the_api_matches_the_report(warehouse, client_factory):
    client, expected = client_factory(warehouse.build_backend()), build_report(warehouse.context.fleet, warehouse.now)
    assert get_json(client, "/overview")["totals"] == expected["totals"]
    rows = {row["key"]: row for row in get_json(client, "/workflows", size=500)["workflows"]}
    assert [{name: rows[item["key"]][name] for name in item} for item in expected["workflows"]] == expected["workflows"]


def test_the_workflow_list_supports_search_sorting_and_pagination(large_fleet, client_factory):
    client = client_factory(large_fleet.build_backend())

    def list_names(**params):
        return [row["workflow"] for row in get_json(client, "/workflows", **params)["workflows"]]

    assert list_names(q="JOB_39 project_0", sort="workflow") == ["job_392", "job_399"]
    assert list_names(q="job_39 project_0", sort="workflow", order="desc") == ["job_399", "job_392"]
    assert list_names(q="job_39", show="trouble") == ["job_39"]
    paged = [name for page in (1, 2, 3, 4) for name in list_names(sort="failure_rate", size=200, page=page)]
    assert len(paged) == len(set(paged)) == 403
    assert paged.index("job_199") < paged.index("job_200")


def test_a_large_impact_graph_is_collapsed_and_counts_every_affected_workflow(large_fleet, client_factory):
    client = client_factory(large_fleet.build_backend())
    incident = get_json(client, f"/incidents/{large_fleet.page_message.incidents[0].id}")["incident"]
    assert (incident["workflow"], incident["page"]["total"], len(incident["affected"])) == ("job_0", 99, 50)
    rows = incident["graph"]["rows"]
    assert [len(row) for row in rows] == [1, 4, 4, 4]
    assert [sum(node.get("more", 1) for node in row) for row in rows] == [1, 6, 36, 57]
    nodes = {node["id"] for row in rows[1:] for node in row}
    assert {downstream for _, downstream in incident["graph"]["edges"]} == nodes


def test_a_scheduler_outage_is_the_root_node_of_its_misfires(mutable_fleet, client_factory):
    mutable_fleet.health = SchedulerHealth(last_seen_time=mutable_fleet.now)
    for step in 600, DAY:
        mutable_fleet.now += step
        mutable_fleet.replica.poll_source("generated")
    client = client_factory(mutable_fleet.build_backend())
    outage = next(
        item["id"] for item in get_json(client, "/incidents")["incidents"] if item["kind"] == "scheduler_down"
    )
    (root_cause,), misses = get_json(client, f"/incidents/{outage}")["incident"]["graph"]["rows"]
    assert (root_cause["workflow"], root_cause["key"]) == ("generated", None)
    assert sum(node.get("more", 1) for node in misses) == len(mutable_fleet.workflows)
    assert "Silence this whole source" in client.get(f"/incidents/{outage}").text


def test_overdue_deadlines_sort_first_and_a_met_deadline_uses_the_first_completion(large_fleet, client_factory):
    rows = get_json(client_factory(large_fleet.build_backend()), "/deadlines", size=100)["deadlines"]
    assert [row["last"]["state"] for row in rows] == ["overdue"] * 20 + ["met"] * 21
    hourly = next(row for row in rows if row["workflow"] == "hourly")
    assert hourly["last"]["finish"] == "2026-06-17T07:00:20+00:00"
    assert rows[-1]["next"]["finish"] == "2026-06-18T02:00:20+00:00"


def test_deadlines_with_many_upstreams_reduce_the_page_size(tmp_path, client_factory):
    core = [{"workflow": "job_1?", "done_by": "08:00", "depends_on": ["job_3??", "job_4??", "job_5??"]}]
    with closing(LargeFleetFixture(tmp_path, 600, core=core)) as large_fleet:
        page = get_json(client_factory(large_fleet.build_backend()), "/deadlines")["page"]
    assert (page["total"], page["size"]) == (10, 17)


def test_names_are_escaped_and_no_page_contains_a_secret(large_fleet, client_factory):
    channels = {"pager": {"type": "webhook", "url": "https://pager.example.com/hunter2"}}
    client = client_factory(large_fleet.build_backend(channels=channels))
    page = client.get("/workflow", params={"source": "generated", "key": SPECIAL_CHARACTER_KEY})
    assert "&lt;script&gt;alert" in page.text
    assert "default-src 'none'" in page.headers["content-security-policy"]
    incident = get_json(client, "/workflow", source="generated", key=SPECIAL_CHARACTER_KEY)["paging"]["incidents"][0][
        "id"
    ]
    digest = get_json(client, "/digests")["digests"][0]["id"]
    paths = (
        *PAGE_PATHS,
        "/workflows?q=<script>",
        f"/incidents/{incident}",
        f"/digests/{digest}",
        f"/digests/{digest}/mail",
    )
    for text in page.text, *(client.get(path).raise_for_status().text for path in paths):
        assert not [
            forbidden_text for forbidden_text in ("<script", "javascript:", "hunter2") if forbidden_text in text
        ]
    assert "job_199" in client.get(f"/digests/{digest}/csv").text


@pytest.mark.parametrize(
    "url", ["javascript:alert(1)", "data:text/html,x", "//host", "https://me:pw@host/", "http://["]
)
def test_only_http_urls_without_credentials_become_links(url):
    assert sanitize_url(url) is None


def test_an_exact_silence_does_not_interpret_the_name_as_a_glob(mutable_fleet, client_factory):
    client = client_factory(mutable_fleet.build_backend())
    for name, exact, expected_match_count in (
        (SPECIAL_CHARACTER_NAME, "true", 1),
        ("job_*", "true", 0),
        ("job_*", "false", 40),
    ):
        silence = client.post("/api/v1/silences", json={"workflow": name, "exact": exact, "for": "1h"}).json()
        assert silence["covers"] == expected_match_count
        assert client.post(f"/api/v1/silences/{silence['id']}/end").status_code == 200
    assert get_json(client, "/silences")["silences"] == []


def test_a_follower_serves_the_same_data_and_shows_its_acknowledgement_immediately(postgres, tmp_path, client_factory):
    with closing(LargeFleetFixture(tmp_path, 40, store=postgres.create_database())) as large_fleet:
        backend = large_fleet.build_backend()
        follower = replace(backend, fleet=Fleet(backend.settings), evaluate_alerts=lambda: None)
        sync_fleet(backend.store, follower.fleet)
        leader_client, follower_client, incident = (
            client_factory(backend),
            client_factory(follower),
            large_fleet.page_message.incidents[0].id,
        )
        for path in "/incidents", "/deadlines", "/digests", "/workflows", "/workflow?source=generated&key=job_0":
            assert (
                follower_client.get(f"/api/v1{path}").json()
                == leader_client.get(f"/api/v1{path}").raise_for_status().json()
            )
        assert follower_client.post(f"/api/v1/incidents/{incident}/ack", json={"by": "me"}).json() == {
            "acknowledged": [incident]
        }
        assert get_json(follower_client, f"/incidents/{incident}")["incident"]["acknowledged"]["by"] == "me"


def test_pages_respond_before_any_source_is_loaded(warehouse, client_factory):
    backend = warehouse.build_backend(maintenance=[{"from": "01:00", "to": "02:00", "days": ["sun"]}])
    client = client_factory(replace(backend, fleet=Fleet(backend.settings)))
    for path in (*PAGE_PATHS, f"/incidents/{warehouse.page_message.incidents[0].id}"):
        assert client.get(path).status_code == 200
    assert "Sun, 01:00 to 02:00" in client.get("/silences").text


def test_a_long_graph_label_is_truncated_in_the_middle():
    assert svg_layout.truncate_label("dwd_trade_orders_by_region_and_day_v2") == "dwd_trade_or…n_and_day_v2"
    assert svg_layout.truncate_label("交易订单明细按地区和日期汇总第二版") == "交易订单明细…期汇总第二版"


def test_ties_are_ordered_by_ref_whatever_the_order_in_which_a_replica_loaded_the_workflows(tmp_path, client_factory):
    with closing(LargeFleetFixture(tmp_path, 40)) as large_fleet:
        backend = large_fleet.build_backend()
        paths = "/workflows", "/workflows?sort=failure_rate&order=asc", "/overview", "/deadlines"
        expected = [get_json(client_factory(backend), path) for path in paths]
        for ref in list(backend.fleet.snapshots)[::-1]:
            backend.fleet.snapshots[ref] = backend.fleet.snapshots.pop(ref)
        assert [get_json(client_factory(backend), path) for path in paths] == expected
