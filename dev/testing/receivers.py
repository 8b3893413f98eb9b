"""Webhook, SMTP and Alertmanager receivers on the loopback interface.

with start_webhook_receiver() as receiver:
    send_message(receiver.url)
    assert receiver.wait_for_messages(1)[0]["type"] == "page"
"""

import email
import email.policy
import json
import subprocess
import tempfile
import threading
import urllib.request
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from email.message import Message
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from aiosmtpd.controller import Controller
from aiosmtpd.smtp import AuthResult

from dev.testing.servers import HOST, MissingProgramError, find_free_port, find_program, run_process, wait_until


@dataclass
class WebhookRequest:
    path: str
    headers: Message
    body: bytes

    @property
    def json(self):
        return json.loads(self.body)


@dataclass
class WebhookResponse:
    status: int = 200
    body: bytes | dict = b""
    headers: dict = field(default_factory=dict)


class WebhookReceiver(ThreadingHTTPServer):
    """An HTTP server that records requests. Its attributes can be changed while it runs."""

    def __init__(self, port, respond, tls):
        super().__init__((HOST, port), _WebhookHandler)
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        self.url = f"{'https' if tls else 'http'}://{HOST}:{self.server_port}/hook"
        self.status = 200  # the default response status, such as 503 to reject requests
        self.respond = respond or (lambda request: WebhookResponse(self.status))
        self.delay = 0  # seconds before each response
        self.hang = False  # never respond
        self.trickle = False  # send an endless response, one byte at a time
        self.requests = []  # all received requests
        self.accepted = []  # the requests with a 2xx response
        self.closing = threading.Event()

    @property
    def messages(self):
        return [request.json for request in self.accepted if request.body]  # a query has no body

    def wait_for_messages(self, count, timeout=30):
        wait_until(lambda: sum(bool(request.body) for request in self.accepted) >= count, timeout)
        return self.messages


class _WebhookHandler(BaseHTTPRequestHandler):
    def do_POST(self):
        receiver = self.server
        request = WebhookRequest(self.path, self.headers, self.rfile.read(int(self.headers.get("Content-Length", 0))))
        receiver.requests.append(request)
        with suppress(OSError):  # the client disconnected
            if receiver.trickle:
                self._write_slow_response()
            elif not receiver.closing.wait(None if receiver.hang else receiver.delay):
                self._write_response(request)

    do_GET = do_POST

    def _write_response(self, request):
        response = self.server.respond(request)
        if 200 <= response.status < 300:
            self.server.accepted.append(request)
        body = response.body if isinstance(response.body, bytes) else json.dumps(response.body).encode()
        self.send_response(response.status)
        for name, value in {"Content-Length": len(body), **response.headers}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def _write_slow_response(self):
        self.wfile.write(b"HTTP/1.1 200 OK\r\nX-Slow: ")
        while not self.server.closing.wait(0.02):
            self.wfile.write(b"z")

    def log_message(self, *_):
        pass


@contextmanager
def start_webhook_receiver(respond=None, *, port=0, tls=None):
    """Run a receiver. `respond` maps a WebhookRequest to a WebhookResponse; `tls` is a server SSLContext."""
    with WebhookReceiver(port, respond, tls) as receiver:
        threading.Thread(target=receiver.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield receiver
        finally:
            receiver.closing.set()
            receiver.shutdown()


class MailServer:
    def __init__(self, port):
        self.host, self.port = HOST, port
        self.rejections = {}  # SMTP reply by recipient address, such as "450 try later"
        self.check_content = lambda content: None  # returns an SMTP reply to reject the message
        self.login_mechanisms = None  # replaces those of the EHLO reply, such as "NTLM XOAUTH2"
        self.envelopes = []

    @property
    def messages(self):
        return [email.message_from_bytes(envelope.content, policy=email.policy.default) for envelope in self.envelopes]

    def wait_for_messages(self, count, timeout=30):
        wait_until(lambda: len(self.envelopes) >= count, timeout)
        return self.messages

    async def handle_EHLO(self, server, session, envelope, hostname, responses):
        session.host_name = hostname
        if self.login_mechanisms:
            responses = [line for line in responses if "AUTH" not in line]
            responses.insert(1, f"250-AUTH {self.login_mechanisms}")
        return responses

    async def handle_RCPT(self, server, session, envelope, address, options):
        if address in self.rejections:
            return self.rejections[address]
        envelope.rcpt_tos.append(address)
        return "250 OK"

    async def handle_DATA(self, server, session, envelope):
        if reply := self.check_content(envelope.content):
            return reply
        self.envelopes.append(envelope)
        return "250 OK"


@contextmanager
def start_mail_server(*, port=0, starttls=None, ssl=None, login=None, max_bytes=2**25):
    """Run a real SMTP server. `starttls` and `ssl` take a server SSLContext; `login` is (user, password)."""

    def authenticate_client(server, session, envelope, mechanism, credentials):
        return AuthResult(success=(credentials.login.decode(), credentials.password.decode()) == login, handled=False)

    server = MailServer(port or find_free_port())
    controller = Controller(
        server,
        HOST,
        server.port,
        ready_timeout=30,
        server_hostname="localhost",
        ssl_context=ssl,
        tls_context=starttls,
        require_starttls=bool(starttls),
        authenticator=authenticate_client,
        auth_required=bool(login),
        data_size_limit=max_bytes,
    )
    controller.start()
    try:
        yield server
    finally:
        controller.stop()


@dataclass
class AlertmanagerServer:
    url: str
    receiver: WebhookReceiver  # receives its notifications, without delay or grouping

    def get_alerts(self):
        """Return the firing alerts."""
        with urllib.request.urlopen(f"{self.url}/api/v2/alerts", timeout=10) as response:
            return json.load(response)

    def is_up(self):
        with suppress(OSError):
            return self.get_alerts() is not None


@contextmanager
def start_alertmanager(*, port=0, group_wait="0s"):
    """Run a real Alertmanager with clustering disabled. Skip the test if it is not installed."""
    try:
        program = find_program("prometheus-alertmanager")
    except MissingProgramError as error:
        pytest.skip(str(error))
    address = f"{HOST}:{port or find_free_port()}"
    with tempfile.TemporaryDirectory() as directory, start_webhook_receiver() as receiver:
        route = {"receiver": "hook", "group_by": ["..."], "group_wait": group_wait, "group_interval": "200ms"}
        receivers = [{"name": "hook", "webhook_configs": [{"url": receiver.url}]}]
        config = Path(directory, "alertmanager.yml")
        config.write_text(json.dumps({"route": route, "receivers": receivers}))
        options = [f"--config.file={config}", f"--storage.path={directory}", f"--web.listen-address={address}"]
        with run_process([program, *options, "--cluster.listen-address="], stderr=subprocess.DEVNULL):
            server = AlertmanagerServer(f"http://{address}", receiver)
            wait_until(server.is_up)
            yield server
