"""Names the call behind a request from an agent's own process or from an MCP server, as far as evidence allows."""

import asyncio
from collections.abc import Awaitable
from dataclasses import replace
from typing import TYPE_CHECKING, Any
from urllib.parse import urljoin

from egressproxy.agents import windows
from egressproxy.agents.model import AGENT_TOOL, FETCH_TOOL
from egressproxy.pipeline.exchange import Exchange
from egressproxy.pipeline.stage import Stage
from egressproxy.policy.decide import decide

if TYPE_CHECKING:
    from egressproxy.pipeline.services import Services

_REDIRECTS = "fetch-redirects"
_REDIRECT_SECONDS = 120


class Attribution(Stage):
    def __init__(self, services: "Services") -> None:
        super().__init__(services)
        self._saving: set[asyncio.Task[None]] = set()

    def identify(self, ex: Exchange) -> Awaitable[None] | None:
        who = ex.identity
        if who.call_id or who.candidates or not (who.key or who.session):
            return None
        return self._identify(ex)

    async def _identify(self, ex: Exchange) -> None:
        who, shared = ex.identity, self.services.shared
        if self._saving:
            await asyncio.wait(self._saving)
        # A request follows its hook event, or its redirect, sooner than the next poll of another process.
        await shared.sync()
        if (view := self._view(ex)) is None:
            return
        led_here = shared.get(_REDIRECTS, f"{who.session} {windows.url_key(ex.target)}") or ()
        found = windows.attribute(
            view,
            ex.tool,
            ex.target,
            ex.verb,
            led_here,
            lambda: decide(ex.policy, AGENT_TOOL, ex.target, ex.verb).allowed,
        )
        if found and len(found.calls) == 1:
            ex.identity = replace(who, tool=found.tool, call_id=found.calls[0], attribution=found.label)
        elif found:
            ex.identity = replace(who, tool=found.tool, candidates=found.calls)

    def response(self, ex: Exchange) -> None:
        who = ex.identity
        if who.tool != FETCH_TOOL or who.attribution not in ("matched", "none") or not 300 <= (ex.status or 0) < 400:
            return
        if location := ex.response_headers and ex.response_headers.get("location"):
            try:
                keys = windows.fetch_keys([urljoin(ex.url, location)])
            except ValueError:
                return  # No client can follow it either.
            calls = [who.call_id] if who.call_id else list(who.candidates)
            entries = {f"{who.session} {key}": calls for key in keys}
            task = asyncio.create_task(self.services.shared.put_many(_REDIRECTS, entries, _REDIRECT_SECONDS))
            self._saving.add(task)
            task.add_done_callback(self._saving.discard)

    def finished(self, ex: Exchange) -> None:
        if ex.refusal and self._view(ex) is not None:
            # The after-tool hook reads it back, for a model whose client printed only "403".
            ex.fields["remediation"] = ex.refusal.remediation

    def _view(self, ex: Exchange) -> Any:
        shared, who = self.services.shared, ex.identity
        return shared.get(windows.SPACE, who.key or "") or shared.get(windows.SPACE, who.session or "")
