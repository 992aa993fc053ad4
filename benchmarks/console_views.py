"""What each view of the console asks of a large trace: `python -m benchmarks.console_views [--records N]`.

The trace is that of `trace_scale`. It needs about 3 GB in TMPDIR.
"""

import argparse
import asyncio
import statistics
import tempfile
import time
from pathlib import Path

from benchmarks.trace_scale import RECORDS_PER_CALL, fill
from egressproxy.control.console import queries
from egressproxy.control.console.review import review
from egressproxy.policy.load import load
from egressproxy.state import State
from egressproxy.trace.reader import Filter, Reader


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--records", type=int, default=1_000_000)
    calls = parser.parse_args().records // RECORDS_PER_CALL
    with tempfile.TemporaryDirectory() as folder:
        state, policy = State(Path(folder) / "state"), load(Path(folder) / "policy.yaml", text="version: 1")
        asyncio.run(fill(state, range(calls)))
        with Reader(state) as reader:
            newest = queries.blocked(reader, Filter())["groups"][0]["record"]["id"]
        views = {
            "Blocked, the list": lambda reader: queries.blocked(reader, Filter())["groups"],
            "Blocked, one refusal and its rules": lambda reader: review(reader, policy, (), newest)["suggestions"],
            "Sessions, the list": lambda reader: queries.calls(reader, Filter())["calls"],
            "Sessions, one call": lambda reader: queries.call(reader, f"call_{calls // 2}")["records"],
            "Sessions, filtered by host": lambda reader: queries.calls(reader, Filter(host="docs-7.example"))["calls"],
            "Overview": lambda reader: queries.overview(reader, Filter())["cells"],
            "Overview, all of it": lambda reader: queries.overview(reader, Filter(), None)["cells"],
        }
        print(f"| View, median of 5 at {calls * RECORDS_PER_CALL:,} records | Elapsed | CPU |\n|---|---|---|")
        for name, view in views.items():
            elapsed, cpu = zip(*(timed(state, view) for _ in range(5)), strict=True)
            print(f"| {name} | {statistics.median(elapsed) * 1000:.0f} ms | {statistics.median(cpu) * 1000:.0f} ms |")


def timed(state, view):
    started, cpu = time.perf_counter(), time.process_time()
    with Reader(state) as reader:
        assert view(reader)
    return time.perf_counter() - started, time.process_time() - cpu


if __name__ == "__main__":
    main()
