"""Holds a request that lacks only an approval, while an operator is asked.

This grants nothing. A request leaves here refused, or to be judged again from the start. It is held only after every
control that needs no DNS answer has passed it, so an operator is not asked for what would be refused anyway.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any

from mitmproxy.http import HTTPFlow

from egressproxy.addons.allowlist import Allowlist
from egressproxy.calls import approvals, proposals
from egressproxy.calls.approvals import Approval
from egressproxy.calls.proposals import Proposal, Proposals, TooMany
from egressproxy.errors import StoreError
from egressproxy.exchange.exchange import Exchange, exchange_of
from egressproxy.exchange.services import Component, Services
from egressproxy.policy.names import PROPOSALS_HOST, BadName, Target
from egressproxy.policy.rules import WEB_PORTS
from egressproxy.policy.suggest import Attempt, RuleSpec, ladder
from egressproxy.refusal import Refusal, Refused
from egressproxy.review.proposing import MAX_URL, shown_url
from egressproxy.verdict import Resolved, judge

MAX_HELD, MAX_PER_SESSION, MAX_BYTES = 256, 64, 32 << 20
_STREAMED_BYTES = 1 << 20
"""What is read of a body that is not checked whole, before the client is made to wait."""
_TICK_SECONDS = 0.1
_TAKES_EFFECT_SECONDS = 10
_HUNG_UP = "the connection ended before an operator answered"
_REJECTED = "Go on without this, and tell the user that it was rejected. Do not try to work around this block."


@dataclass
class _Hold:
    refusal: Refusal | None
    """What stands against the request, until it is to be judged again."""
    since: float | None = None
    proposal_id: str | None = None


def may_hold(services: Services) -> bool:
    policy = services.policy
    return policy.ask is not None and not policy.audit and (policy.ask.always or proposals.is_watched(services.shared))


def would_admit(services: Services, attempt: Attempt, rule: RuleSpec) -> bool:
    """Whether an approval of this rule would settle all that can be judged with no DNS query."""
    if attempt.obstacle or attempt.target.host == PROPOSALS_HOST:
        return False
    policy = services.policy
    verdict = judge(policy, attempt, [Approval(attempt.tool, 0, "", rule.data)], Resolved())
    return verdict.approval is not None and verdict.outcome(policy)[0] == "allow"


class Ask(Component):
    def __init__(self, services: Services) -> None:
        super().__init__(services)
        self._proposals = Proposals(services.shared, services.trace)
        self._holds: dict[Exchange, _Hold] = {}
        self._waiting: dict[Exchange, _Hold] = {}
        self._filing = asyncio.Lock()
        self._changes = 0
        self._stopping = False

    async def running(self) -> None:
        for space in (approvals.SPACE, approvals.SIGNATURES, proposals.SPACE):
            self.services.shared.watch(space, self._changed)
        self.spawn(self._renew_leases())

    async def done(self) -> None:
        for task in self._tasks:
            task.cancel()

    async def stop(self) -> None:
        """Refuse what is held, while its client can still be told."""
        self._stopping = True
        with suppress(TimeoutError):
            async with asyncio.timeout(2):
                while self._holds:
                    await asyncio.sleep(_TICK_SECONDS)
                    # A hold ends before its refusal is committed, and the client is answered only after that.
                    await self.services.trace.flush()
                    await asyncio.sleep(_TICK_SECONDS)

    @contextmanager
    def deferring(self, ex: Exchange) -> Iterator[None]:
        """Puts off the verdict's refusal until `request`, if the request may be held there."""
        try:
            yield
        except Refused as refused:
            if not (refused.refusal is ex.verdict.by_rules and ex.verdict.approvable and self.services.policy.ask):
                raise
            question = self._question(ex)
            self._refuse_if_rejected(self._proposals.like(question), refused.refusal)
            if not (may_hold(self.services) and self._can_be_admitted(ex, question)):
                raise
            self._holds.setdefault(ex, _Hold(None)).refusal = refused.refusal

    async def request(self, flow: HTTPFlow) -> bool:
        """False if the verdict needs no approval. Otherwise this raises Refused, or says to judge the request again."""
        ex = exchange_of(flow)
        if not ((refusal := ex.verdict.by_rules) and ex.policy.enforces(refusal)):
            return False
        seen: object = None

        async def settled() -> str | None:
            nonlocal seen
            policy = self.services.policy
            if seen == (seen := (policy, self._changes)):
                return None
            verdict = judge(policy, ex.attempt)
            if verdict.by_rules is None:
                return "the policy"
            if policy.audit or not (verdict.approvable and self._can_be_admitted(ex, question)):
                return ""
            approval = await self.services.component(Allowlist).usable_approval(ex)
            return approval.by if approval else None

        question = self._question(ex)
        await self._hold(ex, refusal, question, settled)
        ex.policy = self.services.policy
        return True

    async def package(
        self, ex: Exchange, refusal: Refusal, record: Mapping[str, Any], settled: Callable[[], Awaitable[str | None]]
    ) -> None:
        """Raises Refused, or returns when the package is to be judged again."""
        who = ex.identity
        question = Proposal(tool=ex.tool, call_id=who.call_id, session=who.session, **proposals.about_package(record))
        await self.services.shared.sync()
        self._refuse_if_rejected(self._proposals.like(question), refusal)
        if not may_hold(self.services):
            raise Refused(refusal)
        await self._hold(ex, refusal, question, settled)

    def expects_tunnel(self, ex: Exchange) -> bool:
        """Whether a CONNECT whose client stays silent is taken for a tunnel to a server that speaks first."""
        if not ex.policy.ask or ex.target.port in WEB_PORTS:
            return False
        granted = self.services.approvals.all()
        for_http = [approval for approval in granted if approval.rule and not approval.spec.tunnel]
        if not judge(ex.policy, Attempt.to_host(ex.tool, ex.target.host, ex.target.port), for_http).by_rules:
            return False
        return may_hold(self.services) or any(approval.covers(ex.attempt) for approval in granted)

    def finished(self, ex: Exchange) -> None:
        if not ex.finished:
            return
        ex.keep_waiting = None
        if (hold := self._holds.pop(ex, None)) and hold.refusal and not (ex.refusal or ex.reply):
            ex.refusal = _because(hold.refusal, _HUNG_UP)

    def _question(self, ex: Exchange) -> Proposal:
        who, url = ex.identity, shown_url(self.services, ex.target)
        return Proposal("network", ex.tool, who.call_id, who.session, url, ex.verb)

    def _can_be_admitted(self, ex: Exchange, question: Proposal) -> bool:
        """By the rule that the operator would be shown, which is made of the redacted URL."""
        try:
            shown = Attempt(ex.tool, Target.from_url(question.target), ex.verb)
        except BadName:
            return False
        rules = ladder([shown]) if len(question.target) <= MAX_URL else []
        return bool(rules) and would_admit(self.services, ex.attempt, rules[0].rule)

    def _refuse_if_rejected(self, proposal: Proposal | None, refusal: Refusal) -> None:
        if proposal and proposal.status == "rejected":
            # The note comes first, since a client may show only the start of a reason.
            said = f"An operator rejected this: {proposal.note}" if proposal.note else "An operator rejected this"
            raise Refused(replace(refusal, detail=f"{said} ({refusal.detail})", remediation=_REJECTED))

    async def _hold(
        self, ex: Exchange, refusal: Refusal, question: Proposal, settled: Callable[[], Awaitable[str | None]]
    ) -> None:
        """`settled` gives who admitted the request, "" if it must be judged again for another reason, or None."""
        hold = self._holds.setdefault(ex, _Hold(None))
        hold.refusal, hold.since = refusal, hold.since or time.monotonic()
        if not self._has_room(ex):
            raise Refused(_because(refusal, "too many requests wait for an operator already"))
        self._waiting[ex] = hold
        try:
            proposal = await self._file(ex, hold, question)
            by = await self._wait(ex, hold.since, refusal, proposal, settled)
        except TooMany:
            raise Refused(_because(refusal, "too many questions wait for an operator already")) from None
        finally:
            del self._waiting[ex]
            if hold.proposal_id and ex.identity.call_id not in (calls := self._held_calls().get(hold.proposal_id, [])):
                with suppress(StoreError):  # The lease runs out by itself.
                    await self._proposals.hold({hold.proposal_id: calls})
        hold.refusal = None
        if by:
            self.spawn(self._close_if_moot(proposal, by))

    def _has_room(self, ex: Exchange) -> bool:
        held = [*self._waiting, ex]
        own = sum(other.identity.session == ex.identity.session for other in held)
        return len(held) <= MAX_HELD and own <= MAX_PER_SESSION and sum(map(_size, held)) <= MAX_BYTES

    async def _file(self, ex: Exchange, hold: _Hold, question: Proposal) -> Proposal:
        async with self._filing:
            asked = {name: value for name, value in vars(question).items() if name not in ("time", "held")}
            proposal = await self._proposals.file(**asked, held=True)
            calls = self._held_calls().get(proposal.id, [])
            hold.proposal_id = proposal.id
            if proposal.status == "waiting" and ex.identity.call_id not in calls:
                await self._proposals.hold({proposal.id: [*calls, ex.identity.call_id]})
            if proposal.status == "waiting" and not calls:
                # A proxy that is killed can record nothing more, and this says what was left waiting.
                await self._proposals.record(replace(proposal, held_calls=(ex.identity.call_id,)), "held", record=ex.id)
        notes = ex.fields.get("notes") or (ex.record or {}).get("notes") or {}
        ex.fields["notes"] = notes | {"held": proposal.id}
        return proposal

    async def _wait(
        self,
        ex: Exchange,
        since: float,
        refusal: Refusal,
        proposal: Proposal,
        settled: Callable[[], Awaitable[str | None]],
    ) -> str:
        approved_at, seen = None, None
        while True:
            ex.raise_if_aborted()
            if ex.identity.key and (lapsed := self.services.calls.lapsed(ex.identity.key)):
                raise Refused(lapsed)
            if ex.keep_waiting and not ex.keep_waiting():
                raise Refused(_because(refusal, _HUNG_UP))
            if seen != (seen := self._changes):
                proposal = self._proposals.get(proposal.id) or proposal
                ex.held_on |= {proposal.asking}
                self._refuse_if_rejected(proposal, refusal)
            if (by := await settled()) is not None:
                return by
            now, settings = time.monotonic(), self.services.policy.ask
            approved_at = (approved_at or now) if proposal.status == "approved" else None
            if self._stopping:
                raise Refused(_because(refusal, "the proxy stopped before an operator answered"))
            if approved_at:
                # A rule in the policy takes a moment to be loaded.
                if now - approved_at > _TAKES_EFFECT_SECONDS:
                    raise Refused(_because(refusal, "an operator approved it, but that has no effect on this proxy"))
            elif not (settings and may_hold(self.services)):
                raise Refused(_because(refusal, "no operator is there to answer any more"))
            elif now - since > settings.wait:
                raise Refused(_because(refusal, f"no operator answered within {settings.wait:g} seconds"))
            await asyncio.sleep(_TICK_SECONDS)

    async def _close_if_moot(self, proposal: Proposal, by: str) -> None:
        """Another approval may have answered this question. Its own is given a moment to be written down."""
        await asyncio.sleep(1)
        await self.services.shared.sync()
        now = self._proposals.get(proposal.id)
        if now and now.asking == proposal.asking and now.status == "waiting" and not now.held:
            await self._proposals.settle(now, "approved", by=by, outcome="Another approval admitted it.")

    async def _renew_leases(self) -> None:
        while True:
            await asyncio.sleep(proposals.LEASE_SECONDS / 4)
            if held := self._held_calls():
                with suppress(StoreError):
                    await self._proposals.hold(held)

    def _held_calls(self) -> dict[str, list[str | None]]:
        """By proposal id."""
        held: dict[str, list[str | None]] = {}
        for ex, hold in self._waiting.items():
            if hold.proposal_id and ex.identity.call_id not in held.setdefault(hold.proposal_id, []):
                held[hold.proposal_id].append(ex.identity.call_id)
        return held

    def _changed(self, key: str, value: object) -> None:
        self._changes += 1


def _because(refusal: Refusal, reason: str) -> Refusal:
    return replace(refusal, detail=f"{refusal.detail}; {reason}")


def _size(ex: Exchange) -> int:
    return ex.head_size + (len(ex.body) or ex.has_body * _STREAMED_BYTES)
