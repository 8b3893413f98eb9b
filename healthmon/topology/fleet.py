"""The current state of every source and workflow, which alerts, metrics, web pages and reports read."""

from healthmon.config.settings import Settings
from healthmon.model.changes import ChangeSet
from healthmon.model.indicators import WorkflowIndicators
from healthmon.model.sources import SourceState
from healthmon.model.status import WorkflowSnapshot
from healthmon.model.workflows import Ref, Workflow, WorkflowState
from healthmon.topology.graph import DependencyGraph


class Fleet:
    """The state of all sources and workflows. Single writer; other threads read the atomic `list_snapshots()`."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.sources = {source.name: SourceState(source.name) for source in settings.sources}
        self.snapshots: dict[Ref, WorkflowSnapshot] = {}
        self.graph = DependencyGraph(settings, {})
        self.version = 0  # incremented on every change

    def apply_changes(self, state: SourceState, changes: ChangeSet) -> None:
        """Update one source, and rebuild the graph if `changes` adds, redefines or removes a workflow."""
        previous_count = len(self.snapshots)
        for snapshot in changes.snapshots.values():
            self.snapshots[snapshot.ref] = snapshot
        for key in changes.removed:
            self.snapshots.pop((state.name, key), None)
        self.sources[state.name] = state
        if changes.redefined or changes.removed or len(self.snapshots) != previous_count:
            workflows = {ref: snapshot.workflow for ref, snapshot in self.snapshots.items()}
            self.graph = DependencyGraph(
                self.settings, workflows, self.graph, {(state.name, key) for key in changes.redefined}
            )
        self.version += 1

    def list_snapshots(self, source: str | None = None) -> list[WorkflowSnapshot]:
        snapshots = list(self.snapshots.values())
        return snapshots if source is None else [snapshot for snapshot in snapshots if snapshot.source == source]

    def list_visible_snapshots(self) -> list[WorkflowSnapshot]:
        """Return the snapshots of existing workflows, and of deleted ones that have runs in the window."""
        return [
            snapshot
            for snapshot in self.list_snapshots()
            if snapshot.workflow.state is not WorkflowState.DELETED
            or (snapshot.indicators or WorkflowIndicators()).window.run_count
        ]

    def get_workflow(self, ref: Ref) -> Workflow:
        snapshot = self.snapshots.get(ref)
        return snapshot.workflow if snapshot else Workflow(ref[1], ref[1], state=WorkflowState.DELETED)

    def is_core(self, ref: Ref) -> bool:
        return ref in self.graph.core
