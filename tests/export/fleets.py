"""Small fleets with fixed indicators, and their exposition as the official parser reads it."""

import gzip

from prometheus_client.parser import text_string_to_metric_families

from healthmon.config.settings import Settings
from healthmon.export.exposition import MetricsExposition
from healthmon.export.metrics import ServiceMetrics
from healthmon.model.changes import ChangeSet
from healthmon.model.health import DatabaseLoad, Heartbeat, Pool, SchedulerHealth
from healthmon.model.indicators import IndicatorCounts, WorkflowIndicators
from healthmon.model.sources import SourceState
from healthmon.model.status import WorkflowSnapshot, WorkflowStatus
from healthmon.model.workflows import Workflow
from healthmon.topology.fleet import Fleet

SOURCE = "legacy (eu)"
PROJECT = '交易 "A" + b'
SPECIAL_CHARACTER_NAMES = [
    "load [daily]",
    "a.b",
    "axb",
    'say "hi"',
    "it's",
    "back\\slash\\n",
    "订单，同步",
    "a|b",
    "$x{1} /y",
]
OTHER_WINDOWS = ("1h", "24h", "3d")  # than the default `window`
NOW = 1_800_000_000.0
STANDBY_METRICS = ServiceMetrics([], {}, is_leader=False, is_healthy=True, now=NOW)
HEALTH = SchedulerHealth(
    last_seen_time=NOW,
    servers=(Heartbeat("worker", "w1:1234", True, NOW, False, 0.5, 0.4, 0.3, 0.2, 20),),
    pools=(Pool("spark", 8, 6, 2), Pool("unlimited", None, 3)),
    backlog=1,
    backlog_since=NOW,
    tasks_running=6,
    tasks_queued=2,
    queued_since=NOW,
    database=DatabaseLoad(12, 100, 4096, 8192),
)


def build_snapshot(key, name, failed_count=1, **workflow_fields):
    """Return a workflow snapshot with ten runs, of which `failed_count` failed."""
    counts = IndicatorCounts(
        succeeded=10 - failed_count,
        failed=failed_count,
        tasks_succeeded=20,
        tasks_failed=failed_count,
        on_time=9,
        late=1,
    )
    indicators = WorkflowIndicators(counts, counts, counts, last_runtime=60.0, baseline=50.0, fluctuation=0.25)
    status = WorkflowStatus(last_success=NOW, task_durations={"load": 40.0})
    return WorkflowSnapshot(SOURCE, Workflow(key, name, PROJECT, **workflow_fields), status, indicators)


class ExpositionHarness:
    def __init__(self, snapshots, **settings):
        self.fleet = Fleet(Settings.model_validate({"sources": [{"name": SOURCE, "url": "sqlite:///x"}], **settings}))
        self.exposition = MetricsExposition(self.fleet)
        self.apply_snapshots(snapshots)

    def apply_snapshots(self, snapshots=(), removed=(), error=""):
        poll_fields = {"polled_at": NOW, "succeeded_at": NOW, "read_until": NOW, "revision": self.fleet.version}
        snapshots_by_key = {snapshot.workflow.key: snapshot for snapshot in snapshots}
        self.fleet.apply_changes(
            SourceState(SOURCE, loaded=True, health=HEALTH, error=error, **poll_fields),
            ChangeSet(snapshots_by_key, set(snapshots_by_key), set(removed)),
        )
        self.update_body([SOURCE])

    def update_body(self, sources, service_metrics=STANDBY_METRICS):
        self.exposition.update_subjects(sources, service_metrics)
        self.exposition.render_body()

    def get_samples(self, name=None):
        return parse_exposition(gzip.decompress(self.exposition.compressed_body), name)


def build_special_character_fleet():
    """Return a harness with one workflow for each of `SPECIAL_CHARACTER_NAMES`; the nth has n failures."""
    workflow_fields = {"tags": ("core",), "url": "https://scheduler.example.com/flow?id=1&tab=runs"}
    return ExpositionHarness(
        [
            build_snapshot(str(number), name, number, **workflow_fields)
            for number, name in enumerate(SPECIAL_CHARACTER_NAMES, 1)
        ]
    )


def parse_exposition(text, name=None):
    families = text_string_to_metric_families(text.decode())
    return [sample for family in families for sample in family.samples if name in (None, sample.name)]
