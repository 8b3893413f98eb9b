"""Fixtures of the running XXL-JOB admin that the environment variables specify."""

import os
from contextlib import closing
from typing import NamedTuple

import pytest

from tests.live.xxljob.admin_client import AdminClient
from tests.live.xxljob.executors import ExecutorPool

REQUIRED_VARIABLES = ("HEALTHMON_XXLJOB_URL", "HEALTHMON_XXLJOB_DATABASE")


class XxlJobInstallation(NamedTuple):
    url: str
    database_url: str
    timezone: str
    schedule_timezone: str


@pytest.fixture(scope="module")
def installation():
    if missing := [name for name in REQUIRED_VARIABLES if not os.environ.get(name)]:
        pytest.exit(
            f"{' and '.join(missing)} not set; expected the URL of a running XXL-JOB admin and the URL of its "
            "database. See docs/schedulers/xxljob.md.",
            returncode=pytest.ExitCode.USAGE_ERROR,
        )
    timezone = os.environ.get("HEALTHMON_XXLJOB_TIMEZONE", "Asia/Shanghai")
    schedule_timezone = os.environ.get("HEALTHMON_XXLJOB_SCHEDULE_TIMEZONE", timezone)
    return XxlJobInstallation(*(os.environ[name] for name in REQUIRED_VARIABLES), timezone, schedule_timezone)


@pytest.fixture(scope="module")
def admin(installation):
    with closing(
        AdminClient(installation.url, "admin", os.environ.get("HEALTHMON_XXLJOB_PASSWORD", "123456"))
    ) as client:
        yield client


@pytest.fixture(scope="module")
def executors(installation, admin, tmp_path_factory):
    access_token = os.environ.get("HEALTHMON_XXLJOB_ACCESS_TOKEN", "default_token")
    with ExecutorPool(tmp_path_factory.mktemp("executors"), installation.url, admin.version, access_token) as pool:
        yield pool
