"""Tests of `healthmon serve` as a real process."""

import os
import signal
import socket
import ssl
import sys
import time
from contextlib import ExitStack
from pathlib import Path

import pytest
import trustme

from dev.fault_injection.launcher import SharedClockOffset
from dev.fault_injection.process import ServeProcess
from dev.simulator.simulation import Simulation
from dev.testing.proxies import start_proxy
from dev.testing.receivers import start_mail_server, start_webhook_receiver
from dev.testing.servers import HOST, wait_until
from healthmon.demo.faults import FailureFault, Remediation
from tests.demo.small_fleet import FIRE_TIME, HOUR, build_small_scenario

POLL_COUNT_SERIES = 'healthmon_polls_total{source="ds"}'


class ServeTestEnvironment:
    """A simulated scheduler, receivers and a clock for `healthmon serve` processes.

    The core workflow `ods` fails at 01:00 and is rerun an hour later. `logs` fails at 01:30.
    """

    def __init__(self, directory, stack):
        self._directory, self._stack = directory, stack
        self.url = f"sqlite:///{directory / 'ds.db'}"
        fault_scenario = build_small_scenario(
            FailureFault("ods", FIRE_TIME, "extract", Remediation(HOUR)), FailureFault("logs", FIRE_TIME + 1800)
        )
        self._simulation = stack.enter_context(Simulation(fault_scenario).install_database(self.url))
        self.clock = SharedClockOffset(directory / "clock")
        self.pager, self.watchdog = (
            stack.enter_context(start_webhook_receiver()),
            stack.enter_context(start_webhook_receiver()),
        )
        self.mail = stack.enter_context(start_mail_server())
        self.set_time(FIRE_TIME - 600)

    def set_time(self, timestamp):
        self._simulation.advance_to(timestamp)
        self.clock.offset = timestamp - time.time() - 60  # 60 s behind, so the scheduler's heartbeat does not expire

    def start_serve_process(self, **overrides):
        mail = {"host": HOST, "port": self.mail.port, "tls": "none", "from": "hm@example.com", "to": "all@example.com"}
        config = {
            "sources": [{"name": "ds", "url": self.url}],
            "poll": "0.2s",
            "core": [{"workflow": "ads"}],
            "heartbeat_url": self.watchdog.url,
            "channels": {"pager": {"type": "webhook", "url": self.pager.url}, "mail": {"type": "email", **mail}},
            "digest": {"at": "02:45", "timezone": "Asia/Shanghai"},
        }
        return self._stack.enter_context(ServeProcess(self._directory, config | overrides, self.clock))


@pytest.fixture
def environment(tmp_path):
    with ExitStack() as stack:
        yield ServeTestEnvironment(tmp_path, stack)


def wait_for_polls(service, count=2):
    wait_until(service.is_ready)
    initial_count = service.scrape_metrics()[POLL_COUNT_SERIES]
    wait_until(lambda: service.scrape_metrics()[POLL_COUNT_SERIES] >= initial_count + count)


def test_serve_sends_one_page_one_recovery_and_one_digest_across_a_restart(environment):
    service = environment.start_serve_process()
    wait_for_polls(service)
    assert service.get_http_status("/healthz") == 200
    wait_until(lambda: environment.watchdog.requests)
    environment.set_time(FIRE_TIME + 200)
    [page] = environment.pager.wait_for_messages(1)
    assert [(incident["workflow"], incident["task"]) for incident in page["incidents"]] == [("ods", "extract")]

    second = environment.start_serve_process()
    assert second.wait() == 1
    [error_line] = second.log
    assert "is locked by another `healthmon serve` process" in error_line

    assert service.stop() == 0
    environment.set_time(FIRE_TIME + 2 * HOUR)
    service.start()
    [digest] = environment.mail.wait_for_messages(1)
    assert "logs" in digest.get_body(("html",)).get_content()
    environment.pager.wait_for_messages(2)

    environment.clock.offset -= HOUR
    wait_for_polls(service, 4)
    assert service.stop(signal.SIGINT) == 0
    assert [message["type"] for message in environment.pager.messages] == ["page", "recovery"]
    assert len(environment.mail.messages) == 1
    assert not [line for line in service.log if "Traceback" in line or "ERROR" in line]


def test_the_heartbeat_and_falcon_use_the_proxy_and_the_private_authority(environment, tmp_path, monkeypatch):
    authority, tls = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("localhost").configure_cert(tls)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    with start_webhook_receiver(tls=tls) as receiver, start_proxy() as proxy:
        receiver.status = 404
        monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))
        monkeypatch.setenv("https_proxy", f"socks5://{proxy.address}")
        monkeypatch.setenv("no_proxy", "[::1],fd00::/8")
        url = f"https://localhost:{receiver.server_port}/s3cret"
        service = environment.start_serve_process(heartbeat_url=f"{url}/beat", falcon={"url": f"{url}/v1/push"})
        wait_until(lambda: {request.path for request in receiver.requests} == {"/s3cret/beat", "/s3cret/v1/push"})
        assert service.stop() == 0
    assert len(proxy.connections) >= len(receiver.requests)
    assert "heartbeat_url failed: the server returned HTTP 404" in str(service.log) and "s3cret" not in str(service.log)


def test_the_heartbeat_stops_until_a_channel_accepts_the_page(environment):
    environment.pager.status, environment.mail.rejections["all@example.com"] = 404, "550 no such user"
    service = environment.start_serve_process()
    wait_until(lambda: environment.watchdog.requests)
    environment.set_time(FIRE_TIME + 200)
    wait_until(lambda: any("undelivered_pages" in name and value for name, value in service.scrape_metrics().items()))
    wait_for_polls(service)
    heartbeat_count = len(environment.watchdog.requests)
    wait_for_polls(service, 4)
    assert (len(environment.watchdog.requests), service.get_http_status("/healthz")) == (heartbeat_count, 200)
    environment.mail.rejections.clear()
    environment.set_time(FIRE_TIME + 560)
    assert environment.mail.wait_for_messages(1)[0]["Subject"] == "ods failed at task extract"
    wait_until(lambda: len(environment.watchdog.requests) > heartbeat_count)


def test_a_failing_source_is_isolated_and_a_hanging_source_or_channel_does_not_block_exit(environment):
    environment.set_time(FIRE_TIME + 200)
    environment.pager.hang = True
    with socket.create_server((HOST, 0)) as unresponsive_server:
        url = f"postgresql://monitor:hunter2@{HOST}:{unresponsive_server.getsockname()[1]}/ds"
        sources = [{"name": "ds", "url": environment.url}, {"name": "gone", "url": "sqlite:///gone.db"}]
        service = environment.start_serve_process(sources=sources)
        wait_until(lambda: environment.pager.requests)
        wait_until(service.is_ready)
        assert [service.scrape_metrics()[f'healthmon_source_up{{source="{name}"}}'] for name in ("ds", "gone")] == [
            1,
            0,
        ]
        assert service.stop() == 0

        environment.pager.hang = False
        service = environment.start_serve_process(sources=[*sources, {"name": "mute", "url": url}])
        with unresponsive_server.accept()[0]:
            assert environment.pager.wait_for_messages(1)[0]["id"] == environment.pager.requests[0].json["id"]
            assert wait_until(lambda: service.get_http_status("/readyz")) == 503
            assert service.stop() == 0
    assert not [line for line in service.log if "Traceback" in line or "hunter2" in line or "timeout" in line]


@pytest.mark.skipif(sys.platform != "linux", reason="sending a signal to a thread id requires Linux")
def test_a_signal_sent_to_a_background_thread_stops_the_process(environment):
    service = environment.start_serve_process(sources=[{"name": "ds", "url": environment.url}])
    wait_until(service.is_ready)
    threads = sorted(int(task.name) for task in Path(f"/proc/{service.process.pid}/task").iterdir())
    os.kill(next(thread for thread in threads if thread != service.process.pid), signal.SIGTERM)
    assert service.wait() == 0


def test_replicas_partition_the_sources_and_fail_over_when_the_leader_is_killed(environment, postgres):
    def list_polled_sources(service):
        return [name for name in "ab" if f'healthmon_source_up{{source="{name}"}}' in service.scrape_metrics()]

    config = {"store": postgres.create_database(), "sources": [{"name": name, "url": environment.url} for name in "ab"]}
    first, second = environment.start_serve_process(**config), environment.start_serve_process(**config)
    wait_until(lambda: sorted([list_polled_sources(first), list_polled_sources(second)]) == [["a"], ["b"]], timeout=60)
    leader, standby = (first, second) if first.is_leader() else (second, first)
    leader.stop(signal.SIGKILL)
    environment.set_time(FIRE_TIME + 200)
    wait_until(lambda: list_polled_sources(standby) == ["a", "b"] and standby.is_leader())
    wait_until(lambda: sum(len(page["incidents"]) for page in environment.pager.messages) >= 2)
    assert standby.stop() == 0
    assert sorted(incident["source"] for page in environment.pager.messages for incident in page["incidents"]) == [
        "a",
        "b",
    ]
