"""Runs work in other processes, which are shared between parties.

Python's parsers hold the interpreter lock, so in a thread they would stall the proxy's traffic. A process can also be
ended when a hostile file keeps a parser busy or crashes it.
"""

import asyncio
import importlib
import os
import pickle
import signal
import struct
import sys
from contextlib import suppress
from typing import Any
from weakref import WeakValueDictionary

from egressproxy.fair import PARTY, Party, Slots

_LENGTH = struct.Struct("!I")
# Most work ends far sooner than a process starts, so a busy one is given this long to come free.
_PATIENCE = 0.05
_LONG_AFTER, _YIELDING = 0.25, 10


class WorkerFailed(Exception):
    """The work gave no answer, so what depends on it cannot be let through."""


class Workers:
    """Starts processes on first use, and another only while all are busy. Each runs `module`, which calls `serve`."""

    def __init__(self, module: str, *, most: int, kept: int) -> None:
        self._module, self._kept = module, kept
        self._slots, self._cores = Slots(most), Slots(max(2, _cores()))
        self._idle: list[asyncio.subprocess.Process] = []
        self._busy = 0
        self._choosing: WeakValueDictionary[Party, asyncio.Lock] = WeakValueDictionary()
        self._freed = asyncio.Event()

    async def call(self, function: str, *args: object, deadline: float | None) -> Any:
        """`function` is `module:name`, so that the daemon itself never imports the parsers."""
        try:
            async with asyncio.timeout(deadline), self._slots.holding(PARTY.get()):
                succeeded, result = await self._exchange(pickle.dumps((function, args)))
        except TimeoutError:
            raise WorkerFailed(f"it took longer than {deadline:g} s") from None
        except (OSError, asyncio.IncompleteReadError):
            raise WorkerFailed("its process ended") from None
        if not succeeded:
            raise WorkerFailed(result)
        return result

    async def _process(self) -> asyncio.subprocess.Process:
        async with self._choosing.setdefault(PARTY.get(), asyncio.Lock()):
            with suppress(TimeoutError):
                async with asyncio.timeout(_PATIENCE):
                    while self._busy and not self._idle:
                        self._freed.clear()
                        await self._freed.wait()
            self._idle = [process for process in self._idle if process.returncode is None]
            return self._idle.pop() if self._idle else await _start(self._module)

    async def _exchange(self, message: bytes) -> Any:
        process = await self._process()
        assert process.stdin and process.stdout
        self._busy += 1
        pacing = asyncio.create_task(self._pace(process))
        try:
            process.stdin.write(_LENGTH.pack(len(message)) + message)
            (length,) = _LENGTH.unpack(await process.stdout.readexactly(_LENGTH.size))
            answer = pickle.loads(await process.stdout.readexactly(length))
        except BaseException:
            await _end(process)
            raise
        finally:
            is_spent = not pacing.cancel()
            self._busy -= 1
            self._freed.set()
        self._idle.append(process)
        if is_spent or len(self._idle) > self._kept:
            await _end(self._idle.pop(-1 if is_spent else 0))
        return answer

    async def _pace(self, process: asyncio.subprocess.Process) -> None:
        """The system shares its cores by process. So past half of them, a party's long jobs yield to other work.

        It returns if it has lowered the process's priority, which cannot be raised again.
        """
        await asyncio.sleep(_LONG_AFTER)
        if self._cores.try_take(party := PARTY.get()):
            try:
                await asyncio.Event().wait()
            finally:
                self._cores.give(party)
        with suppress(OSError):
            os.setpriority(os.PRIO_PROCESS, process.pid, os.getpriority(os.PRIO_PROCESS, 0) + _YIELDING)

    async def close(self) -> None:
        while self._idle:
            await _end(self._idle.pop())


async def _start(module: str) -> asyncio.subprocess.Process:
    # -P keeps the working directory, which may be the agent's workspace, off the import path.
    pipe = asyncio.subprocess.PIPE
    return await asyncio.create_subprocess_exec(
        sys.executable, "-P", "-m", module, stdin=pipe, stdout=pipe, preexec_fn=_leave_the_foreground
    )


def _leave_the_foreground() -> None:
    """A group of its own gets no Ctrl-C. In a session of its own, Linux could give it a share whatever its priority."""
    os.setpgrp()
    signal.signal(signal.SIGTTOU, signal.SIG_IGN)


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


async def _end(process: asyncio.subprocess.Process) -> None:
    with suppress(ProcessLookupError):
        process.kill()
    await process.wait()


def serve() -> None:
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # If the proxy has died, there is nobody to tell.
    while header := sys.stdin.buffer.read(_LENGTH.size):
        function, args = pickle.loads(sys.stdin.buffer.read(_LENGTH.unpack(header)[0]))
        module, _, name = function.partition(":")
        try:
            answer = (True, getattr(importlib.import_module(module), name)(*args))
        except Exception as error:  # the message could quote a file, so only its type goes back
            answer = (False, f"it raised {type(error).__name__}")
        message = pickle.dumps(answer)
        sys.stdout.buffer.write(_LENGTH.pack(len(message)) + message)
        sys.stdout.buffer.flush()
