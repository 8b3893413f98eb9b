"""Fixtures of an XXL-JOB database and its poller."""

from contextlib import ExitStack

import pytest

from dev.testing.xxljob import XxlJobRowWriter
from tests.support.polling import PollingHarness


@pytest.fixture
def closing():
    with ExitStack() as stack:
        yield stack.enter_context


@pytest.fixture
def xxl(mariadb, closing):
    """An installation with one hourly job, whose id is 1."""
    installation = closing(XxlJobRowWriter(mariadb.create_database()))
    installation.insert_job(1)
    return installation


@pytest.fixture(params=[False, True], ids=["running", "restarting"])
def poller(request, xxl, closing):
    return closing(PollingHarness(xxl.url, restarting=request.param, timezone="Asia/Shanghai"))
