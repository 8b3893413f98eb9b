"""Faults in which a scheduler or its database server quotes a secret in an error."""

from dev.fault_injection.checker.records import Paging, PlantedIncident, Symptom
from dev.fault_injection.environment import WAREHOUSE, get_source_name
from dev.fault_injection.harness import CampaignHarness
from dev.fault_injection.installations import AirflowInstallation, SqlInstallation
from dev.fault_injection.receivers import CHANNEL_NAMES
from dev.fault_injection.teams import CORE_TIER

_ERROR_TEMPLATES = {
    "a URL's password": "ArgumentError: Could not parse SQLAlchemy URL from string postgresql://etl:{}@dwh/prod",
    "a password= value": "OperationalError: invalid dsn: host=dwh user=etl password={} dbname",
    "a JDBC URL's password": "SQLException: No suitable driver for jdbc:mysql://dwh/prod?user=etl&password={}&ssl=1",
    "a token in a query": "HTTPError: 401 Client Error for url: https://api.example.com/v1/orders?access_token={}",
    "a bearer token": "InvalidHeader: Authorization: Bearer {} has a trailing space",
    "a JSON secret": 'ValueError: bad connection extra {{"region": "cn", "client_secret": "{}"}}',
}


def break_dag_imports(harness: CampaignHarness) -> None:
    source = harness.sources[get_source_name("airflow")]
    assert isinstance(source.installation, AirflowInstallation)
    errors = _build_errors(harness, "an import error")
    groups = [harness.random.choice(CHANNEL_NAMES) for _ in errors]
    workflows = source.add_workflows(
        [f"{CORE_TIER}_{group}_{source.name}_{next(harness.name_numbers)}" for group in groups]
    )
    harness.step_time()
    harness.wait_for_messages()
    incidents = [PlantedIncident(source.name, workflow.name, Symptom.DISABLED, harness.now) for workflow in workflows]
    harness.evidence.incidents += incidents
    for workflow, error in zip(workflows, errors, strict=True):
        source.installation.write_import_error(workflow, error)
    harness.wait_for_pages(*incidents)
    harness.collect_outputs()
    for workflow, incident in zip(workflows, incidents, strict=True):
        incident.resolve_time = harness.now
        source.installation.write_import_error(workflow, None)


def raise_driver_error(harness: CampaignHarness) -> None:
    source = harness.sources[get_source_name("sql")]
    assert isinstance(source.installation, SqlInstallation)
    (outage,) = harness.plant_outages([source.name], paging=Paging.REQUIRED)
    harness.unreadable_sources.add(source.name)
    errors_series = f'healthmon_poll_errors_total{{source="{source.name}"}}'
    errors = _build_errors(harness, "a driver's error")
    for error in harness.random.sample(errors, len(errors)):  # the log has each, and the page has one
        source.installation.set_link_error(error)
        expected_count = harness.scrape_metrics().get(errors_series, 0) + 1
        harness.wait_until(
            "a failed poll", lambda count=expected_count: harness.scrape_metrics().get(errors_series, 0) >= count
        )
    harness.wait_for_pages(outage)
    harness.collect_outputs()
    source.installation.set_link_error(None)
    harness.unreadable_sources.clear()


def _build_errors(harness: CampaignHarness, location: str) -> list[str]:
    """Return an error with a new secret in each form, and two that quote a secret of the config in no known form."""
    config_secrets = harness.logins[WAREHOUSE].password, harness.random.choice(list(harness.receivers.values())).token
    return [
        *(
            template.format(harness.secrets.create_secret(f"{form} in {location}"))
            for form, template in _ERROR_TEMPLATES.items()
        ),
        *(f"KeyError: {secret} in DAG file {index}" for index, secret in enumerate(config_secrets)),
    ]
