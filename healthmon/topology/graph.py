"""The dependency graph across all sources, from which core status and team ownership are derived."""

from collections import defaultdict
from collections.abc import Container, Iterable, Mapping
from datetime import time

from healthmon.config.settings import Settings, WorkflowMatcher
from healthmon.model.base import Record
from healthmon.model.workflows import LinkKind, Ref, Workflow, WorkflowState

Edges = Mapping[Ref, list[Ref]]


class WorkflowLabels(Record, frozen=True):
    """The team and the config rules that apply to one workflow."""

    workflow: Workflow
    team: str
    core_rule_indexes: tuple[int, ...]  # indexes of the matching `core` rules
    downstream_of_indexes: tuple[int, ...]  # declared dependencies in which it is the downstream workflow
    upstream_of_indexes: tuple[int, ...]


class _MatchIndex:
    """An index of matches. Literal names use a dict lookup, because a config may list a thousand of them."""

    def __init__(self, matches: Iterable[tuple[int, WorkflowMatcher]]) -> None:
        self._by_name: dict[str, list[tuple[int, WorkflowMatcher]]] = {}
        self._pattern_matches: list[tuple[int, WorkflowMatcher]] = []
        for index, match in matches:
            if match.workflow and not any(wildcard in name for name in match.workflow for wildcard in "*?["):
                for name in match.workflow:
                    self._by_name.setdefault(name, []).append((index, match))
            else:
                self._pattern_matches.append((index, match))

    def find_matching_indexes(self, source: str, workflow: Workflow) -> tuple[int, ...]:
        candidates = *self._by_name.get(workflow.name, ()), *self._pattern_matches
        return tuple(sorted({index for index, match in candidates if match.is_match(source, workflow)}))


class DependencyGraph:
    """The dependency graph. It is immutable and is rebuilt when a definition changes, so any thread may read it."""

    def __init__(
        self,
        settings: Settings,
        workflows: Mapping[Ref, Workflow],
        previous: "DependencyGraph | None" = None,
        redefined: Container[Ref] = (),
    ) -> None:
        """Build the graph of `workflows`. The labels of `previous` are reused, except those of `redefined`."""
        self._settings = settings
        self._declared_dependencies: list[tuple[WorkflowMatcher, tuple[WorkflowMatcher, ...]]] = [
            *((rule, rule.depends_on) for rule in settings.core if rule.depends_on),
            *((dependency, dependency.on) for dependency in settings.depends_on),
        ]
        self._core_index = _MatchIndex(enumerate(settings.core))
        self._downstream_index = _MatchIndex(enumerate(match for match, _ in self._declared_dependencies))
        self._upstream_index = _MatchIndex(
            (index, match)
            for index, (_, upstream_matches) in enumerate(self._declared_dependencies)
            for match in upstream_matches
        )
        previous_labels = previous.labels if previous else {}
        self.labels: dict[Ref, WorkflowLabels] = {
            ref: previous_labels[ref]
            if ref in previous_labels and ref not in redefined
            else self._build_labels(ref[0], workflow)
            for ref, workflow in workflows.items()
        }
        self.upstream: defaultdict[Ref, list[Ref]] = defaultdict(list)
        self.downstream: defaultdict[Ref, list[Ref]] = defaultdict(list)
        self.sub_workflow_edges: set[tuple[Ref, Ref]] = set()  # (parent, sub-workflow)
        self.declared_upstream: defaultdict[Ref, list[Ref]] = defaultdict(list)
        self._build_edges()
        self.explicit_core = {ref for ref, labels in self.labels.items() if labels.core_rule_indexes}
        self.core = self.explicit_core | set(find_reachable(self.upstream, self.explicit_core))

    def get_team(self, ref: Ref) -> str:
        labels = self.labels.get(ref)
        return labels.team if labels else self._settings.default_team.name

    def get_deadline_times(self, ref: Ref) -> list[time]:
        rules = (
            [self._settings.core[index] for index in self.labels[ref].core_rule_indexes] if ref in self.labels else []
        )
        return sorted({rule.done_by for rule in rules if rule.done_by is not None})

    def get_max_age(self, ref: Ref) -> float | None:
        rules = [self._settings.core[index] for index in self.labels[ref].core_rule_indexes]
        return min((rule.max_age for rule in rules if rule.max_age), default=None)

    def list_downstream(self, ref: Ref) -> list[Ref]:
        """Return the workflows that depend on `ref` directly or transitively, nearest first."""
        return [other for other in find_reachable(self.downstream, [ref]) if other != ref]

    def list_active_downstream(self, ref: Ref) -> list[Ref]:
        """Return the ACTIVE workflows among `list_downstream(ref)`."""
        return [
            other for other in self.list_downstream(ref) if self.labels[other].workflow.state is WorkflowState.ACTIVE
        ]

    def list_unmatched_dependencies(self) -> list[str]:
        downstream_indexes = {index for labels in self.labels.values() for index in labels.downstream_of_indexes}
        upstream_indexes = {index for labels in self.labels.values() for index in labels.upstream_of_indexes}
        return [
            f"{match} on {', '.join(map(str, upstream_matches))}"
            for index, (match, upstream_matches) in enumerate(self._declared_dependencies)
            if index not in downstream_indexes or index not in upstream_indexes
        ]

    def _build_labels(self, source: str, workflow: Workflow) -> WorkflowLabels:
        matched = (
            rules.find_matching_indexes(source, workflow)
            for rules in (self._core_index, self._downstream_index, self._upstream_index)
        )
        return WorkflowLabels(workflow, self._settings.find_team(source, workflow).name, *matched)

    def _build_edges(self) -> None:
        upstreams_by_index = defaultdict(list)
        for ref, labels in self.labels.items():
            for index in labels.upstream_of_indexes:
                upstreams_by_index[index].append(ref)
        for ref, labels in self.labels.items():
            if labels.workflow.state is WorkflowState.DELETED:
                continue
            for link in labels.workflow.links:
                other = ref[0], link.workflow
                if other in self.labels:
                    self._add_edge(*((other, ref) if link.kind is LinkKind.STARTS else (ref, other)))
                    if link.kind is LinkKind.CONTAINS:
                        self.sub_workflow_edges.add((ref, other))
            for index in labels.downstream_of_indexes:
                for other in upstreams_by_index[index]:
                    self._add_edge(ref, other)
                    self.declared_upstream[ref].append(other)

    def _add_edge(self, downstream: Ref, upstream: Ref) -> None:
        if downstream != upstream:
            self.upstream[downstream].append(upstream)
            self.downstream[upstream].append(downstream)


def find_reachable(edges: Edges, start_refs: Iterable[Ref]) -> list[Ref]:
    """Return the workflows one or more edges away from `start_refs`, in breadth-first order."""
    visited: dict[Ref, None] = {}
    queue = list(start_refs)
    for ref in queue:
        for other in edges.get(ref, ()):
            if other not in visited:
                visited[other] = None
                queue.append(other)
    return list(visited)
