"""Tests of sessions and of the throttle on invalid tokens."""

import time
from contextlib import closing
from dataclasses import replace

import pytest
import sqlalchemy as sa

from dev.testing.large_fleet import LargeFleetFixture
from dev.testing.web_harness import TOKEN
from healthmon.store import tables
from healthmon.store.database import Store
from healthmon.utils.units import DAY
from healthmon.web import throttle

DELAY_SECONDS = 0.02
TOKEN_SENDERS = {
    "form": lambda client, token: client.post("/sign-in", data={"token": token}),
    "bearer": lambda client, token: client.get("/api/v1/silences", headers={"Authorization": f"Bearer {token}"}),
    "metrics": lambda client, token: client.get("/metrics", headers={"Authorization": f"Bearer {token}", "Via": "1"}),
}


@pytest.fixture(autouse=True)
def short_delay(monkeypatch):
    monkeypatch.setattr(throttle, "DELAY_SECONDS", DELAY_SECONDS)


def create_session_headers(client):
    response = client.post("/sign-in", data={"token": TOKEN})
    client.cookies.clear()
    return {"Cookie": response.headers["set-cookie"].partition(";")[0]}


@pytest.mark.parametrize("send_token", TOKEN_SENDERS.values(), ids=TOKEN_SENDERS)
def test_invalid_tokens_are_logged_and_throttled_and_the_valid_token_still_works(
    mutable_fleet, client_factory, caplog, send_token
):
    client = client_factory(mutable_fleet.build_backend(token=TOKEN))
    assert [send_token(client, f"guess-{index}").status_code for index in range(11)] == [401] * 10 + [429]
    start_time = time.monotonic()
    assert [send_token(client, "guess-more").status_code for _ in range(4)] == [429] * 4
    assert send_token(client, TOKEN).status_code in (200, 303)
    assert time.monotonic() - start_time >= 5 * DELAY_SECONDS
    lines = [record.getMessage() for record in caplog.records if record.name == throttle.__name__]
    assert ["throttled" in line for line in lines] == [False] * 10 + [True]
    assert all("from '127.0.0.1'" in line and "guess" not in line for line in lines)

    mutable_fleet.now += 61
    client.cookies.clear()
    assert send_token(client, "guess-later").status_code == 401


def test_sessions_and_signed_links_are_not_delayed(mutable_fleet, client_factory, monkeypatch):
    client = client_factory(mutable_fleet.build_backend(token=TOKEN))
    session_headers = create_session_headers(client)
    for _ in range(11):
        client.post("/sign-in", data={"token": "guess"})
    monkeypatch.setattr(throttle, "DELAY_SECONDS", 2 * client.timeout.read)
    assert client.get("/", headers=session_headers).status_code == 200
    assert client.post(mutable_fleet.acknowledgement_link.removeprefix("http://localhost")).status_code == 303


def test_failures_count_under_any_host_name_and_forwarded_address(mutable_fleet, client_factory):
    client = client_factory(mutable_fleet.build_backend(token=TOKEN, listen="0.0.0.0:9750"))
    for index in range(10):
        headers = {"Authorization": "Bearer guess", "Host": "other.example", "X-Forwarded-For": f"192.0.2.{index}"}
        assert client.get("/", headers=headers).status_code == 421
    response = client.post("/sign-in", data={"token": "guess"})
    assert (response.status_code, 'name="token"' in response.text) == (429, True)


def test_a_request_without_a_token_is_no_failure(mutable_fleet, client_factory, caplog):
    client = client_factory(mutable_fleet.build_backend(token=TOKEN))
    assert {client.get("/", headers={"Cookie": "healthmon_session=old"}).status_code for _ in range(12)} == {401}
    assert not [record for record in caplog.records if record.name == throttle.__name__]


def test_signing_out_ends_only_that_session_on_every_replica(postgres, tmp_path, client_factory):
    store_url = postgres.create_database()
    with closing(LargeFleetFixture(tmp_path, 40, store=store_url)) as fleet, closing(Store(store_url)) as other_store:
        backend = fleet.build_backend(token=TOKEN)
        first_client, second_client = client_factory(backend), client_factory(replace(backend, store=other_store))
        ended_session, other_session = create_session_headers(first_client), create_session_headers(first_client)
        assert second_client.get("/", headers=ended_session).status_code == 200
        assert first_client.post("/sign-out", headers=ended_session).status_code == 303
        restarted_client = client_factory(fleet.build_backend(token=TOKEN))
        for client in first_client, second_client, restarted_client:
            assert client.get("/", headers=ended_session).status_code == 401
            assert client.get("/", headers=other_session).status_code == 200


def test_the_store_has_no_cookie_and_no_expired_session(mutable_fleet, client_factory):
    client = client_factory(mutable_fleet.build_backend(token=TOKEN))
    create_session_headers(client)
    mutable_fleet.now += 15 * DAY
    cookie = create_session_headers(client)["Cookie"].partition("=")[2]
    with mutable_fleet.context.store.begin_read() as connection:
        (row,) = connection.execute(sa.select(tables.sessions))
    assert cookie not in str(row)
    assert client.get("/", headers={"Cookie": f"healthmon_session={row.key}"}).status_code == 401
