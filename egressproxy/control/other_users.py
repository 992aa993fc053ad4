"""The control socket of `serve --all-users`, which every account on the machine can reach.

Rules:
- A user is whoever the kernel says, and can name only sessions and calls of their own.
- No route decides anything for an operator, and none opens a path that a user names.
"""

import os
import pwd
from collections import Counter
from collections.abc import Awaitable, Callable
from dataclasses import replace
from typing import Any, cast
from urllib.parse import unquote

from aiohttp import web
from aiohttp.typedefs import Handler, Middleware
from cachetools import LRUCache

from egressproxy.calls import accounts
from egressproxy.calls.ancestry import ancestors, fingerprint, peer_pid, peer_uid
from egressproxy.calls.registry import OpenCall
from egressproxy.control import calls, server
from egressproxy.control.calls import Forbidden, Opener
from egressproxy.errors import EgressError
from egressproxy.exchange.services import Component, Services
from egressproxy.packages.trust.subject import label
from egressproxy.text import shorten
from egressproxy.trace.async_reader import read_in_thread
from egressproxy.trace.reader import Filter, Reader
from egressproxy.trace.who import Who
from egressproxy_client.control import CALL_HEADER, STATE_HEADER

INVALID_POLICY = "An administrator can see why with `egressproxy check`."
"""In place of the error, which may quote a file that users cannot read."""
_SHOWN_STATUS = ("pid", "proxy_url", "policy", "policy_files", "policy_digest", "policy_key", "policy_key_file")
_LISTED = 8


def uid_of(request: web.Request) -> int:
    if (uid := peer_uid(request.get_extra_info("socket"))) is None:
        raise Forbidden("This system does not say which account is at the other end of a socket.")
    return uid


def only_account(uid: int) -> Middleware:
    @web.middleware
    async def guard(request: web.Request, handler: Handler) -> web.StreamResponse:
        if peer_uid(request.get_extra_info("socket")) != uid:
            return web.json_response({"error": "This socket is another user's."}, status=403)
        return await handler(request)

    return guard


class _ForUser:
    def __init__(self, services: Services, caches: str | None) -> None:
        self._services, self._caches = services, caches
        self.own_components: list[Component] = []

    def __getattr__(self, name: str) -> Any:
        return getattr(self._services, name)

    def component[T](self, kind: type[T]) -> T:
        return next(one for one in (*self.own_components, *self._services.components) if isinstance(one, kind))

    def variables(self, tool: str, call: OpenCall | None = None) -> dict[str, str]:
        variables, ours = self._services.variables(tool, call), f"{self._services.state.client_caches}/"
        for name, value in variables.items():
            if value.startswith(ours):
                if self._caches is None:
                    raise EgressError(f"Package caches need a folder of yours. Name one in the header {STATE_HEADER}.")
                variables[name] = f"{self._caches}/{value.removeprefix(ours)}"
        return variables


def services_for(services: Services, request: web.Request, *own: Callable[[Services], Component]) -> Services:
    """The proxy's services, with package caches in this user's state folder and with some components of their own."""
    state = unquote(request.headers.get(STATE_HEADER, ""), errors="surrogateescape") or _usual_state(uid_of(request))
    usable = state.startswith("/") and "\0" not in state
    view = _ForUser(services, f"{state}/{services.state.client_caches.name}" if usable else None)
    view.own_components = [make(services) for make in own]
    return cast(Services, view)


def _usual_state(uid: int) -> str:
    try:
        return f"{pwd.getpwuid(uid).pw_dir}/.local/state/egressproxy"
    except KeyError:
        return ""


class UsersApi:
    def __init__(self, services: Services, refresh_policy: Callable[[], Awaitable[None]]) -> None:
        self._services, self._refresh_policy = services, refresh_policy
        self._wrappers: LRUCache[tuple[int, str | None], None] = LRUCache(4096)

    def routes(self) -> list[web.RouteDef]:
        one = "/v1/calls/{id:.+}"
        return [
            *(web.post("/v1/calls", self._open), web.delete(one, self._close), web.get(one, self._describe)),
            *(web.get("/v1/status", self._status), server.ca_route(self._services)),
            *(web.get("/v1/outcome", self._outcome), web.put("/v1/wrapper", self._wrapper)),
        ]

    def opener(self, request: web.Request) -> Opener:
        uid = uid_of(request)
        return Opener(f"uid {uid}", Who.account(uid, self._services.trace.own.labels), tools=("*",))

    def refuse_inside_call(self, request: web.Request, action: str) -> None:
        """Another account's variables cannot be read, so `run`, `agent`, `mcp` and the client say what they know."""
        peer = peer_pid(request.get_extra_info("socket"))
        if CALL_HEADER in request.headers or (peer and any(one in self._wrappers for one in ancestors(peer))):
            raise Forbidden(f"A command inside a tool call cannot {action}.")

    async def _wrapper(self, request: web.Request) -> web.Response:
        """Whatever this process starts is inside a call."""
        if peer := peer_pid(request.get_extra_info("socket")):
            self._wrappers[peer, fingerprint(peer)] = None
        return web.json_response(None)

    async def _open(self, request: web.Request) -> web.Response:
        self.refuse_inside_call(request, "open another call")
        asked = await calls.read_call(request)
        if "user" in asked:
            raise Forbidden("This proxy opens calls only as the account that asks. Use a label for anyone else's name.")
        # Calls with no session would share budgets and approvals with any other user's call of the same id.
        name = asked.get("session") or asked.get("call_id") or os.urandom(6).hex()
        asked["session"] = accounts.session_of(uid_of(request), name)
        owner = peer_pid(request.get_extra_info("socket")) if "pid" in asked else None
        await self._refresh_policy()
        services = services_for(self._services, request)
        return web.json_response(await calls.open_call(services, self.opener(request), asked, owner))

    async def _close(self, request: web.Request) -> web.Response:
        call_id, key = request.match_info["id"], request.query.get("key")
        return web.json_response(await calls.close_call(self._services, self.opener(request), call_id, key))

    async def _describe(self, request: web.Request) -> web.Response:
        call_id, key = request.match_info["id"], request.query.get("key")
        return web.json_response(await calls.describe_call(self._services, self.opener(request), call_id, key))

    async def _status(self, request: web.Request) -> web.Response:
        whole = server.status(self._services)
        shown = {name: whole[name] for name in ("version", "mode", "ca_bundle", *_SHOWN_STATUS)}
        tools = [tool.name for tool in self._services.policy.tools]
        return web.json_response(shown | {"policy_error": whole["policy_error"] and INVALID_POLICY, "tools": tools})

    async def _outcome(self, request: web.Request) -> web.Response:
        """What `run` and `agent` end with: the refusals and the skipped scripts of one of this user's sessions."""
        query, redact = request.query, self._services.trace.redactor.text
        session = redact(accounts.session_of(uid_of(request), query.get("session", "")))
        if accounts.owner_of(session) != uid_of(request):
            raise EgressError("This session's name holds a secret, so its records cannot be told from others.")
        where = Filter(session=session, call_id=redact(query.get("call_id", "")) or None, since=query.get("since"))
        skips = self._services.policy.packages.skip_unsigned
        await self._services.trace.flush()
        answer = await read_in_thread(self._services.state, lambda reader: _outcome(reader, where, skips))
        return web.json_response(answer)

    @staticmethod
    async def refuse(request: web.Request) -> web.Response:
        raise Forbidden(
            f"This machine's proxy runs under an account of its own, and does not serve {request.method} "
            f"{request.path[:80]} to other users."
        )


def _outcome(reader: Reader, where: Filter, skips: bool) -> dict[str, Any]:
    names, total = ("verdict", "kind", "method", "url", "host", "violation_type", "detail"), 0
    listed = Counter[tuple[str, ...]]()
    for record in reader.records(replace(where, blocked=True)):
        total += 1
        if (key := tuple(shorten(record[name] or "", 600) for name in names)) in listed or len(listed) < _LISTED:
            listed[key] += 1
    served = (one["package"] for one in (reader.records(where) if skips else ()) if one["status"] in (200, 206, 304))
    skipped = {label(one["ecosystem"], one["name"], one["version"]) for one in served if one and one.get("skipped")}
    refusals = [dict(zip(names, key, strict=True)) | {"count": count} for key, count in listed.items()]
    return {"refusals": refusals, "refusals_total": total, "skipped": sorted(skipped)}
