"""Tests of the Prometheus alert rules and their runbook entries."""

import re

import pytest

from healthmon.export.metrics import METRIC_GROUPS
from healthmon.model.findings import FindingKind
from tests.deploy.artifacts import ROOT, RULES_DIRECTORY, read_rule_groups, read_yaml

RULE_FILES = ("healthmon.yml", "incidents.yml")
ALERT_RULES = [rule for group in read_rule_groups(*RULE_FILES) for rule in group["rules"]]


@pytest.mark.parametrize("name", RULE_FILES)
def test_the_rules_pass_their_promtool_cases(program_runner, name):
    program_runner("promtool", "test", "rules", RULES_DIRECTORY / "tests" / name)


def test_every_rule_has_a_firing_and_a_non_firing_case():
    tests = [test for name in RULE_FILES for test in read_yaml(RULES_DIRECTORY / "tests" / name)["tests"]]
    cases = {
        (case["alertname"], bool(case["exp_alerts"])) for test in tests for case in test.get("alert_rule_test", ())
    }
    assert cases == {(rule["alert"], is_firing) for rule in ALERT_RULES for is_firing in (True, False)}


def test_the_rules_use_only_metrics_that_exist():
    used_metrics = {
        name for file in RULE_FILES for name in re.findall(r"healthmon_\w+", (RULES_DIRECTORY / file).read_text())
    }
    assert used_metrics
    assert used_metrics <= {group.prefix + metric.name for group in METRIC_GROUPS for metric in group.metrics}


def test_every_rule_and_kind_of_incident_has_a_runbook_entry():
    headings = set(re.findall(r"^### `?(\w+)`?$", (ROOT / "docs" / "runbooks.md").read_text(), re.MULTILINE))
    assert headings == {rule["alert"] for rule in ALERT_RULES} | set(FindingKind)
    for rule in ALERT_RULES:
        assert rule["annotations"]["runbook"] == f"docs/runbooks.md#{rule['alert'].lower()}"
