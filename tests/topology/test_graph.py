"""Tests of the dependency graph."""

import pytest

from healthmon.config.settings import Settings
from healthmon.model.workflows import Workflow
from healthmon.topology.graph import DependencyGraph

WORKFLOWS = [
    Workflow("1", "ads", "shop"),
    Workflow("2", "ads", "bank"),
    Workflow("3", "ads_gmv", "shop"),
    Workflow("4", "load [daily]", "shop"),
    Workflow("5", "load d", "shop"),
]


def build_graph(**config):
    settings = Settings.model_validate({"sources": [{"name": "main"}], **config})
    return DependencyGraph(settings, {("main", workflow.key): workflow for workflow in WORKFLOWS})


@pytest.mark.parametrize(
    ("rule", "expected_keys"),
    [
        ({"workflow": "ads"}, "12"),
        ({"workflow": "ads", "project": "bank"}, "2"),
        ({"workflow": ["ads_gmv", "load d"]}, "35"),
        ({"workflow": ["load d", "ads_*"]}, "35"),
        ({"workflow": "ad?"}, "12"),
        ({"workflow": "load [daily]"}, "45"),
        ({"workflow": "ADS"}, ""),
        ({"project": "bank"}, "2"),
    ],
)
def test_a_rule_matches_by_name_or_by_glob(rule, expected_keys):
    assert build_graph(core=[rule]).core == {("main", key) for key in expected_keys}


def test_each_rule_and_dependency_counts_once_however_many_of_its_names_match():
    graph = build_graph(
        core=[{"project": "shop"}, {"workflow": ["ads_gmv", "ads_gmv"]}],
        depends_on=[{"workflow": "ads_gmv", "on": ["load d", "load ?"]}],
    )
    assert graph.labels["main", "3"].core_rule_indexes == (0, 1)
    assert graph.upstream["main", "3"] == [("main", "5")]
