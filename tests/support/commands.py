"""Helpers that run the command line in a subprocess."""

import json
import os
import subprocess
import sys

_FIXED_CLOCK_LAUNCHER = (
    "import runpy, time; time.time = lambda: {now!r}; runpy.run_module('healthmon', None, '__main__')"
)


def run_healthmon(*arguments, cwd=None, env=None, now=None):
    """Run the command in a subprocess. If `now` is given, `time.time()` returns it there."""
    launcher = ["-m", "healthmon"] if now is None else ["-c", _FIXED_CLOCK_LAUNCHER.format(now=float(now))]
    command = [sys.executable, *launcher, *map(str, arguments)]
    return subprocess.run(
        command, capture_output=True, text=True, cwd=cwd, env={**os.environ, **(env or {})}, timeout=120
    )


def run_json_command(*arguments, now=None):
    result = run_healthmon(*arguments, "--format", "json", now=now)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)
