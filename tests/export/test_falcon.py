"""Tests of the Open-Falcon exporter."""

import json
import sys
from collections import defaultdict
from unittest.mock import ANY

import pytest

from dev.testing.receivers import WebhookResponse, start_webhook_receiver
from dev.testing.servers import HOST, find_free_port, run_process, wait_until
from healthmon.config.settings import FalconSettings
from healthmon.export.falcon import FalconPusher
from tests.export.fleets import NOW, ExpositionHarness, build_snapshot, build_special_character_fleet

RESPONSE_BUILDERS = {
    "agent": lambda accepted_count, rejected_count: b"success",
    "transfer": lambda accepted_count, rejected_count: {
        "msg": "success",
        "data": {"Total": accepted_count, "Invalid": rejected_count},
    },
    "nightingale": lambda accepted_count, rejected_count: {"succ": accepted_count, "fail": rejected_count},
}


class FakeFalcon:
    """A fake Open-Falcon receiver, which silently discards invalid points and parses tags without escapes."""

    def __init__(self, receiver_type="agent"):
        self.series, self.build_response = {}, RESPONSE_BUILDERS[receiver_type]

    def __call__(self, request):
        valid_points = [point for point in request.json if self.is_valid(point)]
        for point in valid_points:
            tags = dict(tag.split("=", 1) for tag in point["tags"].replace(" ", "").split(",") if "=" in tag)
            self.series[point["metric"], frozenset(tags.items())] = point["value"]
        return WebhookResponse(200, self.build_response(len(valid_points), len(request.json) - len(valid_points)))

    @staticmethod
    def is_valid(point):
        return (
            point["metric"]
            and point["endpoint"]
            and point["counterType"] in ("GAUGE", "COUNTER", "DERIVE")
            and type(point["timestamp"]) is type(point["step"]) is int
            and point["step"] > 0
            and isinstance(point["value"], int | float)
            and len((point["metric"] + point["tags"]).encode()) <= 510
        )

    def get_values_by_workflow(self, metric):
        return {dict(tags)["workflow"]: value for (name, tags), value in self.series.items() if name == metric}


def create_pusher(url, harness, replica_name=""):
    return FalconPusher(FalconSettings(url=url), harness.exposition.generate_samples, lambda: NOW + 0.5, replica_name)


@pytest.mark.parametrize("receiver_type", RESPONSE_BUILDERS)
def test_every_sample_is_pushed_as_a_distinct_series(receiver_type, caplog):
    harness, falcon = build_special_character_fleet(), FakeFalcon(receiver_type)
    similar_names = ["a b", "ab", "a,b", "a_b", "a\nb", "a=b", "长" * 300 + "甲", "长" * 300 + "乙"]
    harness.apply_snapshots(
        [build_snapshot(name, name, tags=("core",)) for name in [*similar_names, *(f"job{n}" for n in range(100))]]
    )
    with start_webhook_receiver(falcon) as server:
        create_pusher(server.url, harness).push_samples()
    actual = sorted((name, value) for (name, _), value in falcon.series.items())
    expected = sorted((sample.name, sample.value) for sample in harness.get_samples())
    # The process metrics are read again for each push.
    assert actual == [(name, ANY if name.startswith("process_") else pytest.approx(value)) for name, value in expected]
    assert len(server.requests) == 2 and len(server.requests[0].json) == 1000
    rates = falcon.get_values_by_workflow("healthmon_workflow_failure_ratio")
    assert (rates["a.b"], rates["back\\slash\\n"], rates["订单，同步"], rates["a=b"]) == (0.2, 0.6, 0.7, 0.1)
    assert not caplog.messages


def test_a_name_with_a_lone_surrogate_is_pushed_with_a_character_reference():
    with start_webhook_receiver(falcon := FakeFalcon()) as server:
        create_pusher(server.url, ExpositionHarness([build_snapshot("1", "a\ud800", tags=("core",))])).push_samples()
    assert falcon.get_values_by_workflow("healthmon_workflow_failure_ratio") == {"a&#55296;": 0.1}


@pytest.mark.parametrize(
    ("response", "expected_message"),
    [
        (WebhookResponse(200, {"succ": 1, "fail": 7}), "rejected 7 points"),
        (WebhookResponse(200, {"msg": "success", "data": {"Invalid": 2}}), "rejected 2 points"),
        (WebhookResponse(200, b"<html>Sign in</html>"), "/v1/push"),
        (WebhookResponse(200, {"status": "ok"}), "/v1/push"),
        (WebhookResponse(401), "HTTP 401"),
    ],
)
def test_a_push_error_is_logged_once_without_the_url(response, expected_message, caplog):
    with start_webhook_receiver(lambda _: response) as server:
        pusher = create_pusher(f"{server.url}?token=hush", ExpositionHarness([build_snapshot("1", "load")]))
        pusher.push_samples()
        pusher.push_samples()
    (message,) = caplog.messages
    assert expected_message in message and "hush" not in message and len(server.requests) == 2


def test_the_service_pushes_before_the_first_step_elapses(tmp_path):
    source = {"name": "warehouse", "url": f"sqlite:///{tmp_path / 'absent.db'}"}
    with start_webhook_receiver(falcon := FakeFalcon()) as server:
        settings = {"sources": [source], "listen": f"{HOST}:{find_free_port()}", "falcon": {"url": server.url}}
        (tmp_path / "healthmon.yaml").write_text(json.dumps(settings))
        with run_process([sys.executable, "-m", "healthmon", "serve"], cwd=tmp_path):
            wait_until(lambda: falcon.series.get(("healthmon_on_duty", frozenset())))
    assert {point["step"] for point in server.messages[0]} == {60}


def test_replicas_push_their_own_health_as_separate_series_and_share_the_others():
    harness, falcon = build_special_character_fleet(), FakeFalcon()
    with start_webhook_receiver(falcon) as receiver:
        for replica_name in "host-a", "host-b":
            create_pusher(receiver.url, harness, replica_name).push_samples()
    replicas_by_metric = defaultdict(set)
    for metric, tags in falcon.series:
        replicas_by_metric[metric].add(dict(tags).get("replica"))
    for metric in "healthmon_healthy", "healthmon_on_duty", "process_open_fds":
        assert replicas_by_metric[metric] == {"host-a", "host-b"}
    assert replicas_by_metric["healthmon_workflow_runs_total"] == {None}
