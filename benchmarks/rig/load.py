"""Clients. They are as light as Python allows, since they share the cores with the proxy, and check every answer."""

import itertools
import os
import queue
import re
import select
import socket
import ssl
import statistics
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

from mitmproxy.proxy.layers.tls import parse_client_hello

from benchmarks.rig.proxies import LOOPBACK
from tests.support.origin import ORIGIN_CA
from tests.support.raw_server import RawServer

_LENGTH = re.compile(rb"\r\ncontent-length: (\d+)", re.IGNORECASE)
_HEADERS = "User-Agent: python-requests/2.32.3\r\nAccept-Encoding: gzip, deflate\r\nAccept: */*\r\n"
_KEY_SHARE, _GROUPS = 51, {23: "P-256", 24: "P-384", 25: "P-521", 29: "X25519", 4588: "X25519MLKEM768"}
_numbers = itertools.count()


def dial(way, port):
    sock = socket.create_connection((LOOPBACK, way.proxy_port or port), 60)
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    if way.proxy_port:
        authority = f"{way.host}:{port}"
        sock.sendall(f"CONNECT {authority} HTTP/1.1\r\nHost: {authority}\r\n{way.authorization}\r\n".encode())
        _head(sock)
    return way.context.wrap_socket(sock, server_hostname=way.host)


def request(way, port, path="/small"):
    """No URL comes twice, so no proxy can remember its verdict on one."""
    return f"GET {path}?page={next(_numbers)} HTTP/1.1\r\nHost: {way.host}:{port}\r\n{_HEADERS}\r\n".encode()


def _head(sock):
    data = b""
    while (end := data.find(b"\r\n\r\n")) < 0:
        data += _some(sock)
    if not data.startswith(b"HTTP/1.1 200"):
        raise ConnectionError(f"the answer was {data[:500]!r}")
    return data[:end], len(data) - end - 4


def _some(sock):
    if data := sock.recv(65536):
        return data
    raise ConnectionError("the connection closed before the answer was complete")


def response(sock):
    """Read one, and return the size of its body."""
    head, received = _head(sock)
    size = int(_LENGTH.search(head)[1])
    while received < size:
        received += len(_some(sock))
    return size


def get(sock, way, port, path="/small"):
    sock.sendall(request(way, port, path))
    return response(sock)


class Meter:
    """Counts work, and the wall time and the proxy's CPU time that it takes."""

    def __init__(self, way):
        self._way, self.count = way, 0

    def __enter__(self):
        self._cpu, self.started = self._way.cpu_seconds(), time.perf_counter()
        return self

    def __exit__(self, *_):
        self.per_second = self.count / (time.perf_counter() - self.started)
        cpu = self._way.cpu_seconds() - self._cpu
        self.per_cpu_second = self.count / cpu if cpu else None


def keep_alive(way, port, seconds, connections=16):
    """Each connection sends its next request when the last one is answered."""
    with ExitStack() as stack:
        socks = [stack.enter_context(dial(way, port)) for _ in range(connections)]
        poller, by_number = stack.enter_context(select.epoll()), {sock.fileno(): sock for sock in socks}
        for sock in socks:
            get(sock, way, port)
            poller.register(sock, select.EPOLLIN)
        with Meter(way) as meter:
            for sock in socks:
                sock.sendall(request(way, port))
            while connections:
                if not (events := poller.poll(60)):
                    raise TimeoutError("no answer came for a minute")
                for number, _ in events:
                    response(sock := by_number[number])
                    meter.count += 1
                    if time.perf_counter() - meter.started < seconds:
                        sock.sendall(request(way, port))
                    else:
                        connections -= 1
    return meter


def new_connections(way, port, seconds, clients=8):
    """CONNECT, a full TLS handshake and one request each."""

    def client(_):
        count = 0
        while time.perf_counter() - meter.started < seconds:
            with dial(way, port) as sock:
                get(sock, way, port)
            count += 1
        return count

    with Meter(way) as meter, ThreadPoolExecutor(clients) as pool:
        meter.count = sum(pool.map(client, range(clients)))
    return meter


def bulk(way, port, seconds):
    """Counts megabytes."""
    with dial(way, port) as sock, Meter(way) as meter:
        while time.perf_counter() - meter.started < seconds:
            meter.count += get(sock, way, port, "/large") / 1e6
    return meter


def bulk_http2(way, port, seconds):
    """Counts megabytes, fetched by curl."""
    argv = ["curl", "-q", "-sSf", "--http2", "-o", os.devnull, "-w", "%{http_version} %{size_download}"]
    argv += ["--noproxy", "", "-x", f"{LOOPBACK}:{way.proxy_port}", f"https://{way.host}:{port}/large"]
    argv += ["--proxy-header", way.authorization.strip()] if way.authorization else []
    with tempfile.NamedTemporaryFile("w") as trusted, Meter(way) as meter:
        print(way.trusted, file=trusted, flush=True)
        while time.perf_counter() - meter.started < seconds:
            version, size = subprocess.check_output([*argv, "--cacert", trusted.name]).split()
            assert version == b"2"
            meter.count += int(size) / 1e6
    return meter


def key_exchange():
    """The group that this machine's OpenSSL offers first, which sets the cost of a handshake."""
    outgoing = ssl.MemoryBIO()
    with suppress(ssl.SSLWantReadError):
        ssl.create_default_context().wrap_bio(ssl.MemoryBIO(), outgoing, False, "origin.test").do_handshake()
    group = int.from_bytes(dict(parse_client_hello(outgoing.read()).extensions)[_KEY_SHARE][2:4])
    return _GROUPS.get(group, f"group {group}")


def event_delay(way, seconds):
    """The median milliseconds from the origin's write of one server-sent event to the client's read of it."""
    opened, done, delays = queue.Queue(), queue.Queue(), []

    def stream(sock):
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        _some(sock)
        sock.sendall(b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n")
        opened.put(sock)
        done.get()

    tls = ORIGIN_CA.context_for(["origin.test", "localhost"])
    with RawServer(stream, LOOPBACK, tls) as origin, dial(way, origin.port) as sock:
        sock.sendall(request(way, origin.port, "/events"))
        _head(sock)
        source, deadline = opened.get(timeout=60), time.perf_counter() + seconds
        while time.perf_counter() < deadline:
            # The pause lets the proxy go to sleep, as it does between a model's tokens.
            time.sleep(0.005)
            event = b'data: {"delta": "token %d"}\n\n' % len(delays)
            data, sent = b"", time.perf_counter()
            source.sendall(b"%x\r\n%s\r\n" % (len(event), event))
            while event not in data:
                data += _some(sock)
            delays.append(time.perf_counter() - sent)
        done.put(None)
    return statistics.median(delays) * 1000
