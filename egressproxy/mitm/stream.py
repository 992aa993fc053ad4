"""One request from its head to its last byte.

It is forwarded only along the route that the addons set once the verdict is committed. No body is kept, except one
small enough to be checked whole, or one that a site's addon asks for.
"""

import asyncio
from contextlib import suppress
from enum import Enum, auto
from typing import Any

from mitmproxy import http
from mitmproxy.flow import Error
from mitmproxy.proxy.layers.http import _events as events

from egressproxy.addons.identity import NeedsCredential
from egressproxy.addons.site import SiteAddon, has_hook
from egressproxy.exchange.exchange import HELD_BODY, RESPONDER_BODY, Exchange, attach, through
from egressproxy.exchange.message import Reply
from egressproxy.exchange.sharing import admit, filtering, party_of
from egressproxy.fair import PARTY, Work, at_once
from egressproxy.mitm import flows, grpc, site_hooks
from egressproxy.mitm.backlog import Backlog
from egressproxy.mitm.codecs import HTTP1_REQUIRED, NOT_TAKEN, unquoted
from egressproxy.mitm.connection import HttpConnection
from egressproxy.mitm.http_socket import HttpSocket
from egressproxy.mitm.websocket import WebSocketRelay
from egressproxy.net.client_certificates import remedy, why_ended
from egressproxy.net.failure import UpstreamFailure
from egressproxy.net.sloppy import fit_for_http2
from egressproxy.refusal import Refusal, Refused, Violation

_CONTINUE = http.Response(b"HTTP/1.1", 100, b"Continue", http.Headers(), None, None, 0, None)
_MAY_LACK_CERTIFICATE = (400, 401, 403, 496)


class _Body(Enum):
    """How far the client is with the request's body."""

    AWAITS_CONTINUE = auto()
    ARRIVING = auto()
    ENDED = auto()


class _Answer(Enum):
    NOT_BEGUN = auto()
    BEGUN = auto()
    EARLY = auto()
    """The origin has accepted the request and answered in full, and the rest of the body is still on its way to it."""
    OVER = auto()
    """It was sent whole, or one side has gone."""


class _Try(Enum):
    """Which connection the request went out on."""

    NEW = auto()
    REUSED = auto()
    SECOND = auto()


class Stream:
    def __init__(self, conn: HttpConnection, head: events.RequestHeaders) -> None:
        self.conn, self.id, self._chain = conn, head.stream_id, conn.chain
        self.flow = http.HTTPFlow(conn.connection, conn.no_server, live=True)
        self.flow.request = head.request
        self.ex = flows.read_request(head.request, conn.info, conn.chain.services.policy, not head.end_stream)
        attach(self.flow, self.ex)
        self.ex.keep_waiting = self._keep_waiting
        self.upstream: HttpSocket | None = None
        self.collecting: asyncio.Future[None] | None = None
        self._chunks: list[bytes] | None = []
        """The body so far. None once it is passed on or thrown away as it comes."""
        self._held = self._queued = self._received = 0
        self._declared = None if self.ex.flaw else self.ex.headers.get("content-length") or None
        expects = not head.end_stream and "expect" in head.request.headers
        self._body = _Body.AWAITS_CONTINUE if expects else _Body.ARRIVING
        self._answer, self._try = _Answer.NOT_BEGUN, _Try.NEW
        self._deciding = True
        """While a verdict or a refusal is being recorded, the client's leaving cancels nothing."""
        conn.undecided += 1
        self._site_addons: list[SiteAddon] = []
        """Those that have yet to see the response."""
        self._held_response: site_hooks.HeldResponse | None = None
        self._websocket: WebSocketRelay | None = None
        self._backlog: Backlog | None = None
        self._task = asyncio.create_task(self._run())

    @property
    def _is_held(self) -> bool:
        """Whether the body was checked whole, and so is still here."""
        return self.flow.request.data.content is not None

    def _keep_waiting(self) -> bool:
        self.conn.step(lambda: None)  # Any step counts as activity.
        return self._answer is not _Answer.OVER

    async def _run(self) -> None:
        ex = self.ex
        try:
            await self._decide()
            if self._answer is _Answer.OVER:
                self._report()
            elif ex.reply:
                await self._reply(ex.reply)
            elif ex.responder:
                PARTY.set(party_of(ex))
                await self._reply(await ex.responder())
            else:
                await self._forward()
        except Exception as error:
            self.conn.step(self.fail, error)

    async def _decide(self) -> None:
        """This is never cancelled, so that a client cannot escape the record by hanging up."""
        chain, ex, flow = self._chain, self.ex, self.flow
        try:
            await admit(ex, connects=self.conn.requests == 1)
            if addons := chain.site.addons_for(ex):
                await self._show_request(addons)
            if ex.reply is None:
                await chain.requestheaders(flow)
            if ex.reply is None and not self._is_held and _is_small(ex):
                flow.request.data.content = await self._collect()
                if not self._is_held:
                    return
            if ex.reply is None:
                await chain.request(flow)
        finally:
            self._deciding = False
            self.conn.undecided -= 1
        if ex.finished:
            # A reference back to this stream would keep the request in memory until the next collection.
            ex.keep_waiting = None
        else:
            ex.on_abort = lambda refusal: self.conn.step(self.fail, Refused(refusal))

    async def _show_request(self, addons: list[SiteAddon]) -> None:
        """A request that is malformed or has no credential is left for the chain to refuse."""
        try:
            await self._chain.identity.requestheaders(self.flow)
            if not (self.ex.flaw or self.ex.disagreement()):
                self._site_addons = addons
                await site_hooks.show_request(addons, self.flow, self._collect)
        except NeedsCredential:
            pass
        except Exception as error:
            await self._chain.trace.conclude(self.ex, error)

    async def _collect(self) -> bytes | None:
        """The whole body, or None if the client left before its end."""
        if self._body is not _Body.ENDED and self._answer is not _Answer.OVER:
            self.collecting = asyncio.get_running_loop().create_future()
            self.conn.step(self._hold_queued)
            try:
                await self.collecting
            finally:
                self.collecting = None
        body = b"".join(self._take_chunks())
        return body if self._body is _Body.ENDED else None

    def _hold_queued(self) -> None:
        self.conn.held += self._queued
        self.conn.queued -= self._queued
        self._held, self._queued = self._queued, 0
        self._invite_body()

    def _take_chunks(self) -> list[bytes]:
        chunks, self._chunks = self._chunks or [], None
        self.conn.held -= self._held
        self.conn.queued -= self._queued
        self._held = self._queued = 0
        return chunks

    def _invite_body(self) -> None:
        if self._body is _Body.AWAITS_CONTINUE:
            self._body = _Body.ARRIVING
            self.conn.client.send(events.ResponseHeaders(self.id, _CONTINUE))

    def from_client(self, event: Any) -> None:
        kind = type(event)
        if kind is events.RequestProtocolError:
            if self.conn.fault:
                self.ex.status = 400
            self.client_left(unquoted(event.message))
        elif self._websocket:
            data = getattr(event, "data", None)
            self._in_turn(len(data or b""), self._websocket.receive(data, True))
        elif kind is events.RequestData:
            self._received += len(event.data)
            self._request_data(event.data)
        elif kind is events.RequestEndOfMessage:
            # HTTP/2 frames a body apart from this header, and an HTTP/1 origin would trust the header.
            if self._declared not in (None, str(self._received)):
                self.client_left("the body is not as long as its Content-Length")
                return
            self._body = _Body.ENDED
            self._wake()
            if self.upstream:
                self._guarded(self._pass_on, b"", True)

    def _request_data(self, data: bytes) -> None:
        if self._chunks is None:
            if self.upstream:
                self._guarded(self._pass_on, data, False)
            return
        self._chunks.append(data)
        if not self.collecting:
            self._queued += len(data)
            self.conn.queued += len(data)
            return
        self._held += len(data)
        self.conn.held += len(data)
        if self.conn.held > 2 * RESPONDER_BODY or self._held > RESPONDER_BODY:
            self._take_chunks()
            detail = f"the body is larger than the limit of {RESPONDER_BODY >> 20} MiB for this destination"
            self._wake(Refused(Refusal(Violation.PROTOCOL_NOT_ALLOWED, detail)))

    def _wake(self, error: Exception | None = None) -> None:
        if self.collecting and not self.collecting.done():
            self.collecting.set_exception(error) if error else self.collecting.set_result(None)

    async def _forward(self) -> None:
        ex, pool = self.ex, self.conn.pool
        if (route := ex.route) is None:
            raise Refused(Refusal(Violation.INTERNAL_ERROR, "the request was not checked"))
        if peer := None if self._try is _Try.SECOND else pool.idle(route, ex):
            self._try = _Try.REUSED
        while peer is None:
            peer = await pool.acquire(route, ex)
            if not (peer.http2 or peer.codec.has_room()):
                peer = None  # It was in the pool before this task woke, and another request took it.
        self.conn.step(self._guarded, self._start, peer)

    def _start(self, peer: HttpSocket) -> None:
        ex = self.ex
        assert ex.route and peer.connection.peername
        self.upstream = peer
        self.flow.server_conn = peer.connection  # type: ignore[assignment]
        if not ex.route.proxy:
            ex.fields["address"] = peer.connection.peername[0]
        peer.send(
            events.RequestHeaders(
                self.id, flows.upstream_request(self.flow.request, ex, ex.route, peer.http2), not ex.has_body
            )
        )
        self._invite_body()
        self._pass_on(ex.body if self._is_held else b"".join(self._take_chunks()), self._body is _Body.ENDED)

    def _pass_on(self, data: bytes, last: bool) -> None:
        if self.ex.request_filters and not self._is_held:
            self._in_turn(len(data), self._checking(data, last))
        else:
            self._send_on(data, last)

    def _in_turn(self, size: int, work: Work[None]) -> None:
        self._backlog = self._backlog or Backlog(self.conn, party_of(self.ex), self.fail)
        self._backlog.add(size, work)

    def _checking(self, data: bytes, last: bool) -> Work[None]:
        self._send_on((yield from filtering(self.ex.request_filters, data, last=last)), last)

    def _send_on(self, data: bytes, last: bool) -> None:
        if data and self.upstream:
            self.ex.bytes_out += len(data)
            self.upstream.send(events.RequestData(self.id, data))
        if last and self.upstream:
            self.upstream.send(events.RequestEndOfMessage(self.id))
            if self._answer is _Answer.EARLY:
                self._drop_upstream(clean=True)
                self.end()

    def from_upstream(self, event: Any) -> None:
        if type(event) is events.ResponseHeaders and self.upstream:
            self.upstream.answered = True
            if self.upstream.asked_for_certificate and event.response.status_code in _MAY_LACK_CERTIFICATE:
                self._note_missing_certificate()
        if type(event) is events.ResponseProtocolError or self._answer is _Answer.EARLY:
            self.upstream_failed(unquoted(getattr(event, "message", "it sent more than its answer")))
        elif self._websocket:
            self._guarded(at_once, self._websocket.receive(getattr(event, "data", None), False))
        elif self._held_response:
            self._guarded(self._held_response.add, event)
        elif type(event) is events.ResponseHeaders and has_hook(self._site_addons, "responseheaders", "response"):
            self._held_response = site_hooks.HeldResponse(self._site_addons, self.flow, self._chain.injection)
            self._held_response.add(event)
            self.flow.response = event.response
            self._task = asyncio.create_task(self._show_response(self._held_response))
        else:
            self._guarded(self._response, event)

    def _note_missing_certificate(self) -> None:
        """nginx and others finish the handshake without one, and refuse the request. Their answer is passed on."""
        ex = self.ex
        if ex.record and not ex.client_certificate:
            note = f"the origin asked for one and got none; {remedy(ex.target.authority, ex.tool)}"
            ex.fields["notes"] = (ex.fields.get("notes") or ex.record.get("notes") or {}) | {"client_certificate": note}

    async def _show_response(self, held: site_hooks.HeldResponse) -> None:
        try:
            passed, is_whole = await held.shown()
        except Exception as error:
            self.conn.step(self.fail, error)
            return
        self._held_response = None
        self._site_addons = [] if is_whole else self._site_addons
        self.conn.step(self._guarded, self._response, passed[0])
        for event in passed[1:]:
            if self.upstream:
                self.conn.step(self.from_upstream, event)

    def _response(self, event: Any) -> None:
        ex, client, kind = self.ex, self.conn.client, type(event)
        if kind is events.ResponseHeaders:
            self.flow.response = event.response
            flows.read_response(event.response, ex)
            received = ex.response_headers
            self._chain.responseheaders(self.flow)
            if ex.response_headers and ex.response_headers is not received:
                event.response.data.headers = flows.as_fields(ex.response_headers)
            if ex.mask:
                event.response.data.reason = ex.mask(event.response.data.reason)
            if self._answer is not _Answer.OVER and ex.aborted is None:
                self._answer = _Answer.BEGUN
                if self.conn.closing and not client.http2 and ex.status != 101:
                    event.response.headers["Connection"] = "close"
                if client.http2 and not event.response.is_http2:
                    headers = event.response.headers
                    headers.fields = fit_for_http2(event.response.status_code, headers.fields)
                client.send(event)
            return
        last = kind is not events.ResponseData
        data = b"" if last else event.data
        if ex.response_filters:
            data = through(ex.response_filters, data, last=last)
            if last:
                ex.response_filters.clear()
        if data:
            ex.bytes_in += len(data)
            client.send(events.ResponseData(self.id, data))
        if kind is events.ResponseTrailers:
            if ex.mask:
                event.trailers.fields = tuple((ex.mask(name), ex.mask(value)) for name, value in event.trailers.fields)
            client.send(event)
        elif last and ex.status == 101:
            assert self.upstream
            self._websocket = WebSocketRelay(self.flow, self._chain, client, self.upstream, self.end)
            client.send(event)
        elif last:
            is_sent = self._body is _Body.ENDED and not (self._backlog and self._backlog.pending)
            if not (is_sent or client.http2) and self.upstream and self.upstream.open and (ex.status or 0) < 300:
                self._answer = _Answer.EARLY
            else:
                self._drop_upstream(clean=is_sent)
                self.end()
            client.send(event)

    def upstream_failed(self, reason: str) -> None:
        ex, peer = self.ex, self.upstream
        if self._held_response and self._held_response.is_complete:
            return
        wants_http1 = reason == HTTP1_REQUIRED and not self.flow.response
        if wants_http1 and ex.route:
            self.conn.pool.require_http1(ex.route)
        if self._websocket:
            self.end()
            self.conn.client.close()
        elif self._answer is _Answer.EARLY:
            self.flow.error = Error(f"{ex.target.authority} answered, and did not take the rest of the body: {reason}")
            self._drop_upstream()
            self.end()
        elif self._may_retry(reason):
            self._try, ex.bytes_out = _Try.SECOND, 0
            self._drop_upstream()
            self._task = asyncio.create_task(self._retry())
        elif wants_http1:
            # The body has gone, so the client is told what the origin said, and sends it again itself.
            self.conn.client.send(events.ResponseProtocolError(self.id, reason, events.ErrorCode.HTTP_1_1_REQUIRED))
            self.client_left(f"{ex.target.authority} turned the request down: {reason}")
        elif peer and peer.asked_for_certificate and peer.hung_up and not peer.answered:
            # In TLS 1.3 the client's handshake is over before the origin has judged its certificate.
            self.fail(UpstreamFailure(why_ended(ex.client_certificate, ex.target.authority, ex.tool)))
        else:
            self.fail(UpstreamFailure(f"the connection to {ex.target.authority} failed: {reason}"))

    def _may_retry(self, reason: str) -> bool:
        if self.flow.response or (self._try is _Try.SECOND and reason != HTTP1_REQUIRED):
            return False
        if reason in (NOT_TAKEN, HTTP1_REQUIRED):
            return self._is_held  # Only a body that was held whole is still here.
        # The origin closed an idle connection just as it was reused.
        return self._try is _Try.REUSED and not self.ex.has_body and self.ex.method in ("GET", "HEAD")

    async def _retry(self) -> None:
        try:
            await self._forward()
        except Exception as error:
            self.conn.step(self.fail, error)

    async def _reply(self, reply: Reply) -> None:
        """Answer from here. The rest of the request body is read and thrown away, never kept."""
        ex, conn, body = self.ex, self.conn, reply.body
        try:
            self._take_chunks()
            if reply is ex.reply and grpc.is_call(ex):
                self.flow.response = grpc.response(ex, reply)
                ex.status, self._answer = reply.status, _Answer.BEGUN
                conn.step(self._send_whole, events.ResponseHeaders(self.id, self.flow.response, True), b"")
                return
            # A client that was never invited to send its body may or may not send it.
            close = self._body is not _Body.ENDED or ex.method == "CONNECT" or ex.flaw_status is not None
            close = close or conn.closing
            self.flow.response = flows.response_from(reply, ex, close=close)
            if self._site_addons and ex.responder:
                await site_hooks.show_own_answer(self._site_addons, self.flow)
            ex.status, self._answer = reply.status, _Answer.BEGUN
            head = events.ResponseHeaders(self.id, self.flow.response)
            if isinstance(body, bytes) or ex.method == "HEAD":
                conn.step(self._send_whole, head, b"" if ex.method == "HEAD" else body)
                return
            conn.step(conn.client.send, head)
            async for chunk in body:
                conn.step(self._send_chunk, chunk)
                await conn.writable()
            conn.step(self._send_whole, None, b"")
        finally:
            if closer := getattr(body, "aclose", None):
                with suppress(Exception):
                    await closer()

    def _send_chunk(self, chunk: bytes) -> None:
        if chunk:
            self.ex.bytes_in += len(chunk)
            self.conn.client.send(events.ResponseData(self.id, chunk))

    def _send_whole(self, head: events.ResponseHeaders | None, body: bytes) -> None:
        if head:
            self.conn.client.send(head)
        self._send_chunk(body)
        self.end()
        self.conn.client.send(events.ResponseEndOfMessage(self.id))

    def _guarded(self, action: Any, *arguments: Any) -> None:
        try:
            action(*arguments)
        except Exception as error:
            self.fail(error)

    def fail(self, error: Exception) -> None:
        """Stop forwarding at once, and tell the client in whatever way is still open."""
        if self._answer is _Answer.OVER:
            self._report()
            return
        self.ex.on_abort = None
        self._held_response = None
        self._cancel()
        self._drop_upstream()
        self._take_chunks()
        if self._answer is _Answer.NOT_BEGUN:
            self._task = asyncio.create_task(self._conclude(error))
            return
        reply = self._chain.trace.fail(self.ex, error)
        if self._websocket:
            self._websocket.refuse(reply.reason)
        if grpc.is_call(self.ex) and self._answers_in_grpc() and not self.conn.client.codec.waits(self.id):
            self.conn.client.send(events.ResponseTrailers(self.id, grpc.trailers(self.ex, reply)))
        else:
            self._reset()
        self.end()

    def _answers_in_grpc(self) -> bool:
        """Only then do trailers say that it failed. They would make any other response look whole."""
        headers = self.ex.response_headers
        return headers is not None and headers.get("content-type").startswith("application/grpc")

    async def _conclude(self, error: Exception) -> None:
        self._deciding = True
        await self._chain.trace.conclude(self.ex, error)
        self._deciding = False
        if self._answer is _Answer.OVER:
            self._report()
        elif self.ex.reply:
            await self._reply(self.ex.reply)

    @property
    def has_messages(self) -> bool:
        return bool((self._websocket or self._answer is _Answer.EARLY) and self._backlog and self._backlog.pending)

    def client_left(self, reason: str) -> None:
        if self.has_messages:
            self.flow.error = Error(f"{reason} before its last messages were checked, so they were not sent")
        if self._answer is _Answer.OVER:
            return
        if not self._websocket:
            self.flow.error = Error(reason)
        self._drop_upstream()
        self._reset()
        self._wake()
        if not self._deciding:
            self._cancel()
        self.end()

    def _cancel(self) -> None:
        if self._task is not asyncio.current_task():
            self._task.cancel()

    def _reset(self) -> None:
        client = self.conn.client
        if client.http2:
            client.send(events.ResponseProtocolError(self.id, "ended", events.ErrorCode.KILL))
        elif client.open:
            client.close(linger=1)

    def _drop_upstream(self, *, clean: bool = False) -> None:
        peer, self.upstream = self.upstream, None
        if self._backlog:
            self._backlog.clear()
        if peer is None:
            return
        if not clean and peer.http2:
            peer.send(events.RequestProtocolError(self.id, "ended", events.ErrorCode.CANCEL))
        elif not clean and peer.open:
            peer.abort()
        peer.codec.forget(self.id)

    def end(self) -> None:
        self._answer = _Answer.OVER
        if self._backlog:
            self._backlog.clear()
            self._backlog = None
        if not (self._deciding and self._body is _Body.ENDED):
            self._take_chunks()
        self.conn.forget(self)
        if not self._deciding:
            self._report()

    def _report(self) -> None:
        self._take_chunks()
        if self.flow.live:
            self.flow.live = False
            (self._chain.error if self.flow.error else self._chain.response)(self.flow)
            if self._site_addons:
                if reply := self.ex.reply:
                    self.flow.error = self.flow.error or Error(reply.phrase)
                self._chain.site.observe(self._site_addons, "error" if self.flow.error else "response", self.flow)


def _is_small(ex: Exchange) -> bool:
    """Whether the body is checked whole before anything is resolved or sent. The proxy's own answers always need it."""
    length = ex.headers.get("content-length")
    return (
        bool(ex.responder) or not ex.has_body or (length.isdecimal() and len(length) < 10 and int(length) <= HELD_BODY)
    )
