"""A site's own checks. Each is a Python file with `check(request)`, which can refuse but never grant."""

import asyncio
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

_DEFAULT_TIMEOUT = 10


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


@dataclass(frozen=True)
class _Loaded:
    check: SiteCheck
    function: Callable[[Request], Any]
    timeout: float

    async def reason(self, request: Request) -> str | None:
        """Every way to fail becomes an Exception, which the pipeline turns into a refusal."""
        try:
            reason = self.function(request)
            if inspect.isawaitable(reason):
                async with asyncio.timeout(self.timeout):
                    reason = await reason
        except Exception:
            raise
        except BaseException as error:
            if isinstance(error, asyncio.CancelledError) and (task := asyncio.current_task()) and task.cancelling():
                raise  # the connection is being closed, which is no fault of the check
            raise RuntimeError(f"{self.check.path} raised {error!r}") from None
        if reason is None or (isinstance(reason, str) and reason):
            return reason
        raise TypeError(f"{self.check.path} returned {reason!r}, which is neither None nor a reason")


class SiteChecks(Stage):
    def __init__(self, services: Services) -> None:
        super().__init__(services)
        self._loaded: WeakKeyDictionary[Policy, list[_Loaded]] = WeakKeyDictionary()

    def accept_policy(self, policy: Policy) -> None:
        self._loaded[policy] = [_load(policy, check) for check in policy.checks]

    def screen(self, ex: Exchange) -> Any:
        return self._run(ex) if ex.policy.checks else None

    async def _run(self, ex: Exchange) -> None:
        who, to = ex.identity, ex.target
        for loaded in self._loaded[ex.policy]:
            request = Request(
                ex.tool, who.call_id, who.session, ex.method, ex.url, to.host, to.port, to.path, Headers(ex.headers)
            )
            if reason := await loaded.reason(request):
                ex.refuse(Refusal(Violation.DENIED, reason, loaded.check.where))


def _load(policy: Policy, check: SiteCheck) -> _Loaded:
    module = ModuleType(f"egressproxy_check_{check.path.stem}")
    module.__file__ = str(check.path)
    sys.modules[module.__name__] = module
    try:
        exec(compile(check.source, check.path, "exec"), module.__dict__)
    except BaseException as error:
        raise error_at(policy.sources, check.where, f"{check.path} failed to load: {error!r}", "correct it") from None
    function: Callable[[Request], Any] | None = getattr(module, "check", None)
    if not callable(function):
        raise error_at(policy.sources, check.where, f"{check.path} has no `check`", "define `check(request)` in it")
    timeout = getattr(module, "TIMEOUT", _DEFAULT_TIMEOUT)
    if not isinstance(timeout, int | float) or not timeout > 0:
        raise error_at(
            policy.sources, check.where, f"{check.path} has TIMEOUT = {timeout!r}", "make it seconds, above 0"
        )
    return _Loaded(check, function, timeout)
