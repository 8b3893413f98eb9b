"""Tests that a failure to record or to read a run is reported as such, and never as the job's failure or miss."""

import json
import os
import resource
import subprocess
import sys
import time
from contextlib import closing
from types import SimpleNamespace

import pytest

from dev.testing.servers import run_process
from dev.testing.web_harness import WebHarness
from healthmon.errors import SourceError
from healthmon.model.messages import MessageType
from healthmon.model.runs import RunState
from healthmon.sources.cron import spool
from healthmon.utils.units import DAY, HOUR

FIRE_TIME = time.time() // HOUR * HOUR - DAY
PIPES = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
requires_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can mount and change a file's owner")


def forbid_file_growth(pid=0):
    resource.prlimit(pid, resource.RLIMIT_FSIZE, (0, 0))


def list_outcomes(batch):
    return [(run.workflow, run.state) for run in batch.runs]


@pytest.mark.parametrize("is_full_at_start", [True, False])
@pytest.mark.parametrize(("status", "state"), [(0, RunState.SUCCEEDED), (3, RunState.FAILED)])
def test_a_run_has_its_true_outcome_when_no_file_can_grow(host, is_full_at_start, status, state):
    name = "备份/50%2F,x"
    command = host.build_wrap_command(name, "sh", "-c", f"echo; read line; exit {status}")
    with run_process(command, preexec_fn=forbid_file_growth if is_full_at_start else None, **PIPES) as wrapper:
        wrapper.stdout.readline()
        assert list_outcomes(host.read_batch()) == [(name, RunState.RUNNING)]
        assert host.read_batch().runs == ()
        forbid_file_growth(wrapper.pid)
        wrapper.stdin.close()
        assert wrapper.wait(30) == status
    batch = host.read_batch()
    assert (list_outcomes(batch), batch.vanished) == ([(name, state)], ())
    assert "could not append" in str(batch.warnings)
    assert host.read_batch().runs == ()
    host.cursor = None
    assert list_outcomes(host.read_batch()) == [(name, state)]


def test_a_killed_wrapper_that_has_only_a_marker_is_a_failure(host):
    command = host.build_wrap_command("job", "sh", "-c", "kill -KILL $PPID")
    subprocess.run(command, stdin=subprocess.DEVNULL, preexec_fn=forbid_file_growth)
    assert list_outcomes(host.read_batch()) == [("job", RunState.FAILED)]


@requires_root
def test_on_a_real_full_file_system_the_status_and_the_runs_are_correct(host):
    copy = host.directory / "copy"
    script = """
        spool=$1 copy=$2; shift 2
        mount -t tmpfs -o size=8k none "$spool"
        "$@" first -- true
        truncate -s 3980 "$spool"/*.runs  # the next start record fits into the page, and its end record does not
        "$@" fills -- sh -c 'cat /dev/zero > "$0/filler"; true' "$spool" 2>/dev/null; echo $?
        "$@" fails -- sh -c 'exit 3' 2>> "$spool/log"; echo $?
        cp -r "$spool" "$copy"
    """
    command = ["unshare", "--mount", "sh", "-c", script, "sh", host.spool, copy, *host.build_wrap_command("")[:5]]
    assert subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True).stdout == b"0\n3\n"
    assert len(list(copy.glob("*.marker"))) == 2
    host.settings["spool"] = copy
    assert dict(list_outcomes(host.read_batch())) == {
        "first": RunState.SUCCEEDED,
        "fills": RunState.SUCCEEDED,
        "fails": RunState.FAILED,
    }


@requires_root
def test_another_user_cannot_supply_the_end_of_a_lost_run(host):
    file = host.append_record("job", FIRE_TIME, status=None, ended=None, id=255)
    marker = file.with_name(f"{file.name[:10]}-ff,{FIRE_TIME},0,{FIRE_TIME + 1},0,.marker")
    marker.touch()
    assert list_outcomes(host.read_batch()) == [("job", RunState.SUCCEEDED)]
    os.chown(marker, 65534, -1)
    host.cursor = None
    assert list_outcomes(host.read_batch()) == [("job", RunState.FAILED)]


def test_the_status_is_kept_when_the_error_message_cannot_be_written(host):
    host.spool = host.write_file("", "a-file") / "spool"
    for redirection in "2>/dev/full", "2>&-", "<&- >&- 2>&-":
        command = ["sh", "-c", f'exec "$@" {redirection}', "sh", *host.build_wrap_command("job", "sh", "-c", "exit 4")]
        assert (
            subprocess.run(command, env={"PATH": os.defpath, "PYTHONPATH": os.pathsep.join(sys.path)}).returncode == 4
        )


def test_the_job_runs_and_returns_its_status_while_the_spool_does_not_respond(host):
    script = """if True:
        import pathlib, sys, time
        from healthmon import wrap
        pathlib.Path.mkdir = lambda *_, **__: time.sleep(600)
        wrap._START_RECORD_TIMEOUT = wrap._END_RECORD_TIMEOUT = 0.05
        sys.exit(wrap.main(sys.argv[1:]))
    """
    command = [sys.executable, "-c", script, *host.build_wrap_command("job", "sh", "-c", "echo ran; exit 4")[3:]]
    result = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert (result.returncode, result.stdout, result.stderr.count("did not respond")) == (4, "ran\n", 1)


def remove_spool(host, monkeypatch):
    host.spool.rmdir()
    return "does not exist"


def restrict_spool(host, monkeypatch):
    host.spool.chmod(0o755)
    return "user nobody cannot write"


def fill_spool(host, monkeypatch):
    usage = SimpleNamespace(f_blocks=1000, f_bavail=5, f_frsize=4096, f_files=104, f_favail=97)  # seen on a full XFS
    monkeypatch.setattr(os, "statvfs", lambda _: usage)
    return "is full"


class CronService(WebHarness):
    """A replica on a simulated clock that monitors two hourly core jobs of the user `nobody`."""

    def __init__(self, host):
        host.spool.chmod(0o1777)
        lines = [f"0 * * * * nobody healthmon wrap --spool {host.spool} {name} -- run\n" for name in ("a", "b")]
        crontab = host.write_file("".join(lines), "cron.d/jobs")
        os.utime(crontab, (0, FIRE_TIME - 600))
        config = {
            "sources": [{"name": "cron", "kind": "cron", **host.settings, "crontabs": crontab, "grace": "5s"}],
            "store": f"sqlite:///{host.directory}/healthmon.db",
            "core": [{"workflow": "*"}],
        }
        super().__init__(config, FIRE_TIME - 60)

    def poll_at(self, *offsets):
        for offset in offsets:
            self.now = FIRE_TIME + offset
            self.replica.poll_source("cron")

    def list_titles(self, message_type):
        return [message.title for message in self.list_messages(message_type)]

    def count_misses(self):
        return sum(snapshot.indicators.window.missed for snapshot in self.replica.context.fleet.list_snapshots())


@pytest.mark.parametrize("break_spool", [remove_spool, restrict_spool, fill_spool])
def test_jobs_that_cannot_record_page_once_with_that_cause_and_miss_nothing(host, monkeypatch, break_spool):
    with closing(CronService(host)) as service:
        expected_cause = break_spool(host, monkeypatch)
        service.poll_at(-60, -30)
        assert expected_cause in str(service.replica.context.fleet.sources["cron"].warnings)
        assert service.list_titles(MessageType.PAGE) == []
        service.poll_at(1, 8, *range(15, 600, 15))
        (title,) = service.list_titles(MessageType.PAGE)
        assert "cannot be recorded" in title and expected_cause in title

        monkeypatch.undo()
        host.spool.mkdir(exist_ok=True)
        host.spool.chmod(0o1777)
        service.poll_at(*range(600, 900, 15))
        assert (len(service.list_titles(MessageType.RECOVERY)), service.count_misses()) == (1, 0)
        host.append_record("a", FIRE_TIME + HOUR + 1)
        service.poll_at(*range(3570, 4200, 30))
        assert service.list_titles(MessageType.PAGE)[0].startswith("b did not start")


def test_a_job_that_still_records_on_a_full_file_system_does_not_page(host, monkeypatch):
    with closing(CronService(host)) as service:
        fill_spool(host, monkeypatch)
        service.poll_at(-60, 1)
        host.append_record("a", FIRE_TIME + 2)
        host.append_record("b", FIRE_TIME + 3)
        service.poll_at(*range(8, 600, 30))
        assert (service.list_titles(MessageType.PAGE), service.count_misses()) == ([], 0)


@pytest.mark.parametrize("has_mount_point", [True, False])
def test_an_unmounted_spool_is_a_source_error_until_it_returns(host, has_mount_point):
    host.append_record("job", FIRE_TIME)
    host.read_batch()
    host.append_record("job", FIRE_TIME + 60)
    detached_spool = host.spool.rename(host.directory / "detached")
    if has_mount_point:
        host.spool.mkdir()
        os.utime(host.spool, (0, FIRE_TIME - DAY))
    with pytest.raises(SourceError, match="expected it to be mounted"):
        host.read_batch()
    detached_spool.rename(host.spool)
    assert [run.started for run in host.read_batch().runs] == [FIRE_TIME + 60]


def test_a_spool_whose_files_were_deleted_is_no_error(host):
    file = host.append_record("job", FIRE_TIME)
    host.read_batch()
    file.unlink()
    assert host.read_batch().runs == ()


@requires_root
def test_an_unreadable_file_is_a_source_error_only_if_it_may_have_runs_of_a_job(host, monkeypatch):
    host.settings["crontabs"] = host.write_file("0 1 * * * root healthmon wrap job -- run", "cron.d/etl")
    monkeypatch.setattr(spool, "MAX_BYTES_PER_READ", 1000)
    file = host.write_file("x" * 1000, "spool/2027-01-01-a.runs")
    with pytest.raises(SourceError, match=r"2027-01-01-a\.runs: the line at offset 0"):
        host.read_batch()
    os.chown(file, 65534, -1)
    assert "the line at offset 0" in str(host.read_batch().warnings)


@pytest.mark.parametrize("is_first_read", [True, False])
def test_a_large_file_is_read_in_parts_without_a_lost_run_or_a_gap(host, monkeypatch, is_first_read):
    monkeypatch.setattr(spool, "MAX_BYTES_PER_READ", 300)
    now = FIRE_TIME + 1000
    if not is_first_read:
        host.read_batch(FIRE_TIME - 1)
    host.append_record("long", FIRE_TIME, status=None, ended=None)
    for offset in range(1, 20):
        host.append_record("short", FIRE_TIME + offset)
    host.append_record("long", FIRE_TIME)
    batches = [host.read_batch(now)]
    while batches[-1].has_more:
        batches.append(host.read_batch(now))
    final_states = {run.key: run.state for batch in batches for run in batch.runs}
    assert len(batches) > 5 and list(final_states.values()) == [RunState.SUCCEEDED] * 20
    assert RunState.FAILED not in {run.state for batch in batches for run in batch.runs}
    # No batch claims an interval whose runs are not reported yet.
    assert all(batch.read_until < now or batch.loaded_since == now for batch in batches[:-2])


def test_file_names_that_are_not_utf_8_are_escaped_or_ignored(host):
    invalid_name = os.fsdecode("备份".encode("gbk"))
    host.settings |= {"crontabs": host.directory / "cron.d"}
    host.write_file("0 1 * * * root healthmon wrap job -- run\nhealthmon wrap", f"cron.d/{invalid_name}")
    host.write_file("", f"spool/2027-01-01-{invalid_name}.runs")
    batch = host.read_batch()
    assert batch.catalog[0].project == b"\xb1\xb8\xb7\xdd".decode(errors="backslashreplace")
    assert batch.catalog[0].project + ":2: " in batch.warnings[0]
    host.write_file("\0", f"cron.d/{invalid_name}")
    with pytest.raises(SourceError) as error_info:
        host.read_batch()
    assert json.dumps(str(error_info.value), ensure_ascii=False).encode()
