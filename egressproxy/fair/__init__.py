"""Shares the proxy between its callers. A *party* is whoever work is charged to: usually one tool call.

1. Work on the event loop takes `Turns`. One pass of the loop does only a few milliseconds of it, and the party that
   has had least goes next. What takes no turn, such as a control or health request, waits for no more than that.
2. What can run out is held in `Slots`. A party may take one while it holds fewer than are free. So the busiest party
   has half at most, and some are left for the next.
"""

import asyncio
import functools
import heapq
import itertools
import os
import resource
import threading
import time
from collections import Counter, deque
from collections.abc import AsyncIterator, Callable, Generator, Hashable, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from contextvars import ContextVar
from typing import Any

type Party = Hashable
type Work[T] = Generator[None, None, T]
"""A computation that yields wherever it can be interrupted."""

PARTY: ContextVar[Party] = ContextVar("party", default=None)
"""Whom the current task works for, and so the tasks that it starts."""

PASS = 0.004
"""The seconds of work that one pass of the event loop gives out."""
SLICE = 0.002
_SHORT_PASS, _SHORT_FOR = 0.00025, 0.1
"""A request needs dozens of passes, so they are kept short while another party needs the loop beside a greedy one."""
_REMEMBERED = 4096


class Turns:
    """Start-time fair queueing. A party's clock runs ahead by what it uses, and the earliest clock is served."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._left = PASS
        self._passing = False
        self._now = self._short_until = self._greedy_until = 0.0
        self._greedy: Party = None
        """The latest party that had more work waiting than one pass gives out."""
        self._clocks: dict[Party, float] = {}
        self._queue: list[tuple[float, int, float, asyncio.Future[None]]] = []
        self._arrivals = itertools.count()

    @property
    def waiting(self) -> int:
        return len(self._queue)

    @property
    def free(self) -> bool:
        """Whether work may start at once, as it may unless the proxy is busy."""
        return self._left > 0 and not self._queue

    def make_way(self) -> None:
        """For one who may not be the greedy party."""
        if (now := self._loop.time()) < self._greedy_until:
            self._short_until = now + _SHORT_FOR
        else:
            self._greedy_until = 0.0

    async def take(self, party: Party, seconds: float) -> None:
        """Wait until the party may do work that takes about this long."""
        if self._greedy_until and party != self._greedy:
            self.make_way()
        if self.free:
            self._spend(seconds)
            return
        turn, start = self._loop.create_future(), self._charge(party, seconds)
        if start - self._now > PASS:
            self._greedy, self._greedy_until = party, self._loop.time() + _SHORT_FOR
        heapq.heappush(self._queue, (start, next(self._arrivals), seconds, turn))
        await turn

    def advance(self, party: Party, work: Work[object], paid: float = 0.0) -> bool:
        """Do one slice of the work, and say whether it is finished."""
        started = time.perf_counter()
        try:
            return all(time.perf_counter() - started < SLICE for _ in work)
        finally:
            owed = time.perf_counter() - started - paid
            self._spend(owed)
            if self._queue:
                self._charge(party, owed)

    async def run[T](self, party: Party, work: Work[T]) -> T:
        results: list[T] = []

        def keeping() -> Work[None]:
            results.append((yield from work))

        steps = keeping()
        while not results:
            await self.take(party, SLICE)
            self.advance(party, steps, SLICE)
        return results[0]

    def _charge(self, party: Party, seconds: float) -> float:
        start = max(self._now, self._clocks.get(party, 0.0))
        self._clocks[party] = start + seconds
        return start

    def _spend(self, seconds: float) -> None:
        self._left -= seconds
        if not self._passing:
            self._passing = True
            self._loop.call_soon(self._next_pass)

    def _next_pass(self) -> None:
        whole = _SHORT_PASS if self._loop.time() < self._short_until else PASS
        # An overrun is paid back with passes that give out nothing.
        self._left = min(whole, self._left + whole)
        while self._queue and self._left > 0:
            self._now, _, seconds, turn = heapq.heappop(self._queue)
            if not turn.done():
                turn.set_result(None)
                self._left -= seconds
        if self._left < whole:
            self._loop.call_soon(self._next_pass)
            if len(self._clocks) > _REMEMBERED + len(self._queue):
                self._clocks = {party: clock for party, clock in self._clocks.items() if clock > self._now}
        else:
            self._passing = False
            self._clocks.clear()


_turns_of = functools.lru_cache(maxsize=1)(Turns)


def turns() -> Turns:
    """Those of the running event loop."""
    return _turns_of(asyncio.get_running_loop())


def at_once[T](work: Work[T]) -> T:
    try:
        while True:
            next(work)
    except StopIteration as end:
        result: T = end.value
        return result


class Slots:
    def __init__(self, count: int) -> None:
        self.count, self.taken = count, 0
        self._held: Counter[Party] = Counter()
        self._waiting: dict[Party, deque[asyncio.Future[None]]] = {}

    def try_take(self, party: Party) -> bool:
        if self._held[party] >= self.count - self.taken:
            return False
        self._held[party] += 1
        self.taken += 1
        return True

    async def take(self, party: Party) -> None:
        if self.try_take(party):
            return
        turn = asyncio.get_running_loop().create_future()
        self._waiting.setdefault(party, deque()).append(turn)
        try:
            await turn
        except asyncio.CancelledError:
            if not turn.cancelled():
                self.give(party)
            elif turn in (queue := self._waiting.get(party, deque())):
                queue.remove(turn)
                if not queue:
                    del self._waiting[party]
            raise

    def give(self, party: Party) -> None:
        self.taken -= 1
        self._held[party] -= 1
        if not self._held[party]:
            del self._held[party]
        while self._waiting:
            # Among parties that hold equally few, the one that was served longest ago comes first.
            poorest = min(self._waiting, key=self._held.__getitem__)
            queue = self._waiting[poorest]
            if not queue[0].cancelled():
                if not self.try_take(poorest):
                    return
                queue[0].set_result(None)
            queue.popleft()
            del self._waiting[poorest]
            if queue:
                self._waiting[poorest] = queue

    @asynccontextmanager
    async def holding(self, party: Party) -> AsyncIterator[None]:
        await self.take(party)
        try:
            yield
        finally:
            self.give(party)

    async def in_thread[T](self, party: Party, function: Callable[..., T], *arguments: Any) -> T:
        """The slot is held until the function returns, even if nobody waits for it. It never delays the exit."""
        loop = asyncio.get_running_loop()
        ended = loop.create_future()
        results: list[T] = []
        errors: list[BaseException] = []

        def end() -> None:
            self.give(party)
            if not ended.done():
                ended.set_result(None)

        def work() -> None:
            try:
                results.append(function(*arguments))
            except BaseException as error:
                errors.append(error)
            with suppress(RuntimeError):  # The loop is closed.
                loop.call_soon_threadsafe(end)

        await self.take(party)
        try:
            threading.Thread(target=work, daemon=True).start()
        except RuntimeError:
            self.give(party)
            raise
        await ended
        if errors:
            raise errors.pop()
        return results.pop()


_about_to_open = 0


@contextmanager
def opening_descriptor() -> Iterator[None]:
    """A socket is made some passes after it is asked for, and a burst must not slip in between."""
    global _about_to_open
    _about_to_open += 1
    try:
        yield
    finally:
        _about_to_open -= 1


def short_of_descriptors() -> bool:
    """Whether three quarters are taken. A new one gets the lowest free number, so all below it are."""
    try:
        os.close(lowest := os.open(os.devnull, os.O_RDONLY))
    except OSError:
        return True
    return 0 < resource.getrlimit(resource.RLIMIT_NOFILE)[0] * 3 // 4 <= lowest + _about_to_open
