"""Config warnings that require the actual workflows, for `check`, the startup log and each digest."""

from collections import Counter

from healthmon.model.base import Record
from healthmon.model.workflows import Ref, WorkflowState
from healthmon.topology.fleet import Fleet


class ConfigWarning(Record, frozen=True):
    code: str  # selects the message in `MessageFormatter.format_config_warning`
    subject: str
    detail: str = ""


def list_matches_by_rule(fleet: Fleet) -> list[list[Ref]]:
    """Return, for each `core` rule, the workflows that it matches and that are not deleted."""
    matches: list[list[Ref]] = [[] for _ in fleet.settings.core]
    for ref in sorted(fleet.graph.explicit_core):
        if (labels := fleet.graph.labels[ref]).workflow.state is not WorkflowState.DELETED:
            for index in labels.core_rule_indexes:
                matches[index].append(ref)
    return matches


def find_teams_without_route(fleet: Fleet) -> list[str]:
    owners = {fleet.graph.get_team(ref) for ref in fleet.graph.core}
    return [team.name for team in fleet.settings.routed_teams if team.name in owners and not team.page]


def find_config_warnings(fleet: Fleet) -> list[ConfigWarning]:
    settings = fleet.settings
    read_sources = [source for source in settings.sources if fleet.sources[source.name].catalog_at]
    sources_with_core = {source for source, _ in fleet.graph.core}
    warnings = [
        ConfigWarning("no_core", source.name)
        for source in read_sources
        if source.page and source.name not in sources_with_core
    ]
    if len(read_sources) == len(settings.sources):
        for rule, refs in zip(settings.core, list_matches_by_rule(fleet), strict=True):
            if not refs:
                warnings.append(ConfigWarning("idle_rule", str(rule)))
            elif rule.done_by is not None and not any(fleet.get_workflow(ref).schedule_periods for ref in refs):
                warnings.append(ConfigWarning("no_fires", str(rule)))
        warnings += [ConfigWarning("idle_dependency", text) for text in fleet.graph.list_unmatched_dependencies()]
    warnings += [
        ConfigWarning("no_route", team, settings.default_team.name) for team in find_teams_without_route(fleet)
    ]
    schedule_error_counts = Counter(
        snapshot.source
        for snapshot in fleet.list_snapshots()
        if snapshot.indicators and snapshot.indicators.schedule_error
    )
    warnings += [ConfigWarning("schedules", source, str(count)) for source, count in schedule_error_counts.items()]
    warnings += [
        ConfigWarning("warning", state.name, text) for state in fleet.sources.values() for text in state.warnings[:5]
    ]
    return warnings
