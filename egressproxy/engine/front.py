"""The listener: accepts connections, holds their number within the limit, and closes those that have stalled."""

import asyncio
import logging
import socket
import time
from collections.abc import Callable
from contextlib import suppress

from egressproxy.calls.identity import Arrival
from egressproxy.engine.visit import Visit
from egressproxy.mitm.link import Addon
from egressproxy.net.sockets import keep_alive
from egressproxy.pipeline.core import Pipeline
from egressproxy.pipeline.message import error_reply

log = logging.getLogger(__name__)

_NO_ARRIVAL = Arrival()
_EVICTION_AGE = 1.0
_QUIET_SECONDS = 0.5
"""In a drain, a connection that has carried nothing for this long is not about to."""


class Front:
    def __init__(self, pipeline: Pipeline, addon: Addon, most_connections: int) -> None:
        """`most_connections` is what the descriptor limit leaves room for; the policy may set fewer."""
        self._pipeline, self._addon, self._most = pipeline, addon, most_connections
        self._listeners: list[socket.socket] = []
        self._visits: dict[asyncio.Task[None], tuple[float, Visit]] = {}

    @property
    def connections(self) -> int:
        return len(self._visits)

    def listen(self, listener: socket.socket) -> None:
        listener.setblocking(False)
        self._listeners.append(listener)
        self._watch(listener)

    def _watch(self, listener: socket.socket) -> None:
        if listener in self._listeners:
            asyncio.get_running_loop().add_reader(listener.fileno(), self._accept_one, listener)

    def _accept_one(self, listener: socket.socket) -> None:
        """One for each turn of the loop, so that workers that share the socket share the load."""
        try:
            self.accept(listener.accept()[0])
        except (BlockingIOError, ConnectionError):
            pass
        except OSError as error:
            log.error("Cannot accept a connection: %s", error.strerror)
            loop = asyncio.get_running_loop()
            loop.remove_reader(listener.fileno())
            loop.call_later(0.5, self._watch, listener)

    def accept(self, sock: socket.socket, arrival: Arrival = _NO_ARRIVAL) -> None:
        """Take over a connected socket."""
        sock.setblocking(False)
        limit = min(self._most, self._pipeline.services.policy.limits.connections)
        if len(self._visits) >= limit and not self._evict():
            with sock, suppress(OSError):
                sock.send(error_reply(503, f"the proxy has reached its limit of {limit} connections").closing())
                sock.recv(65536)
            return
        keep_alive(sock)
        try:
            visit = Visit(sock, arrival, self._pipeline, self._addon)
        except OSError:
            sock.close()
            return
        task = asyncio.create_task(visit.serve())
        self._visits[task] = time.monotonic(), visit
        task.add_done_callback(self._ended)

    def _evict(self) -> bool:
        """Close the oldest connection that carries nothing, so that idle and slow clients cannot lock others out."""
        settled = time.monotonic() - _EVICTION_AGE
        for task, (accepted, visit) in self._visits.items():
            if accepted > settled:
                break
            if visit.idle:
                del self._visits[task]
                return task.cancel()
        return False

    def _ended(self, task: asyncio.Task[None]) -> None:
        self._visits.pop(task, None)
        if not task.cancelled() and task.exception():
            log.error("A connection failed and is closed", exc_info=task.exception())

    def sweep(self) -> None:
        now, limits = time.monotonic(), self._pipeline.services.policy.limits
        for task, (_, visit) in list(self._visits.items()):
            if visit.overdue(now, limits):
                task.cancel()

    async def drain(self, seconds: Callable[[], float]) -> None:
        """Take no more connections, give open requests this long to finish, then close all. The time may change."""
        while self._listeners:
            listener = self._listeners.pop()
            asyncio.get_running_loop().remove_reader(listener.fileno())
            listener.close()
        started = time.monotonic()
        last_busy = dict.fromkeys((visit for _, visit in self._visits.values()), started)
        while self._visits and last_busy and (now := time.monotonic()) < started + seconds():
            for visit, since in list(last_busy.items()):
                if visit.wind_down():
                    last_busy[visit] = now
                elif now - since > _QUIET_SECONDS:
                    visit.close_gently()
                    del last_busy[visit]
            await asyncio.sleep(0.05)
        for _, visit in self._visits.values():
            visit.close_gently()
        if self._visits:
            await asyncio.wait(self._visits, timeout=min(0.25, seconds()))
        for task in self._visits:
            task.cancel()
        if self._visits:
            await asyncio.wait(self._visits)
