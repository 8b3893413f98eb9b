"""The lookup of the user who owns a local TCP socket, through Linux's sock_diag(7).

It is one hash table lookup in the kernel, whereas reading /proc/net/tcp visits every socket.
"""

import socket
import struct
import sys
from ipaddress import ip_address

Address = tuple[str, int]

_NETLINK_SOCK_DIAG = 4
_SOCK_DIAG_BY_FAMILY = 20
_NLM_F_REQUEST = 1
_TCP_ESTABLISHED = 1
_NO_COOKIE = b"\xff" * 8
# nlmsghdr (length, type, flags), then inet_diag_req_v2 (family, protocol, states, ports, addresses, cookie).
_REQUEST = struct.Struct("=IHH8x BB2xI 4s16s16s4x8s")
# nlmsghdr (type), then inet_diag_msg (state, uid).
_RESPONSE = struct.Struct("=4xH10x xB2x48x12xI")


def find_socket_owner(local: Address, remote: Address) -> int | None:
    """Return the uid of the established socket from `local` to `remote`, or None if it is unknown.

    A socket in any other state is ignored, because the kernel reports uid 0 for one that its process has closed.
    """
    if sys.platform != "linux":
        return None
    try:
        local_ip, remote_ip = ip_address(local[0]), ip_address(remote[0])
        family = socket.AF_INET if local_ip.version == 4 else socket.AF_INET6
        request = _REQUEST.pack(
            *(_REQUEST.size, _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST),
            *(family, socket.IPPROTO_TCP, 1 << _TCP_ESTABLISHED),
            *(struct.pack("!HH", local[1], remote[1]), local_ip.packed, remote_ip.packed, _NO_COOKIE),
        )
        with socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, _NETLINK_SOCK_DIAG) as netlink:
            netlink.send(request)
            message_type, state, uid = _RESPONSE.unpack_from(netlink.recv(4096, socket.MSG_DONTWAIT))
    except (OSError, ValueError, struct.error):
        return None
    return int(uid) if (message_type, state) == (_SOCK_DIAG_BY_FAMILY, _TCP_ESTABLISHED) else None
