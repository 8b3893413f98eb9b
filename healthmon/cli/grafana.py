"""The `healthmon grafana` commands, which need no config file."""

import os
from pathlib import Path
from typing import Annotated
from urllib.parse import urlsplit

import typer

from healthmon.errors import UsageError

grafana_app = typer.Typer(help="Install the Grafana dashboards.", no_args_is_help=True, rich_markup_mode=None)

GrafanaFolderOption = Annotated[str, typer.Option(metavar="TITLE", help="The Grafana folder for the dashboards.")]
PrometheusUrlOption = Annotated[
    str | None,
    typer.Option(metavar="URL", help="Prometheus as Grafana reaches it.  [default: Grafana's default data source]"),
]


@grafana_app.command("provision")
def run_provision_command(
    url: Annotated[
        str | None, typer.Option("--url", metavar="URL", envvar="GRAFANA_URL", help="Grafana, with any sub-path.")
    ] = None,
    prometheus: PrometheusUrlOption = None,
    folder: GrafanaFolderOption = "healthmon",
    ca_file: Annotated[
        Path | None, typer.Option(metavar="FILE", exists=True, dir_okay=False, help="A CA certificate to trust.")
    ] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="List what would be installed; contact nothing.")] = False,
) -> None:
    """Install the dashboards through Grafana's API, with the token in GRAFANA_TOKEN."""
    _validate_url("--url", url)
    _validate_url("--prometheus", prometheus)
    if dry_run:
        _print_dry_run(folder, prometheus)
        return
    if not url:
        raise UsageError("the Grafana URL is missing; set --url or GRAFANA_URL, or use --dry-run")
    token = os.environ.get("GRAFANA_TOKEN", "").strip()
    if not (token and token.isascii() and token.isprintable()):
        raise UsageError("GRAFANA_TOKEN is unset or not printable ASCII; expected a Grafana service account token")
    from healthmon.export.grafana import GrafanaProvisioner

    for resource, outcome in GrafanaProvisioner(url, token, ca_file).provision_resources(folder, prometheus):
        print(f"{outcome:<9}  {resource}")
    print(f"Open {url.rstrip('/')}/d/healthmon-overview")


@grafana_app.command("files")
def run_files_command(
    output_directory: Annotated[Path, typer.Argument(metavar="DIRECTORY", help="The output directory.")],
    prometheus: PrometheusUrlOption = None,
    folder: GrafanaFolderOption = "healthmon",
    mounted_at: Annotated[
        Path | None, typer.Option(metavar="PATH", help="Where Grafana sees DIRECTORY, if not at the same path.")
    ] = None,
) -> None:
    """Write the dashboards, their provisioning files and the alert rules."""
    _validate_url("--prometheus", prometheus)
    from healthmon.export.bundle import write_provisioning_files

    try:
        write_provisioning_files(output_directory, folder, prometheus, mounted_at or output_directory.resolve())
    except OSError as error:
        raise UsageError(
            f"DIRECTORY: cannot write to {output_directory} ({error.strerror or type(error).__name__}); "
            "expected a writable directory"
        ) from None
    print(f"Wrote dashboards, provisioning and alert_rules in {output_directory}")
    print(
        f"Copy the contents of {output_directory / 'provisioning'} to Grafana's provisioning directory, "
        "and restart Grafana."
    )


def _print_dry_run(folder_title: str, prometheus_url: str | None) -> None:
    from healthmon.export.bundle import load_dashboards

    if prometheus_url:
        print(f"would install  data source for {prometheus_url}")
    print(f"would install  folder {folder_title}")
    for dashboard in load_dashboards():
        print(f"would install  dashboard {dashboard['title']} ({dashboard['uid']})")


def _validate_url(option: str, url: str | None) -> None:
    if url is None:
        return
    try:
        url_parts = urlsplit(url)
        is_valid = url_parts.scheme in ("http", "https") and url_parts.hostname and url_parts.port != 0
    except ValueError:
        is_valid = False
    if not is_valid or url_parts.username or url_parts.query:
        raise UsageError(f"{option}: invalid URL; expected https://HOST:PORT/PATH with no password or query string")
