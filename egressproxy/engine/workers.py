"""Proxies as child processes: a command's private one, and the extra ones of `serve --workers`.

A child stops when its standard input closes, so it never outlives its parent. Workers share the listening socket and
the store, and nothing else.
"""

import json
import logging
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from egressproxy.engine.config import Config
from egressproxy.errors import EgressError

log = logging.getLogger(__name__)

_LONGEST_PAUSE = 30.0


class Child:
    def __init__(self, config: Config) -> None:
        # -P keeps the working directory, which an agent can write to, off the import path.
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-m", "egressproxy.engine.child"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            pass_fds=() if config.listener_fd is None else (config.listener_fd,),
            start_new_session=True,
            bufsize=0,
        )
        assert self.process.stdin
        with suppress(BrokenPipeError):
            self.process.stdin.write(config.dumps())

    def wait_until_ready(self) -> None:
        assert self.process.stdout
        with self.process.stdout:
            line = self.process.stdout.readline()
        error = json.loads(line)["error"] if line else "The proxy stopped while it was starting."
        if error:
            self.stop()
            raise EgressError(error)

    def release(self) -> None:
        assert self.process.stdin
        self.process.stdin.close()

    def stop(self, patience: float = 10) -> None:
        self.release()
        # A wait with a timeout polls, which would keep a command's user waiting for up to 50 ms more.
        deadline = threading.Timer(patience, self.process.kill)
        deadline.daemon = True
        deadline.start()
        self.process.wait()
        deadline.cancel()


class Workers:
    """It imports asyncio only when it runs, since a command loads this module before it can start its proxy."""

    def __init__(self, config: Config) -> None:
        self._configs = [
            replace(config, worker=number, workers=1, console=None, control=None, metrics=None)
            for number in range(1, config.workers)
        ]
        self._children: list[Child] = []
        self._released = 0.0

    async def start(self) -> None:
        import asyncio

        self._children = [Child(config) for config in self._configs]
        for child in self._children:
            await asyncio.to_thread(child.wait_until_ready)

    async def supervise(self, check: Callable[[], None] = lambda: None) -> None:
        """`check` raises EgressError when no worker may start."""
        import asyncio

        pause = 0.25
        while self._children:
            await asyncio.sleep(pause)
            for index, child in enumerate(self._children):
                if (code := child.process.poll()) is None:
                    continue
                log.error("Worker %d (pid %d) ended with %d and is restarted.", index + 1, child.process.pid, code)
                child.release()
                try:
                    check()
                    self._children[index] = Child(self._configs[index])
                    await asyncio.to_thread(self._children[index].wait_until_ready)
                    pause = 0.25
                except (EgressError, OSError) as error:
                    log.error("Worker %d cannot start: %s", index + 1, error)
                    pause = min(pause * 2, _LONGEST_PAUSE)

    def release(self) -> None:
        self._released = self._released or time.monotonic()
        for child in self._children:
            child.release()

    async def stop(self, drain: Callable[[], float]) -> None:
        """Each worker drains by itself. Whoever is left when that time is up, or is cut short, is told to stop now."""
        import asyncio

        self.release()
        while any(child.process.poll() is None for child in self._children):
            if time.monotonic() >= self._released + drain():
                break
            await asyncio.sleep(0.05)
        for child in self._children:
            child.process.send_signal(signal.SIGINT)
        for child in self._children:
            await asyncio.to_thread(child.stop)
