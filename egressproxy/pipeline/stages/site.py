"""A site's own checks. Each is a Python file with `check(request)`, which can refuse but never grant."""

import inspect
import sys
from collections.abc import Callable
from dataclasses import dataclass
from types import ModuleType
from typing import Any
from weakref import WeakKeyDictionary

from egressproxy.pipeline.exchange import Exchange
from egressproxy.pipeline.message import Headers
from egressproxy.pipeline.services import Services
from egressproxy.pipeline.stage import Stage
from egressproxy.policy.model import Policy
from egressproxy.policy.sections.checks import SiteCheck
from egressproxy.policy.source import error_at
from egressproxy.refusal import Refusal, Violation


@dataclass(frozen=True)
class Request:
    """What a site's check sees. For a tunnel, `method` is CONNECT and `path` is empty."""

    tool: str
    call_id: str | None
    session: str | None
    method: str
    url: str
    host: str
    port: int
    path: str
    headers: Headers


class SiteChecks(Stage):
    def __init__(self, services: Services) -> None:
        super().__init__(services)
        self._loaded: WeakKeyDictionary[Policy, list[Callable[[Request], Any]]] = WeakKeyDictionary()

    def accept_policy(self, policy: Policy) -> None:
        self._loaded[policy] = [_load(policy, check) for check in policy.checks]

    def screen(self, ex: Exchange) -> Any:
        return self._run(ex) if ex.policy.checks else None

    async def _run(self, ex: Exchange) -> None:
        who, to = ex.identity, ex.target
        request = Request(
            ex.tool, who.call_id, who.session, ex.method, ex.url, to.host, to.port, to.path, Headers(ex.headers)
        )
        for check, function in zip(ex.policy.checks, self._loaded[ex.policy], strict=True):
            try:
                reason = function(request)
                reason = await reason if inspect.isawaitable(reason) else reason
            except SystemExit:
                raise RuntimeError(f"{check.path} called exit") from None
            if reason is None:
                continue
            if not isinstance(reason, str) or not reason:
                raise TypeError(f"{check.path} returned {reason!r}, which is neither None nor a reason")
            ex.refuse(Refusal(Violation.DENIED, reason, check.where))


def _load(policy: Policy, check: SiteCheck) -> Callable[[Request], Any]:
    module = ModuleType(f"egressproxy_check_{check.path.stem}")
    module.__file__ = str(check.path)
    sys.modules[module.__name__] = module
    try:
        exec(compile(check.source, check.path, "exec"), module.__dict__)
    except (Exception, SystemExit) as error:
        raise error_at(policy.sources, check.where, f"{check.path} failed to load: {error!r}", "correct it") from None
    function: Callable[[Request], Any] | None = getattr(module, "check", None)
    if not callable(function):
        raise error_at(policy.sources, check.where, f"{check.path} has no `check`", "define `check(request)` in it")
    return function
