"""A generated fleet of any size in which half of the workflows have failed, monitored by a real replica."""

from datetime import datetime

from dev.testing.web_harness import WebHarness
from healthmon.model.runs import Role, Run, RunState, Task, TaskState
from healthmon.model.sources import Batch
from healthmon.model.workflows import Dialect, Link, LinkKind, Schedule, SchedulePeriod, ScheduleState, Workflow
from healthmon.utils.units import DAY, HOUR

FIRE_TIME = datetime.fromisoformat("2026-06-17T02:00:00+00:00").timestamp()
SPECIAL_CHARACTER_KEY = "../a b?c=d&e#f%2F/数据"
SPECIAL_CHARACTER_NAME = '<script>alert("x")</script> [daily] *'


class LargeFleetFixture(WebHarness):
    """A fleet in which `job_0` failed today and blocked a quarter of the workflows.

    Another quarter failed independently.
    """

    def __init__(self, directory, workflow_count, store=None, **config_overrides):
        self.workflows, self.runs, self.health = [], [], None
        for index in range(workflow_count):
            upstream = f"job_{(index - 1) // 6}" if 0 < index < workflow_count // 4 else None
            links = (Link(LinkKind.WAITS_FOR, upstream),) if upstream else ()
            tags = ("core",) if index % 10 == 0 else ()
            self._add_workflow(f"job_{index}", "0 2 * * *", range(-6, 0), DAY, links=links, tags=tags)
            task = Task("wait", TaskState.BLOCKED, FIRE_TIME, FIRE_TIME + 60, role=Role.WAIT, upstreams=(upstream,))
            task = task if upstream else Task("load", TaskState.FAILED, FIRE_TIME, FIRE_TIME + 60)
            failure_fields = {"state": RunState.FAILED, "tasks": (task,)} if index < workflow_count // 2 else {}
            self.runs.append(_build_run(f"job_{index}", FIRE_TIME, **failure_fields))
        self._add_workflow("hourly", "0 * * * *", range(-48, 8), HOUR, tags=("core",))
        self._add_workflow("minutely", "* * * * *", range(-7 * 1440, 7 * 60 + 1), 60)
        self._add_workflow(
            SPECIAL_CHARACTER_KEY,
            "0 2 * * *",
            range(-6, 0),
            DAY,
            name=SPECIAL_CHARACTER_NAME,
            url="javascript:alert(1)",
        )
        self.runs.append(
            _build_run(
                SPECIAL_CHARACTER_KEY,
                FIRE_TIME,
                RunState.FAILED,
                tasks=(Task(SPECIAL_CHARACTER_NAME, TaskState.FAILED),),
            )
        )
        config = {
            "sources": [{"name": "generated", "url": "postgresql://monitor:hunter2@localhost/unused"}],
            "store": store or f"sqlite:///{directory}/healthmon.db",
            "public_url": "http://localhost",
            "core": [{"tag": "core", "done_by": "08:00"}],
            "digest": {"timezone": "UTC"},
            **config_overrides,
        }
        super().__init__(config, FIRE_TIME + 7 * HOUR - 10, source_factory=lambda _: _LargeFleetSource(self))
        self.replica.poll_source("generated")
        self.now += 40  # advance past the digest's send time
        self.replica.poll_source("generated")

    def _add_workflow(self, key, cron, run_indexes, interval_seconds, name=None, **fields):
        schedule_periods = (SchedulePeriod(0.0, ScheduleState.ON, Schedule(Dialect.CRONTAB, cron)),)
        self.workflows.append(
            Workflow(
                key, name or key, f"project_{len(self.workflows) % 7}", schedule_periods=schedule_periods, **fields
            )
        )
        self.runs += [_build_run(key, FIRE_TIME + index * interval_seconds) for index in run_indexes]


class _LargeFleetSource:
    kind, description = "sql", "generated fleet"

    def __init__(self, large_fleet):
        self._large_fleet, self._catalog = large_fleet, tuple(large_fleet.workflows)

    def read_batch(self, cursor, now, since):
        read_until = float(cursor or "-inf")
        runs = tuple(run for run in self._large_fleet.runs if read_until < run.ended <= now)
        return Batch(now, self._catalog, runs, health=self._large_fleet.health), str(now)

    def close(self):
        pass


def _build_run(workflow, fire_time, state=RunState.SUCCEEDED, **fields):
    return Run(str(int(fire_time)), workflow, state, fire_time, fire_time, fire_time + 20, fire_time, **fields)
