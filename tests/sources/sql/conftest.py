"""The fixture of an in-house scheduler, built from the example in the docs."""

import re
from datetime import UTC, datetime
from pathlib import Path

import pytest

from dev.testing.servers import execute_sql
from healthmon.config.loading import load_settings
from healthmon.config.sources import SourceSettings
from healthmon.sources import open_source
from healthmon.utils.units import DAY

DOCS_PAGE = (Path(__file__).parents[3] / "docs/schedulers/sql.md").read_text()
NOW = datetime(2027, 1, 3, 12, tzinfo=UTC).timestamp()


def extract_code_block(language):
    return re.search(f"```{language}\n(.*?)```", DOCS_PAGE, re.DOTALL)[1]


class SqlTestScheduler:
    """The example scheduler of the docs, with two jobs. Time arguments are in hours before `NOW`."""

    now = NOW

    def __init__(self, url, config):
        self.url = url
        self.settings = load_settings(config).sources[0].model_dump(exclude_defaults=True)
        self.cursor = self.source = None
        self.execute_sql(*extract_code_block("sql").split(";")[:-1])
        self.insert_rows(
            "job", (1, "订单", "trade", "0 2 * * *", "online", 1), (2, "gmv", "ads", "0 0 3 * * ?", "off", 2)
        )

    def execute_sql(self, *statements):
        execute_sql(self.url, *statements)

    def insert_rows(self, table, *rows):
        values = ", ".join(f"({', '.join('null' if value is None else repr(value) for value in row)})" for row in rows)
        self.execute_sql(f"insert into {table} values {values}")

    def format_time(self, hours_ago):
        return (
            None
            if hours_ago is None
            else datetime.fromtimestamp(NOW - hours_ago * 3600, UTC).strftime("%Y-%m-%d %H:%M:%S")
        )

    def add_runs(self, ids, status=2, began=2, finished=1):
        times = [self.format_time(began), self.format_time(began), self.format_time(finished)]
        self.insert_rows("job_run", *((id, 1, status, 0, *times) for id in ids))

    def update_run(self, id, status, finished):
        end = "null" if finished is None else repr(self.format_time(finished))
        self.execute_sql(f"update job_run set status = {status}, finished = {end} where id = {id}")

    def restart_source(self):
        if self.source:
            self.source.close()
        self.source = None

    def read_batch(self):
        self.source = self.source or open_source(SourceSettings(**self.settings))
        batch, self.cursor = self.source.read_batch(self.cursor, self.now, self.now - 30 * DAY)
        return batch

    def read_batches(self):
        batches = [self.read_batch()]
        while batches[-1].has_more:
            batches.append(self.read_batch())
        return batches

    def read_states(self):
        return {run.key: run.state for batch in self.read_batches() for run in batch.runs}


@pytest.fixture
def scheduler(request, tmp_path, monkeypatch):
    backend = getattr(request, "param", "sqlite")
    url = f"sqlite:///{tmp_path}/db" if backend == "sqlite" else request.getfixturevalue(backend).create_database()
    monkeypatch.setenv("SCHEDULER_URL", url)
    config = tmp_path / "healthmon.yaml"
    config.write_text(extract_code_block("yaml"))
    scheduler = SqlTestScheduler(url, config)
    yield scheduler
    scheduler.restart_source()
