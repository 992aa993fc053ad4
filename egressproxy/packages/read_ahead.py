"""Gets ready the index pages that npm is about to ask for.

npm asks for few pages at a time, and on two cores for one, so the gate's time on each would add up over an install.

1. Only the dependencies of a page that npm did ask for are read ahead, and the record of that request names them.
2. Each must be a request that the verdict would give to the same mirror. With several npm mirrors, only the client
   knows where a name belongs, so nothing is read ahead.
3. Nothing is sent to the client, and a failure is forgotten. The client's own request is judged like any other.
"""

import asyncio
import re
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from dataclasses import replace

from cachetools import TTLCache

from egressproxy.fair import PARTY, Party, Slots
from egressproxy.packages.filenames import NPM_NAME
from egressproxy.packages.grammar import Kind
from egressproxy.packages.npm import release_line
from egressproxy.packages.request import PackageRequest

_RESOLVING = ("install", "update", "exec")
_NAME = re.compile(NPM_NAME)
_MOST_A_PAGE, _MOST_WAITING = 64, 512
_REMEMBERED, _SECONDS = 20_000, 30
_ASKED = "asked"


def applies(request: PackageRequest) -> bool:
    is_resolving = request.headers.get("npm-command") in _RESOLVING and request.route.ask.kind is Kind.INDEX
    return is_resolving and request.route_to is not None and len(request.rules.mirrors_of("npm")) == 1


class ReadAhead:
    def __init__(self) -> None:
        self._lines: TTLCache[tuple[Party, str], str] = TTLCache(_REMEMBERED, _SECONDS)
        """The line of releases that a call is expected to want of each package, until it has asked for that."""
        self._tasks: set[asyncio.Task[None]] = set()
        self._slots = Slots(8)

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def line_of(self, name: str) -> str:
        """The line of releases that the client, which asks for this page now, is expected to take from it."""
        line = self._lines.get(key := (PARTY.get(), name), "")
        self._lines[key] = _ASKED
        return line

    def start(
        self, request: PackageRequest, needs: Mapping[str, str], prepare: Callable[[PackageRequest], Awaitable[object]]
    ) -> None:
        """`needs` has a range for each name."""
        party = PARTY.get()
        room = min(_MOST_A_PAGE, _MOST_WAITING - len(self._tasks))
        names = [name for name in needs if (party, name) not in self._lines][: max(room, 0)]
        for name in names:
            if ahead := _request_for(request, name):
                self._lines[party, name] = release_line(needs[name])
                request.record.setdefault("read_ahead", []).append(name)
                self._tasks.add(task := asyncio.create_task(self._read(party, name, ahead, prepare)))
                task.add_done_callback(self._tasks.discard)

    async def _read(
        self, party: Party, name: str, ahead: PackageRequest, prepare: Callable[[PackageRequest], Awaitable[object]]
    ) -> None:
        async with self._slots.holding(party):
            if self._lines.get((party, name), _ASKED) != _ASKED:
                with suppress(Exception):
                    await prepare(ahead)


def _request_for(request: PackageRequest, name: str) -> PackageRequest | None:
    """As npm would make it. The name is a publisher's text."""
    if not (_NAME.fullmatch(name) and request.route_to):
        return None
    root = request.route.base.split("/", 3)[3]
    target = replace(request.target, path=f"/{root}{name.replace('/', '%2f')}")
    route = request.route_to(target)
    if not (route and route.mirror is request.route.mirror and (route.ask.kind, route.ask.name) == (Kind.INDEX, name)):
        return None
    return replace(request, route=route, target=target, method="HEAD", record={}, route_to=None, is_ahead=True)
