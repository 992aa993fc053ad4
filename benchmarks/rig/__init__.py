"""What the speed and memory benchmarks share: the proxies, the load on them, and the page of results."""
