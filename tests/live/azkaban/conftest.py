"""Fixtures of the running Azkaban server that the environment variables specify."""

import os
from contextlib import closing
from typing import NamedTuple

import pytest

from dev.testing.servers import execute_sql
from tests.live.azkaban.client import AzkabanClient

REQUIRED_VARIABLES = ("HEALTHMON_AZKABAN_URL", "HEALTHMON_AZKABAN_DATABASE", "HEALTHMON_AZKABAN_VERSION")


class AzkabanInstallation(NamedTuple):
    url: str
    database_url: str
    version: str


@pytest.fixture(scope="module")
def installation():
    if missing_variables := [name for name in REQUIRED_VARIABLES if not os.environ.get(name)]:
        pytest.exit(
            f"{', '.join(missing_variables)} not set; expected the URL, database URL and version of a running Azkaban "
            "solo server. See docs/schedulers/azkaban.md.",
            returncode=pytest.ExitCode.USAGE_ERROR,
        )
    installation = AzkabanInstallation(*(os.environ[name] for name in REQUIRED_VARIABLES))
    [(project_count,)] = execute_sql(installation.database_url, "select count(*) from projects")
    if project_count:
        pytest.exit(
            f"HEALTHMON_AZKABAN_DATABASE holds {project_count} projects; expected a new installation with none.",
            returncode=pytest.ExitCode.USAGE_ERROR,
        )
    return installation


@pytest.fixture(scope="module")
def client(installation):
    password = os.environ.get("HEALTHMON_AZKABAN_PASSWORD", "azkaban")
    with closing(AzkabanClient(installation.url, "azkaban", password)) as client:
        yield client
