"""Gets ready the index pages that npm is about to ask for.

npm asks for few pages at a time, and on two cores for one, so the gate's time on each would add up over an install.

1. Only the dependencies of a page that npm did ask for are read ahead, once the trace names them.
2. Each must be a request that the verdict would give to the same mirror. With several npm mirrors, only the client
   knows where a name belongs, so nothing is read ahead.
3. None leaves after the call was stopped or the policy changed.
4. A mirror may limit its clients. So a call has one page fetched at a time, and none for a while once the mirror
   has said that it is busy.
5. Nothing is sent to the client, and a failure is forgotten. The client's own request is judged like any other.
"""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

from cachetools import TTLCache

from egressproxy.fair import PARTY, Party, Slots
from egressproxy.packages.grammar import Kind
from egressproxy.packages.request import PackageRequest, Reading
from egressproxy.packages.upstream import Upstream

type Prepare = Callable[[PackageRequest], Awaitable[object]]

_RESOLVING = ("install", "update", "exec")
_MOST_WAITING = 512
_REMEMBERED, _SECONDS = 20_000, 30


@dataclass(slots=True)
class _Expected:
    line: str | None = ""
    """The line of releases that the client is likely to take: "" for `latest`, and None for none."""
    asked: bool = False


def applies(request: PackageRequest) -> bool:
    is_resolving = request.headers.get("npm-command") in _RESOLVING and request.route.ask.kind is Kind.INDEX
    is_permitted = request.route.mirror.read_ahead and request.route_to is not None
    return is_resolving and is_permitted and len(request.rules.mirrors_of("npm")) == 1


class ReadAhead:
    def __init__(self, upstream: Upstream) -> None:
        self._upstream = upstream
        self._expected: TTLCache[tuple[Party, str], _Expected] = TTLCache(_REMEMBERED, _SECONDS)
        self._tasks: set[asyncio.Task[None]] = set()
        self._slots = Slots(2)

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def asked_for(self, name: str) -> str | None:
        """Notes that the client asks for this page now, and gives the line that it is likely to take from it."""
        expected = self._expected.setdefault((PARTY.get(), name), _Expected())
        expected.asked = True
        return expected.line

    def plan(self, request: PackageRequest, needs: Mapping[str, str | None], prepare: Prepare) -> list[Reading]:
        """Names them in the request's record. Nothing is fetched until `start`."""
        party, readings = PARTY.get(), list[Reading]()
        if len(self._tasks) >= _MOST_WAITING or self._upstream.was_busy(request.route.mirror):
            return []
        for name, line in needs.items():
            if (party, name) not in self._expected and (ahead := _request_for(request, name)):
                expected = self._expected[party, name] = _Expected(line)
                request.record.setdefault("read_ahead", []).append(name)
                readings.append(partial(self._read, party, expected, ahead, prepare))
        return readings

    def start(self, readings: list[Reading], may_go_on: Callable[[], bool]) -> None:
        for reading in readings[: max(0, _MOST_WAITING - len(self._tasks))]:
            self._tasks.add(task := asyncio.create_task(reading(may_go_on)))
            task.add_done_callback(self._tasks.discard)

    async def _read(
        self, party: Party, expected: _Expected, ahead: PackageRequest, prepare: Prepare, may_go_on: Callable[[], bool]
    ) -> None:
        PARTY.set(party)
        with suppress(Exception):
            async with asyncio.timeout(_SECONDS), self._slots.holding(party):
                if not (expected.asked or self._upstream.was_busy(ahead.route.mirror)) and may_go_on():
                    await prepare(ahead)


def _request_for(request: PackageRequest, name: str) -> PackageRequest | None:
    """As npm would make it. The name is a publisher's text, so it must still be that name once it is routed."""
    target = replace(request.target, path=f"/{request.route.base.split('/', 3)[3]}{name.replace('/', '%2f')}")
    route = request.route_to and request.route_to(target)
    if not (route and route.mirror is request.route.mirror and (route.ask.kind, route.ask.name) == (Kind.INDEX, name)):
        return None
    return replace(request, route=route, target=target, method="HEAD", record={}, route_to=None, is_ahead=True)
