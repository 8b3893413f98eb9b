"""The database accounts through which the service reads its sources."""

from contextlib import suppress

import sqlalchemy as sa

from dev.fault_injection.secret_generator import SecretGenerator
from dev.testing.servers import HOST, LocalDatabaseServer, Postgres


class SourceLogin:
    """A read-only account for one database, on PostgreSQL or MariaDB."""

    def __init__(self, server: LocalDatabaseServer, database: str, secrets: SecretGenerator) -> None:
        self.server, self.database, self._secrets = server, database, secrets
        self.is_postgres = isinstance(server, Postgres)
        self._user_count = 0
        self.replace_user()

    @property
    def url(self) -> str:
        host = HOST if self._user_count % 2 else "localhost"
        url = sa.make_url(self.server.build_url(self.database, self._user, self.password))
        return url.set(host=host).render_as_string(hide_password=False)

    def replace_user(self) -> None:
        """Create a new user. `url` then has that user, and the server's other name."""
        self._user_count += 1
        self._user = user = f"reader_{self.database}_{self._user_count}"
        if self.is_postgres:
            self.server.execute(f"create user {user} in role pg_read_all_data")
        else:
            self.server.execute(f"create user {user}", f"grant select, execute on {self.database}.* to {user}")
        self.change_password()

    def change_password(self) -> None:
        # The prefix must be percent-encoded in a URL.
        self.password = "p@s:/" + self._secrets.create_secret(f"the password of {self._user}")
        clause = "password" if self.is_postgres else "identified by"
        self.server.execute(f"alter user {self._user} {clause} '{self.password}'")

    def set_locked(self, is_locked: bool) -> None:
        clauses = ("login", "nologin") if self.is_postgres else ("account unlock", "account lock")
        self.server.execute(f"alter user {self._user} {clauses[is_locked]}")

    def terminate_sessions(self) -> None:
        if self.is_postgres:
            self.server.execute(
                f"select pg_terminate_backend(pid) from pg_stat_activity where usename = '{self._user}'"
            )
        else:
            with suppress(sa.exc.OperationalError):  # a session ended by itself
                self.server.execute(f"kill user {self._user}")

    def list_server_pids(self) -> list[int]:
        """Return the ids of the server processes that handle this user's sessions."""
        if not self.is_postgres:
            return [self.server.pid]
        return [
            pid for (pid,) in self.server.execute(f"select pid from pg_stat_activity where usename = '{self._user}'")
        ]
