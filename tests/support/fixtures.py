"""Session fixtures of the database servers, with one server of each kind for each worker."""

from contextlib import ExitStack, contextmanager

import pytest

from dev.testing.servers import MariaDB, MissingProgramError, MySQL8, Postgres


@contextmanager
def start_or_skip(server):
    with ExitStack() as stack:
        try:
            stack.enter_context(server)
        except MissingProgramError as error:
            pytest.skip(str(error))
        yield server


def _create_session_fixture(server_class):
    @pytest.fixture(scope="session")
    def fixture():
        with start_or_skip(server_class()) as server:
            yield server

    return fixture


postgres = _create_session_fixture(Postgres)
mariadb = _create_session_fixture(MariaDB)
mysql8 = _create_session_fixture(MySQL8)
