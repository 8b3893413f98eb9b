"""Records that a source tracker exchanges with its caller: the stored runs that it needs, and the changes it makes."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from healthmon.model.findings import Finding
from healthmon.model.runs import Run
from healthmon.model.status import WorkflowSnapshot

RunId = tuple[str, str]  # the keys of a workflow and of its run


class StoredRunQuery(NamedTuple):
    workflows: Sequence[str]  # the workflows whose whole history is required
    old_runs: Sequence[RunId]  # reported runs that are too old to be in memory


class StoredRuns(NamedTuple):
    """The result of a StoredRunQuery."""

    histories: Iterable[tuple[str, Sequence[Run]]]  # each workflow's key and runs; an iterator bounds the memory
    old_runs: Mapping[RunId, Run]


@dataclass
class ChangeSet:
    snapshots: dict[str, WorkflowSnapshot] = field(default_factory=dict)
    redefined: set[str] = field(default_factory=set)  # keys of `snapshots` whose Workflow is new or changed
    removed: set[str] = field(default_factory=set)
    runs: list[Run] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
