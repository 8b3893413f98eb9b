"""Tests of the commands, run as subprocesses."""

import csv
import io
from contextlib import closing
from datetime import UTC, datetime
from functools import partial

import pytest
import sqlalchemy as sa

from dev.simulator.simulation import Simulation
from dev.testing.receivers import start_webhook_receiver
from healthmon.config.loading import load_settings
from healthmon.demo.scenarios import DEMO_ROOT_CAUSE, build_demo_scenario
from healthmon.service.replica import Replica
from tests.support.commands import run_healthmon, run_json_command

CONFIG = """
sources: {name: warehouse, url: "sqlite:///scheduler.db"}
core: [{workflow: ads_trade_gmv_live}, {workflow: no_such_thing}]
digest: {timezone: Asia/Shanghai}
"""
NOW = datetime.fromisoformat("2026-06-17T10:20:00+08:00").timestamp()
run_command = partial(run_healthmon, now=NOW)


def format_iso_time(timestamp):
    return datetime.fromtimestamp(timestamp, UTC).isoformat()


@pytest.fixture(scope="module")
def scheduler_database(tmp_path_factory):
    """The path of a scheduler database in which a core workflow failed one minute before `NOW`."""
    path = tmp_path_factory.mktemp("commands") / "scheduler.db"
    with Simulation(build_demo_scenario(NOW - 60)).install_database(f"sqlite:///{path}") as simulation:
        simulation.advance_to(NOW)
    with sa.create_engine(f"sqlite:///{path}", poolclass=sa.NullPool).begin() as connection:
        # Delete the heartbeats, because no process updates them while the tests run.
        connection.exec_driver_sql("delete from qrtz_scheduler_state")
        connection.exec_driver_sql("delete from t_ds_jdbc_registry_data")
        connection.exec_driver_sql("update t_ds_project set name = '=[red]member' where name = 'member'")
    return path


@pytest.fixture
def config(scheduler_database, tmp_path):
    path = tmp_path / "healthmon.yaml"
    path.write_text(CONFIG.replace("scheduler.db", str(scheduler_database)))
    return path


def run_service_once(config, now):
    with closing(Replica(load_settings(config), clock=lambda: now)) as replica:
        replica.rebalance_leases()
        replica.poll_source("warehouse")


def test_the_table_starts_with_the_totals_and_fits_100_columns(scheduler_database):
    result = run_command("report", f"sqlite:///{scheduler_database}")
    lines = result.stdout.splitlines()
    assert result.returncode == 0
    assert lines[0].startswith("60 workflows")
    assert lines[1].startswith("Failure rate")
    assert max(map(len, lines)) <= 100
    assert "=[red]member" in result.stdout


def test_the_csv_has_every_workflow_and_no_formula(config):
    rows = list(csv.DictReader(io.StringIO(run_command("report", "-c", config, "--format", "csv").stdout)))
    assert len(rows) == 60
    assert "'=[red]member" in {row["project"] for row in rows}
    assert next(row for row in rows if row["workflow"] == DEMO_ROOT_CAUSE)["runs_failed"] == "1"
    assert not (config.parent / "healthmon.db").exists()


def test_one_failing_source_does_not_stop_the_report(config, scheduler_database):
    config.write_text(
        f"sources: [{{name: a, url: 'sqlite:///{scheduler_database}'}}, {{name: b, url: 'sqlite:///none.db'}}]"
    )
    result = run_command("report", "-c", config)
    assert result.returncode == 1
    assert "60 workflows" in result.stdout
    assert result.stderr.splitlines()[-1].startswith("healthmon: b: ")


def test_check_shows_the_kind_the_zone_and_each_rule_and_tests_the_channels(config):
    with start_webhook_receiver() as receiver:
        config.write_text(config.read_text() + f"channels: {{oncall: {{type: webhook, url: '{receiver.url}'}}}}")
        result = run_command("check", "--send", cwd=config.parent)
    assert result.returncode == 0
    for expected_text in (
        "dolphinscheduler",
        "Asia/Shanghai",
        DEMO_ROOT_CAUSE,
        "{workflow: no_such_thing} matches no workflow",
    ):
        assert expected_text in result.stdout
    assert len(receiver.requests) == 1
    assert run_command("check", "--send", cwd=config.parent).returncode == 1


def test_a_core_workflow_with_no_paging_route_is_an_error(config):
    config.write_text(
        config.read_text() + "channels: {hook: {type: webhook, url: 'http://127.0.0.1:9/'}}\n"
        "teams: [{name: trade, match: {project: trade}}, {name: rest, page: hook}]"
    )
    result = run_command("check", "-c", config)
    assert (result.returncode, "team 'trade' owns core workflows" in result.stderr) == (2, True)


@pytest.mark.parametrize(
    ("arguments", "status", "cause"),
    [
        (["report", "jdbc:h2:mem:ds;PASSWORD=s3cret"], 2, "expected jdbc:postgresql://"),
        (["report", "{url}", "--timezone", "UTC"], 1, "+08:00"),
        (["report", "{url}", "--at", "yesterday"], 2, "--at"),
        (["report", "{url}", "--window", "a week"], 2, "--window"),
        (["replay", "{url}", "--since", "2026-02-01", "--until", "2026-01-01"], 2, "--since"),
        (["check"], 2, "healthmon.yaml"),
        (["demo", "--listen", "nowhere"], 2, "--listen"),
    ],
)
def test_invalid_input_prints_one_line_that_names_the_cause(scheduler_database, tmp_path, arguments, status, cause):
    result = run_command(
        *(argument.format(url=f"sqlite:///{scheduler_database}") for argument in arguments), cwd=tmp_path
    )
    (line,) = result.stderr.splitlines()
    assert (result.returncode, cause in line, "s3cret" in line) == (status, True, False), line


def test_replay_prints_the_reduction_last_and_creates_no_store(config):
    period = "--since", format_iso_time(NOW - 3600), "--until", format_iso_time(NOW)
    messages = run_json_command("replay", "-c", config, *period, now=NOW)["messages"]
    pages = [message for message in messages if message["type"] == "page"]
    assert [(page["incidents"][0]["workflow"], page["incidents"][0]["task"]) for page in pages] == [
        (DEMO_ROOT_CAUSE, "load")
    ]
    assert run_command("replay", "-c", config, *period).stdout.splitlines()[-1].startswith("Reduction: ")
    assert DEMO_ROOT_CAUSE in run_command("digest", "-c", config).stdout
    assert not (config.parent / "healthmon.db").exists()


def test_explain_lists_the_silence_page_and_acknowledgement_in_order(config):
    assert run_command("silence", DEMO_ROOT_CAUSE, "--for", "1h", "--reason", "disk swap", "-c", config).returncode == 0
    run_service_once(config, NOW + 1)
    (silence_line,) = run_command("silence", "--list", "-c", config, now=NOW + 2).stdout.splitlines()
    assert run_command("silence", "--end", silence_line.split()[0], "-c", config, now=NOW + 3).returncode == 0
    run_service_once(config, NOW + 4)
    assert "acknowledged" in run_command("ack", DEMO_ROOT_CAUSE, "--by", "ops", "-c", config, now=NOW + 5).stdout
    run_service_once(config, NOW + 6)
    explanation = run_command("explain", "dwd_trade_orders_live", "-c", config, now=NOW + 7).stdout
    expected_fragments = [
        "core work depends on it",
        f"{DEMO_ROOT_CAUSE} failed",
        "silenced (disk swap)",
        "queued the page for default",
        "by ops",
    ]
    assert sorted(expected_fragments, key=explanation.index) == expected_fragments
    assert run_command("ack", "nothing", "-c", config, now=NOW + 8).returncode == 2
    assert run_command("silence", "x", "--for", "60d", "-c", config, now=NOW + 8).returncode == 2
    assert "[core] [paged] [silenced]" in run_command("digest", "-c", config, now=NOW + 8).stdout


@pytest.mark.parametrize(
    "start_time",
    [
        "2027-01-07T16:55:00+00:00",  # 30 days earlier, an upstream has fired and its dependents have not
        "2027-01-08T02:45:00+08:00",  # the same, further down the dependency graph
        "2026-12-31T02:05:00+08:00",  # month-end load on the daily workflows
        "2027-01-01T00:05:00+08:00",  # the failure and its recovery are in different years
    ],
)
def test_the_demo_prints_the_report_a_page_and_the_digest(start_time):
    result = run_command("demo", "--once", now=datetime.fromisoformat(start_time).timestamp())
    assert result.returncode == 0, result.stderr
    assert "Failure rate" in result.stdout
    *titles, digest_title = (line for line in result.stdout.splitlines() if line.startswith("["))
    assert titles == [
        f"[page] {DEMO_ROOT_CAUSE} failed at task load",
        f"[update] Update: {DEMO_ROOT_CAUSE} is back, but 3 core workflows need a rerun",
        f"[recovery] Recovered: {DEMO_ROOT_CAUSE}",
    ]
    assert digest_title.startswith("[digest]")
    digest = " ".join(result.stdout.partition(digest_title)[2].split())
    assert DEMO_ROOT_CAUSE in digest
    assert "[core]" not in digest
    assert "still waits" not in digest
