"""One proxy process: what it starts, in which order, and how it stops."""

import asyncio
import gc
import logging
import os
import resource
import signal
import socket
import ssl
import sys
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import uvloop
from aiohttp import web

from egressproxy.addons.chain import Chain
from egressproxy.agents import wire
from egressproxy.calls import accounts
from egressproxy.control import environment, server
from egressproxy.control.calls import call_routes, local_opener
from egressproxy.control.metrics import Metrics
from egressproxy.control.other_users import UsersApi
from egressproxy.control.remote import Certificate, Tokens
from egressproxy.engine import logs
from egressproxy.engine.acceptor import Acceptor, connection_class
from egressproxy.engine.capture import capturing, terms_route
from egressproxy.engine.config import Address, Config
from egressproxy.engine.policies import Policies, load_verified
from egressproxy.engine.state_keeper import StateKeeper
from egressproxy.engine.workers import Workers
from egressproxy.errors import EgressError, StoreError
from egressproxy.exchange.services import Services
from egressproxy.hooks.other_users import UsersHooks
from egressproxy.hooks.preflight import Preflight
from egressproxy.hooks.routes import Hooks
from egressproxy.net import own_ports
from egressproxy.notify.alerts import Alerts
from egressproxy.notify.checkpoints import Checkpoints
from egressproxy.notify.shipping import Shipping
from egressproxy.policy.names import join_authority
from egressproxy.sandbox import handover
from egressproxy.signing import load_public
from egressproxy.state import State
from egressproxy.trace.writer import open_store

log = logging.getLogger(__name__)

_TICK_SECONDS = 0.5
_SPARE_DESCRIPTORS = 128


class Daemon:
    services: Services
    acceptor: Acceptor

    def __init__(self, config: Config, chain: type[Chain] = Chain) -> None:
        self.config, self._chain_type = config, chain
        self.stopping = asyncio.Event()
        self.urls: dict[str, str] = {}
        """The console, control and metrics addresses, where they are served."""
        self._state = (accounts.SharedState if config.all_users else State)(Path(config.state), config.store)
        self._stack = AsyncExitStack()
        self._keeper = StateKeeper(self._stack, self.stopping.set)
        self._refusals = logs.LiveRefusals(every_one=config.json_logs)

    @asynccontextmanager
    async def running(self) -> AsyncIterator[AsyncExitStack]:
        async with self._stack:
            await self._start()
            try:
                yield self._stack
            finally:
                self._metrics.draining = True
                self._supervisor.cancel()
                self._workers.release()
                await self.chain.ask.stop()
                await self.acceptor.drain(lambda: self.config.drain)
                # The last outcomes are queued by the connections that have just been closed.
                await asyncio.sleep(0.01)

    async def _start(self) -> None:
        config, state, stack = self.config, self._state, self._stack
        key = load_public(Path(config.policy_key)) if config.policy_key else None
        policy = load_verified(Path(config.policy), state, key)
        primary, control_socket = config.worker == 0, Path(config.control_socket)
        state.prepare()
        if primary and control_socket == state.control_socket:
            try:
                await self._keeper.lock(state.root / "serve.lock")
            except BlockingIOError:
                raise EgressError(f"A proxy already runs on {state.root}. Stop it, or name another --state.") from None
        if isinstance(state, accounts.SharedState):
            state.open_to_users()
            try:
                if primary:
                    await self._keeper.lock(accounts.shared_folder() / "serve.lock")
            except BlockingIOError:
                raise EgressError("Another proxy already serves this machine's users. Stop it first.") from None
        listener = self._proxy_listener()
        address = config.advertise or (_reachable(listener) if listener else "")
        trace, shared = await stack.enter_async_context(open_store(state))
        services = self.services = Services(state, policy, trace, shared, control_socket, address, key, primary)
        services.policy_key_file = Path(config.policy_key).absolute() if config.policy_key else None
        trace.whose, trace.labels = services.calls.whose, dict(config.labels)
        services.calls.among_workers = config.workers > 1
        stack.push_async_callback(services.fetcher.close)
        self.chain = self._chain_type(services)
        services.components += [Shipping(services)]
        services.components += [*self.chain.addons, Preflight(services), Alerts(services), Checkpoints(services)]
        self._policies = Policies(services)
        await self._policies.start()
        for component in services.components:
            await component.running()
            stack.push_async_callback(component.done)
        trace.listen(self._refusals)
        if not services.is_private:
            connection_class()
        self.acceptor = Acceptor(self.chain, _room_for_connections())
        group = config.group or trace.head.writer
        self._metrics = Metrics(services, lambda: self.acceptor.connections, group, config.worker)
        await (self._serve_control() if primary else self._in_background(self._metrics.publish()))
        for job in (shared.follow(), self._policies.watch(), self._keep_house()):
            await self._in_background(job)
        await stack.enter_async_context(self._keeper.keeping(services))
        self._workers = Workers(replace(config, group=group, listener_fd=listener.fileno() if listener else None))
        stack.push_async_callback(self._workers.stop, lambda: self.config.drain)
        await self._workers.start()
        self._supervisor = asyncio.create_task(self._workers.supervise(self._keeper.require_same_keys))
        if listener:
            self.acceptor.listen(listener)

    def _proxy_listener(self) -> socket.socket | None:
        if self.config.listener_fd is not None:
            return socket.socket(fileno=self.config.listener_fd)
        return self._listen(self.config.listen, "--listen") if self.config.listen else None

    def _listen(self, address: Address, option: str) -> socket.socket:
        family = socket.AF_INET6 if ":" in address[0] else socket.AF_INET
        try:
            listener = socket.create_server(address, family=family, backlog=4096, dualstack_ipv6=address[0] == "::")
        except OSError as error:
            reason = os.strerror(error.errno) if error.errno and error.errno > 0 else "no such address"
            raise EgressError(
                f"Cannot listen on {join_authority(*address)}: {reason}. Choose another address with {option}."
            ) from None
        self._stack.enter_context(listener)
        self._stack.enter_context(own_ports.claim(self._state, *listener.getsockname()[:2]))
        return listener

    async def _serve_control(self) -> None:
        config, services, enter = self.config, self.services, self._stack.enter_async_context
        refresh = self._policies.refresh
        shown = [*server.status_routes(services), *self._metrics.routes()]
        api = [*call_routes(services, refresh, partial(local_opener, services)), *shown]
        hooks = Hooks(services)
        await enter(hooks.serving())
        local = server.application([*api, *hooks.routes(), terms_route(services, refresh), environment.ROUTE])
        path, hold = services.control_socket, self._keeper.hold
        # A private proxy must not take the installed hooks away from the daemon of its state folder.
        if not services.is_private:
            await hold(wire.permanent_socket(self._state), hooks.listening)
        await hold(handover.socket_path(path), partial(capturing, services, self.acceptor))
        await hold(path, partial(server.serving_unix, local, path))
        if config.all_users:
            await self._serve_users()
        if config.control:
            await self._serve_remote(config.control, shown)
        if config.metrics:
            await self._serve_tcp("metrics", config.metrics, server.application(self._metrics.routes()))
        if config.console:
            from egressproxy.control.console.server import serve_console

            self.urls["console"] = (await enter(serve_console(services, *config.console))).url

    async def _serve_users(self) -> None:
        services, refresh, enter = self.services, self._policies.refresh, self._stack.enter_async_context
        api = UsersApi(services, refresh)
        hooks = UsersHooks(services, api)
        await enter(hooks.serving())
        routes = [*api.routes(), *hooks.routes(), terms_route(services, refresh, for_others=True)]
        app = server.application([*routes, web.route("*", "/{path:.*}", api.refuse)])
        path, hold = accounts.shared_socket(), self._keeper.hold
        await hold(handover.socket_path(path), partial(capturing, services, self.acceptor, for_others=True))
        await hold(path, partial(server.serving_unix, app, path, 0o666))
        self._stack.callback(hooks.close)
        self.urls["users"] = str(accounts.shared_socket())

    async def _serve_remote(self, address: Address, shown: list[Any]) -> None:
        config, services, tls = self.config, self.services, None
        tokens = Tokens(self._state, Path(config.control_tokens) if config.control_tokens else None)
        if config.control_cert:
            tls = Certificate(Path(config.control_cert), Path(config.control_key or config.control_cert)).context
        elif not address[0].startswith(("127.", "::1", "localhost")):
            log.warning("The control API has no TLS, so its tokens cross the network as they are. See --control-cert.")
        api = [*call_routes(services, self._policies.refresh, tokens.opener), *shown]
        await self._serve_tcp("control", address, server.application(api, tokens.guard), tls)
        if config.control_tokens:
            await self._in_background(tokens.watch(services.calls))

    async def _serve_tcp(self, name: str, address: Address, app: Any, tls: ssl.SSLContext | None = None) -> None:
        listener = self._listen(address, f"--{name}")
        self.urls[name] = f"{'https' if tls else 'http'}://{_reachable(listener)}"
        await self._stack.enter_async_context(server.serving(app, listener, tls))

    async def _in_background(self, job: Coroutine[Any, Any, None]) -> None:
        """A proxy that no longer follows its policy or its revocations must not go on serving."""

        def ended(task: asyncio.Task[None]) -> None:
            if not task.cancelled():
                log.error("A background job failed, so the proxy stops", exc_info=task.exception())
                self.stopping.set()

        task = asyncio.create_task(job)
        task.add_done_callback(ended)
        self._stack.callback(task.cancel)

    async def _keep_house(self) -> None:
        while True:
            await asyncio.sleep(_TICK_SECONDS)
            self.acceptor.sweep()
            self._refusals.tick()
            for ex in list(self.services.live):
                self.chain.allowlist.reconsider(ex)
            if self.services.primary:
                with suppress(StoreError):
                    await self.services.calls.close_orphans()


def _reachable(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return join_authority({"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host), port)


def _room_for_connections() -> int:
    """Each has a client and an upstream descriptor."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 1 << 18 if hard == resource.RLIM_INFINITY else min(hard, 1 << 18)
    # macOS starts at 256 and calls its hard limit infinite, but refuses more than a number that it does not tell.
    while wanted > soft >= 0:
        try:
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
            break
        except (ValueError, OSError):
            wanted //= 2
    return max(16, (resource.getrlimit(resource.RLIMIT_NOFILE)[0] - _SPARE_DESCRIPTORS) // 2)


class _Loop(uvloop.Loop):
    async def getaddrinfo(self, host: Any, port: Any, **hints: Any) -> Any:
        """`sock_connect` gives no socket type, and without one even a numeric address goes to a resolver thread."""
        return await super().getaddrinfo(host, port, **{"type": socket.SOCK_STREAM} | hints)


def run(config: Config, ready: Callable[[Daemon], None]) -> None:
    """Serve until a signal arrives. SIGTERM lets open requests finish; SIGINT does not wait."""
    handler = logs.configure(as_json=config.json_logs, quiet=config.quiet)

    async def serve() -> None:
        daemon = Daemon(config)

        def stop(patient: bool) -> None:
            if not patient:
                daemon.config = replace(config, drain=0)
            daemon.stopping.set()

        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, stop, number == signal.SIGTERM)
        async with daemon.running():
            handler.redact = lambda text: daemon.services.trace.redactor.text(text)
            # What is loaded by now lives for good, so collections need not walk it.
            gc.freeze()
            gc.set_threshold(5000)
            # After each system call the loop waits this long for a thread that parses, and a request makes dozens.
            sys.setswitchinterval(0.001)
            ready(daemon)
            await daemon.stopping.wait()

    uvloop.run(serve(), loop_factory=_Loop)
