"""Fixtures of DolphinScheduler databases for each version and server."""

import pytest

from tests.sources.dolphinscheduler.installation import VERSIONS, DolphinSchedulerInstallation

SERVER_VERSION_PAIRS = [(server, version) for server in ("postgres", "mariadb") for version in VERSIONS]


@pytest.fixture(scope="session")
def installation_cache():
    return {}


@pytest.fixture
def installation_factory(request, installation_cache, tmp_path_factory):
    """A factory of empty installations. They are cached, because creating the tables takes longer than most tests."""

    def create_installation(version="3.2.2", server="sqlite"):
        if (server, version) not in installation_cache:
            if server == "sqlite":
                url = f"sqlite:///{tmp_path_factory.mktemp('dolphinscheduler')}/{version}.db"
            else:
                url = request.getfixturevalue(server).create_database()
            installation_cache[server, version] = DolphinSchedulerInstallation(url, version)
        installation_cache[server, version].open_connection()
        request.addfinalizer(installation_cache[server, version].close)
        return installation_cache[server, version]

    return create_installation


@pytest.fixture(params=[*SERVER_VERSION_PAIRS, ("sqlite", "3.2.2")], ids="-".join)
def each_server_installation(request, installation_factory):
    server, version = request.param
    return installation_factory(version, server)


@pytest.fixture(params=VERSIONS)
def each_version_installation(request, installation_factory):
    return installation_factory(request.param)


@pytest.fixture
def installation(installation_factory):
    return installation_factory()
