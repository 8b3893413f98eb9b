"""Tests that the secrets in a config file are redacted from other text."""

import json
import logging
import sys

from healthmon.cli.output import RedactingFormatter
from healthmon.config.loading import load_settings
from healthmon.utils.redaction import redact_text

SECRETS = [f"{prefix}Xq7Zk2Lp" for prefix in "abcdefghijklm"]


def load_config(tmp_path, config):
    (tmp_path / "healthmon.yaml").write_text(json.dumps(config))
    return load_settings(tmp_path / "healthmon.yaml")


def test_every_secret_in_the_config_is_redacted_without_its_context(tmp_path):
    a, b, c, d, e, f, g, h, i, j, k, m, n = SECRETS
    load_config(
        tmp_path,
        {
            "store": f"postgresql://hm:{a}@db/hm?sslpassword={b}",
            "sources": [{"name": "ds", "url": f"jdbc:mysql://db/ds?user=hm&password={c}"}],
            "token": d * 2,
            "heartbeat_url": f"https://ping.example.com/{e}",
            "channels": {
                "hook": {
                    "type": "webhook",
                    "url": f"https://me:{f}@hook.example.com/send?id={g}",
                    "headers": {"Authorization": f"Bearer {h}"},
                    "body": f'{{"account": "{i}"}}',
                },
                "robot": {"type": "dingtalk", "url": f"https://robot.example.com/send?access_token={j}", "secret": k},
                "mail": {"type": "email", "host": "smtp", "from": "a@b.c", "to": "a@b.c", "password": m},
                "chat": {"type": "apprise", "url": f"tgram://123456789:{n}/1"},
            },
        },
    )
    assert redact_text(" ".join(SECRETS).replace(d, d * 2)) == " ".join(["***"] * len(SECRETS))
    assert redact_text("webhook send to hook.example.com") == "webhook send to hook.example.com"


def test_a_password_that_equals_the_user_name_is_not_revealed_by_masking(tmp_path):
    load_config(tmp_path, {"sources": [{"name": "af", "url": "postgresql://airflow:airflow@db/meta"}]})
    assert redact_text("No module named 'airflow'") == "No module named 'airflow'"


def test_a_logged_traceback_is_redacted():
    try:
        raise ValueError("dsn: password=" + "hunter2")
    except ValueError:
        record = logging.LogRecord("healthmon.service", logging.ERROR, "", 0, "the poll failed", (), sys.exc_info())
    assert RedactingFormatter().format(record).endswith("ValueError: dsn: password=***")
