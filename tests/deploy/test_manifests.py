"""Tests of the Helm chart, the Compose stack and the systemd unit, with their own tools."""

import json
import os
import shutil
import sys
import tomllib
from pathlib import Path

import pytest
from ruamel.yaml import YAML

from healthmon.config.loading import load_settings
from healthmon.config.settings import LOG_CHANNEL
from healthmon.detection.fleet_wide.source_down import compute_stall_timeout
from healthmon.service.replica import MIN_STALL_SECONDS
from tests.deploy.artifacts import (
    COMPOSE_DIRECTORY,
    DEPLOY_DIRECTORY,
    ENVIRONMENT_VARIABLES,
    ROOT,
    copy_with_replacements,
    read_rule_groups,
    read_yaml,
)

CHART_DIRECTORY = DEPLOY_DIRECTORY / "helm" / "healthmon"
STORE_URL = "sqlite:////var/lib/healthmon/healthmon.db"


@pytest.fixture(autouse=True)
def environment_variables(monkeypatch):
    for name, value in ENVIRONMENT_VARIABLES.items():
        monkeypatch.setenv(name, value)


@pytest.fixture
def chart_renderer(program_runner):
    def render_chart(*values):
        text = program_runner(
            "helm", "template", "prod", CHART_DIRECTORY, *(f"--set={value}" for value in values)
        ).stdout
        return {manifest["kind"]: manifest for manifest in YAML(typ="safe").load_all(text) if manifest}

    return render_chart


def test_the_chart_passes_lint_and_has_the_version_of_the_package(program_runner):
    program_runner("helm", "lint", CHART_DIRECTORY)
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert read_yaml(CHART_DIRECTORY / "Chart.yaml")["appVersion"] == version


def test_by_default_one_replica_keeps_its_store_on_a_volume(chart_renderer, tmp_path):
    manifests = chart_renderer()
    assert manifests.keys() == {"ConfigMap", "Deployment", "PersistentVolumeClaim", "Service"}
    (tmp_path / "healthmon.yaml").write_text(manifests["ConfigMap"]["data"]["healthmon.yaml"])
    settings = load_settings(tmp_path / "healthmon.yaml")
    assert (settings.store, settings.listen, bool(settings.token)) == (STORE_URL, "0.0.0.0:9750", True)
    deployment = manifests["Deployment"]["spec"]
    assert deployment["strategy"] == {"type": "Recreate"}
    (container,) = deployment["template"]["spec"]["containers"]
    assert {"name": "store", "mountPath": "/var/lib/healthmon"} in container["volumeMounts"]


def test_several_replicas_need_postgresql_and_no_volume(program_runner, chart_renderer):
    assert (
        "PostgreSQL"
        in program_runner("helm", "template", CHART_DIRECTORY, "--set=replicas=2", expected_status=1).stderr
    )
    manifests = chart_renderer("replicas=2", "config.store=postgresql://db/healthmon", "nodeSelector.pool=ops")
    assert "PersistentVolumeClaim" not in manifests
    deployment = manifests["Deployment"]["spec"]
    assert (deployment["replicas"], deployment["template"]["spec"]["nodeSelector"]) == (2, {"pool": "ops"})


def test_secrets_reach_the_pod_only_through_a_secret_and_a_change_restarts_it(chart_renderer):
    before, after = (chart_renderer(f"secrets.HEALTHMON_TOKEN={token}") for token in ("old-token", "new-token"))
    secret, pod = after.pop("Secret"), after["Deployment"]["spec"]["template"]
    assert secret["stringData"] == {"HEALTHMON_TOKEN": "new-token"}
    assert "new-token" not in json.dumps(after)
    assert pod["spec"]["containers"][0]["envFrom"] == [{"secretRef": {"name": secret["metadata"]["name"]}}]
    assert pod["metadata"] != before["Deployment"]["spec"]["template"]["metadata"]


def test_a_number_in_a_values_file_keeps_its_digits(program_runner, tmp_path):
    values = (
        "{secrets: {A: 12345678, B: 900719925474099, C: '0123', D: -5}, image: {tag: 20270108}, config: {poll: 30}}"
    )
    (tmp_path / "values.yaml").write_text(values)
    text = program_runner("helm", "template", CHART_DIRECTORY, "--values", tmp_path / "values.yaml").stdout
    (secret,) = [manifest for manifest in YAML(typ="safe").load_all(text) if manifest["kind"] == "Secret"]
    assert secret["stringData"] == {"A": "12345678", "B": "900719925474099", "C": "0123", "D": "-5"}
    assert 'image: "healthmon:20270108"' in text


@pytest.mark.parametrize("value", ["1.50", "yes", "12345678901234567890", "[1]"])
def test_a_secret_whose_text_is_not_recoverable_is_rejected(program_runner, tmp_path, value):
    (tmp_path / "values.yaml").write_text(f"secrets: {{PASSWORD: {value}}}")
    result = program_runner("helm", "template", CHART_DIRECTORY, "-f", tmp_path / "values.yaml", expected_status=1)
    assert "secrets.PASSWORD: expected a string" in result.stderr and value not in result.stderr


@pytest.mark.parametrize("poll", [None, "500ms", "45", "1m30s", "0.5h", "$\\{POLL}"])
def test_a_hung_poll_pages_five_minutes_before_the_liveness_probe_restarts_the_pod(
    chart_renderer, tmp_path, monkeypatch, poll
):
    monkeypatch.setenv("POLL", "10m")
    manifests = chart_renderer(*([f"config.poll={poll}"] if poll else []))
    (tmp_path / "healthmon.yaml").write_text(manifests["ConfigMap"]["data"]["healthmon.yaml"])
    settings = load_settings(tmp_path / "healthmon.yaml")
    probe = manifests["Deployment"]["spec"]["template"]["spec"]["containers"][0]["livenessProbe"]
    unhealthy_time = max(MIN_STALL_SECONDS, 4 * settings.poll)
    earliest_restart_time = unhealthy_time + (probe["failureThreshold"] - 1) * probe["periodSeconds"]
    assert 300 <= earliest_restart_time - compute_stall_timeout(settings) <= 330
    assert manifests["Service"]["spec"]["publishNotReadyAddresses"] is True


def test_the_chart_includes_the_shipped_rules_and_the_incident_rules_only_if_enabled(chart_renderer):
    default_rule = chart_renderer("prometheusRule.enabled=true")["PrometheusRule"]
    paging_rule = chart_renderer("prometheusRule.enabled=true", "prometheusRule.incidents=true")["PrometheusRule"]
    assert default_rule["spec"]["groups"] == read_rule_groups("healthmon.yml")
    assert paging_rule["spec"]["groups"] == read_rule_groups("healthmon.yml", "incidents.yml")


def test_the_service_monitor_names_the_job_as_the_rules_expect(chart_renderer):
    manifests = chart_renderer("serviceMonitor.enabled=true", "serviceMonitor.labels.release=prometheus")
    monitor, labels = manifests["ServiceMonitor"], manifests["Service"]["metadata"]["labels"]
    assert labels[monitor["spec"]["jobLabel"]] == "healthmon"
    assert monitor["spec"]["selector"]["matchLabels"].items() <= labels.items()
    assert monitor["metadata"]["labels"]["release"] == "prometheus"


def test_compose_publishes_on_loopback_and_mounts_files_that_exist(program_runner):
    services = json.loads(program_runner("docker-compose", "config", "--format=json", cwd=COMPOSE_DIRECTORY).stdout)[
        "services"
    ]
    assert services.keys() == {"healthmon", "prometheus", "alertmanager", "grafana"}
    for service in services.values():
        assert {port["host_ip"] for port in service["ports"]} == {"127.0.0.1"}
        assert all(Path(volume["source"]).exists() for volume in service["volumes"] if volume["type"] == "bind")


@pytest.mark.parametrize("name", ENVIRONMENT_VARIABLES)
def test_compose_has_no_default_for_a_secret(program_runner, name):
    environment = {key: value for key, value in os.environ.items() if key != name}
    result = program_runner(
        "docker-compose", "--env-file=.env.example", "config", cwd=COMPOSE_DIRECTORY, env=environment, expected_status=1
    )
    assert name in result.stderr


def test_every_variable_in_the_env_file_but_the_grafana_password_reaches_healthmon(program_runner, tmp_path):
    shutil.copy(COMPOSE_DIRECTORY / "compose.yaml", tmp_path)
    lines = [f"{name}={value}\n" for name, value in (ENVIRONMENT_VARIABLES | {"SMTP_PASSWORD": "'a #b'"}).items()]
    (tmp_path / ".env").write_text("".join(lines))
    result = program_runner("docker-compose", "config", "--format=json", cwd=tmp_path, env={})
    environment = json.loads(result.stdout)["services"]["healthmon"]["environment"]
    assert environment == ENVIRONMENT_VARIABLES | {"SMTP_PASSWORD": "a #b", "GRAFANA_PASSWORD": "", "TZ": "UTC"}


def test_in_compose_only_alertmanager_pages():
    settings = load_settings(COMPOSE_DIRECTORY / "healthmon.yaml")
    assert (settings.store, settings.default_team.page) == (STORE_URL, (LOG_CHANNEL,))


def test_the_unit_passes_systemd_analyze_verify(program_runner, tmp_path):
    replacements = {"/opt/healthmon/bin/healthmon": f"{sys.executable} -m healthmon"}
    unit = copy_with_replacements(
        DEPLOY_DIRECTORY / "systemd" / "healthmon.service", tmp_path / "healthmon.service", replacements
    )
    assert "healthmon" not in program_runner("systemd-analyze", "verify", unit).stderr
