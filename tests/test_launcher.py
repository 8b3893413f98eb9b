"""Tests of the installed `healthmon` command, which must run a wrapped job in any environment."""

import os
import subprocess
import sys
import venv
from pathlib import Path

import pytest
from hatchling.builders.wheel import WheelBuilder

ROOT = Path(__file__).parent.parent
CRON_ENVIRONMENT = {"PATH": os.defpath}


@pytest.fixture(scope="module", params=[("standard", "name with spaces"), ("editable", "checkout")], ids=lambda p: p[0])
def launcher(request, tmp_path_factory):
    """The path of `healthmon` in a new virtual environment that has none of the dependencies."""
    wheel_type, directory_name = request.param
    directory = tmp_path_factory.mktemp("install") / directory_name
    (wheel,) = WheelBuilder(str(ROOT)).build(directory=str(directory.parent), versions=[wheel_type])
    venv.create(directory, symlinks=True)
    pip = [sys.executable, "-I", "-m", "pip", "--python", directory / "bin" / "python"]
    subprocess.run([*pip, "install", "-q", "--no-deps", "--no-index", "--no-compile", wheel], check=True, env={})
    return directory / "bin" / "healthmon"


def run_command(*command, **options):
    return subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=60, **options)


def test_wrap_ignores_python_variables_and_passes_them_to_the_job(launcher, tmp_path):
    (tmp_path / "enum.py").write_text("raise SystemExit('this module shadows the standard library')")
    environment = CRON_ENVIRONMENT | {
        "PYTHONHOME": str(tmp_path / "python2.7"),
        "PYTHONPATH": str(tmp_path),
        "PYTHONIOENCODING": "unknown",
        "PYTHONHASHSEED": "invalid",
        "PYTHONINSPECT": "1",
        "PYTHONVERBOSE": "1",
    }
    job = ["sh", "-c", "env | sort; exit 3"]
    result = run_command(launcher, "wrap", "--spool", tmp_path / "spool", "job", "--", *job, env=environment)
    assert (result.returncode, result.stdout, result.stderr) == (3, run_command(*job, env=environment).stdout, "")
    assert f"PYTHONPATH={tmp_path}\n" in result.stdout
    (spool_file,) = (tmp_path / "spool").iterdir()
    assert '"status": 3' in spool_file.read_text()


def test_wrap_works_through_a_symbolic_link_and_without_a_usable_path(launcher, tmp_path):
    (tmp_path / "healthmon").symlink_to(launcher)
    arguments = ["wrap", "--spool", tmp_path / "spool", "job", "--", "/bin/echo", "ran"]
    assert run_command("healthmon", *arguments, env={"PATH": str(tmp_path)}).stdout == "ran\n"
    assert run_command("healthmon", *arguments, env={"PATH": ":"}, cwd=launcher.parent).stdout == "ran\n"


def test_other_commands_use_pythonpath(launcher):
    result = run_command(launcher, "--version", env={"PYTHONPATH": os.pathsep.join(sys.path)})
    assert result.stdout.startswith("healthmon 0."), result.stderr
