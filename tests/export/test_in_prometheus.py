"""Tests of the dashboards' queries against a real Prometheus.

They are in one module, so that one worker starts one stack.
"""

import json
import re
import shutil
import subprocess
from collections import Counter
from pathlib import Path

import pytest
from prometheus_client.openmetrics.parser import text_string_to_metric_families

from dev.testing.dashboards import (
    ALL_VALUES,
    DASHBOARDS,
    build_variable_request,
    get_panel,
    interpolate_query,
    list_panels,
)
from healthmon.demo.scenarios import DEMO_ROOT_CAUSE
from healthmon.utils.units import DAY, HOUR, format_iso_time
from tests.export.fleets import OTHER_WINDOWS, PROJECT, SOURCE, SPECIAL_CHARACTER_NAMES
from tests.support.commands import run_json_command

TRANSFORM_DIRECTORY = Path(__file__).parent / "transform"
DEMO_VARIABLES = {"source": "warehouse", "project": "trade", "workflow": DEMO_ROOT_CAUSE}
FIXTURE_VARIABLES = {"source": SOURCE, "project": PROJECT, "workflow": SPECIAL_CHARACTER_NAMES[0]}
# The demo's scheduler uses SQLite, has no task groups, and is too old to report disk and thread pool usage.
PANELS_WITHOUT_DEMO_DATA = {
    "Database connections",
    "Database I/O",
    "Pool saturation",
    "Waiting for a slot",
    "Disk",
    "Thread pool",
    "Servers",
}
# Daily samples cannot resolve individual runs, and sources read task times only for the last day.
PANELS_WITHOUT_BACKFILL = {"Outcomes", "Task runtimes"}
INDICATOR_GETTERS = {
    "Failure rate": lambda indicators: indicators["failure_rate"],
    "Dependency blocking": lambda indicators: indicators["blocking"]["rate"],
    "Misfire rate": lambda indicators: indicators["misfire_rate"],
    "Runtime fluctuation": lambda indicators: indicators["runtime"]["fluctuation"],
}


def get_panel_query(name, title, panel_type, index=0):
    return get_panel(name, title, panel_type)["targets"][index]["expr"]


def query_variable_options(prometheus_stack, variable, timestamp=None, **variables):
    path, parameters = build_variable_request(variable, **variables)
    if path != "query":
        return prometheus_stack.request_api(path, **parameters)
    samples = prometheus_stack.request_api(path, **parameters, time=timestamp or prometheus_stack.now)["result"]
    # Grafana applies the variable's regex to the text form of each sample.
    lines = [",".join(f'{name}="{value}"' for name, value in sample["metric"].items()) for sample in samples]
    return [re.search(variable["regex"].strip("/"), line)[1] for line in lines]


@pytest.mark.parametrize("window", OTHER_WINDOWS)
@pytest.mark.parametrize("name", ["overview", "project"])
def test_a_dashboard_opens_on_the_configured_window_even_after_the_service_stopped(prometheus_stack, name, window):
    (variable,) = [variable for variable in DASHBOARDS[name]["templating"]["list"] if variable["name"] == "window"]
    assert (variable.get("current"), variable["sort"]) == (None, 0)  # so Grafana selects the first result
    for timestamp in prometheus_stack.now, prometheus_stack.now + DAY:
        options = query_variable_options(prometheus_stack, variable, timestamp, job=f"window-{window}")
        assert (options[0], set(options)) == (window, {"1h", "24h", window})


def test_every_panel_query_returns_data(prometheus_stack):
    empty_queries = [
        (name, panel["title"], target["refId"])
        for name, panel in list_panels()
        for target in panel["targets"]
        if not prometheus_stack.run_query(
            target["expr"], **(FIXTURE_VARIABLES if panel["title"] in PANELS_WITHOUT_DEMO_DATA else DEMO_VARIABLES)
        )
    ]
    assert empty_queries == []


def test_every_variable_offers_the_expected_value(prometheus_stack):
    for variables in DEMO_VARIABLES, FIXTURE_VARIABLES:
        expected = variables | {"job": "healthmon", "instance": "one", "window": "7d"}
        for dashboard in DASHBOARDS.values():
            for variable in dashboard["templating"]["list"][1:]:
                assert expected[variable["name"]] in query_variable_options(prometheus_stack, variable, **variables)


def test_the_demos_exposition_passes_promtool(prometheus_stack, promtool):
    text = prometheus_stack.scraped_body
    process = subprocess.run([promtool, "check", "metrics"], input=text, capture_output=True)
    assert b"healthmon_incident_open{" in text
    assert (process.returncode, process.stderr) == (0, b"")


def test_a_name_with_special_characters_selects_only_its_workflow(prometheus_stack):
    query = get_panel_query("workflow", "Failure rate", "stat")
    for failure_count, name in enumerate(SPECIAL_CHARACTER_NAMES, 1):
        assert prometheus_stack.query_value(query, **FIXTURE_VARIABLES | {"workflow": name}) == failure_count / 10


def test_a_source_exported_by_two_replicas_is_counted_once(prometheus_stack):
    timestamp = prometheus_stack.now
    assert (
        prometheus_stack.query_value(get_panel_query("overview", "Paging now", "stat"), timestamp, source=ALL_VALUES)
        == 1
    )
    assert prometheus_stack.query_value(
        get_panel_query("scheduler", "Servers alive", "stat"), timestamp, **DEMO_VARIABLES
    ) == prometheus_stack.query_value('sum(healthmon_scheduler_server_up{instance="one"})', timestamp)
    runs = prometheus_stack.query_value(
        f"sum({get_panel_query('overview', 'Runs a day', 'timeseries')})", timestamp, **DEMO_VARIABLES
    )
    assert runs == pytest.approx(
        prometheus_stack.query_value('sum(healthmon_source_runs{instance="one", window="24h"})', timestamp), abs=3
    )


def test_the_rate_of_several_sources_is_weighted_by_run_count(prometheus_stack):
    timestamp = prometheus_stack.now
    failed, recovered, finished = (
        prometheus_stack.query_value(
            f'sum(healthmon_source_{metric}{{instance=~"one|three", window="7d", {matcher}}})', timestamp
        )
        for metric, matcher in [
            ("runs", 'outcome="failed"'),
            ("recovered_runs", ""),
            ("runs", 'outcome=~"succ.*|failed"'),
        ]
    )
    actual = prometheus_stack.query_value(
        get_panel_query("overview", "Failure rate, $window", "stat"), timestamp, source=ALL_VALUES
    )
    assert actual == pytest.approx((failed + recovered) / finished, rel=0.02)


def test_the_incident_count_defaults_to_zero_only_while_a_leader_exists(prometheus_stack):
    query = get_panel_query("project", "Paging now", "stat")
    assert prometheus_stack.query_value(query, **FIXTURE_VARIABLES) == 0
    assert prometheus_stack.run_query(query, prometheus_stack.now - HOUR, **FIXTURE_VARIABLES) == []


def test_a_backfill_provides_a_value_at_every_step_of_a_month(prometheus_stack):
    # Steps of 20 minutes, as in a panel of 2,000 pixels. Plain selectors would miss most of them.
    query_range = {"start": prometheus_stack.now - 29 * DAY, "end": prometheus_stack.now - 600, "step": 1200}
    step_count = int((query_range["end"] - query_range["start"]) // 1200) + 1
    for name, panel in list_panels("overview", "project", "workflow", panel_type="timeseries"):
        for target in panel["targets"] if panel["title"] not in PANELS_WITHOUT_BACKFILL else ():
            lines = prometheus_stack.request_api(
                "query_range", query=interpolate_query(target["expr"], **DEMO_VARIABLES), **query_range
            )["result"]
            assert {len(line["values"]) for line in lines} == {step_count}, (name, panel["title"])


def test_backfilled_trends_equal_the_report_at_the_same_timestamp(prometheus_stack):
    timestamp = prometheus_stack.backfilled_until - 9 * DAY
    report = run_json_command("report", "--config", prometheus_stack.config_path, "--at", format_iso_time(timestamp))
    for title, get_indicator in INDICATOR_GETTERS.items():
        actual = prometheus_stack.query_value(
            get_panel_query("overview", title, "timeseries", -1), timestamp, **DEMO_VARIABLES
        )
        assert actual == pytest.approx(get_indicator(report["totals"]), abs=1e-4), title
    stored = {
        series["metric"]["workflow"]: series["value"][1]
        for series in prometheus_stack.run_query("healthmon_workflow_failure_ratio", timestamp)
    }
    expected = {w["workflow"]: w["failure_rate"] for w in report["workflows"] if w["failure_rate"] is not None}
    assert {name: float(value) for name, value in stored.items()} == pytest.approx(expected, abs=1e-4)


def test_a_backfill_is_valid_openmetrics_and_prometheus_stores_every_sample(prometheus_stack):
    lines = prometheus_stack.backfill_path.read_text().splitlines(keepends=True)
    # The strict parser is slow, so parse only one project's samples.
    selected_text = "".join(line for line in lines if line.startswith("#") or 'project="member"' in line)
    samples = [sample for family in text_string_to_metric_families(selected_text) for sample in family.samples]
    assert {(s.labels["job"], s.labels["instance"]) for s in samples} == {("healthmon", "backfill")}
    written_counts = Counter(line.partition("{")[0] for line in lines if not line.startswith("#"))
    assert written_counts == {
        name: prometheus_stack.query_value(f'sum(count_over_time({name}{{instance="backfill"}}[40d]))')
        for name in written_counts
    }


@pytest.fixture(scope="module")
def tables(prometheus_stack):
    """The rows of each table, by dashboard, title and source."""
    if not (shutil.which("node") and (TRANSFORM_DIRECTORY / "node_modules").is_dir()):
        pytest.skip("needs Node, and `npm install` in tests/export/transform")
    timestamp = prometheus_stack.now
    table_inputs = {
        (name, panel["title"], variables["source"]): {
            "transformations": panel["transformations"],
            "responses": [
                {"refId": target["refId"], "result": prometheus_stack.run_query(target["expr"], timestamp, **variables)}
                for target in panel["targets"]
            ],
        }
        for name, panel in list_panels(panel_type="table")
        for variables in (DEMO_VARIABLES, FIXTURE_VARIABLES)
    }
    input_json = json.dumps(list(table_inputs.values()))
    process = subprocess.run(
        ["node", "tables.cjs"], cwd=TRANSFORM_DIRECTORY, input=input_json, capture_output=True, text=True
    )
    assert process.returncode == 0, process.stderr
    frames_by_table = dict(zip(table_inputs, json.loads(process.stdout), strict=True))
    assert all(len(frames) <= 1 for frames in frames_by_table.values())
    return {
        key: (frames[0] if frames else [], table_inputs[key]["responses"]) for key, frames in frames_by_table.items()
    }


def test_every_table_has_one_row_per_series_and_only_named_columns(tables):
    for (name, title, source), (rows, responses) in tables.items():
        headings = get_panel(name, title, "table")["transformations"][-1]["options"]["renameByName"].values()
        assert len(rows) == len(responses[0]["result"]), (name, title)
        assert rows or (title, source) == ("Open incidents", SOURCE)
        assert all(row.keys() <= set(headings) for row in rows), (name, title)


def test_tables_show_each_value_in_the_correct_column(tables):
    worst = {row["Workflow"]: row for row in tables["overview", "The worst 20", SOURCE][0]}
    assert list(worst['say "hi"'].items()) == [
        *[("Source", SOURCE), ("Project", PROJECT), ("Workflow", 'say "hi"')],
        *[("Own failures", 4), ("Failure rate", 0.4), ("Blocking", 0), ("Misfire rate", 0.1)],
    ]
    (incident,) = tables["overview", "Open incidents", "warehouse"][0]
    assert (incident["Kind"], incident["Workflow"], incident["Acknowledged"]) == ("failed", DEMO_ROOT_CAUSE, 0)
    link = "https://scheduler.example.com/flow?id=1&tab=runs"
    assert tables["workflow", "About", SOURCE][0] == [
        {"State": "active", "Core": "true", "Team": "default", "Link": link}
    ]
