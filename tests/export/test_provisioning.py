"""Tests of the `healthmon grafana` commands."""

import json
import ssl
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import trustme
from hatchling.builders.wheel import WheelBuilder
from ruamel.yaml import YAML

from dev.testing.dashboards import DASHBOARDS
from dev.testing.proxies import start_proxy
from dev.testing.servers import HOST, find_free_port
from healthmon.export.grafana import GrafanaError, GrafanaProvisioner
from tests.export.fake_grafana import run_fake_grafana
from tests.support.commands import run_healthmon

PROMETHEUS_URL = "http://prometheus.example.com:9090"
DASHBOARD_UIDS = {dashboard["uid"] for dashboard in DASHBOARDS.values()}


@pytest.fixture
def server():
    with run_fake_grafana("/grafana") as server:
        yield server


def provision_grafana(url, token="glsa_admin", prometheus_url=None, ca_file=None):
    return dict(GrafanaProvisioner(url, token, ca_file).provision_resources("healthmon", prometheus_url))


def get_data_source_uids(dashboards):
    return {dashboard["templating"]["list"][0]["current"]["value"] for dashboard in dashboards}


def test_the_command_installs_everything_under_a_sub_path(server):
    environment = {"GRAFANA_URL": server.url, "GRAFANA_TOKEN": "glsa_admin\n"}
    process = run_healthmon("grafana", "provision", "--prometheus", PROMETHEUS_URL, env=environment)
    assert (process.returncode, process.stderr, process.stdout.count("created")) == (0, "", 7)
    assert server.dashboards.keys() == DASHBOARD_UIDS
    assert (
        get_data_source_uids(saved["dashboard"] for saved in server.dashboards.values()) == server.data_sources.keys()
    )


def test_provisioning_is_idempotent_and_updates_only_changed_resources(server):
    provision_grafana(server.url, prometheus_url=PROMETHEUS_URL)
    server.writes.clear()
    assert set(provision_grafana(server.url + "/", prometheus_url=PROMETHEUS_URL).values()) == {"unchanged"}
    assert server.writes == []
    server.dashboards["healthmon-self"]["dashboard"]["panels"].pop()
    provision_grafana(server.url, prometheus_url="http://moved.example.com")
    assert server.writes == ["/grafana/api/datasources/uid/healthmon-prometheus", "/grafana/api/dashboards/db"]


def test_an_existing_data_source_with_the_same_url_is_reused(server):
    server.data_sources["theirs"] = {"uid": "theirs", "type": "prometheus", "url": PROMETHEUS_URL + "/"}
    provision_grafana(server.url, prometheus_url=PROMETHEUS_URL)
    assert list(server.data_sources) == ["theirs"]
    assert get_data_source_uids(saved["dashboard"] for saved in server.dashboards.values()) == {"theirs"}


def test_the_managed_data_source_gets_a_scrape_interval_unless_the_user_set_one(server):
    provision_grafana(server.url, prometheus_url=PROMETHEUS_URL)
    for installed, expected in (
        (server.data_sources["healthmon-prometheus"]["jsonData"], {"timeInterval": "1m"}),
        ({"httpMethod": "GET"}, {"httpMethod": "GET", "timeInterval": "1m"}),
        ({"timeInterval": "30s"}, {"timeInterval": "30s"}),
    ):
        server.data_sources["healthmon-prometheus"]["jsonData"] = installed
        provision_grafana(server.url, prometheus_url=PROMETHEUS_URL)
        assert server.data_sources["healthmon-prometheus"]["jsonData"] == expected


def test_the_editor_role_can_install_dashboards_without_a_data_source():
    with run_fake_grafana() as server:
        provision_grafana(server.url, "glsa_editor")
    assert server.dashboards.keys() == DASHBOARD_UIDS


@pytest.mark.parametrize(
    ("token", "prometheus_url", "expected_hint"),
    [
        ("glsa_expired", None, "GRAFANA_TOKEN"),
        ("glsa_viewer", None, "Editor"),
        ("glsa_editor", PROMETHEUS_URL, "Admin"),
    ],
)
def test_an_authorization_error_names_the_required_token_or_role(server, token, prometheus_url, expected_hint):
    with pytest.raises(GrafanaError, match=expected_hint) as error_info:
        provision_grafana(server.url, token, prometheus_url)
    assert token not in str(error_info.value)


def test_a_wrong_url_raises_an_error(server):
    with pytest.raises(GrafanaError, match="sub-path"):
        provision_grafana(server.url.removesuffix("/grafana"))
    with pytest.raises(GrafanaError, match="check --url"):
        provision_grafana(f"http://{HOST}:{find_free_port()}")
    server.has_login_proxy = True
    with pytest.raises(GrafanaError, match="login page"):
        provision_grafana(server.url)


def test_a_socks_proxy_and_the_authority_in_ssl_cert_file_are_used(tmp_path, monkeypatch):
    authority, tls = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert(HOST).configure_cert(tls)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))
    with run_fake_grafana(tls=tls) as server, start_proxy() as proxy:
        monkeypatch.setenv("https_proxy", f"socks5://{proxy.address}")
        monkeypatch.setenv("no_proxy", "[::1],fd00::/8")
        provision_grafana(server.url)
    assert server.dashboards.keys() == DASHBOARD_UIDS and proxy.connections


def test_a_private_certificate_authority_is_trusted_only_with_ca_file(tmp_path):
    authority, tls = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert(HOST).configure_cert(tls)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    with run_fake_grafana(tls=tls) as server:
        with pytest.raises(GrafanaError, match="--ca-file"):
            provision_grafana(server.url)
        provision_grafana(server.url, ca_file=tmp_path / "ca.pem")
    assert server.dashboards.keys() == DASHBOARD_UIDS


def test_a_ca_file_without_a_certificate_raises_an_error(server, tmp_path):
    (tmp_path / "ca.pem").write_text("not a certificate")
    with pytest.raises(GrafanaError, match=r"--ca-file: .* PEM"):
        provision_grafana(server.url, ca_file=tmp_path / "ca.pem")


def test_an_unexpected_error_status_reports_the_message_of_the_server(server):
    server.build_response = lambda *_: (500, {"message": "database is\nlocked"})
    with pytest.raises(GrafanaError, match="HTTP 500; database is locked"):
        provision_grafana(server.url)


@pytest.mark.parametrize("status", [409, 412])
def test_a_grafana_folder_with_the_same_title_and_another_uid_raises_an_error(server, status):
    server.folders["theirs"], server.conflict_status = {"uid": "theirs", "title": "healthmon"}, status
    with pytest.raises(GrafanaError, match="--folder"):
        provision_grafana(server.url)


def test_a_file_provisioned_dashboard_is_not_overwritten(server):
    provision_grafana(server.url)
    server.dashboards["healthmon-self"]["meta"] = {"folderUid": "files", "provisioned": True}
    with pytest.raises(GrafanaError, match="healthmon grafana files"):
        provision_grafana(server.url)


def test_a_dry_run_requires_no_server_config_or_http_client(tmp_path):
    process = run_healthmon("grafana", "provision", "--dry-run", cwd=tmp_path, env={"PYTHONPROFILEIMPORTTIME": "1"})
    assert process.returncode == 0 and all(uid in process.stdout for uid in DASHBOARD_UIDS)
    assert "healthmon.export.bundle" in process.stderr and "httpx" not in process.stderr


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        (["grafana", "provision"], "--url"),
        (["grafana", "provision", "--url", f"http://{HOST}:1"], "GRAFANA_TOKEN"),
        (["grafana", "provision", "--url", f"http://admin:hush@{HOST}:1"], "no password"),
        (["grafana", "files", "out", "--prometheus", "prometheus:9090"], "--prometheus"),
        (["backfill", "sqlite:///x.db", "--step", "2d"], "between 5m and 1d"),
        (["backfill", "sqlite:///x.db", "--since", "2199-01-01"], "--since"),
        (["backfill", "sqlite:///x.db", "--output", "no/such/directory"], "cannot write"),
    ],
)
def test_a_usage_error_prints_one_line(tmp_path, arguments, expected_message):
    process = run_healthmon(*arguments, cwd=tmp_path, env={"GRAFANA_URL": "", "GRAFANA_TOKEN": ""})
    assert (process.returncode, process.stderr.count("\n")) == (2, 1)
    assert expected_message in process.stderr and "hush" not in process.stderr


def test_the_wheel_writes_provisioning_files_without_a_checkout(tmp_path):
    (wheel,) = WheelBuilder(str(Path(__file__).parents[2])).build(directory=str(tmp_path), versions=["standard"])
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(tmp_path / "site")
    output_directory = tmp_path / "out"
    options = ["--prometheus", PROMETHEUS_URL, "--mounted-at", "/etc/healthmon", "--folder", "Cost in $"]
    subprocess.run(
        [sys.executable, "-m", "healthmon", "grafana", "files", output_directory, *options],
        cwd=tmp_path / "site",
        check=True,
    )
    (provider,) = YAML().load(output_directory / "provisioning/dashboards/healthmon.yaml")["providers"]
    (data_source,) = YAML().load(output_directory / "provisioning/datasources/healthmon.yaml")["datasources"]
    dashboards = [json.loads(path.read_text()) for path in (output_directory / "dashboards").iterdir()]
    assert (provider["options"]["path"], provider["folder"]) == ("/etc/healthmon/dashboards", "Cost in $$")
    assert {dashboard["uid"] for dashboard in dashboards} == DASHBOARD_UIDS
    assert get_data_source_uids(dashboards) == {data_source["uid"]}
    assert data_source["jsonData"] == {"timeInterval": "1m"}
    assert (output_directory / "alert_rules/incidents.yml").is_file()
