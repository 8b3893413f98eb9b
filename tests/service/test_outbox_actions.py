"""Tests that operators can see deliveries, and retry or drop them, with the commands, the API and the pages."""

import json
from contextlib import contextmanager

import httpx
import pytest

from dev.testing.web_harness import TOKEN, build_web_backend, serve_backend
from healthmon.config.settings import Settings
from healthmon.utils.units import MINUTE
from tests.service.delivery_harness import PAGE
from tests.support.commands import run_healthmon

DATA = {"name": "data", "page": ["pager"], "digest": ["mail"]}


@contextmanager
def open_client(service, **config_overrides):
    backend = build_web_backend(service.replicas[0], Settings.model_validate(service.config | config_overrides))
    with serve_backend(backend) as base_url, httpx.Client(base_url=base_url, trust_env=False) as client:
        yield client


@pytest.fixture
def run_command(service, tmp_path):
    def run_with_config(*arguments):
        (tmp_path / "healthmon.yaml").write_text(json.dumps(service.config))
        return run_healthmon(*arguments, cwd=tmp_path, now=service.now)

    return run_with_config


@pytest.fixture
def stuck_service(service):
    """A service whose only page both channels have refused."""
    service.start_service([DATA], public_url="http://localhost")
    service.statuses |= {"pager": 404, "mail": 404}
    service.fail_workflows("pay")
    assert not service.replicas[0].is_heartbeat_allowed()
    return service


def test_the_log_says_that_a_pager_did_not_get_the_page_and_who_got_it_instead(service, run_command):
    service.start_service([DATA], public_url="http://localhost")
    service.statuses["pager"] = 500
    service.fail_workflows("pay")
    service.run_steps(2, step_seconds=MINUTE)
    [page] = service.list_payloads("mail")
    path = f"/incidents/{page['incidents'][0]['id']}"
    with open_client(service) as client:
        incident = client.get(f"/api/v1{path}").json()["incident"]
        html = client.get(path).text
    with open_client(service, token=TOKEN) as client:
        public_html = client.get(page["text"].rpartition("http://localhost")[2].strip()).text
    log = [decision["text"] for decision in incident["decisions"]]
    assert log[0] == "queued the page for data"
    assert log[1].startswith("page for data not delivered to pager; attempt 5 failed at 00:02: ")
    assert "HTTP 500" in log[1]
    assert log[2:] == ["page for data delivered to mail instead of pager"]
    assert [(item["channel"], item["result"], item["attempted"]) for item in incident["deliveries"]] == [
        ("pager", "failing", "2024-10-04T00:02:14+00:00"),
        ("mail", "delivered", "2024-10-04T00:01:14+00:00"),
    ]
    explanation = run_command("explain", "pay").stdout
    assert all(line in explanation and line.partition(":")[0] in html for line in log)
    assert "not delivered to pager" in public_html
    assert "HTTP 500" not in public_html


def test_the_log_of_a_delivered_page_and_of_a_page_that_its_recovery_superseded(service):
    service.start_service([DATA | {"page": ["pager", "chat"]}])
    service.statuses["pager"] = 404
    service.fail_workflows("pay")
    service.recover_workflows("pay")
    with open_client(service) as client:
        [incident] = client.get("/api/v1/incidents?state=closed").json()["incidents"]
    assert [decision["text"].partition(":")[0] for decision in incident["decisions"]] == [
        "paged data",
        "page for data not delivered to pager before the incident recovered",
        "page for data delivered to chat",
        "told data that it is over",
        "recovery for data delivered to chat",
    ]
    assert incident["unreached"] == []


def test_the_command_lists_retries_and_drops_messages(stuck_service, run_command):
    service = stuck_service
    listing = run_command("outbox", "list", "1").stdout
    assert listing.startswith("1: page for data to pager: pay failed\n  queued 2024-10-04 00:00\n  attempt 1 failed: ")
    assert "\n  delivered to no channel\n  | pay failed\n" in listing
    assert run_command("outbox", "drop", "2", "--by", "li").stdout == "dropped 2: page for data to mail: pay failed\n"
    assert run_command("outbox", "retry", "--channel", "pager").stdout.startswith("retrying 1: ")
    service.statuses.clear()
    service.run_steps()
    assert (service.list_notifications("pager"), service.list_notifications("mail")) == ([PAGE], [])
    assert service.replicas[0].is_heartbeat_allowed()
    assert "not delivered to mail; li dropped it" in run_command("explain", "pay").stdout


@pytest.mark.parametrize(
    ("arguments", "error"),
    [
        (["drop"], "expected an ID or --channel"),
        (["drop", "1", "9"], "no waiting message has the ID 9"),
        (["retry", "--channel", "pagr"], "no message is waiting for 'pagr'"),
    ],
)
def test_the_command_changes_nothing_for_a_wrong_selection(stuck_service, run_command, arguments, error):
    result = run_command("outbox", *arguments)
    assert (result.returncode, error in result.stderr) == (2, True)
    assert len(stuck_service.load_pending_deliveries()) == 2


def test_the_api_lists_and_retries_messages(stuck_service):
    service = stuck_service
    with open_client(service) as client:
        deliveries = client.get("/api/v1/outbox").json()["deliveries"]
        assert [(item["channel"], item["fallback_for"], item["delivered_to"]) for item in deliveries] == [
            ("pager", None, []),
            ("mail", "pager", []),
        ]
        assert client.get("/api/v1/incidents").json()["incidents"][0]["unreached"] == ["data"]
        assert client.post("/api/v1/outbox/retry", json={}).status_code == 400
        assert client.post("/api/v1/outbox/retry", json={"id": "x"}).status_code == 404
        assert client.post("/api/v1/outbox/retry", json={"channel": "mail"}).json() == {"retried": [2]}
        service.statuses.clear()
        service.run_steps()
        assert client.get("/api/v1/outbox").json()["deliveries"][0]["delivered_to"] == ["mail"]
    assert (service.list_notifications("pager"), service.list_notifications("mail")) == ([], [PAGE])


def test_a_page_that_is_dropped_on_the_web_page_is_never_sent_and_the_heartbeat_resumes(stuck_service):
    service = stuck_service
    with open_client(service) as client:
        assert "2 messages could not be delivered" in client.get("/").text
        assert "page not delivered" in client.get("/incidents").text
        assert "reached nobody" in client.get("/outbox").text
        cross_site = client.post("/outbox/drop", data={"id": "1"}, headers={"Origin": "https://other.example"})
        assert cross_site.status_code == 403
        for form in {"id": "1"}, {"channel": "mail"}:
            assert client.post("/outbox/drop", data=form).headers["location"] == "/outbox"
        assert "No message is waiting." in client.get("/outbox").text
    service.statuses.clear()
    service.run_steps(step_seconds=5 * MINUTE)
    assert service.receiver.accepted == []
    assert service.replicas[0].is_heartbeat_allowed()
