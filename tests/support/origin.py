"""An origin on loopback that remembers every connection and request."""

import asyncio
import ssl
import tempfile
import threading
from dataclasses import dataclass, field
from pathlib import Path

from aiohttp import WSMsgType, web
from cryptography.hazmat.primitives import serialization

from egressproxy.net.authority import Authority, new_ca
from egressproxy.policy.sections.tls import certificates_in

_CA = new_ca("test origins")
ORIGIN_CA = Authority(
    certificates_in(_CA.decode()), serialization.load_pem_private_key(_CA, None), Path(tempfile.gettempdir())
)
"""Signs every test origin. `.pem` is its certificate, `.context_for([hosts])` a server context."""


@dataclass
class Seen:
    method: str
    path: str
    headers: dict
    body: bytearray = field(default_factory=bytearray)
    """What has arrived so far, WebSocket messages included."""


class Origin:
    """Serves HTTP on `http_port` and HTTPS, for any name, on `https_port`.

    `routes[path]` is an aiohttp handler, and a key that ends in `/` is a prefix. The body is already read, into
    `request["body"]`. A WebSocket upgrade is echoed, and anything else gets 200 `hello`.
    """

    def __init__(self, address="127.0.0.2"):
        self.address, self.routes, self.requests, self.connections = address, {}, [], 0
        self._contexts = {}
        self.loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self.loop.run_forever, daemon=True)
        self._thread.start()
        self.http_port, self.https_port = self._call(self._start())

    def url(self, host="a.test", path="/", *, tls=True):
        return f"https://{host}:{self.https_port}{path}" if tls else f"http://{host}:{self.http_port}{path}"

    @property
    def paths(self):
        return [seen.path for seen in self.requests]

    def forget(self):
        self.requests, self.connections = [], 0

    def _call(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self.loop).result(30)

    def _context(self, name):
        if name not in self._contexts:
            self._contexts[name] = ORIGIN_CA.context_for([name])
        return self._contexts[name]

    async def _start(self):
        self._handler = web.Server(self._handle, access_log=None, auto_decompress=False, max_field_size=65536)
        tls: ssl.SSLContext = ORIGIN_CA.context_for([self.address])
        tls.sni_callback = lambda conn, name, _: setattr(conn, "context", self._context(name or self.address))

        def accept():
            self.connections += 1
            return self._handler()

        self._servers = [
            await self.loop.create_server(accept, self.address, 0, ssl=c, backlog=1024) for c in (None, tls)
        ]
        return [server.sockets[0].getsockname()[1] for server in self._servers]

    async def _handle(self, request):
        seen = Seen(request.method, request.raw_path, {name.lower(): value for name, value in request.headers.items()})
        self.requests.append(seen)
        prefixes = (key for key in self.routes if key.endswith("/") and request.path.startswith(key))
        handler = self.routes.get(request.path) or self.routes.get(max(prefixes, key=len, default=None))
        if handler is None and seen.headers.get("upgrade", "").lower() == "websocket":
            return await _echo(request, seen)
        try:
            async for chunk in request.content.iter_any():
                seen.body += chunk
        except (ConnectionError, web.RequestPayloadError):
            return web.Response(status=400)
        request["body"] = bytes(seen.body)
        return await handler(request) if handler else web.Response(text="hello")

    def stop(self):
        async def close():
            for server in self._servers:
                server.close()
            await self._handler.shutdown(0.05)

        if self._thread.is_alive():
            self._call(close())
            self.loop.call_soon_threadsafe(self.loop.stop)
            self._thread.join()


def one_event(event, release, seconds=None):
    """A route that sends one server-sent event, then keeps the stream open until `release` is set."""

    async def handle(request):
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        await response.write(event)
        await asyncio.to_thread(release.wait, seconds)
        return response

    return handle


async def _echo(request, seen):
    socket = web.WebSocketResponse(max_msg_size=0)
    await socket.prepare(request)
    async for message in socket:
        if message.type is WSMsgType.TEXT:
            seen.body += message.data.encode()
            await socket.send_str(message.data)
        elif message.type is WSMsgType.BINARY:
            seen.body += message.data
            await socket.send_bytes(message.data)
    return socket
