"""Pairing of the old scheduler's workflows with those of the new one."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from difflib import get_close_matches
from fnmatch import fnmatchcase
from typing import NamedTuple

from healthmon.config.name_map import NameMapping
from healthmon.errors import UsageError
from healthmon.model.workflows import Workflow
from healthmon.reports.comparison.compared_workflows import ComparedSource, ComparedWorkflow

WorkflowPair = tuple[ComparedWorkflow, ComparedWorkflow]


class WorkflowPairing(NamedTuple):
    pairs: list[WorkflowPair]
    only_old: list[ComparedWorkflow]
    only_new: list[ComparedWorkflow]


def pair_workflows(
    old: ComparedSource, new: ComparedSource, renamings: Iterable[NameMapping] = (), ignore_patterns: Sequence[str] = ()
) -> WorkflowPairing:
    """Pair workflows by `renamings`, then by project and name, then by a name unique among the unpaired ones."""
    unpaired_old, unpaired_new = _UnpairedWorkflows(old), _UnpairedWorkflows(new)
    pairs = [
        (
            unpaired_old.pop_by_name(renaming.old_name, renaming.location),
            unpaired_new.pop_by_name(renaming.new_name, renaming.location),
        )
        for renaming in renamings
    ]
    for get_name in get_full_name, _get_name:
        old_keys, new_keys = unpaired_old.index_unique_keys(get_name), unpaired_new.index_unique_keys(get_name)
        pairs += [
            (unpaired_old.pop_by_key(old_keys[name]), unpaired_new.pop_by_key(new_keys[name]))
            for name in old_keys.keys() & new_keys.keys()
        ]

    def is_included(compared_workflow: ComparedWorkflow) -> bool:
        names = compared_workflow.workflow.name, get_full_name(compared_workflow.workflow)
        return not any(name == glob or fnmatchcase(name, glob) for glob in ignore_patterns for name in names)

    return WorkflowPairing(
        sorted((pair for pair in pairs if all(map(is_included, pair))), key=lambda pair: _get_sort_key(pair[0])),
        sorted(filter(is_included, unpaired_old.remaining.values()), key=_get_sort_key),
        sorted(filter(is_included, unpaired_new.remaining.values()), key=_get_sort_key),
    )


def get_full_name(workflow: Workflow) -> str:
    return f"{workflow.project}/{workflow.name}" if workflow.project else workflow.name


def _get_name(workflow: Workflow) -> str:
    return workflow.name


def _get_sort_key(compared_workflow: ComparedWorkflow) -> tuple[str, str]:
    return get_full_name(compared_workflow.workflow), compared_workflow.workflow.key


class _UnpairedWorkflows:
    def __init__(self, source: ComparedSource) -> None:
        self._source_name = source.name
        self.remaining = {compared_workflow.workflow.key: compared_workflow for compared_workflow in source.workflows}
        self._keys_by_name = (
            {key: [key] for key in self.remaining} | self._group_keys(_get_name) | self._group_keys(get_full_name)
        )

    def pop_by_key(self, key: str) -> ComparedWorkflow:
        return self.remaining.pop(key)

    def pop_by_name(self, name: str, location: str) -> ComparedWorkflow:
        keys = self._keys_by_name.get(name)
        if not keys:
            close_matches = get_close_matches(name[:200], self._keys_by_name, n=1)
            hint = f"did you mean {close_matches[0]!r}?" if close_matches else "write each pair as `old_name: new_name`"
            # Omit `name` from the message: if the wrong file was given, it may be a password.
            raise UsageError(f"{location}: workflow not found in source {self._source_name!r}; {hint}")
        if len(keys) > 1:
            choices = f"write project/name, or one of the keys {', '.join(keys[:5])}"
            raise UsageError(f"{location}: {self._source_name} has {len(keys)} workflows named {name!r}; {choices}")
        if keys[0] not in self.remaining:
            raise UsageError(
                f"{location}: {name!r} of {self._source_name} is already paired; remove one of its entries"
            )
        return self.pop_by_key(keys[0])

    def index_unique_keys(self, get_name: Callable[[Workflow], str]) -> dict[str, str]:
        return {name: keys[0] for name, keys in self._group_keys(get_name).items() if len(keys) == 1}

    def _group_keys(self, get_name: Callable[[Workflow], str]) -> dict[str, list[str]]:
        keys = defaultdict(list)
        for key, compared_workflow in self.remaining.items():
            keys[get_name(compared_workflow.workflow)].append(key)
        return dict(keys)
