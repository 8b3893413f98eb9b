"""The script that writes the generated dashboards into dashboards/."""

from pathlib import Path

from dev.generators.dashboards import build_dashboards
from healthmon.export.bundle import serialize_dashboard

for dashboard in build_dashboards():
    (Path(__file__).parents[3] / "dashboards" / f"{dashboard['uid']}.json").write_text(serialize_dashboard(dashboard))
