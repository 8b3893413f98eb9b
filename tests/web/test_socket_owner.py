"""Tests of the lookup of a local socket's owner."""

import os
import socket

import pytest

from healthmon.web.socket_owner import find_socket_owner


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a socket to another user")
@pytest.mark.parametrize(
    ("server_host", "client_host"), [("127.0.0.1", "127.0.0.1"), ("::1", "::1"), ("127.0.0.1", "::ffff:127.0.0.1")]
)
def test_the_owner_is_known_only_while_the_socket_is_open(server_host, client_host):
    family = socket.AF_INET6 if ":" in server_host else socket.AF_INET
    with socket.create_server((server_host, 0), family=family) as server:
        server_address = server.getsockname()[:2]
        with socket.create_connection((client_host, server_address[1])) as client:
            connection, client_address = server.accept()
            assert find_socket_owner(client_address[:2], server_address) == 0
            os.fchown(client.fileno(), 12345, -1)
            assert find_socket_owner(client_address[:2], server_address) == 12345
        with connection:
            assert find_socket_owner(client_address[:2], server_address) is None
        assert find_socket_owner(server_address, (server_host, 1)) is None  # it matches only the listening socket
