"""The nodes of the graph in `execution_flows.flow_data`."""

from collections.abc import Sequence

from healthmon.sources.azkaban.blobs import AzkabanDocument


class PastAttempt(AzkabanDocument):
    start_time: int | None = None


class FlowNode(AzkabanDocument):
    """A job or, if it has nodes, an embedded flow. Ids are unique among siblings only."""

    id: str
    status: str = "READY"
    attempt: int = 0
    start_time: int | None = None
    end_time: int | None = None
    in_nodes: Sequence[str] | None = None
    condition: str | None = None
    condition_on_job_status: str | None = None  # None in data from before conditions existed
    past_attempts: Sequence[PastAttempt] | None = None
    nodes: "Sequence[FlowNode] | None" = None
