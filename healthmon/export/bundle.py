"""Loading of the bundled dashboards and alert rules, and writing of their provisioning files."""

import json
import shutil
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML

Dashboard = dict[str, Any]

FOLDER_UID = "healthmon"
DATA_SOURCE_UID = "healthmon-prometheus"
# Prometheus' default. Grafana assumes 15s, and then computes a rate over a range that contains only one sample.
SCRAPE_INTERVAL = "1m"

_PACKAGE_DIRECTORY = Path(__file__).parents[1]
# The files are inside the package in a wheel, and in its parent directory in a checkout.
_BUNDLE_DIRECTORY = (
    _PACKAGE_DIRECTORY / "bundled" if (_PACKAGE_DIRECTORY / "bundled").is_dir() else _PACKAGE_DIRECTORY.parent
)


def load_dashboards(data_source_uid: str | None = None) -> list[Dashboard]:
    """Load the bundled dashboards with `data_source_uid` selected, or else Grafana's default Prometheus."""
    dashboards = [json.loads(path.read_bytes()) for path in sorted((_BUNDLE_DIRECTORY / "dashboards").glob("*.json"))]
    for dashboard in dashboards:
        for variable in dashboard["templating"]["list"]:
            if data_source_uid and variable["type"] == "datasource":
                variable["current"] = {"text": data_source_uid, "value": data_source_uid}
    return dashboards


def serialize_dashboard(dashboard: Dashboard) -> str:
    return json.dumps(dashboard, indent=2, sort_keys=True) + "\n"


def build_data_source(prometheus_url: str) -> dict[str, Any]:
    return {
        "uid": DATA_SOURCE_UID,
        "name": DATA_SOURCE_UID,
        "type": "prometheus",
        "access": "proxy",
        "url": prometheus_url,
        "jsonData": {"timeInterval": SCRAPE_INTERVAL},
    }


def write_provisioning_files(
    output_directory: Path, folder_title: str, prometheus_url: str | None, mount_path: Path
) -> None:
    """Write the dashboards, alert rules and provisioning configs to `output_directory`, or raise OSError.

    `mount_path` is the path of `output_directory` in Grafana's file system.
    """
    (output_directory / "dashboards").mkdir(parents=True, exist_ok=True)
    for dashboard in load_dashboards(DATA_SOURCE_UID if prometheus_url else None):
        (output_directory / "dashboards" / f"{dashboard['uid']}.json").write_text(serialize_dashboard(dashboard))
    shutil.copytree(_BUNDLE_DIRECTORY / "alert_rules", output_directory / "alert_rules", dirs_exist_ok=True)
    provider = {
        "name": "healthmon",
        "type": "file",
        "folder": _escape_variables(folder_title),
        "folderUid": FOLDER_UID,
        "options": {"path": _escape_variables(str(mount_path / "dashboards"))},
    }
    _write_provisioning_config(output_directory, "dashboards", {"providers": [provider]})
    if prometheus_url:
        _write_provisioning_config(
            output_directory, "datasources", {"datasources": [build_data_source(_escape_variables(prometheus_url))]}
        )


def _write_provisioning_config(output_directory: Path, kind: str, content: dict[str, Any]) -> None:
    path = output_directory / "provisioning" / kind / "healthmon.yaml"
    path.parent.mkdir(parents=True, exist_ok=True)
    YAML().dump({"apiVersion": 1, **content}, path)


def _escape_variables(text: str) -> str:
    """Escape `$` in `text`, because Grafana expands environment variables in provisioning files."""
    return text.replace("$", "$$")
