"""Tests that control characters in a scheduler's names reach neither the terminal nor a CSV file."""

import csv
import io
import json
import os
import sys
import unicodedata
from contextlib import closing

import pytest
import sqlalchemy as sa

from dev.testing.servers import run_process
from healthmon.config.loading import load_settings
from healthmon.service.replica import Replica
from healthmon.utils.csv_format import format_csv
from healthmon.utils.units import HOUR, format_iso_time
from tests.support.commands import run_healthmon

NOW = 1_800_000_000
NAME = "load\x1b[2J\x00\x07\x7f\x9b\r\n\u202eend"
SANITIZED_NAME = "load [2J end"


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    """A config whose two sources have a failed core workflow with `NAME` in every field, and a store with its page."""
    directory = tmp_path_factory.mktemp("names")
    url = f"sqlite:///{directory}/scheduler.db"
    with sa.create_engine(url, poolclass=sa.NullPool).begin() as connection:
        connection.exec_driver_sql("create table jobs (id, name, project, owner, schedule)")
        connection.exec_driver_sql("insert into jobs values ('job', ?, ?, ?, ?)", (NAME,) * 4)
        connection.exec_driver_sql(
            "create table runs (id integer primary key, workflow_id, state, started_at, ended_at)"
        )
        for run_id, state in enumerate(["failed", NAME]):
            times = [format_iso_time(NOW - offset - run_id * HOUR) for offset in (120, 60)]
            connection.exec_driver_sql("insert into runs values (?, 'job', ?, ?, ?)", (run_id, state, *times))
    queries = {"workflows": "select * from jobs", "runs": "select * from runs"}
    source = {"kind": "sql", "url": url, "timezone": "UTC", "queries": queries, "states": {"failed": "failed"}}
    sources = [{"name": name, **source} for name in ("old", "new")]
    path = directory / "healthmon.yaml"
    path.write_text(json.dumps({"sources": sources, "core": [{"workflow": "*"}]}))
    with closing(Replica(load_settings(path), clock=lambda: NOW)) as replica:
        replica.rebalance_leases()
        for name in "old", "new":
            replica.poll_source(name)
    return path


def find_control_characters(text):
    return {character for character in text if unicodedata.category(character) in ("Cc", "Cf")} - {"\n", "\ufeff"}


@pytest.mark.parametrize(
    "command",
    [
        "check",
        "report --all",
        "report --format csv",
        f"replay --since {format_iso_time(NOW - 3 * HOUR)}",
        "digest",
        "digest --format csv",
        "digest --format html",
        "diff old new --all",
        "ack",
        "explain job",
    ],
)
def test_a_command_prints_the_name_without_control_characters(config, command):
    result = run_healthmon(*command.split(), "--config", config, now=NOW + 1)
    assert find_control_characters(result.stdout + result.stderr) == set()
    assert SANITIZED_NAME in result.stdout, result.stderr


def test_json_on_a_terminal_has_the_exact_name_in_escaped_form(config):
    master_descriptor, slave_descriptor = os.openpty()
    command = [sys.executable, "-m", "healthmon", "report", "--format", "json", "--config", config]
    with os.fdopen(master_descriptor) as terminal, os.fdopen(slave_descriptor, "w") as output:
        with run_process(command, stdout=output):
            line = next(line for line in terminal if '"workflow":' in line)
        assert json.loads(line.partition(":")[2].strip(",\n")) == NAME
        assert find_control_characters(line) == set()


def test_a_csv_cell_is_one_line_and_no_formula():
    cells = [NAME, "\x00=1+1", "\t@a", "订单, 同步", "x" * 500, -1]
    _, row = csv.reader(io.StringIO(format_csv("abcdef", [cells])))
    assert row == [SANITIZED_NAME, "' =1+1", "' @a", "订单, 同步", "x" * 500, "-1"]
