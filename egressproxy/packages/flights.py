"""Work that runs once however many ask for it, and that carries on when they leave."""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any


class Flights[T]:
    def __init__(self) -> None:
        self._running: dict[str, asyncio.Task[T]] = {}

    async def join(self, key: str, start: Callable[[], Coroutine[Any, Any, T]]) -> T:
        if (task := self._running.get(key)) is None:
            task = self._running[key] = asyncio.create_task(start())
            task.add_done_callback(lambda done: self._landed(key, done))
        return await asyncio.shield(task)

    async def cancel(self) -> None:
        tasks = list(self._running.values())
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    def _landed(self, key: str, task: asyncio.Task[T]) -> None:
        del self._running[key]
        if not task.cancelled():
            # Whoever still waits gets the failure. If nobody does, the next request tries again and gets its own.
            task.exception()
