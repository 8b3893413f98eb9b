"""An HTTP and SOCKS5 proxy on the loopback interface, which connects only to that interface."""

import socket
import threading
from base64 import b64encode
from contextlib import contextmanager, suppress
from socketserver import StreamRequestHandler, ThreadingTCPServer
from urllib.parse import urlsplit

from dev.testing.servers import HOST

_SOCKS_VERSION, _SOCKS_IPV4_ADDRESS, _SOCKS_PASSWORD_METHOD = 5, 1, 2


class ProxyServer(ThreadingTCPServer):
    daemon_threads = True

    def __init__(self, login):
        super().__init__((HOST, 0), _ProxyHandler)
        self.address = f"{HOST}:{self.server_address[1]}"
        self.login = login  # the required (user, password), or None
        self.connections = []  # (protocol, host, port) of each forwarded connection


class _ProxyHandler(StreamRequestHandler):
    rbufsize = 0  # a buffer would consume the bytes that follow the handshake

    def handle(self):
        with suppress(OSError):
            first_byte = self.rfile.read(1)
            if first_byte == bytes([_SOCKS_VERSION]):
                self._handle_socks()
            else:
                self._handle_http(first_byte + self.rfile.readline())

    def _handle_socks(self):
        self._read_prefixed_bytes()  # the offered methods
        self.wfile.write(bytes([_SOCKS_VERSION, _SOCKS_PASSWORD_METHOD if self.server.login else 0]))
        if self.server.login:
            self.rfile.read(1)
            login = self._read_prefixed_bytes().decode(), self._read_prefixed_bytes().decode()
            self.wfile.write(bytes([1, login != self.server.login]))
            if login != self.server.login:
                return
        is_ipv4 = self.rfile.read(4)[3] == _SOCKS_IPV4_ADDRESS
        host = socket.inet_ntoa(self.rfile.read(4)) if is_ipv4 else self._read_prefixed_bytes().decode()
        port = int.from_bytes(self.rfile.read(2))
        self._forward_connection("socks5", host, port, reply=bytes([_SOCKS_VERSION, 0, 0, 1, *bytes(6)]))

    def _handle_http(self, request_line):
        method, target, version = request_line.decode().split()
        headers = b"".join(iter(self.rfile.readline, b"\r\n"))
        if self.server.login and b64encode(":".join(self.server.login).encode()) not in headers:
            self.wfile.write(b"HTTP/1.1 407 Proxy Authentication Required\r\nContent-Length: 0\r\n\r\n")
        elif method == "CONNECT":
            url = urlsplit(f"//{target}")
            self._forward_connection("http", url.hostname, url.port, reply=b"HTTP/1.1 200 OK\r\n\r\n")
        else:
            url = urlsplit(target)
            request = f"{method} /{target.split('/', 3)[3]} {version}\r\n".encode() + headers + b"\r\n"
            self._forward_connection("http", url.hostname, url.port, request=request)

    def _read_prefixed_bytes(self):
        return self.rfile.read(self.rfile.read(1)[0])

    def _forward_connection(self, protocol, host, port, *, reply=b"", request=b""):
        self.server.connections.append((protocol, host, port))
        with socket.create_connection((HOST, port)) as upstream:
            self.wfile.write(reply)
            upstream.sendall(request)
            threading.Thread(target=_copy_stream, args=[self.connection, upstream], daemon=True).start()
            _copy_stream(upstream, self.connection)


def _copy_stream(source, destination):
    with suppress(OSError):
        while data := source.recv(65536):
            destination.sendall(data)
        destination.shutdown(socket.SHUT_WR)


@contextmanager
def start_proxy(*, login=None):
    """Run a proxy that accepts both protocols on one port. `login` is (user, password)."""
    with ProxyServer(login) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
