"""The main loop, which runs a replica's jobs on timers, and the web server, until a stop signal arrives."""

import logging
import signal
import socket
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial

import uvicorn

from healthmon.config.settings import Settings
from healthmon.errors import DeliveryError, HealthmonError, StoreError
from healthmon.export.falcon import FalconPusher
from healthmon.service.clock import ServiceClock
from healthmon.service.replica import Replica
from healthmon.service.timers import IntervalScheduler
from healthmon.sources import open_source
from healthmon.store.leases import RENEWAL_INTERVAL_SECONDS
from healthmon.store.sessions import load_token
from healthmon.store.source_state import load_source_states
from healthmon.transport.http_client import HttpClient
from healthmon.web.app import create_app
from healthmon.web.backend import WebBackend

logger = logging.getLogger(__name__)

_ALERT_INTERVAL = 1.0


def run_service(settings: Settings) -> None:
    """Run the service until SIGTERM or SIGINT is received."""
    signals = catch_stop_signals()
    with start_service(settings):
        while not signals:
            time.sleep(0.1)


def catch_stop_signals() -> list[int]:
    """Install SIGTERM and SIGINT handlers, and return the list to which they append the signal number.

    Poll the list: a thread that blocks on a lock can miss a signal and block indefinitely.
    """
    signals: list[int] = []
    for signal_number in signal.SIGTERM, signal.SIGINT:
        signal.signal(signal_number, lambda received_signal, _: signals.append(received_signal))
    return signals


@contextmanager
def start_service(settings: Settings, *, requires_token: bool = True) -> Iterator[str]:
    """Start the replica, the web server and the timers, and yield the web server's base URL. Stop them on exit."""
    clock = ServiceClock()
    replica = Replica(
        settings, clock, lambda source: open_source(source, partial(clock.record_server_time, source.name))
    )
    try:
        with replica.context.store.begin_read() as connection:
            clock.record_past_time(
                max((state.succeeded_at or 0.0 for state in load_source_states(connection)), default=0.0)
            )
        token = load_token(replica.context.store, settings.token) if requires_token else None
        with _run_web_server(replica, token) as address, _run_timers(replica, clock):
            logger.info("serving on %s", address)
            if token and not settings.token:
                _announce_generated_token(address, token)
            yield address
            logger.info("stopping")
    finally:
        replica.close()


def _announce_generated_token(address: str, token: str) -> None:
    """Say how to sign in. Show `token` only on a terminal, so that it does not reach a log file."""
    logger.info("`token` is not set, so other users sign in with a generated one; `healthmon token` prints it")
    if sys.stdout.isatty():
        print(f"Web pages: {address}/sign-in?token={token}", flush=True)


@contextmanager
def _run_web_server(replica: Replica, token: str | None) -> Iterator[str]:
    context = replica.context
    host, port = context.settings.address
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise HealthmonError(
            f"listen: cannot bind {context.settings.listen} ({error.strerror}); expected an unused local address"
        ) from None
    # asyncio sets TCP_NODELAY only on sockets that it creates. Without it, each keep-alive request stalls for 40 ms.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    backend = WebBackend(
        context.settings,
        context.fleet,
        context.store,
        context.signer,
        token,
        context.clock,
        get_compressed_metrics=lambda: replica.exposition.compressed_body,
        get_health_error=replica.get_health_error,
        is_ready=replica.is_ready,
        evaluate_alerts=replica.apply_alert_rules,
    )
    config = uvicorn.Config(
        create_app(backend), log_config=None, access_log=False, lifespan="off", timeout_graceful_shutdown=2
    )
    server = uvicorn.Server(config)
    thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
    thread.start()
    try:
        yield f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}"
    finally:
        server.should_exit = True
        thread.join(3)


@contextmanager
def _run_timers(replica: Replica, clock: ServiceClock) -> Iterator[None]:
    settings, timers = replica.context.settings, IntervalScheduler()

    def rebalance_leases() -> None:
        acquired_sources = replica.rebalance_leases()
        if replica.alert_leader:
            replica.alert_leader.start_senders()
        for name in acquired_sources:
            timers.trigger_job(f"poll {name}")

    def query_store_time() -> None:
        with suppress(StoreError):  # the other jobs report store errors
            replica.context.store.report_server_time(partial(clock.record_server_time, None))

    query_store_time()
    rebalance_leases()
    for source in settings.sources:
        timers.add_job(settings.poll, f"poll {source.name}", partial(replica.poll_source, source.name))
    timers.add_job(settings.poll, "clock", query_store_time)
    timers.add_job(RENEWAL_INTERVAL_SECONDS, "leases", rebalance_leases)
    timers.add_job(_ALERT_INTERVAL, "alerts", replica.evaluate_alerts)
    timers.add_job(60, "retention", replica.prune_store)
    if settings.heartbeat_url:
        url, http_client = settings.heartbeat_url.get_secret_value(), HttpClient(timeout=10)
        timers.add_job(min(settings.poll, 60), "heartbeat", partial(_send_heartbeat, replica, url, http_client))
    if falcon := settings.falcon:
        replica.apply_alert_rules()  # captures the metrics, so that the first push is not empty
        port = settings.listen.rpartition(":")[2]
        # Only a PostgreSQL store can have several replicas.
        replica_name = "" if settings.store.startswith("sqlite") else f"{socket.gethostname()}:{port}"
        pusher = FalconPusher(falcon, replica.exposition.generate_samples, clock, replica_name)
        timers.add_job(falcon.step, "falcon", pusher.push_samples)
    timers.start_jobs()
    try:
        yield
    finally:
        replica.context.stop_event.set()
        timers.stop_jobs()


def _send_heartbeat(replica: Replica, url: str, http_client: HttpClient) -> None:
    """Request `url` if `replica` is the healthy leader and its pages reach someone.

    The external monitor alerts when the requests stop, which also detects a crash of this process.
    """
    if replica.is_heartbeat_allowed():
        try:
            http_client.send_request("GET", url).check_status()
        except DeliveryError as error:
            logger.warning("the request to heartbeat_url failed: %s", error)
