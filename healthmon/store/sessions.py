"""Queries for the web server's credentials: the generated token and the sessions of signed-in users."""

import sqlalchemy as sa
from pydantic import SecretStr

from healthmon.store import tables
from healthmon.store.alerts import load_or_create_secret
from healthmon.store.database import Store


def load_token(store: Store, configured_token: SecretStr | None) -> str:
    """Return `configured_token` or, if it is None, a generated token that all replicas share."""
    return configured_token.get_secret_value() if configured_token else load_or_create_secret(store, "web_token")


def save_session(connection: sa.Connection, key: str, user_name: str, expires_at: float, now: float) -> None:
    """Insert a session, and delete those that have expired at `now`."""
    connection.execute(tables.sessions.delete().where(tables.sessions.c.expires_at <= now))
    connection.execute(tables.sessions.insert().values(key=key, user_name=user_name, expires_at=expires_at))


def find_session_user(connection: sa.Connection, key: str, now: float) -> str | None:
    """Return the user name of the session `key`, or None if it does not exist or has expired."""
    columns = tables.sessions.c
    user_name: str | None = connection.scalar(
        sa.select(columns.user_name).where(columns.key == key, columns.expires_at > now)
    )
    return user_name


def delete_session(connection: sa.Connection, key: str) -> None:
    connection.execute(tables.sessions.delete().where(tables.sessions.c.key == key))
