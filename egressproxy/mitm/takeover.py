"""Taking connections away from a stock mitmproxy, and showing it flows afterwards."""

import socket
from collections.abc import Awaitable, Callable
from typing import Any

from mitmproxy import ctx
from mitmproxy.http import HTTPFlow
from mitmproxy.proxy import mode_servers
from mitmproxy.proxy.layers import http


def install(accept: Callable[[socket.socket], Awaitable[None]]) -> None:
    """From now on mitmproxy forwards nothing itself, whatever becomes of the script that called this."""

    async def handle_stream(self: Any, reader: Any, writer: Any = None) -> None:
        raw = (writer or reader).get_extra_info("socket")
        if raw is None:
            (writer or reader).close()
            return
        # This runs before the transport's first read, so the copy still has every byte.
        sock = raw.dup()
        writer.transport.abort()
        await accept(sock)

    mode_servers.ServerInstance.handle_stream = handle_stream  # type: ignore[method-assign]
    if listen_addresses():
        # A listener keeps the method that it started with.
        ctx.master.shutdown()
        raise RuntimeError("egressproxy must be loaded when mitmproxy starts, with -s")


def listen_addresses() -> list[tuple[str, int]]:
    return [address[:2] for address in ctx.master.addons.get("proxyserver").listen_addrs()]


def show(flow: HTTPFlow) -> None:
    last = http.HttpErrorHook if flow.error else http.HttpResponseHook
    for hook in (http.HttpRequestHeadersHook, last):
        ctx.master.addons.trigger(hook(flow))
