"""Bytes from one socket to another, unread. On Linux they never leave the kernel."""

import errno
import fcntl
import os
import socket
from collections.abc import Callable
from contextlib import suppress

from egressproxy.net.sockets import ready

_PIPE = 1024 * 1024
_COPY = 256 * 1024
_TURN = 4 * _PIPE
"""How much one relay moves before it lets the others run."""
CAN_SPLICE = hasattr(os, "splice")
_NO_SPLICE = (errno.ENOSYS, errno.EINVAL, errno.EPERM, errno.EOPNOTSUPP)
"""What a kernel or a system-call filter answers when it does not splice sockets."""

Count = Callable[[int], None]


async def pump(source: socket.socket, sink: socket.socket, count: Count, *, splice: bool = CAN_SPLICE) -> None:
    """Move bytes until the source ends, then pass that end on. `count` sees each amount before it is sent."""
    if not (splice and await _splice(source, sink, count)):
        await _copy(source, sink, count)
    with suppress(OSError):
        sink.shutdown(socket.SHUT_WR)


async def _copy(source: socket.socket, sink: socket.socket, count: Count) -> None:
    while True:
        await ready(source)
        try:
            data = memoryview(source.recv(_COPY))
        except BlockingIOError:
            continue
        if not data:
            return
        count(len(data))
        while data:
            try:
                data = data[sink.send(data) :]
            except BlockingIOError:
                await ready(sink, write=True)


class _Pipes:
    """A pipe is borrowed only while bytes are in it, so an idle tunnel costs two descriptors and not six."""

    def __init__(self) -> None:
        self._free: list[tuple[int, int]] = []

    def take(self) -> tuple[int, int]:
        if self._free:
            return self._free.pop()
        pipe = os.pipe()
        with suppress(OSError):  # Past the user's quota, a pipe keeps its small size.
            fcntl.fcntl(pipe[1], fcntl.F_SETPIPE_SZ, _PIPE)
        return pipe

    def give(self, pipe: tuple[int, int], *, empty: bool) -> None:
        if empty and len(self._free) < 4:
            self._free.append(pipe)
        else:
            os.close(pipe[0])
            os.close(pipe[1])


_pipes = _Pipes()


async def _splice(source: socket.socket, sink: socket.socket, count: Count) -> bool:
    """Returns False, with no byte lost, if the rest must be copied."""
    flags = os.SPLICE_F_MOVE | os.SPLICE_F_NONBLOCK
    while True:
        await ready(source)
        try:
            pipe, waiting, moved = _pipes.take(), 0, 0
        except OSError:
            return False  # No descriptor is left for a pipe.
        try:
            while moved < _TURN:
                try:
                    waiting = os.splice(source.fileno(), pipe[1], _PIPE, flags=flags)
                except BlockingIOError:
                    break
                except OSError as error:
                    if error.errno in _NO_SPLICE:
                        return False
                    raise
                if not waiting:
                    return True
                count(waiting)
                moved += waiting
                while waiting:
                    try:
                        waiting -= os.splice(pipe[0], sink.fileno(), waiting, flags=flags)
                    except BlockingIOError:
                        await ready(sink, write=True)
        finally:
            _pipes.give(pipe, empty=not waiting)
