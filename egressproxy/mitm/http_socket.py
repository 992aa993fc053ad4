"""One socket and the state machine that speaks its protocol."""

import asyncio
from collections.abc import Callable, Iterator
from itertools import groupby
from typing import Any, Protocol, cast

from mitmproxy.connection import Connection, ConnectionState
from mitmproxy.proxy import commands, events
from mitmproxy.proxy.layers.http._base import ReceiveHttp
from mitmproxy.proxy.layers.http._events import RequestData, ResponseData

from egressproxy.mitm.codecs import Unreadable
from egressproxy.net.sockets import never_read_ahead

_WRITE_BUFFER = 256 * 1024
_CLOSE_SECONDS = 60


class _Gone(asyncio.Transport):
    def is_closing(self) -> bool:
        return True

    def abort(self) -> None:
        pass


_GONE = _Gone()


class Owner(Protocol):
    """The client connection that a socket serves, on either side."""

    def attach(self, peer: "HttpSocket") -> None: ...
    def detach(self, peer: "HttpSocket") -> None: ...
    def step(self, action: Callable[..., object], *arguments: Any) -> None: ...
    def deliver(self, peer: "HttpSocket", event: Any) -> None: ...
    def reject(self, status: int, reason: str) -> None: ...
    def regulate(self) -> None: ...


class HttpSocket(asyncio.Protocol):
    transport: asyncio.Transport
    codec: Any

    def __init__(self, owner: Owner, connection: Connection, key: object = None, *, http2: bool = False) -> None:
        self._owner, self.connection = owner, connection
        self.key = key
        """For an upstream peer, what a request must have in common with it to reuse it."""
        self.http2 = http2
        """Without TLS, this is known beforehand."""
        self.asked_for_certificate = False
        self.answered = False
        """Whether an origin has begun a response on this connection."""
        self.on_answer: Callable[[], None] | None = None
        """Is called once, at the first response."""
        self.hung_up = False
        self.open = False
        self.congested = False
        self.output: list[bytes] = []
        self._reading = True
        self._close_timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self.transport.set_write_buffer_limits(high=_WRITE_BUFFER)
        tls = transport.get_extra_info("ssl_object")
        if tls is not None and self.key is not None:
            never_read_ahead(transport)
        if tls is not None:
            self.http2 = tls.selected_alpn_protocol() == "h2"
        self.open, self.connection.state = True, ConnectionState.OPEN
        self._owner.attach(self)
        self._owner.step(self.handle, events.Start())

    def data_received(self, data: bytes) -> None:
        if self.open:
            self._owner.step(self.handle, events.DataReceived(self.connection, data))

    def eof_received(self) -> None:
        self._ended()

    def connection_lost(self, exc: Exception | None) -> None:
        if self._close_timer:
            self._close_timer.cancel()
        # A socket and its owner refer to each other, so the TLS buffers would otherwise wait for a full collection.
        self.transport, self.congested, self.on_answer = _GONE, False, None
        self._ended()
        self._owner.step(self._owner.detach, self)

    def _ended(self) -> None:
        if self.open:
            self.open, self.hung_up, self.connection.state = False, True, ConnectionState.CLOSED
            self._owner.step(self.handle, events.ConnectionClosed(self.connection))

    def pause_writing(self) -> None:
        self.congested = True

    def resume_writing(self) -> None:
        self.congested = False
        self._owner.regulate()

    def handle(self, event: events.Event) -> None:
        """The state machine runs to its end first, since what it reports may lead straight back into it."""
        received = []
        for command in list(self.codec._handle_event(event)):
            if type(command) is ReceiveHttp:
                received.append(command.event)
            elif isinstance(command, commands.SendData):
                self.output.append(command.data)
            elif isinstance(command, Unreadable):
                self._owner.reject(command.status, command.reason)
            elif isinstance(command, commands.CloseConnection) and not getattr(command, "half_close", False):
                self.close()
        for report in _joined(received) if len(received) > 3 else received:
            self._owner.deliver(self, report)

    def send(self, event: events.Event) -> None:
        if self.open:
            self.handle(event)

    def flush(self) -> None:
        output, self.output = self.output, []
        if output and not self.transport.is_closing():
            self.transport.write(output[0] if len(output) == 1 else b"".join(output))

    def read(self, wanted: bool) -> None:
        if wanted != self._reading and not self.transport.is_closing():
            self._reading = wanted
            (self.transport.resume_reading if wanted else self.transport.pause_reading)()

    def close(self, linger: float = 0) -> None:
        """Close once all is sent. While it lingers, input is thrown away, so that no reset destroys the last answer."""
        self.flush()
        self.open, self.connection.state = False, ConnectionState.CLOSED
        if self._close_timer or self.transport.is_closing():
            return
        self.read(True)
        loop = asyncio.get_running_loop()
        if linger:
            if self.transport.can_write_eof():
                self.transport.write_eof()
            self._close_timer = loop.call_later(linger, self.transport.abort)
        else:
            self.transport.close()
            self._close_timer = loop.call_later(_CLOSE_SECONDS, self.transport.abort)

    def abort(self) -> None:
        """Close now, and drop what was not sent."""
        self.output.clear()
        self.open, self.connection.state = False, ConnectionState.CLOSED
        self.transport.abort()


def _joined(reports: list[Any]) -> Iterator[Any]:
    """Pieces of one body that arrived together go on as one, since each costs a walk through the checks and a frame."""
    for (kind, stream_id), run in groupby(reports, lambda report: (type(report), report.stream_id)):
        if kind is RequestData or kind is ResponseData:
            yield kind(stream_id, b"".join(report.data for report in run))
        else:
            yield from run
