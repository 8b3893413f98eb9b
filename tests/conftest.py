"""Database server fixtures, the no-skips hooks and the Hypothesis profile for all tests."""

from hypothesis import HealthCheck, settings

from tests.support.fixtures import mariadb, mysql8, postgres
from tests.support.no_skips import pytest_make_collect_report, pytest_runtest_makereport

__all__ = ["mariadb", "mysql8", "postgres", "pytest_make_collect_report", "pytest_runtest_makereport"]

# Generate the same examples on every run, regardless of machine load.
settings.register_profile("seeded", derandomize=True, deadline=None, suppress_health_check=[HealthCheck.too_slow])
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--update-golden", action="store_true", help="Rewrite the files in tests/golden/expected.")
