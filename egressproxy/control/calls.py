"""Opening, closing and describing calls, for every socket that offers it.

Each socket says who its client is, as an `Opener`. What that client may do follows from it here, and nowhere else.
"""

import asyncio
import os
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

from aiohttp import web
from cachetools import TTLCache, cached

from egressproxy.calls.ancestry import fingerprint, inside_call, peer_pid, peer_uid
from egressproxy.calls.own_settings import with_fallbacks
from egressproxy.errors import EgressError
from egressproxy.exchange.services import Services
from egressproxy.refusal import Refusal, Violation
from egressproxy.text import parse_duration
from egressproxy.trace.async_reader import read_in_thread
from egressproxy.trace.reader import Reader
from egressproxy.trace.record import WHOSE, Record
from egressproxy.trace.who import Who

DEFAULT_TTL = 3600.0
MAX_REFUSALS = 100
_MAX_TTL = 10 * 365 * 86400
_OTHER_WORKERS_SECONDS = 0.2
"""A request with no outcome by then is taken to be still running, as a background job's is."""
_TYPES: dict[str, Any] = {
    **dict.fromkeys(("tool", "call_id", "session", "summary", "cwd", "user"), str),
    "ttl": str | int | float,
    "pid": int,
    "standing": bool,
    "labels": dict,
}


class Forbidden(EgressError):
    """Answered with 403."""


class NoSuchCall(EgressError):
    """Answered with 404. Another opener's call reads the same as one that never was."""


@dataclass(frozen=True)
class Opener:
    name: str
    """Stored with each call as `opened_by`."""
    who: Who
    """What is known of it before it says anything."""
    local: bool = True
    """Whether it runs on this machine, where sandboxes and hooks can speak of its calls."""
    tools: Sequence[str] | None = None
    """If set, it opens calls only for these names or patterns, and sees only calls that were opened under its name."""

    def may_open(self, tool: str) -> bool:
        return self.tools is None or any(fnmatchcase(tool, one) for one in self.tools)

    def sees(self, call: dict[str, Any]) -> bool:
        return self.tools is None or call.get("opened_by") == self.name


async def read_object(request: web.Request, example: str = "") -> dict[str, Any]:
    with suppress(ValueError, RecursionError):
        if isinstance(body := await request.json(), dict):
            return body
    raise EgressError(f"The body must be a JSON object{example}.")


async def read_call(request: web.Request) -> dict[str, Any]:
    """The body of `POST /v1/calls`, without its nulls."""
    body = await read_object(request, ', such as {"tool": "Bash"}')
    asked = {name: value for name, value in body.items() if value is not None}
    for name, value in asked.items():
        if name not in _TYPES:
            raise EgressError(f"Unknown field {name!r}. Use: {', '.join(_TYPES)}.")
        if not isinstance(value, _TYPES[name]):
            raise EgressError(f"The field {name!r} has the wrong type.")
    if "tool" not in asked:
        raise EgressError("A call needs a `tool`.")
    return asked


async def open_call(
    services: Services, opener: Opener, asked: dict[str, Any], owner: int | None = None
) -> dict[str, Any]:
    """The answer to `POST /v1/calls`. The call ends with the process `owner`, if there is one."""
    who = opener.who.claiming(asked.get("user"), asked.get("labels"))
    if opener.tools is not None:
        if not opener.may_open(asked["tool"]):
            tools = ", ".join(opener.tools)
            raise Forbidden(f"Calls can be opened here for {tools}, and not for {asked['tool'][:80]!r}.")
        # With these, a call could pass for an agent that runs on the proxy's machine, or live as long as one.
        if not opener.local and (asked.get("standing") or "pid" in asked):
            raise Forbidden("This token cannot use `standing` or `pid`. Give the call a `ttl`.")
        # Its labels were set by whoever limited it.
        who = who.claiming(None, opener.who.labels)
        # Approvals, budgets and quarantine go by session, or else by call id. It must not reach another's by its name.
        if not opener.local and (name := asked.get("session", asked.get("call_id"))):
            prefix = f"{opener.name.replace(' ', ':', 1)}:"
            asked = asked | {"session": prefix + name.removeprefix(prefix)}
    call = await services.calls.open(
        asked["tool"],
        asked.get("call_id"),
        asked.get("session"),
        ttl=_ttl(asked["ttl"]) if "ttl" in asked else None if owner else DEFAULT_TTL,
        owner=owner,
        summary=asked.get("summary"),
        standing=asked.get("standing", False),
        who=who,
        opened_by=opener.name,
        local=opener.local,
        **({"cwd": services.trace.redactor.text(asked["cwd"])} if "cwd" in asked else {}),
    )
    names = {"call_id": call.call_id, "tool": call.tool, "session": call.session, "key": call.key}
    return names | {"proxy_url": services.proxy_url(call), "env": with_fallbacks(services.variables(call.tool, call))}


async def close_call(services: Services, opener: Opener, call_id: str, key: str | None = None) -> dict[str, Any]:
    """The answer to `DELETE /v1/calls/{id}`."""
    if key is None or not any(services.calls.open_calls(call_id, key=key)):
        await services.shared.sync()  # Another process may have opened it a moment ago.
    keys = [one for one, entry in services.calls.open_calls(call_id, key=key) if opener.sees(entry)]
    if not keys:
        raise NoSuchCall(f"No call with the id {call_id!r} is open.")
    await services.calls.close(*keys)
    # Whoever closes a call reads its records next. Its connections ended before this request was sent, and the loop
    # has seen to them while the end was recorded.
    await _settle(services, call_id)
    return {"closed": len(keys)}


async def describe_call(services: Services, opener: Opener, call_id: str, key: str | None = None) -> dict[str, Any]:
    """The answer to `GET /v1/calls/{id}`: the call with this key, or else the latest with this id."""
    recorded_id = services.trace.redactor.text(call_id)

    def read(reader: Reader) -> tuple[dict[str, Any], list[Record], int]:
        calls = reader.openings(recorded_id)
        call = next((one for one in calls if key in (None, one["key"]) and opener.sees(one)), None)
        if call is None:
            raise NoSuchCall(f"No call has the id {call_id!r}.")
        return call, *reader.refusals_of(call, MAX_REFUSALS)

    await services.shared.sync()
    await _settle(services, call_id)
    call, refusals, total = await read_in_thread(services.state, read)
    names = {name: call[name] for name in ("tool", "session", *WHOSE)}
    return {"call_id": call_id, **names} | {
        "open": any(services.calls.open_calls(call_id, key=call["key"])),
        "refusals": [_refusal(record) for record in refusals],
        "refusals_total": total,
    }


async def _settle(services: Services, call_id: str) -> None:
    """Wait for the outcomes that this process has queued, and briefly for those that another worker may have."""
    await services.trace.flush()
    if services.calls.among_workers:
        recorded_id, own = services.trace.redactor.text(call_id), services.trace.head.writer
        deadline = time.monotonic() + _OTHER_WORKERS_SECONDS
        while time.monotonic() < deadline:
            if not await read_in_thread(services.state, lambda reader: reader.awaits_outcome(recorded_id, own)):
                return
            await asyncio.sleep(_OTHER_WORKERS_SECONDS / 40)


def call_routes(
    services: Services, refresh_policy: Callable[[], Awaitable[None]], opener_of: Callable[[web.Request], Opener]
) -> list[web.RouteDef]:
    # Going through a process's ancestors is the dearest part of opening a call, and an agent opens many in a row.
    @cached(TTLCache(256, 1))
    def is_inside(pid: int, started: str | None) -> bool:
        return inside_call(pid)

    async def post(request: web.Request) -> web.Response:
        peer = peer_pid(request.get_extra_info("socket"))
        if peer and is_inside(peer, fingerprint(peer)):
            raise Forbidden("A command inside a tool call cannot open another call.")
        asked = await read_call(request)
        # The kernel's word for the caller's id holds across pid namespaces too.
        owner = (peer or asked["pid"]) if "pid" in asked else None
        # So that an edit of the policy just before a command applies to it.
        await refresh_policy()
        return web.json_response(await open_call(services, opener_of(request), asked, owner))

    async def delete_or_get(request: web.Request) -> web.Response:
        action = close_call if request.method == "DELETE" else describe_call
        call_id, key = request.match_info["id"], request.query.get("key")
        return web.json_response(await action(services, opener_of(request), call_id, key))

    one = "/v1/calls/{id:.+}"
    return [web.post("/v1/calls", post), web.delete(one, delete_or_get), web.get(one, delete_or_get)]


def local_opener(services: Services, request: web.Request) -> Opener:
    """The process at the other end of the control socket, whose mode admits only our own account and root."""
    uid = peer_uid(request.get_extra_info("socket"))
    who = Who.account(os.geteuid() if uid is None else uid, services.trace.own.labels)
    return Opener(f"account {who.user}", who)


def _refusal(record: Record) -> dict[str, Any]:
    shown = {name: record[name] for name in ("time", "method", "url", "host", "violation_type", "detail")}
    remediation = record.get("remediation") or Refusal(Violation(record["violation_type"]), "").remediation
    return shown | {"remediation": remediation, "record_id": record["id"]}


def _ttl(value: str | float) -> float:
    try:
        seconds = parse_duration(value) if isinstance(value, str) else float(value)
    except (ValueError, OverflowError) as error:
        raise EgressError(f"Bad ttl: {error}.") from None
    if not 0 < seconds <= _MAX_TTL:
        raise EgressError("The ttl must be more than zero and at most ten years.")
    return seconds
