"""The listener: accepts connections, holds their number within the limit, and closes those that have stalled.

Past the limit there is a reserve, which is shared out by call, so that one call cannot lock the others out.
"""

import asyncio
import logging
import re
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import TYPE_CHECKING

from egressproxy.addons.chain import Chain
from egressproxy.calls.identity import SandboxInfo
from egressproxy.engine import handshake
from egressproxy.exchange.message import error_reply
from egressproxy.fair import Party, Slots, turns
from egressproxy.net.sockets import END_OF_HEAD, keep_alive, peek

if TYPE_CHECKING:
    from egressproxy.engine.connection import Connection

log = logging.getLogger(__name__)

_NO_SANDBOX = SandboxInfo()
_EVICTION_AGE = 1.0
_SEARCH_EVERY = 0.05
_LARGEST_BATCH = 64
_NAMING_SECONDS = 1.0
_STARTS_WITH_A_HEAD = re.compile(rb"[\r\nA-Za-z]")
_QUIET_SECONDS = 0.5
"""In a drain, a connection that has carried nothing for this long is not about to."""


@cache
def connection_class() -> "type[Connection]":
    """mitmproxy's protocols take a sixth of a private proxy's start, and its command may make no connection."""
    from egressproxy.engine.connection import Connection

    return Connection


class Acceptor:
    def __init__(self, chain: Chain, most_connections: int) -> None:
        """`most_connections` is what the descriptor limit leaves room for; the policy may set fewer."""
        self._chain, self._most_unnamed = chain, min(2 * _LARGEST_BATCH, most_connections // 8)
        self._most = most_connections - self._most_unnamed
        self._reserve = Slots(0)
        self._in_reserve: dict[asyncio.Task[None], Party] = {}
        self._unnamed: dict[asyncio.Task[Party], None] = {}
        """Those that came past the limit, and have yet to say whose they are."""
        self._none_idle_until = 0.0
        self._listeners: list[socket.socket] = []
        self._open: dict[asyncio.Task[None], tuple[float, Connection]] = {}

    @property
    def connections(self) -> int:
        return len(self._open)

    def listen(self, listener: socket.socket) -> None:
        listener.setblocking(False)
        self._listeners.append(listener)
        self._watch(listener)

    def _watch(self, listener: socket.socket) -> None:
        if listener in self._listeners:
            asyncio.get_running_loop().add_reader(listener.fileno(), self._accept_some, listener)

    def _accept_some(self, listener: socket.socket) -> None:
        """Few at a time, so that workers that share the socket share the load, but more as passes get longer."""
        # A request outlives a client that hangs up, so the limit on connections alone does not bound those that wait.
        batch = 1 if turns().waiting > self._limit else 1 + len(self._open) // 16
        try:
            for _ in range(min(batch, _LARGEST_BATCH)):
                self.accept(listener.accept()[0])
        except (BlockingIOError, ConnectionError):
            pass
        except OSError as error:
            log.error("Cannot accept a connection: %s", error.strerror)
            loop = asyncio.get_running_loop()
            loop.remove_reader(listener.fileno())
            loop.call_later(0.5, self._watch, listener)

    def accept(self, sock: socket.socket, sandbox: SandboxInfo = _NO_SANDBOX) -> None:
        """Take over a connected socket."""
        sock.setblocking(False)
        turns().make_way()
        if len(self._open) - self._reserve.taken < self._limit or self._evict():
            self._serve(sock, sandbox)
            return
        self._reserve.count = self._limit // 4
        if self._reserve.taken >= self._reserve.count:
            self._turn_away(sock)
            return
        if len(self._unnamed) >= self._most_unnamed:
            del self._unnamed[oldest := next(iter(self._unnamed))]
            oldest.cancel()
        naming = asyncio.create_task(_party(sock, sandbox))
        self._unnamed[naming] = None
        naming.add_done_callback(lambda _: self._named(naming, sock, sandbox))

    @property
    def _limit(self) -> int:
        return min(self._most * 4 // 5, self._chain.services.policy.limits.connections)

    def _named(self, naming: asyncio.Task[Party], sock: socket.socket, sandbox: SandboxInfo) -> None:
        self._unnamed.pop(naming, None)
        if naming.cancelled() or naming.exception() or not self._reserve.try_take(party := naming.result()):
            self._turn_away(sock)
        elif task := self._serve(sock, sandbox):
            self._in_reserve[task] = party
        else:
            self._reserve.give(party)

    def _turn_away(self, sock: socket.socket) -> None:
        with sock, suppress(OSError):
            sock.send(error_reply(503, f"the proxy has reached its limit of {self._limit} connections").closing())
            sock.recv(65536)

    def _serve(self, sock: socket.socket, sandbox: SandboxInfo) -> asyncio.Task[None] | None:
        keep_alive(sock)
        try:
            connection = connection_class()(sock, sandbox, self._chain)
        except OSError:
            sock.close()
            return None
        task = asyncio.create_task(connection.serve())
        self._open[task] = time.monotonic(), connection
        task.add_done_callback(self._ended)
        return task

    def _evict(self) -> bool:
        """Close the oldest connection that carries nothing, so that idle and slow clients cannot lock others out."""
        now = time.monotonic()
        if now < self._none_idle_until:
            return False
        for task, (accepted, connection) in self._open.items():
            if accepted > now - _EVICTION_AGE:
                break
            if connection.idle:
                in_reserve = task in self._in_reserve
                self._forget(task)
                return task.cancel() and not in_reserve
        self._none_idle_until = now + _SEARCH_EVERY
        return False

    def _forget(self, task: asyncio.Task[None]) -> None:
        self._open.pop(task, None)
        if task in self._in_reserve:
            self._reserve.give(self._in_reserve.pop(task))

    def _ended(self, task: asyncio.Task[None]) -> None:
        self._forget(task)
        if not task.cancelled() and task.exception():
            log.error("A connection failed and is closed", exc_info=task.exception())

    def sweep(self) -> None:
        now, limits = time.monotonic(), self._chain.services.policy.limits
        for task, (_, connection) in list(self._open.items()):
            if connection.overdue(now, limits):
                task.cancel()

    async def drain(self, seconds: Callable[[], float]) -> None:
        """Take no more connections, give open requests this long to finish, then close all. The time may change."""
        while self._listeners:
            listener = self._listeners.pop()
            asyncio.get_running_loop().remove_reader(listener.fileno())
            listener.close()
        for naming in self._unnamed:
            naming.cancel()
        started = time.monotonic()
        last_busy = dict.fromkeys((connection for _, connection in self._open.values()), started)
        while self._open and last_busy and (now := time.monotonic()) < started + seconds():
            for connection, since in list(last_busy.items()):
                if connection.wind_down():
                    last_busy[connection] = now
                elif now - since > _QUIET_SECONDS:
                    connection.close_gently()
                    del last_busy[connection]
            await asyncio.sleep(0.05)
        for _, connection in self._open.values():
            connection.close_gently()
        if self._open:
            await asyncio.wait(self._open, timeout=min(0.25, seconds()))
        for task in self._open:
            task.cancel()
        if self._open:
            await asyncio.wait(self._open)


async def _party(sock: socket.socket, sandbox: SandboxInfo) -> Party:
    """By the login in its first head, which stays unread and is checked later."""
    if sandbox.tool:
        return sandbox.tool, sandbox.session, sandbox.call_id
    async with asyncio.timeout(_NAMING_SECONDS):
        first = await peek(sock, lambda data: END_OF_HEAD.search(data) or not _STARTS_WITH_A_HEAD.match(data))
    return handshake.claimed_party(sock, first)
