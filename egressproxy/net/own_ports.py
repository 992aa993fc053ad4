"""The ports on which this state folder's proxies and consoles listen. No policy can make them reachable.

Each is a file that its process keeps locked, so every process knows them all and a dead one leaves nothing in force.
"""

import fcntl
import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager

from egressproxy.policy.addresses import unwrapped
from egressproxy.state import State


@contextmanager
def claim(state: State, host: str, port: int) -> Iterator[None]:
    """Mark an address, as `getsockname` gives it, as our own while the block runs."""
    path = state.folder("ports") / str(port)
    with path.open("a") as file:
        fcntl.flock(file, fcntl.LOCK_SH)
        file.write(f"{host}\n")
        file.flush()
        try:
            yield
        finally:
            if _unclaimed(file.fileno()):
                path.unlink(missing_ok=True)


def is_own(state: State, address: str, port: int) -> bool:
    path = f"{state.root}/ports/{port}"
    if not os.access(path, os.F_OK):
        return False
    try:
        with open(path) as file:
            hosts = [] if _unclaimed(file.fileno()) else [unwrapped(host) for host in file.read().split()]
    except FileNotFoundError:
        return False
    return any(_is_local(address) if host.is_unspecified else host == unwrapped(address) for host in hosts)


def _unclaimed(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _is_local(address: str) -> bool:
    plain = unwrapped(address)
    try:
        with socket.socket(socket.AF_INET if plain.version == 4 else socket.AF_INET6, socket.SOCK_DGRAM) as probe:
            probe.bind((str(plain), 0))
    except OSError:
        return False
    return True
