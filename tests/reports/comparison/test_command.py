"""Tests of `healthmon diff` on a simulated migration of 150 workflows, with both schedulers on MariaDB."""

import json
import sys

import pytest

from healthmon.cli import main
from healthmon.utils.units import format_iso_time
from tests.reports.comparison.simulated_migration import (
    DROPPED_WORKFLOW,
    END_TIME,
    SHIFTED_WORKFLOW,
    SLOWER_WORKFLOW,
    WEEKLY_WORKFLOW,
    simulate_migration,
)


@pytest.fixture(scope="module")
def config(mariadb, tmp_path_factory):
    path = tmp_path_factory.mktemp("migration") / "healthmon.yaml"
    sources = simulate_migration(mariadb.create_database(), mariadb.create_database())
    path.write_text(json.dumps({"sources": [*sources, {"name": "gone", "url": "sqlite:///gone.db"}]}))
    return path


@pytest.fixture
def diff_runner(config, monkeypatch, capsys):
    def run_diff(*arguments):
        monkeypatch.setattr(
            sys, "argv", ["healthmon", "diff", "--config", str(config), "--at", format_iso_time(END_TIME), *arguments]
        )
        with pytest.raises(SystemExit) as exit_info:
            main()
        return exit_info.value.code, *capsys.readouterr()

    return run_diff


def test_exactly_the_four_injected_errors_are_reported(diff_runner):
    exit_code, stdout, stderr = diff_runner("azkaban", "dolphin", "--format", "json")
    document = json.loads(stdout)
    findings = {(finding["workflow"], finding["kind"]): finding["text"] for finding in document["findings"]}
    assert findings.keys() == {
        (SHIFTED_WORKFLOW, "schedule"),
        (WEEKLY_WORKFLOW, "schedule"),
        (DROPPED_WORKFLOW, "no_partner"),
        (SLOWER_WORKFLOW, "runtime"),
    }
    assert findings[SHIFTED_WORKFLOW, "schedule"].startswith("new fires 8h earlier")
    assert findings[WEEKLY_WORKFLOW, "schedule"].startswith("new fires 1d earlier")
    (slower,) = (pair for pair in document["pairs"] if pair["old"]["workflow"] == SLOWER_WORKFLOW)
    assert slower["runtime"]["ratio"] == pytest.approx(2, abs=0.2)
    assert (exit_code, document["totals"]["ready"], document["totals"]["differs"]) == (3, 146, 3)
    assert "healthmon:" not in stderr


def test_the_table_lists_differing_workflows_and_counts_ready_pairs(diff_runner):
    _, stdout, _ = diff_runner("azkaban", "dolphin")
    assert all(
        name in stdout
        for name in (SHIFTED_WORKFLOW, WEEKLY_WORKFLOW, DROPPED_WORKFLOW, SLOWER_WORKFLOW, "146 of 149 pairs are ready")
    )


def test_the_exit_code_is_0_when_all_differences_are_within_tolerance(diff_runner):
    ignored = [f"--ignore={name}" for name in (SHIFTED_WORKFLOW, WEEKLY_WORKFLOW, DROPPED_WORKFLOW)]
    exit_code, stdout, _ = diff_runner("azkaban", "dolphin", "--max-ratio=3", "--all", *ignored)
    assert (exit_code, stdout.count(" ready ")) == (0, 147 + 1)


@pytest.mark.parametrize(
    ("arguments", "expected_exit_code", "expected_message"),
    [
        (["azkaban", "mysql://ann:secret@db/x"], 2, "which has azkaban, dolphin, gone"),
        (["azkaban", "azkaban"], 2, "same source"),
        (["azkaban", "dolphin", "--max-ratio=nan"], 2, "--max-ratio"),
        (["azkaban", "dolphin", "--min-runs=0"], 2, "--min-runs"),
        (["azkaban", "dolphin", "--map=/no/such.yaml"], 2, "--map"),
        (["gone", "dolphin"], 1, "healthmon: gone: "),
    ],
)
def test_an_error_prints_one_line(diff_runner, arguments, expected_exit_code, expected_message):
    exit_code, stdout, stderr = diff_runner(*arguments)
    assert (exit_code, stdout, stderr.count("\n")) == (expected_exit_code, "", 1)
    assert expected_message in stderr
    assert "secret" not in stderr
