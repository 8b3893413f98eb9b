"""`healthmon serve` with a real Prometheus, webhook receiver and SMTP server, for the tests against live schedulers.

with start_monitoring(tmp_path, source, digest_time=time.time() + 300, core=[{"workflow": "ads"}]) as monitoring:
    wait_until(lambda: monitoring.webhook.messages)
"""

import json
import time
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import sqlalchemy as sa

from dev.testing.grants import run_grant_script
from dev.testing.receivers import MailServer, WebhookReceiver, start_mail_server, start_webhook_receiver
from dev.testing.servers import HOST, execute_sql, find_free_port, find_program, run_process, wait_until
from tests.deploy.artifacts import fetch_response, run_serve_process
from tests.support.commands import run_json_command

POLL_SECONDS = 2


@dataclass
class Monitoring:
    config_path: Path
    healthmon_port: int
    prometheus_port: int
    webhook: WebhookReceiver
    smtp: MailServer

    def query_prometheus(self, expression):
        """Return the value of the only series that `expression` selects, or None if it selects none or several."""
        response = fetch_response(self.prometheus_port, "/api/v1/query", query=expression)
        series = response.json()["data"]["result"] if response else []
        return float(series[0]["value"][1]) if len(series) == 1 else None

    def get_series(self):
        """Return the labels and the latest value of each healthmon series that Prometheus has scraped."""
        response = fetch_response(self.prometheus_port, "/api/v1/query", query='{__name__=~"healthmon_.+"}')
        return [(series["metric"], float(series["value"][1])) for series in response.json()["data"]["result"]]

    def run_report(self):
        """Run `healthmon report` and return its rows by workflow name."""
        report = run_json_command("report", "--config", self.config_path)
        return {row["workflow"]: row for row in report["workflows"]}

    def get_email_texts(self):
        return [message.get_body(("plain",)).get_content() for message in self.smtp.messages]


def grant_shipped_privileges(admin_url, scheduler_kind):
    """Create the user `healthmon` with only the privileges in deploy/grants, and return its database URL."""
    url = sa.make_url(admin_url)
    dialect = url.get_backend_name()
    if dialect == "postgresql":
        execute_sql(admin_url, "create role healthmon login password 'secret'")
    else:
        execute_sql(admin_url, "drop user if exists healthmon", "create user healthmon identified by 'secret'")
    run_grant_script(admin_url, f"{scheduler_kind}-{dialect}")
    return url.set(username="healthmon", password="secret").render_as_string(hide_password=False)


def _build_prometheus_command(directory, port, target_port):
    job = {"job_name": "healthmon", "scrape_interval": "2s", "static_configs": [{"targets": [f"{HOST}:{target_port}"]}]}
    (directory / "prometheus.yml").write_text(json.dumps({"scrape_configs": [job]}))
    return [
        find_program("prometheus"),
        f"--config.file={directory}/prometheus.yml",
        f"--storage.tsdb.path={directory}/tsdb",
        f"--web.listen-address={HOST}:{port}",
        "--log.level=warn",
    ]


@contextmanager
def start_monitoring(directory, source, *, digest_time, **settings):
    """Monitor `source` until the block ends. The digest is due in the minute of the epoch time `digest_time`.

    `settings` are further top-level config keys. Pages go to the webhook, and the digest to the SMTP server.
    """
    with ExitStack() as stack:
        webhook, smtp = stack.enter_context(start_webhook_receiver()), stack.enter_context(start_mail_server())
        monitoring = Monitoring(directory / "healthmon.yaml", find_free_port(), find_free_port(), webhook, smtp)
        addresses = {"from": "healthmon@example.com", "to": ["data@example.com"]}
        config = {
            "listen": f"{HOST}:{monitoring.healthmon_port}",
            "poll": f"{POLL_SECONDS}s",
            "sources": [source],
            "channels": {
                "oncall": {"type": "webhook", "url": webhook.url},
                "mail": {"type": "email", "host": HOST, "port": smtp.port, "tls": "none", **addresses},
            },
            "digest": {"at": time.strftime("%H:%M", time.gmtime(digest_time)), "timezone": "UTC"},
        }
        monitoring.config_path.write_text(json.dumps(config | settings))
        service = stack.enter_context(run_serve_process(monitoring.config_path, monitoring.healthmon_port))
        stack.enter_context(
            run_process(_build_prometheus_command(directory, monitoring.prometheus_port, monitoring.healthmon_port))
        )
        wait_until(lambda: monitoring.query_prometheus("healthmon_source_up") == 1, timeout=120)
        yield monitoring
    assert service.returncode == 0
