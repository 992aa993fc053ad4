"""Temporary approvals, and the address at which an agent asks for one.

An approval stands in for a missing allow rule only. What it admitted is cut off when it ends.
"""

import asyncio
import time
from collections.abc import Awaitable
from functools import partial
from typing import Any

from egressproxy.calls import approvals
from egressproxy.calls.proposals import DESK_HOST
from egressproxy.pipeline.exchange import Exchange
from egressproxy.pipeline.proposing import answer
from egressproxy.pipeline.stage import Stage
from egressproxy.policy.suggest import Attempt, is_private_literal, methods_asked
from egressproxy.refusal import Refusal, Violation


class Approvals(Stage):
    async def start(self) -> None:
        key = self.services.policy_key
        self._approvals = approvals.Approvals(self.services.shared, [key] if key else [])
        self._admitted: dict[Exchange, tuple[str, asyncio.TimerHandle]] = {}
        self.services.shared.watch(approvals.SPACE, self._changed)

    def before_rules(self, ex: Exchange) -> Awaitable[None] | None:
        if ex.target.host == DESK_HOST and not ex.is_tunnel:
            ex.grant("proposals")
            ex.responder = partial(answer, self.services, ex)
            return None
        refusal = ex.decision.refusal
        # A grant for an IP literal would also grant its address, and a mirror is the package gate's alone.
        if (
            refusal is None
            or refusal.violation is Violation.DENIED
            or is_private_literal(ex.target.host)
            or ex.policy.packages.serves(ex.target.host, ex.target.port)
            or (ex.is_tunnel and _partly_denied(ex))
        ):
            return None
        return self._consult(ex)

    async def _consult(self, ex: Exchange) -> None:
        # An agent retries the moment that it is told to, which is sooner than the next poll of the store.
        await self.services.shared.sync()
        who = ex.identity
        for approval in self._approvals.covering(Attempt(ex.tool, ex.target, methods_asked(ex.verb, ex.headers))):
            usable = await self._approvals.is_for(approval, None if who.after_close else who.call_id, who.session)
            if usable and not ex.finished:
                ex.grant(f"approval {approval.id}")
                timer = asyncio.get_running_loop().call_later(approval.expires - time.time(), _cut, ex, approval.id)
                self._admitted[ex] = approval.id, timer
                return

    def finished(self, ex: Exchange) -> None:
        if admitted := self._admitted.pop(ex, None):
            admitted[1].cancel()

    def _changed(self, approval_id: str, value: Any) -> None:
        if value is None:
            for ex in [ex for ex, (under, _) in self._admitted.items() if under == approval_id]:
                _cut(ex, approval_id)


def _partly_denied(ex: Exchange) -> bool:
    """A denied path or method could not be seen inside a tunnel."""
    entry = ex.policy.tools.find(ex.tool)
    denials = [ex.policy.deny, *([entry.deny] if entry else [])]
    return any(rule.covers_port(ex.target.port) for rules in denials for rule in rules.on_host(ex.target.host))


def _cut(ex: Exchange, approval_id: str) -> None:
    detail = f"the approval for {ex.target.authority} has ended"
    ex.abort(Refusal(Violation.NOT_ALLOWED, detail, f"approval {approval_id}", firm=True))
