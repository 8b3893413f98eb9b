"""Tests of workflow pairing."""

import pytest

from healthmon.config.name_map import MAX_MAP_BYTES, load_name_map
from healthmon.errors import UsageError
from healthmon.model.sources import Batch
from healthmon.model.workflows import Workflow
from healthmon.reports.comparison.compared_workflows import build_compared_source
from healthmon.reports.comparison.pairing import get_full_name, pair_workflows


def build_source(name, *full_names):
    workflows = [Workflow(f"k{key}", *reversed(full_name.split("/"))) for key, full_name in enumerate(full_names)]
    return build_compared_source(name, "sql", [Batch(1, tuple(workflows))], 1)


OLD_SOURCE = build_source("legacy", "a/load", "b/load", "a/orders", "a/010", "a/订单")
NEW_SOURCE = build_source("next", "b/load", "c/load", "c/orders", "c/no", "c/sales")


@pytest.fixture
def pairing_runner(tmp_path):
    def run_pairing(map_text="", ignored=()):
        (tmp_path / "map.yaml").write_bytes(map_text.encode())
        pairs, *unpaired = pair_workflows(OLD_SOURCE, NEW_SOURCE, load_name_map(tmp_path / "map.yaml"), ignored)
        names = {get_full_name(old.workflow): get_full_name(new.workflow) for old, new in pairs}
        return names, *([compared.workflow.name for compared in workflows] for workflows in unpaired)

    return run_pairing


def test_names_pair_within_a_project_first_and_then_across_projects(pairing_runner):
    assert pairing_runner() == (
        {"a/load": "c/load", "a/orders": "c/orders", "b/load": "b/load"},
        ["010", "订单"],
        ["no", "sales"],
    )


def test_an_ambiguous_name_remains_unpaired():
    assert pair_workflows(build_source("old", "a/load", "b/load"), build_source("new", "c/load")).pairs == []


@pytest.mark.parametrize(
    "map_text",
    ["010: no\n订单: sales\n", "\ufeff# renamed\r\na/010 : c/no\r\n'订单': \"sales \"", "- k3: k3\n- 订单: sales"],
)
def test_a_map_accepts_yaml_formatting_variants(pairing_runner, map_text):
    names, only_old, only_new = pairing_runner(map_text)
    assert (names["a/010"], names["a/订单"], only_old, only_new) == ("c/no", "c/sales", [], [])


def test_a_map_overrides_equal_names_and_ignoring_either_name_excludes_the_pair(pairing_runner):
    assert pairing_runner("orders: sales")[0]["a/orders"] == "c/sales"
    assert pairing_runner("orders: sales", ["sales", "*/load", "0*"]) == ({}, ["订单"], ["no", "orders"])


@pytest.mark.parametrize(
    ("map_text", "expected_message"),
    [
        ("010: no\nordres: sales", "map.yaml:2: workflow not found in source 'legacy'; did you mean 'orders'"),
        ("load: sales", "2 workflows named 'load'; write project/name"),
        ("010: no\norders: no", "map.yaml:2: 'no' of next is already paired"),
        ("010: no\n010: sales", "map.yaml:2: duplicate key, first set on line 1"),
        ("orders:sales", "with a space after the colon"),
        ("orders: [sales, no]", "the new name must be a scalar"),
        pytest.param("#" * (MAX_MAP_BYTES + 1), "exceeds 2,000,000 bytes", id="too long"),
    ],
)
def test_a_map_error_reports_its_line(pairing_runner, map_text, expected_message):
    with pytest.raises(UsageError, match=expected_message):
        pairing_runner(map_text)
