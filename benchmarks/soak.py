"""Memory and descriptors over time, with idle and stalled connections held open under mixed traffic.

python -m benchmarks.soak [--seconds 600] [--idle 2000] [--write]
"""

import argparse
import os
import resource
import statistics
import sys
import time
from contextlib import ExitStack, suppress
from dataclasses import replace
from itertools import count

from benchmarks.rig import load, page
from benchmarks.rig.proxies import Rig
from tests.support import wire
from tests.support.memory import resident
from tests.support.proxy import wait_for

STALLED = 200
GROWTH = 1.02
"""What the allocator's noise may add between the second quarter and the last."""
STALLS = (b"", b"CONN", b"CONNECT origin.test:443 HTTP/1.1\r\nHo", b"GET http://origin.test/ HTTP/1.1\r\nHo")


class Traffic:
    """Each round takes every way in which a request can end, and leaves nothing open."""

    def __init__(self, rig, proxy):
        self.proxy, self.port = proxy, rig.nginx.port
        self.way, self.tunnel = rig.call(proxy), rig.call(proxy, "Tunnel")
        self.requests, self._names = 0, count()

    def round(self):
        way, port = self.way, self.port
        self.requests += load.keep_alive(way, port, 0.5, connections=4).count
        self.requests += load.new_connections(way, port, 0.25, clients=2).count
        self.requests += load.new_connections(self.tunnel, port, 0.1, clients=2).count
        with load.dial(way, port) as sock:
            load.get(sock, way, port, "/large")
            sock.sendall(load.request(way, port, "/large"))
            wire.read_head(sock)
        refused = replace(way, host=f"refused-{next(self._names) % 20}.test")
        with load.dial(refused, port) as sock:
            for _ in range(20):
                assert wire.ask(sock, load.request(refused, port)).status == 403
        with self.proxy.client.call("Bash") as call:
            client = wire.Http2(self.proxy, f"{way.host}:{port}", call.proxy_url)
            with client.sock:
                assert [client.wait(stream)[0] for stream in [client.send("/small") for _ in range(20)]] == [200] * 20
        self.requests += 42

    def latency(self):
        """The median milliseconds for a new connection and its first answer."""

        def once():
            started = time.perf_counter()
            with load.dial(self.way, self.port) as sock:
                load.get(sock, self.way, self.port)
            return (time.perf_counter() - started) * 1000

        return statistics.median(once() for _ in range(50))


def usage(pid):
    """MiB and descriptors, once the connections that have just ended are gone."""
    counts = []
    for _ in range(5):
        time.sleep(0.05)
        counts.append(len(os.listdir(f"/proc/{pid}/fd")))
    return resident(pid) / 2**20, min(counts)


def stall(proxy, number):
    sock = wire.dial(proxy.url)
    sock.sendall(STALLS[number % len(STALLS)])
    return sock


def soak(rig, seconds, idle_count):
    # The timeouts would otherwise close what is to be held open.
    proxy = rig.proxy(extra_policy="limits: {keepalive_timeout: 24h, header_timeout: 24h}\n")
    traffic = Traffic(rig, proxy)
    way, port, pid = traffic.way, traffic.port, proxy.process.pid
    traffic.round()
    alone, before = traffic.latency(), usage(pid)
    with ExitStack() as held:
        idle = [held.enter_context(load.dial(way, port)) for _ in range(idle_count)]
        for sock in idle:
            load.get(sock, way, port)
        opened = usage(pid)
        for number in range(STALLED):
            held.enter_context(stall(proxy, number))
        samples, started = [], time.monotonic()
        while time.monotonic() - started < seconds or len(samples) < 4:
            traffic.round()
            samples.append(usage(pid))
            if len(samples) % 20 == 0:
                print(f"{time.monotonic() - started:4.0f} s: {samples[-1][0]:.1f} MiB", file=sys.stderr)
        crowded = traffic.latency()
        for sock in idle:
            load.get(sock, way, port)
    with suppress(AssertionError):
        wait_for(lambda: usage(pid)[1] <= before[1], 20)
    after, size = usage(pid), len(samples)
    quarters = [samples[n * size // 4 : (n + 1) * size // 4] for n in range(4)]
    quarters = [tuple(map(statistics.median_low, zip(*quarter, strict=True))) for quarter in quarters]
    moments = {
        "Before": before,
        f"With {idle_count:,} idle connections": opened,
        **{f"And {STALLED} stalled ones, under traffic: quarter {n + 1}": value for n, value in enumerate(quarters)},
        "After all have closed": after,
    }
    rows = [[name, f"{memory:.1f}", f"{descriptors:,}"] for name, (memory, descriptors) in moments.items()]
    growth = quarters[3][0] / quarters[1][0]
    steady, closed = growth <= GROWTH, quarters[3][1] <= quarters[1][1] and after[1] <= before[1]
    notes = [
        f"{traffic.requests:,} requests in {seconds:g} s, and every idle connection still answered at the end.",
        f"Memory in quarter 4 is {growth:.3f}x that in quarter 2 ({page.verdict(f'at most {GROWTH}x', steady)}).",
        f"Descriptors are back at {after[1]} ({page.verdict('no growth', closed)}).",
        f"An idle connection, with its upstream, costs {(opened[0] - before[0]) * 1024 / idle_count:.0f} KiB.",
        f"A new connection is answered in {alone:.1f} ms alone, and in {crowded:.1f} ms beside the others.",
    ]
    table = page.table(["Moment", "Memory, MiB", "Descriptors"], rows)
    return "\n".join([table, "", *(f"- {note}" for note in notes), "", f"{page.machine()}."]), steady and closed


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=600, help="of traffic; a short run is mostly warm-up")
    parser.add_argument("--idle", type=int, default=2000, help="inspected connections to hold open")
    parser.add_argument("--write", action="store_true", help="put the results in docs/performance.md")
    options = parser.parse_args()
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    if hard < (needed := 2 * (options.idle + STALLED) + 256):
        parser.error(f"this needs {needed} descriptors, and `ulimit -Hn` is {hard}")
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    with Rig() as rig:
        rig.nginx.zeros("large", 10_000_000)
        text, met = soak(rig, options.seconds, options.idle)
    page.publish("soak", text, write=options.write)
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
