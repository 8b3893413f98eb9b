"""Tests of command output with a limited locale and with a closed pipe."""

import os
import subprocess
import sys

import pytest

from tests.support.commands import run_healthmon

ASCII_LOCALE = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}


@pytest.fixture
def working_directory(tmp_path):
    (tmp_path / "spool").mkdir()
    (tmp_path / "jobs").write_text(f"0 2 * * * healthmon wrap --spool {tmp_path}/spool 订单 -- true\n", "utf-8")
    (tmp_path / "healthmon.yaml").write_text("sources: [{name: batch, kind: cron, crontabs: jobs, spool: spool}]\n")
    return tmp_path


def test_a_name_that_the_locale_cannot_encode_is_escaped(working_directory):
    result = run_healthmon("report", "--all", cwd=working_directory, env=ASCII_LOCALE)
    assert result.returncode == 0, result.stderr
    assert r"\u8ba2\u5355" in result.stdout


@pytest.mark.parametrize("output_format", ["table", "json", "csv"])
def test_a_closed_pipe_prints_no_broken_pipe_error(working_directory, output_format):
    read_descriptor, write_descriptor = os.pipe()
    os.close(read_descriptor)
    command = [sys.executable, "-m", "healthmon", "report", "--format", output_format]
    environment = os.environ | {"PYTHONUNBUFFERED": ""}
    with os.fdopen(write_descriptor) as pipe:
        result = subprocess.run(
            command, cwd=working_directory, env=environment, stdout=pipe, stderr=subprocess.PIPE, timeout=120
        )
    assert b"BrokenPipeError" not in result.stderr
