"""Serves the listening sockets of sandboxes. Which socket accepted a connection is the proof of its tool."""

import asyncio
import contextlib
import logging
import os
import socket
import struct
import sys
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import asdict, replace

from aiohttp import web

from egressproxy.calls import accounts
from egressproxy.calls.ancestry import peer_uid
from egressproxy.calls.identity import SandboxInfo
from egressproxy.calls.registry import MAX_NAME
from egressproxy.control.other_users import INVALID_POLICY
from egressproxy.engine.acceptor import Acceptor
from egressproxy.engine.capture_dns import NameServer, accept, readable, sandbox_caller
from egressproxy.engine.capture_loopback import MachinePorts, missing_modules
from egressproxy.errors import StoreError
from egressproxy.exchange.services import Services
from egressproxy.files import socket_address
from egressproxy.sandbox import handover
from egressproxy.sandbox.loopback import Loopback
from egressproxy.sandbox.names import AddressBook
from egressproxy.sandbox.terms import Terms

log = logging.getLogger(__name__)

_SO_ORIGINAL_DST = 80
_MOST_FOR_A_USER = 256


def terms_route(
    services: Services, refresh_policy: Callable[[], Awaitable[None]], *, for_others: bool = False
) -> web.RouteDef:
    async def terms(request: web.Request) -> web.Response:
        await refresh_policy()
        policy, error = services.policy, services.policy_error
        error = INVALID_POLICY if error and for_others else error
        answer = {"policy": str(policy.path), "policy_error": error, "terms": asdict(Terms.of(policy))}
        return web.json_response(answer)

    return web.get("/v1/sandbox", terms)


@contextlib.asynccontextmanager
async def capturing(services: Services, acceptor: Acceptor, *, for_others: bool = False) -> AsyncIterator[None]:
    if sys.platform != "linux":
        yield
        return
    path = handover.socket_path(accounts.shared_socket() if for_others else services.control_socket)
    path.unlink(missing_ok=True)
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET | socket.SOCK_NONBLOCK) as listener:
        with socket_address(path) as name:
            listener.bind(name)
        path.chmod(0o666 if for_others else 0o600)
        listener.listen(128)
        task = asyncio.create_task(_serve_launchers(listener, services, acceptor, for_others))
        try:
            yield
        finally:
            path.unlink(missing_ok=True)
            task.cancel()
            await asyncio.wait([task])


async def _serve_launchers(listener: socket.socket, services: Services, acceptor: Acceptor, for_others: bool) -> None:
    running = Counter[int | None]()

    async def serve(launcher: socket.socket) -> None:
        account = peer_uid(launcher) if for_others else None
        running[account] += 1
        try:
            if account is None or running[account] <= _MOST_FOR_A_USER:
                await _serve_launcher(launcher, services, acceptor, account)
            else:
                launcher.send(f"you have {_MOST_FOR_A_USER} sandboxes, which is the limit for one user".encode())
        except Exception:  # One launcher must not end the sandboxes of all others.
            log.exception("A sandbox could not be taken over")
        finally:
            running[account] -= 1
            launcher.close()

    async with asyncio.TaskGroup() as group:
        while True:
            group.create_task(serve(await accept(listener)))


def _require_own(account: int, claim: handover.Claim, sockets: list[socket.socket]) -> None:
    if accounts.owner_of(claim.session) != account:
        raise ValueError(f"the names of your sessions start with uid{account}:")
    for name in (claim.tool, claim.session, *([] if claim.call_id is None else [claim.call_id])):
        if not (isinstance(name, str) and 0 < len(name) <= MAX_NAME and name.isprintable()):
            raise ValueError("the claim is malformed")
    # On a unix socket, whatever the proxy sent would bear the proxy's account.
    if any(sock.family not in (socket.AF_INET, socket.AF_INET6, socket.AF_NETLINK) for sock in sockets):
        raise ValueError("these are not a sandbox's sockets")


async def _serve_launcher(launcher: socket.socket, services: Services, acceptor: Acceptor, account: int | None) -> None:
    with launcher, contextlib.ExitStack() as stack:
        try:
            await readable(launcher)
            message, descriptors, _, _ = socket.recv_fds(launcher, handover.MAX_MESSAGE, handover.MAX_SOCKETS)
            sockets = _adopted(descriptors, stack)
            claim, report = handover.decode(message)
            if account is not None:
                _require_own(account, claim, sockets)
                report = report and handover.checked_report(report)
            if report:
                await services.shared.sync()
                known = sandbox_caller(services, claim) | {"policy_digest": services.policy.digest}
                await services.trace.record("file", "block", **report | known)
                launcher.send(handover.ACCEPTED)
                return
            for sock in sockets:
                sock.setblocking(False)
            proxy, captured, dns_udp, dns_tcp, *others = sockets
            warning = "" if others else missing_modules(services.policy, claim.tool)
            launcher.send(handover.ACCEPTED + f" {warning}".encode())
        except (OSError, ValueError, StoreError) as error:
            with contextlib.suppress(OSError):
                launcher.send(str(error).encode())
            return
        sandbox, names = SandboxInfo(claim.tool, claim.session, claim.call_id), NameServer(services, claim)
        work = [_serve_proxy(proxy, sandbox, acceptor), _serve_captured(captured, sandbox, acceptor, names.book)]
        work += [names.serve_udp(dns_udp), names.serve_tcp(dns_tcp)]
        if others:
            loopback = Loopback(others)
            ports = MachinePorts(services, loopback, claim)
            work += [ports.judge(), *(ports.serve(listener, acceptor) for listener in loopback.listeners)]
        try:
            async with asyncio.TaskGroup() as group:
                jobs = [group.create_task(job) for job in work]
                await readable(launcher)  # it sends nothing more, so it has closed
                for job in jobs:
                    job.cancel()
        except Exception:
            log.exception("Serving a sandbox of tool %s failed. Its launcher will hand it over again", claim.tool)


def _adopted(descriptors: list[int], stack: contextlib.ExitStack) -> list[socket.socket]:
    sockets = []
    for descriptor in descriptors:
        try:
            sockets.append(stack.enter_context(socket.socket(fileno=descriptor)))
        except OSError:
            os.close(descriptor)
    if len(sockets) < len(descriptors):
        raise ValueError("these are not a sandbox's sockets")
    return sockets


async def _serve_proxy(listener: socket.socket, sandbox: SandboxInfo, acceptor: Acceptor) -> None:
    while True:
        acceptor.accept(await accept(listener), sandbox)


async def _serve_captured(listener: socket.socket, sandbox: SandboxInfo, acceptor: Acceptor, book: AddressBook) -> None:
    while True:
        sock = await accept(listener)
        try:
            port, address = struct.unpack("!2xH4s8x", sock.getsockopt(socket.SOL_IP, _SO_ORIGINAL_DST, 16))
        except OSError:  # reset before we came to it
            sock.close()
        else:
            acceptor.accept(sock, replace(sandbox, target=(book.host(socket.inet_ntoa(address)), port)))
