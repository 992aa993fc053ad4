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
_LONG_AFTER, _SLICE = 0.25, 0.1
_PR_SET_PDEATHSIG = 1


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
            pacing.cancel()
            _signal(process, signal.SIGCONT)
            self._busy -= 1
            self._freed.set()
        self._idle.append(process)
        if len(self._idle) > self._kept:
            await _end(self._idle.pop(0))
        return answer

    async def _pace(self, process: asyncio.subprocess.Process) -> None:
        """The system shares its cores by process, so a party's long jobs take turns on half of them."""
        await asyncio.sleep(_LONG_AFTER)
        party = PARTY.get()
        while True:
            if not self._cores.try_take(party):
                _signal(process, signal.SIGSTOP)
                await self._cores.take(party)
                _signal(process, signal.SIGCONT)
            try:
                await asyncio.sleep(_SLICE)
            finally:
                self._cores.give(party)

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
    """A group of its own gets no Ctrl-C. Unlike a session, it is hung up on if it is paused when it is orphaned."""
    os.setpgrp()
    signal.signal(signal.SIGTTOU, signal.SIG_IGN)


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def _signal(process: asyncio.subprocess.Process, number: int) -> None:
    with suppress(ProcessLookupError):
        process.send_signal(number)


async def _end(process: asyncio.subprocess.Process) -> None:
    _signal(process, signal.SIGKILL)
    await process.wait()


def serve() -> None:
    if sys.platform == "linux":
        import ctypes

        # A paused process would not notice that its input has ended, and a container's init leaves no group orphaned.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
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
