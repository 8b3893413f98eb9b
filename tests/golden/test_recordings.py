"""Golden outputs on the rows that real schedulers wrote."""

import json
import os
from datetime import UTC, datetime
from pathlib import Path

import pytest

from tests.golden.comparison import EXPECTED_DIRECTORY
from tests.golden.driver import LIST_PATHS, Driver
from tests.support.recordings import DATA_DIRECTORY, load_recording, read_manifest

MINUTE, DAY = 60, 86400
LAST_STAGE = "final"
WORKFLOW_VIEW_COUNT = 4
# The other outputs of a recording are committed as checksums, to limit the size of the golden files.
VERBATIM_NAMES = ("report.json", "report.txt", "replay.txt", "digest.en.txt")
# These manifests have no timestamp.
RECORDING_TIMES = {
    "azkaban-embedded-fixture": "2019-02-05T04:13:20+00:00",
    "azkaban-one-run": "2019-03-19T07:20:00+00:00",
    "dolphinscheduler-3.2.0-backlog": "2023-12-16T00:00:00+08:00",
    "dolphinscheduler-3.2.2-subworkflows": "2025-09-23T11:40:20+08:00",
}


def list_own_recordings():
    """Return the committed recordings. Of those in `<stage>/<name>`, only `LAST_STAGE` is included."""
    root = DATA_DIRECTORY / "recordings"
    paths = [manifest.parent.relative_to(root) for manifest in root.rglob("manifest.json")]
    return sorted(path.as_posix() for path in paths if len(path.parts) == 1 or LAST_STAGE in path.parts)


def list_external_recordings():
    """Return the recordings of other people's data that have golden files or are in HEALTHMON_RECORDINGS."""
    names = {path.name for path in (EXPECTED_DIRECTORY / "external").glob("*")}
    if root := os.environ.get("HEALTHMON_RECORDINGS"):
        manifests = Path(root).glob("*/manifest.json")
        names |= {path.parent.name for path in manifests if "origin" in json.loads(path.read_bytes())}
    return sorted(names)


def collect_outputs(name, request, directory, *, data_only):
    manifest = read_manifest(name)
    if manifest["schema"].endswith("mysql.json"):
        # Without this option, PyMySQL loads the system's certificates for each connection.
        database_url = request.getfixturevalue("mariadb").create_database() + "?ssl_disabled=true"
    else:
        database_url = request.getfixturevalue("postgres").create_database()
    load_recording(database_url, name)
    recorded_at = manifest.get("recorded_at") or manifest.get("as_of") or RECORDING_TIMES[name]
    now = datetime.fromisoformat(recorded_at).timestamp()

    def format_time_of_day(timestamp):
        return f"{datetime.fromtimestamp(timestamp, UTC):%H:%M}"

    source = {
        "name": "recording",
        "url": database_url,
        "ui": "https://scheduler.example.com",
        "timezone": manifest.get("timezone"),
        "schedule_timezone": manifest.get("schedule_timezone") or manifest.get("cron_timezone"),
    }
    config = {
        "sources": [source],
        "core": [{"tag": "core", "done_by": format_time_of_day(now - 5 * MINUTE)}, {"workflow": "*"}],
        "digest": {"at": format_time_of_day(now + 2 * MINUTE), "timezone": "UTC"},
    }
    driver = Driver(directory, config, now, data_only=data_only)
    driver.collect_report("report")
    driver.collect_replay(now - DAY)
    with driver.run_service():
        driver.poll_sources(now)
        driver.poll_sources(now + 15)
        driver.collect_metrics()
        driver.collect_digests()
        driver.collect_views("lists", LIST_PATHS)
        driver.collect_views("workflows", list(driver.list_workflow_paths().values())[:WORKFLOW_VIEW_COUNT])
        driver.collect_views("incidents", [f"/incidents/{row['id']}" for row in driver.list_incidents("open")])
        driver.poll_sources(now + 2 * MINUTE)
        (digest,) = driver.get_json("/digests")["digests"]
        driver.collect_views("digests", ["/digests", f"/digests/{digest['id']}"])
    return driver.outputs


@pytest.mark.parametrize("name", list_own_recordings())
def test_own_recording_matches_golden_files(name, request, tmp_path, assert_matches_golden):
    outputs = collect_outputs(name, request, tmp_path, data_only=False)
    assert_matches_golden(f"recordings/{Path(name).name}", outputs, VERBATIM_NAMES)


@pytest.mark.parametrize("name", list_external_recordings())
def test_external_recording_matches_checksums(name, request, tmp_path, assert_matches_golden):
    outputs = collect_outputs(name, request, tmp_path, data_only=True)
    assert_matches_golden(f"external/{name}", outputs, verbatim_names=())


def test_golden_directories_match_own_recordings():
    case_names = sorted(path.name for path in (EXPECTED_DIRECTORY / "recordings").iterdir())
    assert case_names == sorted(Path(name).name for name in list_own_recordings())
