"""One inspected client connection: its requests, its upstream connections, and the back-pressure between them."""

import asyncio
import logging
import socket
import ssl
import time
from collections.abc import Callable
from functools import partial
from typing import Any, Protocol

from mitmproxy.connection import Client, Server
from mitmproxy.proxy.layers.http._events import RequestHeaders, ResponseHeaders

from egressproxy.addons.chain import Chain
from egressproxy.exchange.exchange import ClientInfo, Exchange
from egressproxy.exchange.message import error_reply
from egressproxy.fair import opening_descriptor, short_of_descriptors
from egressproxy.mitm import codecs
from egressproxy.mitm.http_socket import HttpSocket
from egressproxy.net.client_certificates import why_ended
from egressproxy.net.door import Route
from egressproxy.net.failure import UpstreamFailure
from egressproxy.net.resumption import Sessions
from egressproxy.net.sockets import peek
from egressproxy.net.trust import WATCHED, Handshake, client_context
from egressproxy.policy.names import join_authority
from egressproxy.policy.sections.limits import Limits

log = logging.getLogger(__name__)

_BACKLOG = 512 * 1024
_HARD_BACKLOG = 16 * 1024 * 1024
_MAX_UNDECIDED = 5 * codecs.MAX_STREAMS
_CLOSED_BY_US = "the proxy closed the connection"
_MAX_IDLE = 8
_HTTP2_PREFACE = b"PRI * HTTP/2.0\r\n"
_SESSIONS = Sessions()


class OpenRequest(Protocol):
    """What a connection needs of the `Stream` that carries one request."""

    id: int
    upstream: HttpSocket | None
    collecting: asyncio.Future[None] | None

    @property
    def has_messages(self) -> bool:
        """Whether WebSocket messages, or the end of an answered body, have yet to be checked and sent."""

    def from_client(self, event: Any) -> None: ...
    def from_upstream(self, event: Any) -> None: ...
    def upstream_failed(self, reason: str) -> None: ...
    def client_left(self, reason: str) -> None: ...


class HttpConnection:
    def __init__(
        self,
        sock: socket.socket,
        info: ClientInfo,
        chain: Chain,
        new_stream: Callable[["HttpConnection", RequestHeaders], OpenRequest],
    ) -> None:
        self.info, self.chain, self._new_stream = info, chain, new_stream
        self._sock = sock
        self.connection = Client(peername=sock.getpeername()[:2], sockname=sock.getsockname()[:2], sni=info.sni)
        self.no_server = Server(address=None)
        self.client = HttpSocket(self, self.connection)
        self.pool = Pool(self)
        self.streams: dict[int, OpenRequest] = {}
        self.requests = 0
        self.fault: str | None = None
        """Why what the client sent could not be read as a request."""
        self.undecided = 0
        """Requests that await their verdict. A cancelled one does too, though HTTP/2's limit no longer counts it."""
        self.queued = 0
        """Request bytes that wait for a verdict or a connection."""
        self.held = 0
        """Request bytes that are collected to be checked whole."""
        self._why_closed = "the client disconnected"
        self.closing = False
        """The proxy is stopping, so the connection ends with the requests that it carries."""
        self._outliving = False
        """The client has hung up, and its last messages are still on their way."""
        self._writable = asyncio.Event()
        self._closed = asyncio.Event()
        self._depth = 0
        self._active = time.monotonic()
        self._head_since: float | None = self._active

    async def serve(self, tls: ssl.SSLContext | None) -> None:
        """Return when the client and its messages have gone. Raises OSError if the TLS handshake fails."""
        if tls is None and self.info.authority:
            self.client.http2 = await _begins_http2(self._sock)
        await asyncio.get_running_loop().connect_accepted_socket(lambda: self.client, self._sock, ssl=tls)
        try:
            await self._closed.wait()
        finally:
            if not self._closed.is_set():
                self._why_closed = _CLOSED_BY_US
                self.client.abort()
                if self._outliving:
                    self.step(self._close)

    def attach(self, peer: HttpSocket) -> None:
        if peer is self.client:
            kind: Any = codecs.Http2Server if peer.http2 else codecs.Http1Server
            peer.codec = kind(codecs.context(self.connection, self.no_server))
        else:
            assert isinstance(peer.connection, Server)
            kind = codecs.Http2Client if peer.http2 else codecs.Http1Client
            peer.codec = kind(codecs.context(self.connection, peer.connection))
            self.pool.peers.append(peer)
            if self._closed.is_set():
                peer.abort()

    def detach(self, peer: HttpSocket) -> None:
        if peer is not self.client:
            self.pool.peers.remove(peer)
            for stream in [stream for stream in self.streams.values() if stream.upstream is peer]:
                stream.upstream_failed("it closed the connection")
            return
        # A client need not wait for an answer to its last messages. Until they are sent, its connection still counts.
        was_cut = not peer.hung_up and self._why_closed == _CLOSED_BY_US
        self._outliving = not was_cut and any(stream.has_messages for stream in self.streams.values())
        if not self._outliving:
            self._close()

    def _close(self) -> None:
        self._outliving = False
        self._closed.set()
        for stream in list(self.streams.values()):
            stream.client_left(self._why_closed)
        for upstream in list(self.pool.peers):
            upstream.close()

    def step(self, action: Callable[..., object], *arguments: Any) -> None:
        """Run something that may produce output. Each peer then gets one write, and back-pressure is renewed."""
        self._depth += 1
        try:
            action(*arguments)
        except Exception:
            log.exception("The connection from %s failed and is closed", self.info.address)
            self.abort()
        finally:
            self._depth -= 1
        if self._depth == 0:
            self._active = time.monotonic()
            if self.client.output:
                self.client.flush()
            for peer in self.pool.peers:
                if peer.output:
                    peer.flush()
            self.regulate()
            if self.closing and self.client.http2 and not (self.streams or self.unsent()):
                self.close_gently()

    def deliver(self, peer: HttpSocket, event: Any) -> None:
        if peer is self.client and type(event) is RequestHeaders:
            if self.undecided >= _MAX_UNDECIDED:
                self.abort()
                return
            self.requests += 1
            self._head_since = None
            self.streams[event.stream_id] = self._new_stream(self, event)
        elif stream := self.streams.get(event.stream_id):
            if peer is self.client:
                stream.from_client(event)
            elif peer is stream.upstream:
                if peer.on_answer and type(event) is ResponseHeaders:
                    on_answer, peer.on_answer = peer.on_answer, None
                    on_answer()
                stream.from_upstream(event)

    def forget(self, stream: OpenRequest) -> None:
        self.streams.pop(stream.id, None)
        self.client.codec.forget(stream.id)
        if self._outliving and not self.streams:
            self._close()

    def reject(self, status: int, reason: str) -> None:
        self.fault = reason
        self.client.output.append(error_reply(status, self.chain.services.trace.redactor.text(reason)).closing())
        self.client.close(linger=1)

    def unsent(self) -> int:
        return int(self.client.codec.unsent()) if self.client.open else 0

    def close_gently(self) -> None:
        """Let the end of a last response reach the client first."""
        if self.client.open:
            self._why_closed = _CLOSED_BY_US
            if self.client.http2:
                self.client.output.append(self.client.codec.go_away())
            self.client.close()

    def abort(self) -> None:
        self._why_closed = _CLOSED_BY_US
        for peer in (self.client, *self.pool.peers):
            peer.abort()

    def regulate(self) -> None:
        """Read from one side only as fast as the other side takes it."""
        client, peers = self.client, self.pool.peers
        if not client.open:
            return
        to_client = client.codec.unsent()
        to_servers = sum(peer.codec.unsent() for peer in peers if peer.http2)
        client_full = client.congested or to_client > _BACKLOG
        servers_full = to_servers > _BACKLOG
        if to_client > _BACKLOG and servers_full:
            # Each waits for a window update that only reading can bring, so read on up to a hard limit.
            client_full, servers_full = client.congested, False
            if to_client + to_servers > _HARD_BACKLOG:
                self.abort()
        all_stop = client_full and (client.congested or to_client > _HARD_BACKLOG // 4)
        if client_full and not all_stop:
            # A client may leave one response unread until it has another, so the others must go on.
            self.pool.stalled = {stream.upstream for stream in self.streams.values() if client.codec.waits(stream.id)}
        elif self.pool.stalled:
            self.pool.stalled = set()
        for peer in peers:
            if peer.open:
                peer.read(not (all_stop or peer in self.pool.stalled))
                servers_full = servers_full or peer.congested
        # A client that sends requests and reads no answers must stall too.
        hoarding = client.congested and client.transport.get_write_buffer_size() > _HARD_BACKLOG // 4
        if to_client > _HARD_BACKLOG:
            self.abort()
        client.read(not (servers_full or hoarding or self.queued + client.codec.unparsed() > _BACKLOG))
        (self._writable.clear if client_full else self._writable.set)()

    async def writable(self) -> None:
        await self._writable.wait()

    @property
    def idle(self) -> bool:
        """Whether closing it now would cut off no request that was let through."""
        return all(stream.collecting for stream in self.streams.values())

    def overdue(self, now: float, limits: Limits) -> bool:
        if not self.idle:
            return now - self._active > limits.idle_timeout
        if self.streams:
            return now - self._active > limits.header_timeout
        if self._head_since is None and self.client.open and self.client.codec.unparsed():
            self._head_since = now
        if self._head_since is not None:
            return now - self._head_since > limits.header_timeout
        return now - self._active > limits.keepalive_timeout


async def _begins_http2(sock: socket.socket) -> bool:
    """Whether the client speaks HTTP/2 without TLS, as gRPC does on an insecure channel."""
    size = len(_HTTP2_PREFACE)
    try:
        first = await peek(sock, lambda data: len(data) >= size or not _HTTP2_PREFACE.startswith(data))
    except BaseException:
        sock.close()
        raise
    return first.startswith(_HTTP2_PREFACE)


class Pool:
    """The upstream connections of one client connection. They are never shared between clients."""

    def __init__(self, owner: HttpConnection) -> None:
        self._owner = owner
        self.stalled: set[HttpSocket | None] = set()
        """Those that are not read, because the client is not taking a response that they carry."""
        self.peers: list[HttpSocket] = []
        self._first: dict[object, asyncio.Event] = {}
        self._http1_only: set[tuple[str, int]] = set()

    def require_http1(self, route: Route) -> None:
        """The origin turned a request down for coming over HTTP/2, so later ones go over HTTP/1.1 at once."""
        self._http1_only.add((route.host, route.port))

    def _may_use_http2(self, route: Route) -> bool:
        # HTTP/2 is offered only on behalf of a client that speaks it, so nothing has to be translated up.
        return self._owner.client.http2 and (route.host, route.port) not in self._http1_only

    def idle(self, route: Route, ex: Exchange) -> HttpSocket | None:
        key = _key(route, ex)
        for peer in self.peers:
            fits = peer.open and peer.key == key and (not peer.http2 or self._may_use_http2(route))
            if fits and peer.codec.has_room() and peer not in self.stalled:
                return peer
        return None

    async def acquire(self, route: Route, ex: Exchange) -> HttpSocket:
        key = _key(route, ex)
        if key in self._first:
            # If the connection that is being made speaks HTTP/2, it can carry this request too.
            await self._first[key].wait()
            if peer := self.idle(route, ex):
                return peer
        elif not any(peer.key == key for peer in self.peers):
            self._first[key] = asyncio.Event()
            try:
                return await self._open(route, ex)
            finally:
                self._first.pop(key).set()
        return await self._open(route, ex)

    async def _open(self, route: Route, ex: Exchange) -> HttpSocket:
        busy = {stream.upstream for stream in self._owner.streams.values()}
        for unused in [peer for peer in self.peers if peer.open and peer not in busy][:-_MAX_IDLE]:
            unused.close()
        # The limit on connections counts one upstream for each, and HTTP/2 can ask for a hundred.
        if self.peers and len(self._owner.streams) > 1 and short_of_descriptors():
            raise UpstreamFailure("the proxy is near its limit on open files; send fewer requests at once", 503)
        secure, http2, certificate = ex.target.scheme == "https", self._may_use_http2(route), ex.client_certificate
        context = None
        if secure:
            context = (
                certificate.contexts[http2] if certificate else client_context(route.policy.tls.upstream_ca, http2)
            )
        # Without TLS nothing is negotiated, so only a client that took the origin to speak HTTP/2 can vouch for that.
        prior_knowledge = http2 and not (secure or self._owner.info.secure)
        with opening_descriptor():
            sock = await self._owner.chain.services.door.open(route, plain_http=not (secure or prior_knowledge))
        # Callers with no credential cannot be told apart, so they resume nothing.
        resumable = secure and ex.identity.key and not certificate
        session_key, began = (ex.identity, route.host, route.port, context), time.time()
        offered = _SESSIONS.find(session_key) if resumable else None
        WATCHED.set(handshake := Handshake(offered))
        try:
            server = Server(address=(route.host, route.port), peername=sock.getpeername()[:2], tls=secure)
            peer = HttpSocket(self._owner, server, _key(route, ex), http2=prior_knowledge)
            async with asyncio.timeout(route.policy.limits.connect_timeout):
                await asyncio.get_running_loop().create_connection(
                    lambda: peer, sock=sock, ssl=context, server_hostname=route.host if secure else None
                )
            if not peer.open:
                raise ConnectionError("it was closed at once")
        except OSError as error:
            if offered:
                _SESSIONS.turned_down(session_key)
                if not isinstance(error, TimeoutError):
                    # The client did not ask to resume, so an origin that fails at it must not fail the request.
                    return await self._open(route, ex)
            if handshake.asked_for_certificate and not isinstance(error, ssl.SSLCertVerificationError | TimeoutError):
                raise UpstreamFailure(why_ended(certificate, ex.target.authority, ex.tool)) from None
            raise UpstreamFailure.of(error, join_authority(route.host, route.port)) from None
        finally:
            handshake.session = None
        peer.asked_for_certificate = handshake.asked_for_certificate
        tls = peer.transport.get_extra_info("ssl_object")
        if offered and not tls.session_reused:
            _SESSIONS.turned_down(session_key)
        elif resumable and not peer.asked_for_certificate:
            peer.on_answer = partial(_SESSIONS.keep, session_key, tls, began)
        return peer


def _key(route: Route, ex: Exchange) -> object:
    """With the policy in it, a connection is not reused once the policy that vetted its address is gone.

    One client connection can carry the requests of several tools, so the client certificate is part of it too.
    """
    return route.host, route.port, ex.target.scheme, route.policy, ex.client_certificate
