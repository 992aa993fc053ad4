"""A client that sends exactly the bytes it is given, since `requests` would undo some encodings."""

import base64
import http.client
import json
import ssl
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from urllib.parse import urlsplit


class Wire:
    def __init__(self, proxy, call, origin, host="a.test"):
        address = urlsplit(call.proxy_url)
        self._proxy = address.hostname, address.port
        self._login = {"Proxy-Authorization": "Basic " + base64.b64encode(f"call:{address.password}".encode()).decode()}
        self._origin = origin
        self.connection = http.client.HTTPSConnection(
            *self._proxy, timeout=60, context=ssl.create_default_context(cafile=proxy.ca)
        )
        self.connection.set_tunnel(host, origin.https_port, self._login)

    def send(self, path="/", headers=None, body=None):
        """The violation type, or None if the request passed. A list as `body` is sent as chunks."""
        # A refusal may arrive, and the connection close, while the body is still being written.
        with suppress(BrokenPipeError, ConnectionResetError, ssl.SSLEOFError):
            self.connection.request("GET" if body is None else "POST", path, body, headers or {})
        return _violation(self.connection.getresponse())

    def visit(self, host):
        connection = http.client.HTTPConnection(*self._proxy, timeout=60)
        connection.request("GET", f"http://{host}:{self._origin.http_port}/", headers=self._login)
        try:
            return _violation(connection.getresponse())
        finally:
            connection.close()

    def open_socket(self, headers=None):
        upgrade = {"Upgrade": "websocket", "Connection": "Upgrade", "Sec-WebSocket-Version": "13"}
        key = {"Sec-WebSocket-Key": base64.b64encode(bytes(range(16))).decode()}
        self.connection.request("GET", "/socket", headers=upgrade | key | (headers or {}))
        response = self.connection.getresponse()
        assert response.status == 101
        response.read()

    def message(self, *fragments):
        """The origin's echo of one binary message, or None if the socket was closed instead."""
        socket = self.connection.sock
        try:
            for index, data in enumerate(fragments):
                first = (0x80 if index == len(fragments) - 1 else 0) | (0 if index else 2)
                length = bytes([0x80 | len(data)]) if len(data) < 126 else b"\xfe" + len(data).to_bytes(2)
                socket.sendall(bytes([first]) + length + bytes(4) + data)
        except OSError:
            return None
        return self.receive()

    def receive(self):
        with suppress(ConnectionError, ssl.SSLError), self.connection.sock.makefile("rb") as stream:
            if (head := stream.read(2)) and head[0] & 0x0F != 8:
                return stream.read(int.from_bytes(stream.read(2)) if head[1] == 126 else head[1])
        return None

    def close(self):
        self.connection.close()


def select(proxy, origin, session, items, wanted, connections=8):
    """The items for which `wanted(wire, item)` holds. Several connections let the proxy commit verdicts in groups."""

    def share(first):
        with closing(Wire(proxy, call, origin)) as wire:
            return [item for item in items[first::connections] if wanted(wire, item)]

    with proxy.client.call("Bash", session=session) as call, ThreadPoolExecutor(connections) as pool:
        return [item for found in pool.map(share, range(connections)) for item in found]


def _violation(response):
    body = response.read()
    assert response.status in (200, 403, 429), body
    return None if response.status == 200 else json.loads(body)["violation_type"]
