"""A site's own code: the policy's `checks` and `addons`. It can refuse and annotate, never grant, and a crash refuses.

Addons are ordinary mitmproxy ones. They run before the controls, which judge whatever they changed.
"""

import inspect
import json
import logging
import time
from collections.abc import Awaitable, Callable, Iterable, Iterator
from types import SimpleNamespace
from typing import Any
from weakref import WeakKeyDictionary

from mitmproxy.http import HTTPFlow

from egressproxy.exchange import site_checks
from egressproxy.exchange.exchange import Exchange, exchange_of
from egressproxy.exchange.message import Reply
from egressproxy.exchange.services import Component, Services
from egressproxy.policy.model import Policy
from egressproxy.policy.source import error_at
from egressproxy.policy.suggest import Attempt
from egressproxy.refusal import Refusal, Refused, Violation
from egressproxy.secrets.redact import MASK, is_secret_header

log = logging.getLogger(__name__)

_TRAFFIC_HOOKS = ("requestheaders", "request", "responseheaders", "response", "error")
_HONOURED = ("load", "configure", "running", "done", *_TRAFFIC_HOOKS)
_OTHERS = """add_log client_connected client_disconnected dns_error dns_request dns_response http_connect
http_connect_error http_connect_upstream http_connected next_layer quic_start_client quic_start_server
server_connect server_connect_error server_connected server_disconnected socks5_auth tcp_end tcp_error tcp_message
tcp_start tls_clienthello tls_established_client tls_established_server tls_failed_client tls_failed_server
tls_start_client tls_start_server udp_end udp_error udp_message udp_start update websocket_end websocket_message
websocket_start"""
ALL_HOOKS = (*_HONOURED, *_OTHERS.split())
"""Spelled out, since mitmproxy lists a hook only once the private module that defines it is imported."""

type Hook = Callable[..., Awaitable[None] | None]


class SiteAddon:
    """A script, with the addons that it lists."""

    def __init__(self, script: object, name: str, where: str | None = None) -> None:
        self.name, self.where = name, where
        self.timeout = getattr(script, "TIMEOUT", site_checks.DEFAULT_TIMEOUT)
        self.hooks: dict[str, list[Hook]] = {}
        for addon in _with_its_addons(script):
            for hook in ALL_HOOKS:
                if callable(method := getattr(addon, hook, None)):
                    self.hooks.setdefault(hook, []).append(method)
        self.flaw: str | None = None
        """Why it cannot run. Every request is then refused."""
        if unknown := sorted(self.hooks.keys() - set(_HONOURED)):
            self.flaw = f"{name} has hooks that egressproxy never calls ({', '.join(unknown)})"

    async def call(self, hook: str, *arguments: Any) -> str | None:
        """Returns what went wrong, if anything did."""
        try:
            for method in self.hooks.get(hook, ()):
                await site_checks.guarded(self.name, self.timeout, method, *arguments)
        except Exception as error:
            log.exception("The addon %s failed in `%s`", self.name, hook)
            return f"the addon {self.name} failed in `{hook}` with {type(error).__name__}"
        return None


class Site(Component):
    def __init__(self, services: Services) -> None:
        super().__init__(services)
        self.scripts: Callable[[], list[SiteAddon]] = list
        """In a stock mitmproxy, the scripts that it has loaded beside ours."""
        self._checks: WeakKeyDictionary[Policy, site_checks.Checks] = WeakKeyDictionary()
        self._addons: WeakKeyDictionary[Policy, list[SiteAddon]] = WeakKeyDictionary()
        self._running: list[SiteAddon] = []
        self._in_force: object = None
        self._checked: dict[Exchange, Attempt] = {}
        """The open exchanges that are past the checks, as they were before any secret was injected."""

    def accept_policy(self, policy: Policy) -> None:
        self._checks[policy] = site_checks.Checks(policy)
        self._addons[policy] = list(load_addons(policy))

    def policy_changed(self, policy: Policy) -> None:
        leaving, self._running = self._running, self._addons[policy]
        if leaving or self._running:
            self.spawn(self._replace(leaving, self._running))
        before, self._in_force = self._in_force, _checks_of(policy)
        for ex, attempt in self._checked.items() if policy.checks and before != self._in_force else ():
            self.spawn(self._check_again(ex, attempt, policy))

    async def done(self) -> None:
        await self._replace(self._running, [])

    async def _replace(self, leaving: list[SiteAddon], arriving: list[SiteAddon]) -> None:
        await _tell(leaving, "done")
        for addon in arriving:
            addon.flaw = await addon.call("running")

    async def check(self, flow: HTTPFlow) -> None:
        ex = exchange_of(flow)
        attempt = ex.attempt
        if ex.policy.checks:
            async for refusal in self._checks[ex.policy].refusals(_for_checks(ex, attempt)):
                ex.refuse(refusal)
        self._checked[ex] = attempt
        if (policy := self.services.policy) is not ex.policy and _checks_of(policy) != _checks_of(ex.policy):
            await self._check_again(ex, attempt, policy)
            ex.raise_if_aborted()

    def finished(self, ex: Exchange) -> None:
        self._checked.pop(ex, None)

    async def _check_again(self, ex: Exchange, attempt: Attempt, policy: Policy) -> None:
        try:
            async for refusal in self._checks[policy].refusals(_for_checks(ex, attempt)):
                if policy.enforces(refusal):
                    ex.abort(refusal)
        except Exception as error:
            log.exception("A check failed on record %s, which is ended", ex.id)
            ex.abort(Refusal(Violation.INTERNAL_ERROR, f"a check failed with {type(error).__name__}"))

    def addons_for(self, ex: Exchange) -> list[SiteAddon]:
        return [*self._addons[ex.policy], *self.scripts()]

    def observe(self, addons: list[SiteAddon], hook: str, flow: HTTPFlow) -> None:
        """For a flow that is over, so that nothing is left to refuse."""
        if has_hook(addons, hook):
            _note_times(flow, hook)
            self.spawn(_tell(addons, hook, flow))


def has_hook(addons: list[SiteAddon], *names: str) -> bool:
    return any(name in addon.hooks for addon in addons for name in names)


async def run_hook(addons: list[SiteAddon], hook: str, flow: HTTPFlow) -> None:
    """Raises Refused when an addon kills the flow, or answers a request itself."""
    ex = exchange_of(flow)
    _note_times(flow, hook)
    for addon in addons:
        origins = flow.response
        if problem := addon.flaw or await addon.call(hook, flow):
            raise Refused(Refusal(Violation.INTERNAL_ERROR, problem, addon.where))
        _keep_annotations(flow, ex)
        if flow.intercepted or any(callable(each.stream) for each in (flow.request, flow.response) if each):
            detail = f"{addon.name} intercepts the flow or streams it through a function, which egressproxy cannot do"
            raise Refused(Refusal(Violation.INTERNAL_ERROR, detail, addon.where))
        answer = flow.response if origins is None else None
        if flow.error or answer:
            did = f"answered {answer.status_code} {answer.reason}" if answer else "ended the request"
            refusal = Refusal(Violation.DENIED, f"the addon {addon.name} {did}", addon.where)
            flow.error, flow.response, flow.live = None, origins, True
            if answer and ex.policy.enforces(refusal):
                headers = [(name.decode("latin-1"), value.decode("latin-1")) for name, value in answer.headers.fields]
                ex.own_reply = Reply(answer.status_code, headers, answer.raw_content or b"", answer.reason)
            ex.refuse(refusal)


def _keep_annotations(flow: HTTPFlow, ex: Exchange) -> None:
    metadata = {key: value for key, value in flow.metadata.items() if key != "egressproxy"}
    notes = {"comment": flow.comment, "marked": flow.marked, "metadata": metadata}
    if notes := {key: value for key, value in notes.items() if value}:
        # Any other object, such as a body or a flow's headers, would be text in which no secret has its place.
        text = json.dumps(notes, skipkeys=True, default=lambda value: f"<{type(value).__name__}>")
        ex.fields["notes"] = json.loads(text, parse_constant=str, object_hook=_without_secrets)


def _without_secrets(notes: dict[str, Any]) -> dict[str, Any]:
    return notes | {
        key: MASK for key, value in notes.items() if isinstance(value, str | list) and is_secret_header(key)
    }


def _note_times(flow: HTTPFlow, hook: str) -> None:
    if hook != "requestheaders":
        flow.request.timestamp_end = flow.request.timestamp_end or time.time()
    if hook == "response" and flow.response:
        flow.response.timestamp_end = time.time()


async def _tell(addons: Iterable[SiteAddon], hook: str, *arguments: Any) -> None:
    for addon in addons:
        await addon.call(hook, *arguments)


def _for_checks(ex: Exchange, attempt: Attempt) -> site_checks.Request:
    return site_checks.Request.of(attempt, ex.identity.call_id, ex.identity.session)


def _checks_of(policy: Policy) -> object:
    return policy.audit, [file.source for file in policy.checks]


def _with_its_addons(addon: object) -> Iterator[object]:
    yield addon
    for listed in getattr(addon, "addons", ()):
        yield from _with_its_addons(listed)


def load_addons(policy: Policy) -> Iterator[SiteAddon]:
    if not policy.addons:
        return
    from mitmproxy import addonmanager, ctx, options  # Slow to load.

    if not hasattr(ctx, "options"):
        # A stock mitmproxy sets up these three for its addons.
        vars(ctx).update(options=options.Options(), log=logging.getLogger("addons"))
        logging.getLogger().setLevel(logging.INFO)
    for position, file in enumerate(policy.addons):
        if any(file.path == earlier.path for earlier in policy.addons[:position]):
            raise error_at(policy.sources, file.where, f"{file.path} is listed twice", "remove one of them")
        addon = SiteAddon(site_checks.execute(policy, file), file.path.name, file.where)
        if addon.flaw or not has_hook([addon], *_TRAFFIC_HOOKS):
            problem = addon.flaw or f"{addon.name} has no hook for traffic, and no `addons` list with one"
            raise error_at(policy.sources, file.where, problem, f"use only {', '.join(_HONOURED)}")
        loader = addonmanager.Loader(SimpleNamespace(options=ctx.options))  # type: ignore[no-untyped-call]
        known: Any = ctx.options
        try:
            for hook in ("load", "configure", *_TRAFFIC_HOOKS):
                for method in addon.hooks.get(hook, ()):
                    if hook in _TRAFFIC_HOOKS:
                        inspect.signature(method).bind("flow")
                    elif inspect.iscoroutinefunction(method):
                        raise TypeError("mitmproxy does not allow it to be async")
                    else:
                        method(loader if hook == "load" else known.keys())
        except BaseException as error:
            problem = f"{file.path} failed to load, at `{hook}`: {error!r}"
            raise error_at(policy.sources, file.where, problem, "correct that hook") from None
        yield addon
