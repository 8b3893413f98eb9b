"""The fixture of a host with temporary crontabs and a spool directory."""

import json
import sys
import time

import pytest

from healthmon.config.sources import SourceSettings
from healthmon.sources import open_source
from healthmon.utils.units import DAY

WRAPPER_SCRIPT = "import sys; from healthmon.wrap import main; sys.exit(main(sys.argv[1:]))"


class CronTestHost:
    """A crontab and a spool directory. Each read opens a new source, unless `source` is set."""

    def __init__(self, directory):
        self.directory = directory
        self.spool = directory / "spool"
        self.spool.mkdir()
        self.settings = {"crontabs": directory / "jobs", "spool": self.spool, "timezone": "UTC", "daemon": "cronie"}
        self.cursor = self.source = None
        self.write_file("")

    def write_file(self, text, name="jobs"):
        path = self.directory / name
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(text.encode())
        return path

    def build_wrap_command(self, name, *command):
        return [sys.executable, "-c", WRAPPER_SCRIPT, "--spool", str(self.spool), name, "--", *command]

    def append_record(self, name, started, status=0, **fields):
        record = {
            "id": int(started),
            "name": name,
            "started": started,
            "ended": started + 1,
            "status": status,
            **fields,
        }
        path = self.spool / time.strftime("%Y-%m-%d-test.runs", time.gmtime(started))
        with path.open("a") as file:
            print(json.dumps(record), file=file)
        return path

    def create_source(self):
        return open_source(SourceSettings(name="cron", kind="cron", **self.settings))

    def read_batch(self, now=None):
        now = now or time.time()
        source = self.source or self.create_source()
        batch, self.cursor = source.read_batch(self.cursor, now, now - 30 * DAY)
        return batch

    def read_jobs(self):
        return {workflow.name: workflow for workflow in self.read_batch().catalog}


@pytest.fixture
def host(tmp_path):
    return CronTestHost(tmp_path)
