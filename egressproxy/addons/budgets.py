"""Enforces budgets, session lifetimes, revocation and quarantine, on new requests and on open connections."""

import asyncio
import logging
from typing import Any

from mitmproxy.http import HTTPFlow

from egressproxy.calls import registry
from egressproxy.calls.budgets import Account, BudgetLedger, Spender, ledger_for, sessions
from egressproxy.exchange.exchange import Exchange, exchange_of
from egressproxy.exchange.services import Component, Services
from egressproxy.refusal import Refusal, Refused, Violation
from egressproxy.trace.record import Record

log = logging.getLogger(__name__)

_PATROL_SECONDS = 0.2
# These say that the caller has been stopped, not that this request is wrong.
_NOT_RETRIED = (Violation.BUDGET_EXCEEDED, Violation.QUARANTINED, Violation.BAD_CREDENTIAL, Violation.INTERNAL_ERROR)


class _Meter:
    """Charges an exchange's bytes. As a body filter, it charges each chunk before that leaves."""

    def __init__(self, ledger: BudgetLedger, ex: Exchange, prepaid: dict[str, int]) -> None:
        self._ledger, self._ex = ledger, ex
        self.prepaid = prepaid

    def accounts(self) -> list[Account]:
        # Looked up each time, since a renewal can come in the middle of a long connection.
        return self._ledger.accounts(self._ex.policy.budgets, _spender(self._ex))

    def charge(self, size: int) -> None:
        if refusal := self._ledger.spend(self.accounts(), {"bytes_out": size}):
            raise Refused(refusal)

    def feed(self, data: bytes) -> bytes:
        self.charge(len(data))
        return data

    def end(self) -> bytes:
        return b""


class Budgets(Component):
    def __init__(self, services: Services) -> None:
        super().__init__(services)
        self._meters: dict[Exchange, _Meter] = {}

    async def running(self) -> None:
        shared = self.services.shared
        self._ledger = ledger_for(shared)
        for space in (sessions.REVOKED, sessions.QUARANTINED):
            shared.watch(space, self._end_the_stopped)
        shared.watch(registry.SPACE, self._call_changed)
        self.services.trace.listen(self._recorded)
        self.until_done(self._keep_patrolling())

    async def done(self) -> None:
        await super().done()
        await self.settled()
        await self._ledger.counters.close()

    def stopped(self, ex: Exchange) -> Refusal | None:
        who = _spender(ex)
        stopped = sessions.why_stopped(self.services.shared, who.session, who.call_id)
        return stopped or self._ledger.overdue(ex.policy.budgets, who.session)

    async def check_session(self, flow: HTTPFlow) -> None:
        """Refuses a session or call that was revoked or quarantined, or is out of time or of retries."""
        ex = exchange_of(flow)
        # A quarantine that the previous request earned must hold for this one.
        await self.settled()
        ledger, who, budgets = self._ledger, _spender(ex), ex.policy.budgets
        if budgets.limits_anything:
            await ledger.start_clock(budgets, who.session)
        if refusal := self.stopped(ex):
            raise Refused(refusal)
        if not budgets.limits_anything:
            return
        retries = [account for account in ledger.accounts(ex.policy.budgets, who) if account.meter == "retries"]
        if retries:
            again = ledger.was_refused(who, _request(ex))
            await ledger.catch_up(retries, {"retries": again})
            for account in retries:
                if ledger.used(account) + again > account.limit.amount:
                    ledger.count(account, again)
                    raise Refused(account.refusal())

    async def requestheaders(self, flow: HTTPFlow) -> None:
        ex = exchange_of(flow)
        if not ex.policy.budgets.limits_anything:
            return
        accounts = self._ledger.accounts(ex.policy.budgets, _spender(ex))
        length = ex.headers.get("content-length")
        declared = length.isdecimal() and len(length) < 19 and "transfer-encoding" not in ex.headers
        # A URL and headers can carry data as well as a body can.
        amounts = {"requests": 1, "rate": 1, "bytes_out": ex.head_size + (int(length) if declared else 0)}
        if refusal := await self._ledger.charge(accounts, amounts):
            raise Refused(refusal)
        meter = self._meters[ex] = _Meter(self._ledger, ex, amounts)
        if ex.is_tunnel:
            ex.charge = meter.charge
        elif ex.has_body and not declared:
            ex.request_filters.append(meter)

    def websocket_message(self, flow: HTTPFlow) -> None:
        assert flow.websocket
        message = flow.websocket.messages[-1]
        if message.from_client and (meter := self._meters.get(exchange_of(flow))):
            meter.charge(len(message.content))

    def finished(self, ex: Exchange) -> None:
        if (meter := self._meters.pop(ex, None)) and ex.record is None:
            # Nothing left, so nothing is owed.
            for account in meter.accounts():
                self._ledger.count(account, -meter.prepaid.get(account.meter, 0))
        if ex.refusal and ex.refusal.violation not in _NOT_RETRIED and ex.policy.budgets.limits_anything:
            who = _spender(ex)
            if self._ledger.was_refused(who, _request(ex)):
                for account in self._ledger.accounts(ex.policy.budgets, who):
                    self._ledger.count(account, account.meter == "retries")
            self._ledger.remember_refusal(who, _request(ex))

    def _recorded(self, record: Record) -> None:
        """Refusals of every kind come past here, the pre-flight checks' too."""
        budgets = self.services.policy.budgets
        if record["verdict"] == "block" and record.get("violation_type") in budgets.quarantine:
            call_id = None if record.get("attribution") == "window" else record.get("call_id")
            who = Spender(record.get("tool"), record.get("session"), call_id)
            violation = Violation(record["violation_type"])
            self.spawn(self._ledger.count_violation(self.services.trace, budgets, who, violation))

    def _call_changed(self, key: str, call: dict[str, Any] | None) -> None:
        budgets = self.services.policy.budgets
        if call and budgets.lifetime and self.services.primary:
            self.spawn(self._ledger.start_clock(budgets, call["session"]))

    def _end_the_stopped(self, key: str, entry: object) -> None:
        for ex in list(self.services.live):
            who = _spender(ex)
            if refusal := sessions.why_stopped(self.services.shared, who.session, who.call_id):
                ex.abort(refusal)

    async def _keep_patrolling(self) -> None:
        """Lifetimes run out with no request to notice it."""
        while True:
            await asyncio.sleep(_PATROL_SECONDS)
            try:
                self._patrol_once()
            except Exception:
                log.exception("Open connections could not be checked against their budgets")

    def _patrol_once(self) -> None:
        budgets, live = self.services.policy.budgets, list(self.services.live)
        overdue = {session: self._ledger.overdue(budgets, session) for session in {ex.identity.session for ex in live}}
        for ex in live:
            if refusal := overdue[ex.identity.session]:
                ex.abort(refusal)


def _spender(ex: Exchange) -> Spender:
    who = ex.identity
    # A call that is only a good guess is neither charged nor blamed.
    return Spender(who.tool, who.session, None if who.attribution == "window" else who.call_id)


def _request(ex: Exchange) -> object:
    """What makes two requests the same. The query is left out, since retries often change a nonce in it."""
    return ex.method, ex.target.host, ex.target.port, ex.target.path.partition("?")[0]
