"""The generator of `fixtures/0.1.0/cursors.json`, which holds cursors that release 0.1.0 wrote for every scheduler.

Run `python -m tests.store.make_cursor_fixture DIRECTORY`, where DIRECTORY is a checkout of that release.
"""

import json
import subprocess
import sys
import tempfile
from contextlib import closing
from itertools import product
from pathlib import Path

from healthmon.utils.units import DAY, HOUR
from tests.sources.dolphinscheduler.installation import MIDNIGHT
from tests.sources.scheduler_adapters import FILE_SCHEDULERS, create_file_scheduler

FIXTURE_PATH = Path(__file__).with_name("fixtures") / "0.1.0" / "cursors.json"
KINDS = [kind for kind in FILE_SCHEDULERS if kind != "acme"]
BATCH_LIMITS = {"first batch": 1, "second batch": 2, "loaded": 100}
POLL_TIME = MIDNIGHT + 2 * HOUR

# It runs in the release's directory, and uses the release's names.
_RELEASE_SCRIPT = """
import json, sys
from healthmon.config.sources import SourceSettings
from healthmon.sources import open_source
from healthmon.sources.airflow import changes
from healthmon.sources.azkaban import source as azkaban
from healthmon.sources.cron import source as cron
from healthmon.sources.dolphinscheduler import loader
from healthmon.sources.sql import follow
from healthmon.sources.xxljob import source as xxljob

changes.RUNS_PER_BATCH = azkaban.BATCH = cron._RUNS_PER_BATCH = follow._ROWS_PER_BATCH = xxljob.BATCH = 3
loader.BLOCK, loader._STEP, loader._URGENT_STEP = 2, 2, 1
config, now, since, batch_limit = json.load(sys.stdin)
source, cursor, runs = open_source(SourceSettings(**{"name": "test"} | config)), None, {}
for _ in range(batch_limit):
    batch, cursor = source.read(cursor, now, since)
    runs |= {run.key: run.is_open for run in batch.runs}
    if not batch.more:
        batch, cursor = source.read(cursor, now, since)
        break
print(json.dumps({"cursor": cursor, "is_loading": batch.more, "is_open_by_run": runs}))
"""


def write_history(scheduler):
    """Write twelve daily runs, of which every fourth fails, then two open runs on two days. Return the open runs."""
    scheduler.add_workflow("orders", since=MIDNIGHT - 20 * DAY)
    for days_ago in range(14, 2, -1):
        start_time = MIDNIGHT - days_ago * DAY
        run = scheduler.start_run("orders", start_time, start_time + 2)
        (scheduler.complete_run if days_ago % 4 else scheduler.fail_run)(run, start_time + 100)
    open_runs = [scheduler.start_run("orders", time, time + 2) for time in (MIDNIGHT - DAY, MIDNIGHT + HOUR)]
    scheduler.retry_task(open_runs[1], MIDNIGHT + HOUR + 40)
    return open_runs


def capture_cursor(release_directory, kind, batch_limit):
    with tempfile.TemporaryDirectory() as directory, closing(create_file_scheduler(kind, Path(directory))) as scheduler:
        write_history(scheduler)
        arguments = json.dumps([scheduler.source_config, POLL_TIME, POLL_TIME - 30 * DAY, batch_limit], default=str)
        command = [sys.executable, "-c", _RELEASE_SCRIPT]
        return json.loads(subprocess.check_output(command, input=arguments, cwd=release_directory, text=True))


if __name__ == "__main__":
    captures = {
        f"{kind}, {stage}": capture_cursor(sys.argv[1], kind, batch_limit)
        for kind, (stage, batch_limit) in product(KINDS, BATCH_LIMITS.items())
    }
    lines = (f"{json.dumps(name)}: {json.dumps(capture)}" for name, capture in captures.items())
    FIXTURE_PATH.write_text("{\n" + ",\n".join(lines) + "\n}\n")
