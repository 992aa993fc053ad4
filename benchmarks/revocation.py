"""How long an open connection outlives `egressproxy revoke`, with two workers.

python -m benchmarks.revocation
"""

import statistics
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime

from tests.secrets.wire import Wire
from tests.support.dns_server import DnsServer
from tests.support.origin import Origin
from tests.support.proxy import Proxy

TARGET_SECONDS, ROUNDS = 1.0, 10


def one_round(proxy, origin):
    """Seconds until the socket closed: from the command's start, and from its record."""
    with proxy.client.call("Bash") as call, ThreadPoolExecutor() as pool:
        wire = Wire(proxy, call, origin)
        wire.open_socket()
        started = time.time()
        pool.submit(proxy.cli, "revoke", "--call", call.call_id)
        wire.receive()
        closed = time.time()
    (note,) = (record for record in proxy.records(call_id=call.call_id) if record["kind"] == "admin")
    return closed - started, closed - datetime.fromisoformat(note["time"]).timestamp()


def main():
    dns, origin = DnsServer(), Origin()
    with tempfile.TemporaryDirectory() as folder:
        proxy = Proxy(folder, dns)
        proxy.write_policy('tools: {Bash: {allow: ["a.test:*"]}}')
        proxy.start("--workers", 2)
        try:
            whole, stored = zip(*(one_round(proxy, origin) for _ in range(ROUNDS)), strict=True)
        finally:
            proxy.stop()
            origin.stop()
            dns.stop()
    for label, times in (("From the command's start", whole), ("From the stored revocation", stored)):
        print(f"{label:28} median {statistics.median(times):.2f} s, slowest {max(times):.2f} s")
    return 0 if max(whole) <= TARGET_SECONDS else 1


if __name__ == "__main__":
    sys.exit(main())
