"""Detection of another scheduler's database behind a source's name, whose runs must not continue the stored history."""

from collections.abc import Mapping
from itertools import islice

import msgspec

from healthmon.errors import SourceError
from healthmon.model.workflows import Workflow

_SAMPLE_SIZE = 20


class DatabaseIdentity(msgspec.Struct):
    """The address of the database that a cursor belongs to, and a sample of its workflows' names by key."""

    address: str
    workflow_names: dict[str, str] = {}

    def check_database(self, address: str, workflows: Mapping[str, Workflow], has_regressed: bool) -> None:
        """Adopt the database at `address`, or raise SourceError if it is a new address that lacks the stored data.

        At an unchanged address, missing rows mean a purge or a restore, and missing workflows a deletion.
        """
        match_count = sum(key in workflows and workflows[key].name == name for key, name in self.workflow_names.items())
        has_other_workflows = bool(self.workflow_names) and 2 * match_count <= len(self.workflow_names)
        if address != self.address and (has_regressed or has_other_workflows):
            raise SourceError(
                f"the database {address} lacks the workflows or runs that were read from {self.address}; "
                "restore the source's `url`, or set a new `name` to start a new history"
            )
        self.address = address
        self.workflow_names = {key: workflow.name for key, workflow in islice(workflows.items(), _SAMPLE_SIZE)}
