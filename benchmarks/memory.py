"""Peak memory of the proxy while it carries large bodies, against the same process when idle.

python -m benchmarks.memory [--megabytes 1000] [--write]
"""

import argparse
import os
import sys
import time
from contextlib import suppress
from pathlib import Path

import h2.events

from benchmarks.rig import load, page
from benchmarks.rig.proxies import LOOPBACK, Rig
from tests.support import wire
from tests.support.memory import resident
from tests.support.origin import ORIGIN_CA
from tests.support.raw_server import RawServer

BOUND = 1.5
BLOCK = 1_000_000
SLOW_SECONDS = 8


def download(rig, proxy, way, size):
    with load.dial(way, rig.nginx.port) as sock:
        assert load.get(sock, way, rig.nginx.port, "/huge") == size
    return size


def _post(way, size):
    """The status, what the client could send, and what the origin got of it."""
    received, sent, block = [0], 0, os.urandom(BLOCK)

    def discard(sock):
        wire.read_head(sock)
        while received[0] < size and (data := sock.recv(BLOCK)):
            received[0] += len(data)
        sock.sendall(b"HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n")

    tls = ORIGIN_CA.context_for([way.host])
    with RawServer(discard, LOOPBACK, tls) as origin, load.dial(way, origin.port) as sock:
        sock.sendall(f"POST / HTTP/1.1\r\nHost: {way.host}:{origin.port}\r\nContent-Length: {size}\r\n\r\n".encode())
        with suppress(OSError):
            while sent < size:
                sock.sendall(block)
                sent += BLOCK
        return wire.read_response(sock).status, sent, received[0]


def upload(rig, proxy, way, size):
    assert _post(way, size) == (200, size, size)
    return size


def refused_upload(rig, proxy, way, size):
    """The client sends on without reading, until it is done or the proxy hangs up."""
    way.host = "refused.test"
    status, sent, received = _post(way, size)
    assert (status, received) == (403, 0)
    return sent


def slow_reader(rig, proxy, way, size):
    received, deadline = 0, time.monotonic() + SLOW_SECONDS
    with load.dial(way, rig.nginx.port) as sock:
        sock.sendall(load.request(way, rig.nginx.port, "/huge"))
        assert wire.read_head(sock).startswith("HTTP/1.1 200")
        while time.monotonic() < deadline:
            received += len(data := sock.recv(16384))
            assert data
            time.sleep(0.05)
    return received


def slow_http2_reader(rig, proxy, way, size):
    """It reads its socket promptly, and holds the body back by flow control."""
    received, deadline = 0, time.monotonic() + SLOW_SECONDS
    with proxy.client.call("Bash") as call:
        client = wire.Http2(proxy, f"{way.host}:{rig.nginx.port}", call.proxy_url)
        with client.sock as sock:
            client.send("/huge")
            while time.monotonic() < deadline:
                data = sock.recv(BLOCK)
                assert data
                for event in client.connection.receive_data(data):
                    if isinstance(event, h2.events.DataReceived):
                        received += len(event.data)
                        time.sleep(0.05)
                        client.connection.acknowledge_received_data(event.flow_controlled_length, event.stream_id)
                sock.sendall(client.connection.data_to_send())
    assert received > 65535
    return received


CASES = {
    "Download": download,
    "Upload, scanned for secrets": upload,
    "Refused upload": refused_upload,
    "Slow reader, HTTP/1.1": slow_reader,
    "Slow reader, HTTP/2": slow_http2_reader,
}


def measure(rig, case, size):
    proxy = rig.proxy()
    way = rig.call(proxy)
    with load.dial(way, rig.nginx.port) as sock:
        load.get(sock, way, rig.nginx.port)
    idle = resident(way.pid)
    # The kernel's record of the peak starts again from here.
    Path(f"/proc/{way.pid}/clear_refs").write_text("5")
    carried = case(rig, proxy, way, size)
    return carried, idle, resident(way.pid, "VmHWM")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, default=1000, help="the size of each body")
    parser.add_argument("--write", action="store_true", help="put the table in docs/performance.md")
    options = parser.parse_args()
    size, rows, all_met = options.megabytes * BLOCK, [], True
    with Rig() as rig:
        rig.nginx.zeros("huge", size)
        # The first start compiles bytecode, and the memory that this leaves behind would flatter the ratios.
        rig.proxy().stop()
        for name, case in CASES.items():
            print(name, file=sys.stderr)
            carried, idle, peak = measure(rig, case, size)
            all_met &= (met := peak < BOUND * idle)
            figures = map(page.number, (carried / 1e6, idle / 2**20, peak / 2**20))
            rows.append([name, *figures, f"{peak / idle:.2f}x", page.verdict(f"under {BOUND}x", met)])
    header = [f"Body of {options.megabytes:,} MB", "Client moved, MB", "Idle, MiB", "Peak, MiB", "Ratio", "Target"]
    page.publish("memory", f"{page.table(header, rows)}\n\n{page.machine()}.", write=options.write)
    return 0 if all_met else 1


if __name__ == "__main__":
    sys.exit(main())
