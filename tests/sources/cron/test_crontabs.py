"""Tests of crontab discovery and parsing."""

import os

import pytest
from hypothesis import given
from hypothesis import strategies as st

from healthmon.errors import SourceError
from healthmon.model.workflows import Dialect, Schedule, SchedulePeriod, ScheduleState, WorkflowState
from healthmon.sources.cron.crontab import parse_crontab
from healthmon.sources.cron.files import CrontabFile
from healthmon.sources.cron.jobs import CronJobReader

NIGHTLY_ENTRY = "30 2 * * * healthmon wrap nightly -- run"
SAMPLE_CRONTAB = """\
# m h dom mon dow command
MAILTO = "ops@example.com"
WRAP=/opt/hm/bin/healthmon wrap

# healthmon: core, project=交易
# Exports the orders.
30 2 * * *\t$WRAP 订单 -- export.sh $(date +\\%F) >/dev/null 2>&1
  @hourly cd /srv && flock -n /tmp/lock python3 -m healthmon wrap --spool /s tidy -- tidy # healthmon: owner=ann
*/5  9-17 * JAN-jun mon-fri bash -lc 'healthmon wrap "poll feed" -- poll%stdin'
0 3 * * * unwrapped.sh # could use healthmon one day
@reboot healthmon wrap warm -- warm
#0 4 * * 7 healthmon wrap retired -- retire
0 5 1 * * healthmon wrap first -- a && healthmon wrap second -- b"""


def get_expressions(jobs):
    return {name: job.active_schedule and job.active_schedule.expression for name, job in jobs.items()}


@pytest.mark.parametrize(
    "text", [SAMPLE_CRONTAB, "\ufeff" + SAMPLE_CRONTAB.replace("\n", " \r\n")], ids=["unix", "windows"]
)
def test_typical_crontab_syntax_is_parsed(host, text):
    host.write_file(text.replace("poll%stdin'", "poll'%stdin"))
    jobs = host.read_jobs()
    assert get_expressions(jobs) == {
        "订单": "30 2 * * *",
        "tidy": "@hourly",
        "poll feed": "*/5 9-17 * JAN-jun mon-fri",
        "warm": None,
        "retired": None,
        "first": "0 5 1 * *",
        "second": None,
    }
    assert {name: job.tags for name, job in jobs.items() if job.tags} == {"订单": ("core",)}
    assert (jobs["订单"].project, jobs["tidy"].project, jobs["tidy"].owner) == ("交易", "jobs", "ann")
    assert [name for name, job in jobs.items() if job.state is WorkflowState.PAUSED] == ["retired"]


def test_schedule_period_starts_at_the_file_modification_time(host):
    os.utime(host.write_file(NIGHTLY_ENTRY), (0, 1000))
    assert host.read_jobs()["nightly"].schedule_periods == (
        SchedulePeriod(1000, ScheduleState.ON, Schedule(Dialect.CRONTAB, "30 2 * * *", "UTC")),
    )


def test_lines_with_the_same_name_form_one_job_and_commented_lines_are_ignored(host):
    host.write_file(
        f"#0 1 * * * healthmon wrap nightly -- old\n{NIGHTLY_ENTRY}\n0 9 * * 6 healthmon wrap nightly -- run"
    )
    assert get_expressions(host.read_jobs()) == {"nightly": "30 2 * * *\n0 9 * * 6"}


@pytest.mark.parametrize("daemon, zone, expects_warning", [("cronie", "Asia/Shanghai", False), ("debian", "UTC", True)])
def test_cron_tz_applies_to_later_lines_but_not_on_debian(host, daemon, zone, expects_warning):
    host.settings["daemon"] = daemon
    host.write_file(f"TZ=Asia/Tokyo\n0 1 * * * healthmon wrap early -- run\nCRON_TZ=Asia/Shanghai\n{NIGHTLY_ENTRY}")
    batch = host.read_batch()
    assert [job.active_schedule.zone for job in batch.catalog] == ["UTC", zone]
    assert ("ignores CRON_TZ" in str(batch.warnings)) is expects_warning


@pytest.mark.parametrize("search_path", ["cron.d", "cron.d/*"])
def test_cron_d_has_a_user_field_and_debian_skips_names_with_dots(host, search_path):
    host.settings |= {"crontabs": host.directory / search_path, "daemon": "debian"}
    for file, job in {"etl": "load", "etl.dpkg-old": "leftover", "etl~": "backup", "new.cron": "dotted"}.items():
        host.write_file(f"0 1 * * * etl healthmon wrap {job} -- run\n", f"cron.d/{file}")
    batch = host.read_batch()
    assert [(job.name, job.owner, job.state) for job in batch.catalog] == [
        ("load", "etl", WorkflowState.ACTIVE),
        ("dotted", "etl", WorkflowState.PAUSED),
    ]
    assert "new.cron:1: Debian's cron ignores the file name 'new.cron'" in str(batch.warnings)


@pytest.mark.parametrize(
    "line",
    [
        r"0 1 * * 1 [ $(date +\%d) -le 7 ] && healthmon wrap job -- run",
        "0 1 * * * sleep 900; healthmon wrap job -- run",
        "~ 1 * * * healthmon wrap job -- run",
        "61 1 * * * healthmon wrap job -- run",
        "CRON_TZ=Mars\n0 1 * * * healthmon wrap job -- run",
    ],
)
def test_schedule_is_unknown_when_the_start_time_cannot_be_determined(host, line):
    host.write_file(line)
    batch = host.read_batch()
    assert (
        batch.catalog[0].active_schedule.dialect is Dialect.UNKNOWN
        and "misfire detection is disabled" in batch.warnings[0]
    )


@pytest.mark.parametrize(
    "line, expected_warning",
    [
        ("0 1 * * * healthmon wrap job run s3cret", "the separator -- is missing"),
        ("0 1 * * healthmon wrap job -- run s3cret", "five time fields"),
        ("daily healthmon wrap job -- run s3cret", "five time fields"),
        ("0 1 * * * healthmon wrap job-$HOST -- run s3cret", "expected a literal name"),
        ("0 1 * * * healthmon wrap job -- run s3cret $(date +%F)", r"expected \%"),
        ("0 1 * * * run s3cret # healthmon: core", "defines no monitored job"),
        ("0 1 * * * healthmon wrap job -- cd /s3cret && run", "shell builtin"),
        ("0 1 * * * healthmon wrap job -- . /etc/s3cret; run", "shell builtin"),
        ("0 1 * * * healthmon wrap job -- PASSWORD=s3cret run", "assignment"),
        ("0 1 * * * healthmon wrap job -- test -f /x && /srv/s3cret", "after && runs outside the wrapper"),
        ("0 1 * * * healthmon wrap job -- sleep 9 >log 2>&1; run s3cret", "after ; runs outside the wrapper"),
        ("0 1 * * * healthmon wrap \ufffd\ufffd -- run s3cret", "printable UTF-8"),
    ],
)
def test_invalid_line_warning_has_the_line_number_and_omits_the_command(host, line, expected_warning):
    host.write_file(f"{NIGHTLY_ENTRY}\n{line}\n")
    batch = host.read_batch()
    assert "jobs:2: " in batch.warnings[0] and expected_warning in batch.warnings[0] and "s3cret" not in str(batch)
    assert batch.catalog[0].name == "nightly"


def test_missing_or_oversized_configured_file_raises_source_error(host):
    host.write_file("#" * 1_000_001)
    with pytest.raises(SourceError, match="at most 1,000,000 bytes"):
        host.read_batch()
    host.settings["crontabs"] = host.directory / "absent"
    with pytest.raises(SourceError, match="absent: No such file"):
        host.read_batch()


FUZZ_TOKENS = [
    "* * * * * ",
    "@daily ",
    "healthmon wrap ",
    "job -- ",
    "--spool ",
    "# healthmon: ",
    "CRON_TZ=",
    "W=",
    "$W ",
]
FUZZ_TOKENS += [*"\n\r\t '\"\\%#$;&=*/-,019\0"]


@given(st.lists(st.sampled_from(FUZZ_TOKENS) | st.text(max_size=3), max_size=40).map("".join), st.booleans())
def test_arbitrary_text_does_not_crash_the_parser_or_affect_the_preceding_job(tmp_path_factory, text, is_system):
    for fuzzed_text in text, f"{text} healthmon wrap job -- run", f"* * * * * {text} healthmon wrap job -- run":
        content = parse_crontab(f"{NIGHTLY_ENTRY}\n{fuzzed_text}", is_system=is_system)
        file = CrontabFile(tmp_path_factory.getbasetemp(), 0, "", False, b"", content)
        assert (
            CronJobReader("UTC", "cronie", []).read_jobs([file])["nightly"].workflow.active_schedule.expression
            == "30 2 * * *"
        )


@pytest.mark.parametrize(
    "command",
    [
        "cd /srv && healthmon wrap job -- run >>log 2>&1",
        "healthmon wrap job -- sh -c 'cd /srv && run; tidy'",
        "healthmon wrap job -- env A=1 run | logger || mail ops",
        r"healthmon wrap job -- find /tmp -exec rm {} \; -print -exec true \; 2>log",
        "healthmon wrap job -- a && healthmon wrap next -- b;",
    ],
)
def test_a_command_that_runs_wholly_inside_the_wrapper_gives_no_warning(host, command):
    host.write_file(f"HEALTHMON_SPOOL={host.spool}\n0 1 * * * {command}\n")
    assert host.read_batch().warnings == ()
