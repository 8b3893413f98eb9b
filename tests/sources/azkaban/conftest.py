"""Fixtures of an Azkaban database and its poller."""

import pytest

from dev.testing.azkaban import AzkabanRowWriter
from tests.support.polling import PollingHarness


@pytest.fixture
def catalog():
    return "azkaban-4.0.0-mysql"


@pytest.fixture
def azkaban(tmp_path, catalog):
    """An installation with one flow, `nightly`. Creating all of Azkaban's tables is much quicker on SQLite."""
    with AzkabanRowWriter(f"sqlite:///{tmp_path}/db", catalog) as installation:
        installation.write_flow()
        yield installation


@pytest.fixture(params=[False, True], ids=["running", "restarting"])
def poller(request, azkaban):
    with PollingHarness(azkaban.url, restarting=request.param) as polling:
        yield polling
