"""A private network for servers that cannot be bound to loopback.

DolphinScheduler's RPC servers listen on every interface, and refuse to register under a loopback address.
"""

import ctypes
import os
import socket
import subprocess
from contextlib import ExitStack, contextmanager
from pathlib import Path

from dev.testing.servers import find_program

NAMESPACE_FLAGS = {"net": 0x40000000, "uts": 0x04000000}
SERVER_ADDRESS = "198.51.100.1"  # reserved for documentation; nothing outside the namespace can reach it


def _call_libc(function_name, *arguments):
    if getattr(ctypes.CDLL(None, use_errno=True), function_name)(*arguments):
        error_number = ctypes.get_errno()
        raise OSError(error_number, f"{function_name} failed: {os.strerror(error_number)}; this test needs root")


@contextmanager
def isolate_network():
    """Move this thread, and the threads and processes that it starts, to a network with no route to any other host."""
    with ExitStack() as stack:
        for name, flag in NAMESPACE_FLAGS.items():
            original_namespace = stack.enter_context(Path(f"/proc/thread-self/ns/{name}").open("rb"))
            _call_libc("unshare", flag)
            stack.callback(_call_libc, "setns", original_namespace.fileno(), flag)
        socket.sethostname("localhost")
        commands = [
            "link set lo up",
            "link add eth0 type veth peer name peer0",
            f"address add {SERVER_ADDRESS}/32 dev eth0",
            "link set peer0 addrgenmode none",
            "link set peer0 up",
            "link set eth0 up",
        ]
        subprocess.run([find_program("ip"), "-batch", "-"], input="\n".join(commands), text=True, check=True)
        yield
