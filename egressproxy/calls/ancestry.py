"""Was a process started from inside a call? Outside isolation this stops a careless agent, not a determined one."""

import os
import socket
import struct
from pathlib import Path

MARKER = "EGRESSPROXY_CALL"
"""In the environment of every command that runs as a call."""


def inside_call(pid: int) -> bool:
    """Ancestors count too, so that `env -i` does not hide the marker."""
    if pid == os.getpid() and MARKER in os.environ:
        return True
    while pid > 1 and (status := _status(pid)):
        try:
            if f"\0{MARKER}=".encode() in b"\0" + Path(f"/proc/{pid}/environ").read_bytes():
                return True
        except OSError:
            pass  # Another user's process, which no call of ours started.
        pid = int(status[1])
    return False


def peer_pid(link: socket.socket | None) -> int | None:
    if link is None or link.family != socket.AF_UNIX or not hasattr(socket, "SO_PEERCRED"):
        return None
    return int(struct.unpack("3i", link.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))[0]) or None


def fingerprint(pid: int) -> str | None:
    """What tells this process from a later one with its id, or None when it is gone."""
    if os.path.isdir("/proc/self"):
        status = _status(pid)
        return status[19] if status and status[0] != "Z" else None
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return None
    except PermissionError:
        pass
    return "running"


def _status(pid: int) -> list[str] | None:
    """The fields of /proc/PID/stat that follow the command's name."""
    try:
        return Path(f"/proc/{pid}/stat").read_text(errors="replace").rpartition(")")[2].split()
    except OSError:
        return None
