"""Clients that send exactly the bytes a test gives them."""

import base64
import http.client
import json
import socket
import ssl
from urllib.parse import urlsplit

import h2.config
import h2.connection
import h2.events


def authorization(proxy_url):
    parts = urlsplit(proxy_url)
    login = base64.b64encode(f"{parts.username}:{parts.password}".encode()).decode()
    return f"Proxy-Authorization: Basic {login}\r\n" if parts.password else ""


def dial(proxy_url):
    parts = urlsplit(proxy_url)
    return socket.create_connection((parts.hostname, parts.port), 60)


def read_response(sock, method="GET"):
    response = http.client.HTTPResponse(sock, method=method)
    response.begin()
    response.body = response.read()
    response.problem = json.loads(response.body) if "problem" in response.getheader("content-type", "") else {}
    return response


def ask(sock, text):
    sock.sendall(text.encode("latin-1") if isinstance(text, str) else text)
    return read_response(sock)


def read_head(sock):
    head = b""
    while not head.endswith(b"\r\n\r\n"):
        byte = sock.recv(1)
        assert byte, f"closed after {head!r}"
        head += byte
    return head.decode()


def read_all(sock):
    """Until the peer closes, in whatever way."""
    data = b""
    try:
        while chunk := sock.recv(65536):
            data += chunk
    except (ConnectionError, ssl.SSLError):
        pass
    return data


def connect(proxy_url, authority):
    sock = dial(proxy_url)
    sock.sendall(f"CONNECT {authority} HTTP/1.1\r\nHost: {authority}\r\n{authorization(proxy_url)}\r\n".encode())
    head = read_head(sock)
    assert head.startswith("HTTP/1.1 200"), head
    return sock


def secure(proxy, authority, *, url=None, sni=None, alpn=("http/1.1",)):
    context = ssl.create_default_context(cafile=proxy.ca)
    context.set_alpn_protocols(list(alpn))
    return context.wrap_socket(
        connect(url or proxy.url, authority), server_hostname=sni or authority.rpartition(":")[0]
    )


class Http2:
    def __init__(self, proxy, authority, url=None):
        self.sock, self.authority = secure(proxy, authority, url=url, alpn=["h2"]), authority
        assert self.sock.selected_alpn_protocol() == "h2"
        config = h2.config.H2Configuration(validate_outbound_headers=False, normalize_outbound_headers=False)
        self.connection = h2.connection.H2Connection(config)
        self.connection.initiate_connection()
        self.status, self.bodies, self.ended = {}, {}, set()
        self.unread = set()
        """Streams whose window is never opened again."""

    def send(self, path="/", method="GET", *, authority=None, headers=(), body=None):
        stream = self.connection.get_next_available_stream_id()
        head = [(":method", method), (":scheme", "https"), (":authority", authority or self.authority), (":path", path)]
        self.connection.send_headers(stream, [*head, *headers], end_stream=body is None)
        if body is not None:
            self.connection.send_data(stream, body, end_stream=True)
        self.sock.sendall(self.connection.data_to_send())
        return stream

    def wait(self, stream):
        """The status and body. The status is None if the stream or the connection was reset first."""
        while stream not in self.ended and (data := self.sock.recv(65536)):
            for event in self.connection.receive_data(data):
                if isinstance(event, h2.events.ResponseReceived):
                    self.status[event.stream_id] = int(dict(event.headers)[b":status"])
                elif isinstance(event, h2.events.DataReceived) and event.stream_id not in self.unread:
                    self.bodies[event.stream_id] = self.bodies.get(event.stream_id, b"") + event.data
                    self.connection.acknowledge_received_data(event.flow_controlled_length, event.stream_id)
                elif isinstance(event, h2.events.StreamEnded | h2.events.StreamReset):
                    self.ended.add(event.stream_id)
                elif isinstance(event, h2.events.ConnectionTerminated):
                    return None, b""
            self.sock.sendall(self.connection.data_to_send())
        return self.status.get(stream), self.bodies.get(stream, b"")
