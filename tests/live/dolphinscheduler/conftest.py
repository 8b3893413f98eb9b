"""Run the scenario once for each release while `healthmon serve` watches it, and keep an observation of each stage."""

import getpass
import os
import time
from contextlib import closing, contextmanager
from dataclasses import dataclass
from zoneinfo import ZoneInfo

import pytest
import sqlalchemy as sa

from dev.testing.servers import MariaDB, Postgres, wait_until
from tests.live.dolphinscheduler.client import ApiClient
from tests.live.dolphinscheduler.cluster import TIMEZONE, Cluster, ExternalCluster, resolve_classpaths
from tests.live.dolphinscheduler.network import isolate_network
from tests.live.dolphinscheduler.oracle import count_with_sql
from tests.live.dolphinscheduler.scenario import MINUTE, DolphinSchedulerScenario, format_timestamp
from tests.live.dolphinscheduler.stages import STAGE_DESCRIPTIONS, get_recording_name
from tests.live.maven import ResolutionError
from tests.live.monitoring import POLL_SECONDS, grant_shipped_privileges, start_monitoring
from tests.live.recorder import get_output_directory, write_recording

DEPLOYMENTS = {"3.1.1": (MariaDB, "zookeeper"), "3.2.2": (Postgres, "zookeeper"), "3.4.3": (Postgres, "jdbc")}
EXTERNAL_API_URL = os.environ.get("HEALTHMON_DOLPHINSCHEDULER_URL")
RELEASES = [os.environ["HEALTHMON_DOLPHINSCHEDULER_VERSION"]] if EXTERNAL_API_URL else list(DEPLOYMENTS)
RECORDED_TABLES = [
    *("qrtz_triggers", "qrtz_cron_triggers", "qrtz_scheduler_state", "t_ds_schedules", "t_ds_alert"),
    *("t_ds_process_*", "t_ds_workflow_*", "t_ds_task_*", "t_ds_relation_*_instance", "t_ds_relation_sub_workflow"),
    *("t_ds_*command", "t_ds_*_registry_data", "t_ds_*_heartbeat", "t_ds_project", "t_ds_user", "t_ds_version"),
]


@dataclass
class Observation:
    """The driver's record and healthmon's outputs at the end of one stage."""

    expected_results: dict
    sql_counts: dict
    report: dict
    messages: list
    email_texts: list
    metrics: list


@contextmanager
def start_cluster(release, directory):
    if EXTERNAL_API_URL:
        database_url, control_program = (
            os.environ[f"HEALTHMON_DOLPHINSCHEDULER_{key}"] for key in ("DATABASE", "CONTROL")
        )
        yield ExternalCluster(EXTERNAL_API_URL, database_url, control_program)
        return
    try:
        classpaths = resolve_classpaths(release)
    except ResolutionError as error:
        pytest.skip(f"to test {release}, start it and set HEALTHMON_DOLPHINSCHEDULER_URL; {error}")
    database_server, registry_type = DEPLOYMENTS[release]
    with (
        isolate_network(),
        database_server() as database,
        Cluster(classpaths, database.create_database(), registry_type, directory) as cluster,
    ):
        yield cluster


class StageObserver:
    def __init__(self, release, cluster, scenario, monitoring, directory):
        self._release, self._cluster, self._scenario = release, cluster, scenario
        self._monitoring, self._directory = monitoring, directory
        self.observations = {}

    def observe_stage(self, stage):
        self.observations[stage] = wait_until(lambda: self._try_to_observe(stage), timeout=600, interval=1)

    def _try_to_observe(self, stage):
        """Return an Observation and save a recording, or return None if the runs are not stable."""
        if time.time() % MINUTE > 40:  # a fire time during the observation would make the counts ambiguous
            return None
        expected_results = self._scenario.build_expected_results()
        time.sleep(4 * POLL_SECONDS)  # a poll, an evaluation and a scrape
        recorded_at = format_timestamp(time.time() + 1)
        dialect = sa.make_url(self._cluster.database_url).get_backend_name()
        write_recording(
            self._cluster.database_url,
            get_output_directory(get_recording_name(stage, self._release, dialect), self._directory),
            RECORDED_TABLES,
            manifest={"description": STAGE_DESCRIPTIONS[stage], "recorded_at": recorded_at, "timezone": TIMEZONE},
            expected_results={"recorded_at": recorded_at, **expected_results},
            replacements={self._directory: "/opt/dolphinscheduler", f"/{getpass.getuser()}/": "/etl/"},
            null_columns=["t_ds_user.user_password", "t_ds_user.email"],
        )
        monitoring = self._monitoring
        observation = Observation(
            {"recorded_at": recorded_at, **expected_results},
            count_with_sql(self._cluster.database_url),
            monitoring.run_report(),
            monitoring.webhook.messages,
            monitoring.get_email_texts(),
            monitoring.get_series(),
        )
        return observation if self._scenario.build_expected_results() == expected_results else None


@pytest.fixture(scope="module", params=RELEASES)
def release(request):
    return request.param


@pytest.fixture(scope="module")
def observations(release, tmp_path_factory):
    directory = tmp_path_factory.mktemp("dolphinscheduler")
    marker_directory = directory / "markers"
    marker_directory.mkdir()
    timezone = ZoneInfo(TIMEZONE)
    with (
        start_cluster(release, directory) as cluster,
        closing(ApiClient(cluster.api_url, "warehouse", timezone)) as client,
    ):
        scenario = DolphinSchedulerScenario(client, timezone, marker_directory)
        scenario.create_workflows()
        fire_time = (int(time.time()) + 30) // MINUTE * MINUTE + MINUTE
        scenario.create_schedules(fire_time)
        source = {
            "name": "warehouse",
            "url": grant_shipped_privileges(cluster.database_url, "dolphinscheduler"),
            "timezone": TIMEZONE,
        }
        settings = {"core": [{"workflow": ["ads_gmv", "ads_retention"]}], "alerts": {"missed_after": "90s"}}
        with start_monitoring(directory, source, digest_time=fire_time + 7 * MINUTE, **settings) as monitoring:
            observer = StageObserver(release, cluster, scenario, monitoring, directory)
            scenario.interrupt_runs()
            observer.observe_stage("failed")
            scenario.repair_runs()
            observer.observe_stage("repaired")
            scenario.kill_worker(cluster)
            observer.observe_stage("worker-down")
            scenario.restart_worker(cluster)
            scenario.kill_master(cluster)
            observer.observe_stage("master-down")
            scenario.restart_master(cluster)
            scenario.start_open_runs()
            wait_until(lambda: monitoring.smtp.messages, timeout=5 * MINUTE)
            wait_until(lambda: monitoring.webhook.messages[-1]["type"] == "recovery", timeout=5 * MINUTE)
            observer.observe_stage("final")
            (marker_directory / "scenario_ended").touch()
    return observer.observations
