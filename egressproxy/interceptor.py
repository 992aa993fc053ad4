"""An interceptor for agent-hooks-sdk that makes each tool call a call of the proxy.

The SDK lets an interceptor add nothing to a tool's arguments, so the tool asks for its call with `current_call`.
"""

import asyncio
import json
import os
from collections.abc import Mapping
from contextlib import suppress
from contextvars import ContextVar
from typing import Any

from egressproxy.client import Call, Client
from egressproxy.errors import EgressError

_current: ContextVar[Call | None] = ContextVar("egressproxy_call", default=None)


def current_call() -> Call:
    if (call := _current.get()) is None:
        raise EgressError("No tool call is open here. Run the tool in the task that emitted pre_tool_call.")
    return call


class Interceptor:
    """`tools` maps the framework's tool names to the policy's, where they differ."""

    def __init__(self, client: Client | None = None, tools: Mapping[str, str] | None = None) -> None:
        self._client, self._tools = client or Client(), tools or {}
        self._open: dict[tuple[str, str], Call] = {}

    def call(self, session: str, call_id: str) -> Call:
        """For a tool that runs in another thread or task than the one that emitted its event."""
        if (session, call_id) not in self._open:
            raise EgressError(f"The call {call_id!r} of session {session!r} is not open.")
        return self._open[session, call_id]

    async def intercept(self, context: Mapping[str, Any], /) -> dict[str, Any]:
        point, session = context["interception_point"], context["session"]["id"]
        if point == "pre_tool_call":
            _current.set(None)
            made = context["tool_call"]
            await self._close([(session, made["id"])])
            tool, summary = self._tools.get(made["name"], made["name"]), json.dumps(made["args"])[:32000]
            try:
                call = await asyncio.to_thread(
                    self._client.open_call, tool, made["id"], session, summary=summary, pid=os.getpid()
                )
            except EgressError as error:
                return {"decision": "deny", "reason": "egressproxy_unavailable", "message": str(error)}
            self._open[session, made["id"]] = call
            _current.set(call)
        elif point == "post_tool_call":
            await self._close([(session, context["tool_call"]["id"])])
        elif point == "agent_shutdown":
            # A call that another interceptor denied gets no post_tool_call.
            await self._close([key for key in self._open if key[0] == session])
        return {"decision": "allow"}

    async def _close(self, keys: list[tuple[str, str]]) -> None:
        for call in [self._open.pop(key) for key in keys if key in self._open]:
            if _current.get() is call:
                _current.set(None)
            # The tool has run, so its result must not be lost. A proxy that is back closes the call when we exit.
            with suppress(EgressError):
                await asyncio.to_thread(self._client.close_call, call)
