"""Tests of who can use the pages of a `healthmon serve` process that has no `token`, directly and through nginx."""

import json
import os
import re
import subprocess
import sys
from contextlib import contextmanager, suppress

import httpx
import pytest
from playwright.sync_api import expect

from dev.testing.servers import HOST, MissingProgramError, find_free_port, find_program, run_process, wait_until
from tests.support.commands import run_healthmon

NGINX_CONFIG = """
daemon off; pid nginx.pid; events {{}}
http {{
    access_log off;
    proxy_buffering off; client_body_temp_path temp;
    proxy_temp_path temp; fastcgi_temp_path temp; uwsgi_temp_path temp; scgi_temp_path temp;
    server {{ listen {host}:{port}; location / {{ proxy_pass {upstream_url}; {directives} }} }}
}}
"""


def get_status(url, **options):
    with suppress(httpx.TransportError):
        return httpx.get(url, trust_env=False, **options).status_code


@contextmanager
def run_service(directory, settings=None, **options):
    """Run `healthmon serve` with no `token` and with its log in `directory`, and yield its URL."""
    listen = f"{HOST}:{find_free_port()}"
    (directory / "jobs").touch()
    source = {"name": "cron", "kind": "cron", "crontabs": "jobs", "spool": "."}
    (directory / "healthmon.yaml").write_text(json.dumps({"sources": [source], "listen": listen, **(settings or {})}))
    command = [sys.executable, "-m", "healthmon", "serve", "--config", directory / "healthmon.yaml"]
    with (directory / "log").open("a") as log, run_process(command, **{"stdout": log, "stderr": log, **options}):
        wait_until(lambda: get_status(f"http://{listen}/readyz") == 200, 60)
        yield f"http://{listen}"


@contextmanager
def run_nginx(directory, upstream_url, directives=""):
    """Run an nginx that adds no header, and yield its URL. Under root, its worker runs as `nobody`."""
    try:
        nginx = find_program("nginx")
    except MissingProgramError as error:
        pytest.skip(str(error))
    port = find_free_port()
    (directory / "nginx.conf").write_text(
        NGINX_CONFIG.format(host=HOST, port=port, upstream_url=upstream_url, directives=directives)
    )
    with run_process([nginx, "-p", directory, "-c", "nginx.conf", "-e", "stderr"]):
        wait_until(lambda: get_status(f"http://{HOST}:{port}/healthz") == 200)
        yield f"http://{HOST}:{port}"


def test_a_proxy_that_adds_no_header_exposes_nothing_and_the_generated_token_works_through_it(tmp_path, mobile_page):
    with run_service(tmp_path) as service_url, run_nginx(tmp_path, service_url) as proxy_url:
        paths = "/", "/api/v1/workflows", "/metrics"
        assert [get_status(proxy_url + path) for path in paths] == [401, 401, 401]
        assert [get_status(service_url + path) for path in paths] == [200, 200, 200]
        token = run_healthmon("token", "--config", tmp_path / "healthmon.yaml").stdout.strip()
        headers = {"Authorization": f"Bearer {token}"}
        assert [get_status(proxy_url + path, headers=headers) for path in paths] == [200, 200, 200]

        mobile_page.goto(f"{proxy_url}/silences")
        expect(mobile_page.get_by_text("healthmon token")).to_be_visible()
        for _ in range(11):
            get_status(proxy_url, headers={"Authorization": "Bearer guess"})
        mobile_page.get_by_label("Token").fill("typing error")
        mobile_page.get_by_role("button", name="Sign in").click()
        expect(mobile_page.get_by_role("alert")).to_be_visible()
        mobile_page.get_by_label("Token").fill(token)
        mobile_page.get_by_role("button", name="Sign in").click()
        expect(mobile_page.get_by_text("Nothing is silenced.")).to_be_visible()
    log = (tmp_path / "log").read_text()
    assert ("`healthmon token`" in log, "authentication is throttled" in log, token in log) == (True, True, False)


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can run a process as another user")
def test_another_user_needs_the_token_as_a_client_and_as_an_http_1_1_proxy(tmp_path):
    with run_service(tmp_path) as service_url, run_nginx(tmp_path, service_url, "proxy_http_version 1.1;") as proxy_url:
        assert [get_status(proxy_url + path) for path in ("/", "/api/v1/workflows")] == [401, 401]
        for uid, expected_status in (0, b"200"), (65534, b"401"):
            script = 'exec 3<>/dev/tcp/$0/$1; printf "GET / HTTP/1.1\\r\\nHost: $0\\r\\n\\r\\n" >&3; head -n 1 <&3'
            command = ["bash", "-c", script, *service_url.removeprefix("http://").split(":")]
            assert subprocess.check_output(command, user=uid, cwd="/", timeout=30).split()[1] == expected_status
        for headers in {"X-Forwarded-For": HOST}, {"Host": "192.0.2.7"}:
            assert get_status(service_url, headers=headers) == 401


def test_with_a_public_url_the_same_user_needs_the_token_too(tmp_path):
    with run_service(tmp_path, {"public_url": "https://healthmon.example.com"}) as service_url:
        assert get_status(service_url) == 401


def test_the_link_on_the_terminal_opens_the_pages_and_only_signing_out_ends_a_session(tmp_path, mobile_page):
    master_descriptor, slave_descriptor = os.openpty()
    with (
        os.fdopen(master_descriptor) as terminal,
        os.fdopen(slave_descriptor, "w") as output,
        run_service(tmp_path, stdout=output) as service_url,
        run_nginx(tmp_path, service_url) as proxy_url,
    ):
        link = re.search(r"http\S+", terminal.readline())[0]
        mobile_page.goto(link)
        expect(mobile_page.get_by_role("link", name="Silences")).to_be_visible()
        expect(mobile_page.get_by_role("button", name="Sign out")).to_have_count(0)
        mobile_page.goto(link.replace(service_url, proxy_url))
        mobile_page.get_by_role("button", name="Sign in").click()
        expect(mobile_page.get_by_role("button", name="Sign out")).to_be_visible()
    cookies = mobile_page.context.cookies()
    with run_service(tmp_path) as service_url, run_nginx(tmp_path, service_url) as proxy_url:
        mobile_page.goto(proxy_url)
        mobile_page.get_by_role("button", name="Sign out").click()
        expect(mobile_page.get_by_label("Token")).to_be_empty()
        mobile_page.context.add_cookies(cookies)
        assert mobile_page.goto(proxy_url).status == 401
