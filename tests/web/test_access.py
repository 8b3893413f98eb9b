"""Tests of the web server's access control."""

from contextlib import closing
from dataclasses import replace

import pytest

from dev.testing.web_harness import TOKEN
from healthmon.store.database import Store
from healthmon.utils.signing import LINK_TTL_SECONDS
from healthmon.utils.units import DAY
from healthmon.web import throttle
from healthmon.web.app import MAX_BODY_BYTES, create_app

BEARER_HEADERS = {"Authorization": f"Bearer {TOKEN}"}
PROBE_PATHS = ("/metrics", "/healthz", "/readyz")


def get_link_path(harness):
    return harness.acknowledgement_link.removeprefix("http://localhost")


def find_unauthenticated_routes(client, backend, **headers):
    return {
        route.path
        for route in create_app(backend).routes
        for method in route.methods - {"HEAD"}
        if client.request(method, route.path.format(id="x", token="x"), headers=headers).status_code
        not in (401, 403, 429)
    }


@pytest.mark.parametrize(
    ("settings", "headers"),
    [
        ({}, {}),
        ({"listen": "0.0.0.0:9750"}, {"Authorization": "Bearer"}),
        ({"listen": "0.0.0.0:9750"}, {"Authorization": "Bearer wrong"}),
        ({}, {"Cookie": "healthmon_session=made.up"}),
        ({"public_url": "https://healthmon.example.com"}, {}),
        ({"public_url": None}, {"Host": "192.0.2.7"}),
    ],
)
def test_an_unauthenticated_client_can_access_only_metrics_probes_and_signed_links(
    warehouse, client_factory, monkeypatch, settings, headers
):
    monkeypatch.setattr(throttle, "DELAY_SECONDS", 0)
    backend = warehouse.build_backend(token=TOKEN, **settings)
    client = client_factory(backend)
    assert find_unauthenticated_routes(client, backend, **headers) == {*PROBE_PATHS, "/sign-in", "/sign-out"}
    link_response = client.get(get_link_path(warehouse), headers=headers)
    assert "ods_trade_orders_live failed at task load" in link_response.text
    assert "/workflow?" not in link_response.text


@pytest.mark.parametrize("header", ["Forwarded", "X-Forwarded-For", "X-Forwarded-Host", "X-Real-IP", "Via"])
def test_through_a_proxy_metrics_need_the_token_and_probes_do_not(warehouse, client_factory, header):
    client, headers = client_factory(warehouse.build_backend(token=TOKEN)), {header: "192.0.2.7"}
    assert [client.get(path, headers=headers).status_code for path in PROBE_PATHS] == [401, 200, 200]
    assert client.get("/metrics", headers=headers | BEARER_HEADERS).status_code == 200


def test_on_loopback_an_unknown_host_name_is_rejected(warehouse, client_factory):
    client = client_factory(warehouse.build_backend())
    for path in "/", "/api/v1/workflows", "/metrics", get_link_path(warehouse):
        for host, status in {"rebound.example": 421, "[::1": 421, "localhost:1": 200, "[::1]:9750": 200}.items():
            assert client.get(path, headers={"Host": host}).status_code == status, (path, host)


def test_off_loopback_probes_and_the_token_work_under_any_host_name(warehouse, client_factory):
    client = client_factory(warehouse.build_backend(listen="0.0.0.0:9750", token=TOKEN))
    host = {"Host": "healthmon.monitoring.svc"}
    assert [client.get(path, headers=host).status_code for path in PROBE_PATHS] == [200] * 3
    assert client.get("/api/v1/overview", headers=host | BEARER_HEADERS).status_code == 200
    assert client.get("/", headers=host).status_code == 421


def test_a_session_is_invalid_after_expiry_or_a_token_change(warehouse, client_factory):
    backend = warehouse.build_backend(token=TOKEN)
    client = client_factory(backend)
    assert client.post("/sign-in", data={"token": "wröng"}).status_code == 401
    response = client.post("/sign-in", data={"token": TOKEN, "next": "/deadlines"})
    assert response.headers["location"] == "/deadlines"
    assert "HttpOnly" in response.headers["set-cookie"]
    assert TOKEN not in response.headers["set-cookie"]
    cookie = {"Cookie": response.headers["set-cookie"].partition(";")[0]}
    later_backend = replace(backend, clock=lambda: warehouse.now + 15 * DAY)
    for other_backend, status in (
        (backend, 200),
        (later_backend, 401),
        (warehouse.build_backend(token=TOKEN + "!"), 401),
    ):
        assert client_factory(other_backend).get("/", headers=cookie).status_code == status


def test_sign_in_never_redirects_to_another_origin(warehouse, client_factory):
    client = client_factory(warehouse.build_backend(token=TOKEN))
    for next_path in "//other.example", "https://other.example", "/\\other.example", "/\t/other.example":
        location = client.post("/sign-in", data={"token": TOKEN, "next": next_path}).headers["location"]
        assert location[0] == "/"
        assert location[1] not in "/\\\t"


def test_cross_site_post_requests_are_rejected(mutable_fleet, client_factory):
    client = client_factory(mutable_fleet.build_backend())
    form = {"source": "*", "for": "1h"}
    for headers in (
        {"Origin": "https://other.example"},
        {"Origin": "null"},
        {"Origin": "http://127.0.0.1:1"},
        {"Sec-Fetch-Site": "same-site"},
    ):
        assert client.post("/silences", data=form, headers=headers).status_code == 403
        assert client.post("/api/v1/silences", json=form, headers=headers).status_code == 403
        assert client.post(get_link_path(mutable_fleet), headers=headers).status_code == 403
    assert client.get("/api/v1/silences").json()["silences"] == []
    assert client.post("/silences", data=form, headers={"Origin": str(client.base_url)}).status_code == 303


def test_a_link_acknowledges_only_on_post_and_only_its_own_incidents(mutable_fleet, client_factory):
    client, link = client_factory(mutable_fleet.build_backend(token=TOKEN)), get_link_path(mutable_fleet)

    def list_incidents():
        return client.get("/api/v1/incidents", headers=BEARER_HEADERS).json()["incidents"]

    def get_acknowledgements():
        return {
            incident["id"]: incident["acknowledged"]["by"] for incident in list_incidents() if incident["acknowledged"]
        }

    first_id, *remaining_ids = [brief.id for brief in mutable_fleet.page_message.incidents]
    unlinked_id = next(incident["id"] for incident in list_incidents() if not incident["paged"])
    assert client.get(link).status_code == client.head(link).status_code == 200
    assert client.get(link, params={"incident": unlinked_id}).status_code == 404
    assert client.post(link, data={"incident": unlinked_id}).status_code == 403
    assert get_acknowledgements() == {}
    response = client.post(link, params={"incident": first_id}, data={"incident": first_id, "by": "early"})
    assert response.headers["location"] == f"{link}?incident={first_id}"
    assert get_acknowledgements() == {first_id: "early"}
    client.post(link, data={"by": "late"})
    assert remaining_ids
    assert get_acknowledgements() == {first_id: "early", **dict.fromkeys(remaining_ids, "late")}


def test_an_altered_or_expired_link_is_rejected(warehouse, client_factory):
    backend, link = warehouse.build_backend(), get_link_path(warehouse)
    assert client_factory(backend).get(link.replace("/ack/W", "/ack/X")).status_code == 403
    assert client_factory(replace(backend, clock=lambda: warehouse.now + LINK_TTL_SECONDS)).get(link).status_code == 403


def test_a_sub_path_works_whether_or_not_the_proxy_strips_it(warehouse, client_factory):
    client = client_factory(warehouse.build_backend(public_url="https://ops.example.com/hm/", token=TOKEN))
    headers = {"Host": "ops.example.com", **BEARER_HEADERS}
    for path in "/", "/hm", "/hm/", "/workflows", "/hm/workflows":
        page = client.get(path, headers=headers).text
        assert 'href="/hm/incidents"' in page
        assert page.count('href="/') == page.count('href="/hm/')
    assert "error" in client.get("/hm/api/v1/overview").json()
    assert 'name="next" value="/deadlines"' in client.get("/hm/deadlines").text
    response = client.post("/hm/sign-in", data={"token": TOKEN}, headers={"Origin": "https://ops.example.com"})
    assert response.headers["location"] == "/hm/"
    assert {"Path=/hm", "Secure"} <= set(response.headers["set-cookie"].split("; "))


def test_invalid_input_returns_a_client_error_with_its_cause(warehouse, client_factory):
    client = client_factory(warehouse.build_backend())
    for query, expected_text in {"sort=x": "`sort`", "page=0": "`page`", "size=9999": "`size`", "q=%00": "NUL"}.items():
        response = client.get(f"/api/v1/workflows?{query}")
        assert (response.status_code, expected_text in response.json()["error"]) == (400, True)
    for body, expected_text in (
        (b"{", "JSON"),
        (b'{"tag": "\xff"}', "JSON"),
        (b'{"tag": ["a"]}', "strings"),
        (b'{"for": "1h"}', "has no selector"),
        (b'{"tag": "a", "for": "soon"}', "duration"),
        (b'{"tag": "a", "for": "31d"}', "30d"),
        (b'{"source": "warehouse", "worklfow": "a", "for": "1h"}', "unknown field 'worklfow'; expected one of"),
    ):
        response = client.post("/api/v1/silences", content=body)
        assert (response.status_code, expected_text in response.json()["error"]) == (400, True)
    assert client.post("/silences", data={"reason": "x" * MAX_BODY_BYTES}).status_code == 413
    for path in (
        "/nothing",
        "/incidents/x",
        "/digests/x",
        "/workflow?source=x&key=y",
        f"/digests/{warehouse.page_message.id}",
    ):
        assert client.get(path).status_code == 404


def test_an_unavailable_store_returns_503_without_its_url(warehouse, client_factory, tmp_path):
    with closing(Store(f"sqlite:///{tmp_path}/gone.db")) as store:
        store.close()
        (tmp_path / "gone.db").write_text("no database" * 100)
        client = client_factory(replace(warehouse.build_backend(), store=store))
        for response in client.get("/"), client.get("/api/v1/incidents"), client.post(get_link_path(warehouse)):
            assert response.status_code == 503
            assert "the store is unavailable" in response.text
            assert "gone.db" not in response.text
        assert client.get("/metrics").status_code == 200
