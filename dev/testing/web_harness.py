"""A replica on a simulated clock that monitors the demo's warehouse, and a real server for its web pages."""

import re
import socket
import threading
from contextlib import contextmanager
from datetime import datetime

import uvicorn

from dev.simulator.simulation import Simulation
from dev.testing.servers import wait_until
from dev.testing.stored_messages import load_messages
from healthmon.config.settings import Settings
from healthmon.demo.scenarios import build_demo_scenario
from healthmon.model.messages import MessageType
from healthmon.service.replica import Replica
from healthmon.utils.units import DAY, HOUR
from healthmon.web.app import create_app
from healthmon.web.backend import WebBackend

FAILURE_TIME = datetime.fromisoformat("2026-06-17T10:20:00+08:00").timestamp()
TOKEN = "correct horse battery"


def build_web_backend(replica, settings):
    """Return a backend for `replica`. Unless `token` is set, it requires no authentication, like the demo's."""
    context = replica.context
    return WebBackend(
        settings,
        context.fleet,
        context.store,
        context.signer,
        settings.token and settings.token.get_secret_value(),
        context.clock,
        get_compressed_metrics=lambda: replica.exposition.compressed_body,
        get_health_error=lambda: "",
        is_ready=lambda: True,
        evaluate_alerts=replica.apply_alert_rules,
    )


class WebHarness:
    def __init__(self, config, now, **options):
        self.config, self.now = config, now
        self.replica = Replica(Settings.model_validate(config), lambda: self.now, **options)
        self.context = self.replica.context
        self.replica.rebalance_leases()

    def build_backend(self, **config_overrides):
        return build_web_backend(self.replica, Settings.model_validate(self.config | config_overrides))

    def list_messages(self, message_type):
        with self.context.store.begin_read() as connection:
            return load_messages(connection, message_type)

    @property
    def page_message(self):
        return self.list_messages(MessageType.PAGE)[0]

    @property
    def acknowledgement_link(self):
        return re.search(r"\S+/ack/\S+", self.page_message.text)[0]

    def close(self):
        self.replica.close()


class WarehouseFixture(WebHarness):
    """The demo fleet after a day of monitoring, two minutes after a core workflow failed, with its page queued."""

    def __init__(self, directory, public_url="http://localhost", store=None):
        scenario = build_demo_scenario(FAILURE_TIME)
        url = f"sqlite:///{directory}/scheduler.db"
        config = {
            "sources": [{"name": "warehouse", "url": url, "ui": "https://ds.example.com/dolphinscheduler/ui"}],
            "store": store or f"sqlite:///{directory}/healthmon.db",
            "public_url": public_url,
            "core": scenario.fleet.build_core_rules(),
            "digest": {"timezone": "Asia/Shanghai"},
        }
        self.simulation = Simulation(scenario).install_database(url)
        super().__init__(config, FAILURE_TIME - DAY)
        for seconds_before_failure in DAY, 9 * HOUR, 4 * HOUR, HOUR, 100, -30, -120:
            self.advance_clock(FAILURE_TIME - seconds_before_failure)

    def advance_clock(self, timestamp):
        self.now = timestamp
        self.simulation.advance_to(timestamp)
        self.replica.poll_source("warehouse")

    def close(self):
        super().close()
        self.simulation.close()


def create_listening_socket():
    server_socket = socket.create_server(("127.0.0.1", 0))
    server_socket.setsockopt(
        socket.IPPROTO_TCP, socket.TCP_NODELAY, 1
    )  # otherwise each small response waits 40 ms for an ACK
    return server_socket


@contextmanager
def serve_backend(backend, server_socket=None):
    """Serve `backend` in a thread and yield its base URL. The socket is on loopback regardless of `listen`."""
    server_socket = server_socket or create_listening_socket()
    server = uvicorn.Server(uvicorn.Config(create_app(backend), log_config=None, lifespan="off"))
    thread = threading.Thread(target=server.run, args=([server_socket],), daemon=True)
    thread.start()
    try:
        wait_until(lambda: server.started, 10)
        yield f"http://127.0.0.1:{server_socket.getsockname()[1]}"
    finally:
        server.should_exit = True
        thread.join()
