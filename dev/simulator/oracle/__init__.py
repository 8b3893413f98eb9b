"""The test oracle, which computes expected results from a timeline without reading any database."""

from dev.simulator.oracle.incidents import (
    ExpectedCause,
    ExpectedDeadline,
    ExpectedIncidents,
    compute_expected_incidents,
)
from dev.simulator.oracle.indicators import compute_expected_report

__all__ = [
    "ExpectedCause",
    "ExpectedDeadline",
    "ExpectedIncidents",
    "compute_expected_incidents",
    "compute_expected_report",
]
