"""Tests of the spool reader."""

import os
import pwd
import time

import pytest

from healthmon.errors import SourceError
from healthmon.model.workflows import WorkflowState
from healthmon.sources.cron import source

NOW = int(time.time())
NIGHTLY_ENTRY = "30 2 * * * healthmon wrap nightly -- run\n"


def test_each_run_is_reported_once_and_a_partial_line_is_deferred(host):
    file = host.append_record("job", NOW)
    line = file.read_text()
    file.write_text(line[:20])
    assert host.read_batch().runs == ()
    file.write_text(line)
    assert [run.ended for run in host.read_batch().runs] == [NOW + 1]
    assert host.read_batch().runs == ()


def test_invalid_lines_are_skipped_with_a_warning(host):
    host.append_record("job", NOW).write_bytes(b'{"id": 1, "na\n\xff\n{"id": 2, "name": "x", "started": 1e99}\n')
    host.append_record("job", NOW)
    batch = host.read_batch()
    assert len(batch.runs) == 1 and "3 invalid lines" in str(batch.warnings)


@pytest.mark.parametrize("is_restarted", [True, False])
def test_a_job_whose_line_is_removed_is_deleted_but_one_that_never_had_a_line_is_not(host, is_restarted):
    host.write_file(NIGHTLY_ENTRY)
    host.source = None if is_restarted else host.create_source()
    host.append_record("nightly", NOW - 10)
    host.append_record("scripted", NOW - 9)
    host.read_batch()
    host.write_file("")
    for _ in range(2):
        workflow_states = {name: job.state for name, job in host.read_jobs().items()}
        assert workflow_states == {"nightly": WorkflowState.DELETED, "scripted": WorkflowState.ACTIVE}


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can make a file that another user owns")
@pytest.mark.parametrize("user_prefix, expected_run_count", [("root", 0), ("nobody", 1), ("root sudo -u nobody", 1)])
def test_records_written_by_another_user_are_ignored(host, user_prefix, expected_run_count):
    host.settings["crontabs"] = host.write_file(f"0 1 * * * {user_prefix} healthmon wrap job -- run", "cron.d/etl")
    os.chown(host.append_record("job", NOW), 65534, -1)
    assert len(host.read_batch().runs) == expected_run_count


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can make a file that another user owns")
def test_account_created_after_startup_is_resolved(host, monkeypatch):
    host.settings["crontabs"] = host.write_file("0 1 * * * newcomer healthmon wrap job -- run", "cron.d/etl")
    host.source = host.create_source()
    os.chown(host.append_record("job", NOW), 65534, -1)
    assert len(host.read_batch().runs) == 1
    monkeypatch.setattr(pwd, "getpwnam", lambda name: pwd.getpwuid(0))
    host.append_record("job", NOW)
    assert host.read_batch().runs == ()


def test_local_timezone_that_differs_from_the_cron_host_raises_source_error(host, monkeypatch):
    monkeypatch.setattr(source, "get_localzone_name", lambda: "UTC")
    host.settings["timezone"] = None
    host.write_file(NIGHTLY_ENTRY)
    host.append_record("nightly", NOW, utc_offset=8 * 3600)
    with pytest.raises(SourceError, match=r"UTC\+08:00.*set `timezone`"):
        host.read_batch()
    host.settings["timezone"] = "Asia/Shanghai"
    assert len(host.read_batch().runs) == 1


def test_job_with_a_different_spool_directory_gives_a_warning(host):
    host.write_file(f"HEALTHMON_SPOOL=/elsewhere\n{NIGHTLY_ENTRY}")
    assert "'nightly' has no runs: its spool directory is /elsewhere" in host.read_batch().warnings[0]
