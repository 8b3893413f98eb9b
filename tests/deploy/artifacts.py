"""Helpers that read the deployment files, apply the grant scripts and run `healthmon serve`."""

import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
from ruamel.yaml import YAML

from dev.testing.grants import run_grant_script
from dev.testing.servers import HOST, execute_sql, run_process, wait_until

ROOT = Path(__file__).parents[2]
RULES_DIRECTORY, DEPLOY_DIRECTORY = ROOT / "alert_rules", ROOT / "deploy"
COMPOSE_DIRECTORY = DEPLOY_DIRECTORY / "compose"
ENVIRONMENT_VARIABLES = {
    "SCHEDULER_URL": "postgresql://healthmon:secret@db/scheduler",
    "PAGER_URL": "http://pager/hook",
    "HEALTHMON_TOKEN": "sixteen-characters-or-more",
    "GRAFANA_PASSWORD": "chosen",
}


def read_yaml(source):
    return YAML(typ="safe").load(source)


def read_rule_groups(*names):
    return [group for name in names for group in read_yaml(RULES_DIRECTORY / name)["groups"]]


def copy_with_replacements(source, target, replacements):
    text = source.read_text()
    for old, new in replacements.items():
        assert old in text
        text = text.replace(old, new)
    target.parent.mkdir(exist_ok=True)
    target.write_text(text)
    return target


def fetch_response(port, path, **parameters):
    """Return the response to a GET of `path`, or None after a transport error or a non-2xx status."""
    with suppress(httpx.TransportError):
        response = httpx.get(f"http://{HOST}:{port}{path}", params=parameters)
        return response if response.is_success else None


@contextmanager
def run_serve_process(config, port, **options):
    with run_process([sys.executable, "-m", "healthmon", "serve", "--config", config], **options) as process:
        wait_until(lambda: process.poll() is not None or fetch_response(port, "/readyz"), timeout=120)
        assert process.poll() is None
        yield process


@contextmanager
def apply_grants(server, databases):
    """Apply each grant script to its database, and yield the database URLs by script name.

    `databases` maps script names to URLs. The yielded URLs are for the user `healthmon`, which has no other grants.
    """
    is_postgres = server.driver.startswith("postgresql")
    if is_postgres:
        create_role = "do $$ begin create role healthmon; exception when duplicate_object then null; end $$"
        server.execute(create_role, "alter role healthmon login password 'secret'")
    else:
        server.execute("drop user if exists healthmon", "create user healthmon identified by 'secret'")
    for name, url in databases.items():
        run_grant_script(url, name)
    yield {name: server.build_url(url.rpartition("/")[2], "healthmon", "secret") for name, url in databases.items()}
    for url in databases.values():
        execute_sql(url, "drop owned by healthmon" if is_postgres else "drop user if exists healthmon")
