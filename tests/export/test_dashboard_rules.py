"""Static checks of the dashboards' JSON, including the rules of grafana/dashboard-linter."""

import re
from itertools import combinations
from pathlib import Path

import pytest
from ruamel.yaml import YAML

from dev.generators import metrics_page
from dev.generators.dashboards import build_dashboards
from dev.testing.dashboards import DASHBOARDS, list_panels
from healthmon.export.metrics import METRIC_GROUPS

ROOT = Path(__file__).parents[2]
EXCLUSIONS = YAML().load(ROOT / "dashboards/.lint")["exclusions"]
UNITS = {"percentunit", "s", "short", "bytes", "Bps", "ops"}
LABELS_BY_METRIC = {
    group.prefix + metric.name: {"job", "instance", *group.labels, metric.label}
    for group in METRIC_GROUPS
    for metric in group.metrics
}
QUERIES = [(name, panel["title"], target["expr"]) for name, panel in list_panels() for target in panel["targets"]]


def parse_selectors(query):
    return re.findall(r"(\w+)\{((?:`[^`]*`|[^}])*)\}", query)


def get_variables(dashboard):
    return {variable["name"]: variable for variable in dashboard["templating"]["list"]}


def test_the_committed_dashboards_are_current():
    assert {dashboard["uid"]: dashboard for dashboard in build_dashboards()} == {
        dashboard["uid"]: dashboard for dashboard in DASHBOARDS.values()
    }, "run `python -m dev.generators.dashboards`"


def test_the_committed_list_of_metrics_is_current():
    assert metrics_page.PAGE_PATH.read_text() == metrics_page.render_page(), (
        "run `python -m dev.generators.metrics_page`"
    )


@pytest.mark.parametrize("name", DASHBOARDS)
def test_variables_follow_the_linters_rules(name):
    variables = get_variables(DASHBOARDS[name])
    assert [variable_name for variable_name in variables if variables[variable_name]["type"] == "datasource"] == [
        "datasource"
    ]
    assert (variables["datasource"]["query"], variables["datasource"]["label"]) == ("prometheus", "Data source")
    for variable_name in ["job", "instance"] if name == "self" else ["job"]:
        assert (
            variables[variable_name]["multi"],
            variables[variable_name]["allValue"],
            variables[variable_name]["label"],
        ) == (True, ".+", variable_name.title())
    for variable in variables.values():
        if variable["type"] == "query":
            assert (variable["refresh"], variable["datasource"]["uid"]) == (2, "${datasource}")
    assert DASHBOARDS[name]["editable"] is False


def test_every_panel_has_a_title_a_description_a_unit_and_a_query_on_the_chosen_data_source():
    for _, panel in list_panels():
        assert panel["title"] and panel["description"] and panel["targets"]
        assert panel["fieldConfig"]["defaults"]["unit"] in UNITS
        assert panel["datasource"]["uid"] == "${datasource}"


def test_every_selector_filters_by_job_unless_the_lint_config_excludes_it():
    excluded_titles = {snapshot["panel"] for snapshot in EXCLUSIONS["target-job-rule"]["entries"]}
    for name, title, query in QUERIES:
        assert parse_selectors(query)
        for _, matchers in parse_selectors(query):
            assert matchers.startswith('job="dolphinscheduler"' if title in excluded_titles else 'job=~"$job"'), title
            assert name != "self" or 'instance=~"$instance"' in matchers, title


def test_counters_appear_only_as_rates_over_the_rate_interval():
    for _, title, query in QUERIES:
        rates = re.findall(r"(?:rate|increase)\(\w+_total\{.*?\}\[\$__rate_interval\]\)", query)
        assert len(rates) == query.count("_total") == len(re.findall(r"(?:rate|increase)\(", query)), title


def test_a_rate_has_a_minimum_step_of_the_default_scrape_interval_of_prometheus():
    targets = [target for _, panel in list_panels() for target in panel["targets"]]
    assert {target.get("interval") for target in targets if "$__rate_interval" in target["expr"]} == {"1m"}


def test_queries_name_only_metrics_and_labels_that_exist():
    variable_queries = [
        variable["query"] for dashboard in DASHBOARDS.values() for variable in get_variables(dashboard).values()
    ]
    for query in [*variable_queries, *(query for _, _, query in QUERIES)]:
        assert set(re.findall(r"healthmon_\w+", query)) <= LABELS_BY_METRIC.keys()
        for metric, matchers in parse_selectors(query):
            if metric in LABELS_BY_METRIC:
                assert set(re.findall(r"(\w+)(?:=|!=)", matchers)) <= LABELS_BY_METRIC[metric], metric


def test_the_overview_queries_no_per_workflow_series():
    assert not [title for name, title, query in QUERIES if name == "overview" and "healthmon_workflow_" in query]


def test_panels_do_not_overlap():
    def has_overlap(a, b, start, size):
        return a[start] < b[start] + b[size] and b[start] < a[start] + a[size]

    for dashboard in DASHBOARDS.values():
        positions = [panel["gridPos"] for panel in dashboard["panels"]]
        assert all(position["x"] + position["w"] <= 24 for position in positions)
        assert not [
            (a, b) for a, b in combinations(positions, 2) if has_overlap(a, b, "x", "w") and has_overlap(a, b, "y", "h")
        ]


def test_links_target_bundled_dashboards_and_set_their_variables():
    linked_dashboards = set()
    for name, panel in list_panels(panel_type="table"):
        columns = panel["transformations"][-1]["options"]["renameByName"].values()
        properties = [
            panel_property
            for override in panel["fieldConfig"]["overrides"]
            for panel_property in override["properties"]
        ]
        for url in [
            link["url"]
            for panel_property in properties
            if panel_property["id"] == "links"
            for link in panel_property["value"]
        ]:
            if target := re.match(r"/d/healthmon-(\w+)\?", url):
                passed_variables = set(re.findall(r"\$\{(\w+):queryparam\}", url))
                assert passed_variables <= get_variables(DASHBOARDS[name]).keys()
                assert set(re.findall(r"__data\.fields\.(\w+)", url)) <= set(columns)
                assert passed_variables | set(re.findall(r"var-(\w+)=", url)) == get_variables(
                    DASHBOARDS[target[1]]
                ).keys() - {"window"}
                linked_dashboards.add((name, target[1]))
    assert linked_dashboards >= {("overview", "project"), ("overview", "workflow"), ("project", "workflow")}
