"""The Grafana dashboards as code, which `python -m dev.generators.dashboards` writes into dashboards/."""

from dev.generators.dashboards import fleet, scheduler, self_monitoring, workflow
from dev.generators.dashboards.layout import convert_to_json
from healthmon.export.bundle import Dashboard


def build_dashboards() -> list[Dashboard]:
    builders = (
        fleet.build_overview_dashboard(),
        fleet.build_project_dashboard(),
        workflow.build_workflow_dashboard(),
        scheduler.build_scheduler_dashboard(),
        self_monitoring.build_self_monitoring_dashboard(),
    )
    return [convert_to_json(builder) for builder in builders]
