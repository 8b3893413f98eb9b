"""Tests of `healthmon wrap`."""

import os
import signal
import subprocess
import sys
import time

import pytest

from dev.testing.servers import run_process
from healthmon.model.runs import Origin, RunState
from healthmon.utils.units import DAY

PIPES = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}


def run_command(command, input=b"", **options):
    return subprocess.run(command, input=input, capture_output=True, timeout=60, **options)


def test_input_output_and_status_pass_through_and_the_command_is_not_recorded(host):
    result = run_command(
        host.build_wrap_command("备份", "sh", "-c", 'cat; echo "$0" >&2; exit 3', "s3cret $HOME"), b"\xff\n"
    )
    assert (result.returncode, result.stdout, result.stderr) == (3, b"\xff\n", b"s3cret $HOME\n")
    run_command(host.build_wrap_command("备份", "true"))
    runs = host.read_batch().runs
    assert [(run.workflow, run.state, run.origin, run.tasks_failed) for run in runs] == [
        ("备份", RunState.FAILED, Origin.SCHEDULED, 1),
        ("备份", RunState.SUCCEEDED, Origin.SCHEDULED, 0),
    ]
    [file] = host.spool.iterdir()
    assert "s3cret" not in file.read_text()


def test_job_inherits_the_environment_and_signal_dispositions(host):
    probe_command = ["sh", "-c", "env | sort; exec grep -E 'Sig(Ign|Blk)' /proc/self/status"]
    minimal_options = {"env": {"PATH": os.defpath}}
    assert (
        run_command(["nohup", *host.build_wrap_command("job", *probe_command)], **minimal_options).stdout
        == run_command(["nohup", *probe_command], **minimal_options).stdout
    )


def test_missing_command_fails_with_exit_status_127(host):
    assert run_command(host.build_wrap_command("job", "no-such-command")).returncode == 127
    assert [run.state for run in host.read_batch().runs] == [RunState.FAILED]


@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGINT, signal.SIGHUP])
def test_signal_is_forwarded_to_the_job_handler(host, signal_number):
    job = (
        f"import signal, sys; signal.signal({signal_number.value}, lambda *_: sys.exit(7)); print(flush=True); input()"
    )
    with run_process(
        ["env", "--default-signal", *host.build_wrap_command("job", sys.executable, "-c", job)], **PIPES
    ) as wrapper:
        wrapper.stdout.readline()
        wrapper.send_signal(signal_number)
        assert wrapper.wait(30) == 7


@pytest.mark.parametrize("name", ["KILL", "TERM"])
def test_job_terminated_by_a_signal_fails_and_the_wrapper_exits_with_that_signal(host, name):
    assert (
        run_command(host.build_wrap_command("job", "sh", "-c", f"kill -{name} $$")).returncode
        == -signal.Signals[f"SIG{name}"]
    )
    assert [run.state for run in host.read_batch().runs] == [RunState.FAILED]


def test_run_is_open_while_the_wrapper_runs_and_fails_when_the_wrapper_is_killed(host):
    with run_process(host.build_wrap_command("job", "sh", "-c", "echo; read line"), **PIPES) as wrapper:
        wrapper.stdout.readline()
        [open_run] = host.read_batch().runs
        assert open_run.state is RunState.RUNNING and host.read_batch().runs == ()
        wrapper.kill()
        wrapper.wait()
        [lost_run] = host.read_batch().runs
    assert (lost_run.key, lost_run.state, lost_run.ended is None) == (open_run.key, RunState.FAILED, False)
    host.cursor = None
    assert [(run.state, run.ended) for run in host.read_batch().runs] == [(RunState.FAILED, None)]


def test_a_run_from_a_terminal_is_manual(host):
    master_fd, slave_fd = os.openpty()
    subprocess.run(host.build_wrap_command("job", "true"), stdin=slave_fd, check=True)
    os.close(master_fd)
    os.close(slave_fd)
    assert [run.origin for run in host.read_batch().runs] == [Origin.MANUAL]


def test_concurrent_jobs_are_all_recorded(host):
    wrappers = [subprocess.Popen(host.build_wrap_command(f"job{index}", "true")) for index in range(8)]
    assert [wrapper.wait(60) for wrapper in wrappers] == [0] * 8
    assert [run.state for run in host.read_batch().runs] == [RunState.SUCCEEDED] * 8


def test_the_job_runs_when_it_cannot_be_recorded(host):
    host.spool = host.write_file("", "a-file") / "spool"
    result = run_command(host.build_wrap_command("job", "sh", "-c", "echo ran; exit 4"))
    assert (result.returncode, result.stdout, result.stderr.count(b"cannot record the run")) == (4, b"ran\n", 1)


def test_wrapper_does_not_write_through_links_or_block_on_a_fifo(host):
    target_file = host.write_file("precious", "precious")
    today = time.strftime("%Y-%m-%d", time.gmtime())
    (host.spool / f"{today}-a.runs").symlink_to(target_file)
    (host.spool / f"{today}-b.runs").hardlink_to(target_file)
    os.mkfifo(host.spool / f"{today}-c.runs")
    run_command(host.build_wrap_command("job", "true"))
    assert target_file.read_text() == "precious"
    assert [run.state for run in host.read_batch().runs] == [RunState.SUCCEEDED]


def test_wrapper_deletes_only_expired_spool_files(host):
    ages = {"2020-01-01-a.runs": 36, "2020-01-02-a.runs": 34, "notes.txt": 99}
    for name, days in ages.items():
        os.utime(host.write_file("", f"spool/{name}"), (0, time.time() - days * DAY))
    run_command(host.build_wrap_command("job", "true"))
    assert [(host.spool / name).exists() for name in ages] == [False, True, True]


@pytest.mark.parametrize("arguments", [[], ["job", "true"], ["job", "--"], ["--", "true"], ["a", "b", "--", "true"]])
def test_usage_error_prints_one_line_and_exits_with_status_2(host, arguments):
    result = run_command([*host.build_wrap_command("job")[:3], *arguments])
    assert (result.returncode, result.stderr.count(b"\n")) == (2, 1)


def test_wrapper_imports_only_the_standard_library():
    code = "import sys; before = set(sys.modules); import healthmon.wrap; print(*set(sys.modules) - before)"
    loaded_packages = {
        name.partition(".")[0] for name in run_command([sys.executable, "-c", code]).stdout.decode().split()
    }
    assert loaded_packages - sys.stdlib_module_names == {"healthmon"}
