"""One accepted connection, from its first byte until it is a tunnel or is handed to mitmproxy."""

import asyncio
import re
import socket
import ssl
import time
from dataclasses import replace

from egressproxy.calls.identity import Arrival
from egressproxy.engine.tunnel import ESTABLISHED, Tunnel
from egressproxy.errors import StoreError
from egressproxy.mitm import hello
from egressproxy.mitm.codecs import STARTS_LIKE_HTTP, unquoted
from egressproxy.mitm.link import Addon, Link
from egressproxy.net.sockets import HeadTooLarge, linger, peek, read_head, unacknowledged
from egressproxy.pipeline.agreement import disagreement
from egressproxy.pipeline.core import NeedsCredential, Pipeline
from egressproxy.pipeline.exchange import Entrance, Exchange
from egressproxy.pipeline.message import challenge, error_reply
from egressproxy.policy.decide import decide, decide_host
from egressproxy.policy.names import BadName, Target, canonical_host, join_authority, split_authority
from egressproxy.policy.sections.limits import Limits
from egressproxy.refusal import Refusal, Refused, Violation

_CONNECT = b"CONNECT "
_REQUEST_LINE = re.compile(r"CONNECT ([!-~]+) HTTP/1\.[01]\r?\n")
_CREDENTIAL = re.compile(r"^proxy-authorization:[ \t]*(.*?)[ \t\r]*$", re.IGNORECASE | re.MULTILINE)


class Visit:
    def __init__(self, sock: socket.socket, arrival: Arrival, pipeline: Pipeline, addon: Addon) -> None:
        self._sock, self._pipeline, self._addon = sock, pipeline, addon
        self._entrance = Entrance(join_authority(*sock.getpeername()[:2]), arrival)
        self._started = time.monotonic()
        self._link: Link | None = None
        self._tunnel: Tunnel | None = None
        self._unrecorded: Exchange | None = None
        """The CONNECT, until a request inside it or its own record accounts for it."""
        self._refusal: Refusal | None = None

    @property
    def idle(self) -> bool:
        """Whether closing it now would cut off nothing: no request, and no end of a response still on its way."""
        if self._tunnel or (self._link and (not self._link.idle or self._link.unsent())):
            return False
        return self._sock.fileno() < 0 or unacknowledged(self._sock) == 0

    def overdue(self, now: float, limits: Limits) -> bool:
        if self._tunnel:
            return now - self._tunnel.active > limits.idle_timeout
        return self._link.overdue(now, limits) if self._link else now - self._started > limits.header_timeout

    def wind_down(self) -> bool:
        """Ask the client to take its next request elsewhere. Returns whether anything is still on its way to it."""
        if self._sock.fileno() < 0:
            return False
        if self._link:
            self._link.closing = True
        return not self.idle

    def close_gently(self) -> None:
        if self._link:
            self._link.close_gently()

    async def serve(self) -> None:
        error = None
        try:
            await self._serve()
        except HeadTooLarge as too_large:
            await linger(self._sock, error_reply(431, str(too_large)).closing())
        except (OSError, EOFError) as failure:
            if self._link and self._entrance.secure:
                reason = failure.reason if isinstance(failure, ssl.SSLError) else "it hung up"
                error = f"the client did not finish the TLS handshake ({reason}); it may not trust the proxy's CA"
        finally:
            if self._link is None:
                self._sock.close()
            self._account(error)

    async def _serve(self) -> None:
        if target := self._entrance.arrival.target:
            await self._connect(join_authority(*target), None, announce=False)
            return
        while (await peek(self._sock, lambda data: not _CONNECT.startswith(data[:8]) or len(data) >= 8)).startswith(
            _CONNECT
        ):
            head = (await read_head(self._sock)).decode("latin-1")
            if not (line := _REQUEST_LINE.match(head)):
                await linger(self._sock, error_reply(400, "this is not `CONNECT host:port HTTP/1.1`").closing())
                return
            credential = _CREDENTIAL.search(head)
            try:
                await self._connect(line[1], credential[1] or None if credential else None, announce=True)
                return
            except NeedsCredential:
                await asyncio.get_running_loop().sock_sendall(self._sock, challenge().wire())
        await self._inspect(None)

    async def _connect(self, authority: str, credential: str | None, *, announce: bool) -> None:
        ex = self._exchange(authority, credential)
        try:
            await self._pipeline.authenticate(ex)
        except Refused as refused:
            self._refusal = refused.refusal
        except StoreError:
            self._refusal = Refusal(Violation.INTERNAL_ERROR, "the store cannot be read")
        self._entrance = replace(self._entrance, credential=credential, authority=authority)
        self._refusal = self._refusal or ex.flaw
        policy, target = ex.policy, ex.target
        if not (self._refusal or policy.packages.serves(target.host, target.port)):
            if decide(policy, ex.tool, target).allowed:
                await self._relay(ex, announce=announce)
                return
            self._refusal = decide_host(policy, ex.tool, target.host, target.port).refusal
        # Whatever the verdict, it is given inside: clients hide the body of a refused CONNECT.
        self._unrecorded = ex
        if announce:
            self._sock.send(ESTABLISHED)
        first = await peek(self._sock)
        if first.startswith(hello.HANDSHAKE):
            await self._decrypt(ex)
        elif STARTS_LIKE_HTTP.match(first):
            await self._inspect(None)
        else:
            await self._relay(ex, announce=False)

    def _exchange(self, authority: str, credential: str | None) -> Exchange:
        flaw = None
        try:
            host, port = split_authority(authority)
            if port is None:
                raise BadName(f"CONNECT {authority} has no port")
        except BadName as error:
            host, port, flaw = authority[:255], 443, Refusal(Violation.NOT_ALLOWED, str(error), firm=True)
        target, policy = Target("tcp", host, port, ""), self._pipeline.services.policy
        names = [("CONNECT", authority)]
        return Exchange(policy, self._entrance, "CONNECT", target, names=names, credential=credential, flaw=flaw)

    async def _relay(self, ex: Exchange, *, announce: bool) -> None:
        """The pipeline judges it as a tunnel, and so refuses anything but HTTP where no rule says `tunnel`."""
        self._unrecorded = None
        self._tunnel = Tunnel(self._sock, ex, self._pipeline)
        await self._tunnel.serve(announce=announce)

    async def _decrypt(self, ex: Exchange) -> None:
        try:
            name = await hello.server_name(self._sock)
        except ValueError as error:
            self._refusal = Refusal(Violation.PROTOCOL_NOT_ALLOWED, f"malformed TLS: {error}", firm=True)
            await linger(self._sock, hello.ACCESS_DENIED)
            return
        self._entrance = replace(self._entrance, secure=True, sni=name)
        ex.names += [("SNI", name)] if name else []
        self._refusal = self._refusal or disagreement(ex)
        try:
            # The name that the client will verify, so that it gets far enough to read a refusal.
            subject = canonical_host(name or ex.target.host)
        except BadName:
            subject = "invalid.invalid"
        await self._inspect(self._pipeline.services.authority.context(subject))

    async def _inspect(self, tls: ssl.SSLContext | None) -> None:
        self._link = Link(self._sock, self._entrance, self._pipeline, self._addon)
        await self._link.serve(tls)

    def _account(self, error: str | None) -> None:
        """Record a CONNECT that no request has followed, if it was refused or went wrong.

        This waits for the connection to end: sooner, a slow client's one request would get two records.
        """
        ex, self._unrecorded = self._unrecorded, None
        if ex is None or (self._link and self._link.requests):
            return
        refusal = self._refusal
        if self._link and self._link.fault:
            fault = unquoted(self._link.fault)
            refusal = refusal or Refusal(Violation.PROTOCOL_NOT_ALLOWED, fault, firm=True)
        if refusal and ex.policy.audit and refusal.relaxable:
            ex.would_block = refusal
        else:
            ex.refusal = refusal
        if refusal or error:
            ex.decision = decide_host(ex.policy, ex.tool, ex.target.host, ex.target.port)
            ex.fields["kind"] = "http"
            self._pipeline.finish(ex, error)
