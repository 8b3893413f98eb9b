"""The test in which Debian's cron runs wrapped jobs, and `healthmon serve` pages for the one that fails.

Run `make test-cron` as root. It waits for the next full minute. The daemon runs in a private mount namespace, in
which temporary directories are mounted over the host's crontabs.
"""

import json
import os
import sys
from pathlib import Path

import pytest

from dev.testing.receivers import start_webhook_receiver
from dev.testing.servers import find_free_port, find_program, run_process, wait_until

HEALTHMON = Path(sys.executable).with_name("healthmon")
# /run gets the daemon's pid file, and /var/spool holds users' crontabs.
ISOLATION_SCRIPT = """
set -e
mount --bind "$1/cron.d" /etc/cron.d
mount --bind "$1/crontab" /etc/crontab
mount -t tmpfs none /run
mount -t tmpfs none /var/spool
mkdir -p /var/spool/cron/crontabs
exec "$2" -f
"""


@pytest.mark.skipif(os.geteuid() != 0, reason="the cron daemon needs root")
def test_a_core_job_that_fails_under_the_real_daemon_pages(tmp_path):
    spool, crontab_path, config = tmp_path / "spool", tmp_path / "cron.d" / "jobs", tmp_path / "healthmon.yaml"
    crontab_path.parent.mkdir()
    (tmp_path / "crontab").touch(0o644)
    crontab_path.touch(0o644)
    crontab_path.write_text(
        f'MAILTO=""\nPYTHONHOME={tmp_path}\nHEALTHMON_SPOOL={spool}\n'
        f"* * * * * root {HEALTHMON} wrap export -- sh -c 'exit 3'  # healthmon: core\n"
        f"* * * * * root {HEALTHMON} wrap tidy -- true  # healthmon: core\n"
    )
    daemon_command = [
        "unshare",
        "--mount",
        "--propagation",
        "private",
        "sh",
        "-c",
        ISOLATION_SCRIPT,
        "sh",
        tmp_path,
        find_program("cron"),
    ]
    with start_webhook_receiver() as pager:
        settings = {
            "listen": f"127.0.0.1:{find_free_port()}",
            "poll": "1s",
            "sources": [{"name": "batch", "kind": "cron", "crontabs": str(crontab_path.parent), "spool": str(spool)}],
            "channels": {"oncall": {"type": "webhook", "url": pager.url}},
        }
        config.write_text(json.dumps(settings))
        with run_process([HEALTHMON, "serve", "--config", config]) as service, run_process(daemon_command) as cron:

            def get_pages():
                assert (service.poll(), cron.poll()) == (None, None)
                return [message for message in pager.messages if message["type"] == "page"]

            [page] = wait_until(get_pages, timeout=150)
    assert [(incident["kind"], incident["workflow"]) for incident in page["incidents"]] == [("failed", "export")]
