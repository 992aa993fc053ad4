"""One accepted connection, from its first byte until it is a tunnel or is handed to mitmproxy."""

import asyncio
import socket
import ssl
from dataclasses import replace

from egressproxy.addons.chain import Chain
from egressproxy.addons.identity import NeedsCredential
from egressproxy.calls.identity import SandboxInfo
from egressproxy.engine import handshake
from egressproxy.engine.tunnel import Tunnel
from egressproxy.errors import StoreError
from egressproxy.exchange.exchange import ClientInfo, Exchange
from egressproxy.exchange.message import challenge, error_reply
from egressproxy.exchange.sharing import admit
from egressproxy.mitm import hello
from egressproxy.mitm.codecs import STARTS_LIKE_HTTP, unquoted
from egressproxy.mitm.connection import HttpConnection
from egressproxy.mitm.stream import Stream
from egressproxy.net.sockets import HeadTooLarge, linger, peek, unacknowledged
from egressproxy.policy.names import BadName, Target, canonical_host, join_authority, split_authority
from egressproxy.policy.rules import WEB_PORTS
from egressproxy.policy.sections.limits import Limits
from egressproxy.policy.suggest import Attempt
from egressproxy.refusal import Refusal, Refused, Violation
from egressproxy.verdict import as_relayed, judge

_SERVER_FIRST_SECONDS = 1.0


class Connection:
    def __init__(self, sock: socket.socket, sandbox: SandboxInfo, chain: Chain) -> None:
        self._sock, self._chain = sock, chain
        self._info = ClientInfo(join_authority(*sock.getpeername()[:2]), sandbox)
        self._http: HttpConnection | None = None
        self._tunnel: Tunnel | None = None
        self._unrecorded: Exchange | None = None
        """The CONNECT, until a request inside it or its own record accounts for it."""
        self._refusal: Refusal | None = None

    @property
    def idle(self) -> bool:
        """Whether closing it now would cut off nothing: no request, and no end of a response still on its way."""
        if self._tunnel or (self._http and (not self._http.idle or self._http.unsent())):
            return False
        return self._sock.fileno() < 0 or unacknowledged(self._sock) == 0

    def overdue(self, now: float, limits: Limits) -> bool:
        if self._tunnel:
            return now - self._tunnel.active > limits.idle_timeout
        return self._http.overdue(now, limits) if self._http else now - self._info.connected > limits.header_timeout

    def wind_down(self) -> bool:
        """Ask the client to take its next request elsewhere. Returns whether anything is still on its way to it."""
        if self._sock.fileno() < 0:
            return bool(self._http and any(stream.has_messages for stream in self._http.streams.values()))
        if self._http:
            self._http.closing = True
        return not self.idle

    def close_gently(self) -> None:
        if self._http:
            self._http.close_gently()

    async def serve(self) -> None:
        error = None
        try:
            await self._serve()
        except HeadTooLarge as too_large:
            await linger(self._sock, error_reply(431, str(too_large)).closing())
        except (OSError, EOFError) as failure:
            if self._http and self._info.secure:
                reason = failure.reason if isinstance(failure, ssl.SSLError) else "it hung up"
                error = f"the client did not finish the TLS handshake ({reason}); it may not trust the proxy's CA"
        finally:
            if self._http is None:
                self._sock.close()
            self._account(error)

    async def _serve(self) -> None:
        if target := self._info.sandbox.target:
            await self._connect(self._exchange(join_authority(*target), None), announce=False)
            return
        while opening := await handshake.read(self._sock):
            self._info = replace(self._info, socks=opening.socks is not None)
            ex = self._exchange(opening.authority, opening.credential)
            ex.browser = opening.browser
            if opening.socks and await handshake.turned_away(self._sock, opening.socks, ex, self._chain):
                return
            try:
                await self._connect(ex, announce=True)
                return
            except NeedsCredential:
                await asyncio.get_running_loop().sock_sendall(self._sock, challenge().wire())
        await self._inspect(None)

    async def _connect(self, ex: Exchange, *, announce: bool) -> None:
        try:
            await self._chain.identity.authenticate(ex)
        except Refused as refused:
            self._refusal = refused.refusal
        except StoreError:
            self._refusal = Refusal(Violation.INTERNAL_ERROR, "the store cannot be read")
        self._info = replace(self._info, credential=ex.credential, authority=ex.names[0][1])
        self._refusal = self._refusal or ex.flaw
        policy, target = ex.policy, ex.target
        if not self._refusal and as_relayed(policy, ex.tool, target):
            await self._relay(ex, announce=announce)
            return
        # Whatever the verdict, it is given inside: clients hide the body of a refused CONNECT.
        self._unrecorded = ex
        if announce:
            self._sock.send(handshake.established(ex))
        # Audit mode relays what it cannot read, also to a server that speaks first while its client waits.
        may_relay = (
            policy.audit and target.port not in WEB_PORTS and not policy.packages.serves(target.host, target.port)
        )
        may_relay = may_relay or self._chain.ask.expects_tunnel(ex)
        try:
            async with asyncio.timeout(_SERVER_FIRST_SECONDS if may_relay and not self._refusal else None):
                first = await peek(self._sock)
        except TimeoutError:
            await self._relay(ex, announce=False)
            return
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
        target, policy = Target("tcp", host, port, ""), self._chain.services.policy
        names = [("CONNECT", authority)]
        return Exchange(policy, self._info, "CONNECT", target, names=names, credential=credential, flaw=flaw)

    async def _relay(self, ex: Exchange, *, announce: bool) -> None:
        """The chain judges it as a tunnel, and so refuses anything but HTTP where no rule says `tunnel`."""
        self._unrecorded = None
        self._tunnel = Tunnel(self._sock, ex, self._chain)
        await self._tunnel.serve(announce=announce)

    async def _decrypt(self, ex: Exchange) -> None:
        try:
            name, groups = await hello.read(self._sock)
        except ValueError as error:
            self._refusal = Refusal(Violation.PROTOCOL_NOT_ALLOWED, f"malformed TLS: {error}", firm=True)
            await linger(self._sock, hello.ACCESS_DENIED)
            return
        self._info = replace(self._info, secure=True, sni=name)
        ex.names += [("SNI", name)] if name else []
        self._refusal = self._refusal or ex.disagreement()
        try:
            # The name that the client will verify, so that it gets far enough to read a refusal.
            subject = canonical_host(name or ex.target.host)
        except BadName:
            subject = "invalid.invalid"
        await admit(ex, connects=True)
        await self._inspect(self._chain.services.authority.context(subject, groups))

    async def _inspect(self, tls: ssl.SSLContext | None) -> None:
        self._http = HttpConnection(self._sock, self._info, self._chain, Stream)
        await self._http.serve(tls)

    def _account(self, error: str | None) -> None:
        """Record a CONNECT that no request has followed, if it was refused or went wrong.

        This waits for the connection to end: sooner, a slow client's one request would get two records.
        """
        ex, self._unrecorded = self._unrecorded, None
        if ex is None or (self._http and self._http.requests):
            return
        if not ex.flaw:
            attempt = Attempt.to_host(ex.tool, ex.target.host, ex.target.port)
            ex.verdict = judge(ex.policy, attempt, self._chain.services.approvals.all())
        refusal = self._refusal or ex.verdict.by_rules
        if self._http and self._http.fault:
            fault = unquoted(self._http.fault)
            refusal = refusal or Refusal(Violation.PROTOCOL_NOT_ALLOWED, fault, firm=True)
        if refusal and not ex.policy.enforces(refusal):
            ex.would_block = refusal
        else:
            ex.refusal = refusal
        if refusal or error:
            ex.fields["kind"] = "http"
            self._chain.trace.finish(ex, error)
