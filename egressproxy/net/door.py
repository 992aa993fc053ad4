"""The one door. Every upstream socket opens here, to an address that was vetted.

A Route is the only way in, and `open` checks it again, so a crashed or skipped check upstairs opens nothing.
"""

import asyncio
import socket
from typing import Any, NamedTuple

import aiohappyeyeballs

from egressproxy.net import own_ports
from egressproxy.net.failure import UpstreamFailure
from egressproxy.net.resolver import Resolution, Resolver
from egressproxy.net.sockets import HeadTooLarge, keep_alive, read_head
from egressproxy.policy.addresses import LOCALHOST, LOOPBACK, vet_answer, vet_name
from egressproxy.policy.model import Policy
from egressproxy.policy.names import is_address, join_authority
from egressproxy.refusal import Refusal, Refused, Violation
from egressproxy.state import State
from egressproxy.text import printable


class Route(NamedTuple):
    policy: Policy
    host: str
    port: int
    granted: bool
    answer: Resolution | None
    """None when nothing was resolved: the upstream proxy will do that, or the name itself was refused."""
    refusal: Refusal | None = None
    proxy: "Route | None" = None


class Door:
    def __init__(self, state: State) -> None:
        self._state = state
        self.resolver = Resolver()

    async def route(self, policy: Policy, host: str, port: int, *, granted: bool = False) -> Route:
        """Resolve and vet a canonical host that the rules allow. The caller must look at `refusal`."""
        refusal = vet_name(policy.dns, host, granted=granted)
        if policy.enforces(refusal):
            return Route(policy, host, port, granted, None, refusal)
        upstream = policy.upstream_proxy
        # The upstream proxy would take a loopback name for its own machine.
        if not upstream or not upstream.carries(host) or host == LOCALHOST or host.endswith(".localhost"):
            return await self._direct(policy, host, port, granted, refusal)
        answer = None
        if is_address(host):
            literal = await self._direct(policy, host, port, granted, None)
            if literal.refusal:
                return literal
            answer = literal.answer
        proxy = await self._direct(policy, upstream.host, upstream.port, True, None)
        return Route(policy, host, port, granted, answer, proxy.refusal or refusal, proxy)

    async def _direct(self, policy: Policy, host: str, port: int, granted: bool, refusal: Refusal | None) -> Route:
        if is_address(host):
            answer = Resolution((host,))
        elif host == LOCALHOST and policy.dns.baseline.best(host) is None:
            # Naming it grants its addresses, so no DNS server may choose them.
            answer = Resolution(LOOPBACK)
        else:
            answer = await self.resolver.resolve(host, policy.dns.resolvers)
        refusal = self._vet(policy, host, port, answer, granted) or refusal
        return Route(policy, host, port, granted, answer, refusal)

    def _vet(self, policy: Policy, host: str, port: int, answer: Resolution, granted: bool) -> Refusal | None:
        for address in answer.addresses:
            if own_ports.is_own(self._state, address, port):
                detail = f"{join_authority(host, port)} is one of the proxy's own ports"
                return Refusal(Violation.PRIVATE_ADDRESS, detail)
        return vet_answer(policy.dns, host, answer.addresses, answer.cnames, granted=granted)

    async def open(self, route: Route, *, plain_http: bool = False) -> socket.socket:
        """A connected socket. With `plain_http` and `route.proxy`, the caller sends that proxy absolute URLs."""
        hop = route.proxy or route
        vetted = hop.answer and self._vet(hop.policy, hop.host, hop.port, hop.answer, hop.granted)
        for refusal in (route.refusal, vetted):
            if refusal and route.policy.enforces(refusal):
                raise Refused(refusal)
        assert hop.answer
        peer = f"{'the upstream proxy ' if route.proxy else ''}{join_authority(hop.host, hop.port)}"
        try:
            async with asyncio.timeout(route.policy.limits.connect_timeout):
                sock = await _connect(hop.answer.addresses, hop.port)
                try:
                    own_ports.refuse_relay(sock)
                    if route.proxy and not plain_http:
                        await _ask_for_tunnel(sock, route)
                except BaseException:
                    sock.close()
                    raise
        except (OSError, EOFError, HeadTooLarge) as error:
            raise UpstreamFailure.of(error, peer) from None
        return sock


async def _connect(addresses: tuple[str, ...], port: int) -> socket.socket:
    candidates: list[Any] = [
        (socket.AF_INET6 if ":" in address else socket.AF_INET, socket.SOCK_STREAM, 0, "", (address, port))
        for address in addresses
    ]
    sock = await aiohappyeyeballs.start_connection(candidates, happy_eyeballs_delay=0.25)
    keep_alive(sock)
    return sock


async def _ask_for_tunnel(sock: socket.socket, route: Route) -> None:
    assert route.policy.upstream_proxy
    target = join_authority(route.host, route.port)
    lines = [f"CONNECT {target} HTTP/1.1", f"Host: {target}"]
    if authorization := route.policy.upstream_proxy.authorization():
        lines.append(f"Proxy-Authorization: {authorization}")
    await asyncio.get_running_loop().sock_sendall(sock, "\r\n".join([*lines, "", ""]).encode())
    status = (await read_head(sock)).partition(b"\n")[0].decode("latin-1").strip().partition(" ")[2]
    if not status.startswith("2"):
        raise UpstreamFailure(f"the upstream proxy answered {printable(status[:100])!r} for {target}")
