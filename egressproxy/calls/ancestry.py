"""Was a process started from inside a call? Outside isolation this stops a careless agent, not a determined one.

Linux answers through /proc. Where there is none, as on macOS, psutil asks the kernel.
"""

import os
import socket
import struct
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

MARKER = "EGRESSPROXY_CALL"
"""In the environment of every command that runs as a call."""
_SOL_LOCAL, _LOCAL_PEERPID = 0, 2  # macOS's <sys/un.h>


class _Process(NamedTuple):
    parent: int
    started: str | None
    """None once it has ended, while its parent has yet to collect it."""


def inside_call(pid: int) -> bool:
    """Ancestors count too, so that `env -i` does not hide the marker."""
    if pid == os.getpid() and MARKER in os.environ:
        return True
    while pid > 1 and (process := _process(pid)):
        if _has_marker(pid):
            return True
        pid = process.parent
    return False


def ancestors(pid: int) -> Iterator[tuple[int, str | None]]:
    """The id and fingerprint of its parent, of that one's parent and so on. These show for other users too."""
    process = _process(pid)
    while process and (pid := process.parent) > 0 and (process := _process(pid)):
        yield pid, process.started


def peer_pid(link: socket.socket | None) -> int | None:
    if link is None or link.family != socket.AF_UNIX:
        return None
    if hasattr(socket, "SO_PEERCRED"):
        return _peer(link)[0] or None
    if sys.platform == "darwin":
        with suppress(OSError):  # It has no answer once the peer has closed.
            return link.getsockopt(_SOL_LOCAL, _LOCAL_PEERPID) or None
    return None


def peer_uid(link: socket.socket | None) -> int | None:
    """The kernel's word for the account at the other end of a unix socket."""
    if link is None or link.family != socket.AF_UNIX:
        return None
    if hasattr(socket, "SO_PEERCRED"):
        return _peer(link)[1]
    if sys.platform == "darwin":
        # LOCAL_PEERCRED gives a `struct xucred`, which starts with its version and the uid.
        return int(struct.unpack_from("II", link.getsockopt(_SOL_LOCAL, 1, 76))[1])
    return None


def _peer(link: socket.socket) -> tuple[int, ...]:
    """Its process, account and group, on Linux."""
    return struct.unpack("iII", link.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))


def fingerprint(pid: int) -> str | None:
    """What tells this process from a later one with its id, or None when it is gone."""
    return process.started if (process := _process(pid)) else None


def _process(pid: int) -> _Process | None:
    if not os.path.isdir("/proc/self"):
        return _process_without_proc(pid)
    try:
        with open(f"/proc/{pid}/stat", "rb", buffering=0) as file:
            fields = file.read(4096).rpartition(b")")[2].decode().split()
    except OSError:
        return None
    return _Process(int(fields[1]), None if fields[0] == "Z" else fields[19]) if fields else None


def _process_without_proc(pid: int) -> _Process | None:
    if sys.platform == "darwin":
        import psutil

        with suppress(psutil.AccessDenied):
            try:
                process = psutil.Process(pid)
                # Its hash is of the id and of a start time that, unlike `create_time`, ignores changes to the clock.
                started = None if process.status() == psutil.STATUS_ZOMBIE else str(hash(process))
                return _Process(process.ppid(), started)
            except psutil.NoSuchProcess:
                return None
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return None
    except PermissionError:
        pass
    return _Process(0, "running")


def _has_marker(pid: int) -> bool:
    """Another user's process does not show its environment, and no call of ours started it."""
    if sys.platform == "darwin":
        import psutil

        with suppress(psutil.Error, OSError):
            return MARKER in psutil.Process(pid).environ()
    with suppress(OSError):
        return f"\0{MARKER}=".encode() in b"\0" + Path(f"/proc/{pid}/environ").read_bytes()
    return False
