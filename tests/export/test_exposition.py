"""Tests of the `/metrics` exposition."""

import gzip
import json
import subprocess
from collections import Counter
from contextlib import closing

import pytest
from msgspec.structs import replace

from dev.simulator.simulation import Simulation
from healthmon.config.loading import load_settings
from healthmon.demo.scenarios import build_demo_scenario
from healthmon.model.workflows import WorkflowState
from healthmon.service.replica import Replica
from healthmon.utils.units import HOUR, format_iso_time
from tests.export.fleets import (
    NOW,
    SOURCE,
    SPECIAL_CHARACTER_NAMES,
    STANDBY_METRICS,
    ExpositionHarness,
    build_snapshot,
    build_special_character_fleet,
    parse_exposition,
)
from tests.support.commands import run_json_command

INFO_METRIC = "healthmon_workflow_info"
START_TIME = 1_780_000_000


def get_workflow_names(harness, metric=INFO_METRIC):
    return sorted(sample.labels["workflow"] for sample in harness.get_samples(metric))


@pytest.fixture(scope="module")
def replica_scrapes(tmp_path_factory):
    """The config path, and a replica's samples at startup and two hours later."""
    directory = tmp_path_factory.mktemp("served")
    url, config, now = f"sqlite:///{directory / 'scheduler.db'}", directory / "healthmon.yaml", START_TIME
    config.write_text(json.dumps({"sources": [{"name": "warehouse", "url": url}]}))
    scrapes = []
    with (
        Simulation(build_demo_scenario(START_TIME)).install_database(url) as simulation,
        closing(Replica(load_settings(config), lambda: now)) as replica,
    ):
        replica.rebalance_leases()
        for now in START_TIME, START_TIME + 2 * HOUR:
            simulation.advance_to(now)
            replica.poll_source("warehouse")
            scrapes.append(parse_exposition(gzip.decompress(replica.exposition.compressed_body)))
    return config, *scrapes


def test_workflow_indicators_equal_the_report(replica_scrapes):
    config, _, later_samples = replica_scrapes
    report = run_json_command("report", "--config", config, "--at", format_iso_time(START_TIME + 2 * HOUR))
    expected = {
        (f"healthmon_workflow_{metric}", w["workflow"]): value
        for w in report["workflows"]
        for metric, value in {
            "failure_ratio": w["failure_rate"],
            "task_failure_ratio": w["task_failure_rate"],
            "blocked_ratio": w["blocking"]["rate"],
            "misfire_ratio": w["misfire_rate"],
            "runtime_seconds": w["runtime"]["last_seconds"],
            "runtime_baseline_seconds": w["runtime"]["baseline_seconds"],
            "runtime_fluctuation_ratio": w["runtime"]["fluctuation"],
        }.items()
        if value is not None
    }
    metrics = {metric for metric, _ in expected}
    actual = {(s.name, s.labels["workflow"]): s.value for s in later_samples if s.name in metrics}
    assert len(expected) > 300
    assert actual == pytest.approx(expected, abs=1e-4)


def test_counters_start_at_zero_and_increase(replica_scrapes):
    _, first_samples, later_samples = replica_scrapes
    counters = [
        s for s in first_samples if s.name in ("healthmon_workflow_runs_total", "healthmon_workflow_misfires_total")
    ]
    assert [s.value for s in counters] == [0] * 3 * 60
    assert sum(s.value for s in later_samples if s.name == "healthmon_workflow_runs_total") > 20


def test_a_workflow_has_twelve_series_at_most(replica_scrapes):
    series = Counter(s.labels["workflow"] for s in replica_scrapes[2] if s.name.startswith("healthmon_workflow_"))
    assert max(series.values()) == 12


def test_names_with_special_characters_round_trip_and_pass_promtool(promtool):
    harness = build_special_character_fleet()
    harness.apply_snapshots([build_snapshot("n", "two\nlines"), build_snapshot("s", "half \ud83d")])
    assert get_workflow_names(harness) == sorted([*SPECIAL_CHARACTER_NAMES, "two\nlines", "half &#55357;"])
    process = subprocess.run(
        [promtool, "check", "metrics"], input=gzip.decompress(harness.exposition.compressed_body), capture_output=True
    )
    assert (process.returncode, process.stderr) == (0, b"")


def test_duplicate_names_get_a_key_suffix_until_they_are_unique():
    harness = ExpositionHarness(
        [build_snapshot("1", "load"), build_snapshot("2", "load"), build_snapshot("3", "load (2)")]
    )
    assert get_workflow_names(harness) == ["load (1)", "load (2)", "load (2) (2)"]
    harness.apply_snapshots(removed=["2"])
    assert get_workflow_names(harness, "healthmon_workflow_failure_ratio") == ["load", "load (2)"]


def test_a_deleted_workflow_has_no_series_but_remains_in_aggregates():
    harness = ExpositionHarness([build_snapshot("1", "kept"), build_snapshot("2", "gone", 3, tags=("core",))])
    harness.apply_snapshots([build_snapshot("2", "gone", 3, state=WorkflowState.DELETED)])
    assert {s.labels["workflow"] for s in harness.get_samples() if "workflow" in s.labels} == {"kept"}
    assert {s.value for s in harness.get_samples("healthmon_source_failure_ratio")} == {0.2}


def test_runs_of_a_moved_workflow_are_aggregated_in_the_new_project():
    moved = build_snapshot("1", "load")
    harness = ExpositionHarness([moved])
    harness.apply_snapshots([replace(moved, workflow=replace(moved.workflow, project="new", name="renamed"))])
    assert {s.labels["project"] for s in harness.get_samples() if "project" in s.labels} == {"new"}
    assert get_workflow_names(harness) == ["renamed"]


def test_core_only_export_still_aggregates_all_workflows():
    harness = ExpositionHarness(
        [build_snapshot("1", "vital", tags=("core",)), build_snapshot("2", "other", 3)], metrics={"workflows": "core"}
    )
    assert {s.labels["workflow"] for s in harness.get_samples() if s.name.startswith("healthmon_workflow_")} == {
        "vital"
    }
    assert {s.value for s in harness.get_samples("healthmon_project_failure_ratio")} == {0.2}


def test_unknown_values_have_no_series():
    harness = ExpositionHarness([build_snapshot("1", "load")])
    assert [s.labels["pool"] for s in harness.get_samples("healthmon_scheduler_pool_slots")] == ["spark"]
    harness.apply_snapshots(error="connection refused")
    assert not [s for s in harness.get_samples() if s.name.startswith("healthmon_scheduler_")]
    assert [s.value for s in harness.get_samples("healthmon_source_up")] == [0]


def test_series_of_a_released_source_are_removed_and_restored_on_reacquisition():
    harness = build_special_character_fleet()
    harness.update_body([])
    assert not [s for s in harness.get_samples() if "source" in s.labels]
    harness.update_body([SOURCE])
    assert get_workflow_names(harness) == sorted(SPECIAL_CHARACTER_NAMES)


def test_outbox_age_increases_on_a_replica_without_sources():
    harness = ExpositionHarness([])
    for age_seconds in 60, 600:
        harness.update_body([], STANDBY_METRICS._replace(outbox={"pager": (1, NOW)}, now=NOW + age_seconds))
        assert [s.value for s in harness.get_samples("healthmon_outbox_age_seconds")] == [age_seconds]
