"""Keeps credentials from leaving in a request's name, head, body or WebSocket messages."""

import asyncio
import logging
from contextlib import suppress
from typing import Any

from mitmproxy.http import HTTPFlow

from egressproxy.exchange.exchange import Exchange, exchange_of
from egressproxy.exchange.services import Component, Services
from egressproxy.exchange.sharing import SlowFilter, Work
from egressproxy.policy.model import Policy
from egressproxy.refusal import Refusal, Refused, Violation
from egressproxy.secrets import issued
from egressproxy.secrets.detect import Match
from egressproxy.secrets.hosts import in_host, without_data
from egressproxy.secrets.judge import BODY, MESSAGE, Judge, Sighting, registry_hosts
from egressproxy.secrets.redact import MASK
from egressproxy.secrets.stream import BodyScanner
from egressproxy.secrets.vault import Vault, vault_for

log = logging.getLogger(__name__)

_REREAD_SECONDS = 1.0
_MAX_FINDINGS = 20
_UNSCANNED_ADVICE = (
    "Send it uncompressed, or tell the user what you need to upload. Do not try to work around this block."
)


class _Inspection(SlowFilter):
    """What was found in one exchange. It is also the filter on its body."""

    def __init__(self, ex: Exchange, judge: Judge, action: str) -> None:
        self._ex, self._judge, self._action = ex, judge, action
        self._place = MESSAGE if ex.websocket else BODY
        self._findings: dict[Sighting, dict[str, Any]] = {}
        self.scanner: BodyScanner

    def note(self, sightings: list[Sighting]) -> None:
        ex = self._ex
        for sighting in sightings:
            if sighting not in self._findings and len(self._findings) < _MAX_FINDINGS:
                self._findings[sighting] = sighting.fields()
                ex.fields["findings"] = list(self._findings.values())
        for sighting in sightings:
            if sighting.action == "block":
                ex.refuse(Refusal(Violation.CREDENTIAL_LEAK, sighting.describe(), ex.verdict.where))

    def found(self, match: Match) -> None:
        self.note(self._judge.content([match], self._ex.target, self._place, self._action))

    def unscanned(self, reason: str) -> None:
        ex = self._ex
        ex.fields["unscanned"] = reason
        if self._action == "block" and ex.policy.secrets.block_unscanned:
            detail = f"the request could not be checked for credentials ({reason}), and the policy requires that"
            ex.refuse(Refusal(Violation.CREDENTIAL_LEAK, detail, ex.verdict.where, _UNSCANNED_ADVICE))

    def feeding(self, data: bytes) -> Work[bytes]:
        if self._action == "block":
            return (yield from self.scanner.feeding(data))
        yield from self.scanner.scanning(data)
        return data

    def end(self) -> bytes:
        return self.scanner.end()


class Secrets(Component):
    def __init__(self, services: Services) -> None:
        super().__init__(services)
        self._vault: Vault | None = None
        self._issued = issued.Issued(services.state.root / "issued-tokens")
        self._sockets: dict[Exchange, _Inspection] = {}

    def accept_policy(self, policy: Policy) -> None:
        vault_for(policy).require_all()

    def policy_changed(self, policy: Policy) -> None:
        vault = vault_for(policy)
        if self._vault:
            vault.inherit(self._vault)
        self._vault = vault
        self._judge = Judge(policy.secrets, vault, registry_hosts(policy), self._issued.has)
        self.services.trace.redactor = vault.redactor

    async def running(self) -> None:
        self.until_done(self._reread())

    async def _reread(self) -> None:
        while vault := self._vault:
            before = set(vault.problems.values())
            vault.refresh()
            for problem in set(vault.problems.values()) - before:
                log.error("%s.", problem)
            await asyncio.sleep(_REREAD_SECONDS)

    def requestheaders(self, flow: HTTPFlow) -> None:
        ex = exchange_of(flow)
        self._hide_host(ex)
        self._inspect(ex)

    def _hide_host(self, ex: Exchange) -> None:
        """The canonical name has lost its case, so the redactor alone may no longer recognise what it holds."""
        name = ex.written_host
        if name != ex.target.host and in_host(self._judge.detector, name):
            self.services.trace.redactor.hide_host(ex.target.host)

    def _inspect(self, ex: Exchange) -> None:
        rule, judge = ex.verdict.rule, self._judge
        if (action := (rule and rule.secrets) or ex.policy.secrets.action) == "off":
            return
        inspection = _Inspection(ex, judge, action)
        if sightings := judge.host(ex.written_host, action):
            # The redactor takes only a name with dots for a host.
            host = ex.fields["host"] = without_data(ex.target.host, MASK)
            ex.fields["url"] = ex.url.replace(ex.target.host, host)
            inspection.note(sightings)
        if ex.is_tunnel:
            return
        redirected = "redirected_from" in ex.fields
        sightings, unscanned = judge.head(ex.target, ex.method, ex.headers.pairs, action, redirected=redirected)
        if sightings:
            inspection.note(sightings)
        if unscanned:
            inspection.unscanned(unscanned)
        if ex.websocket:
            inspection.scanner = BodyScanner(judge.detector, inspection)
            self._sockets[ex] = inspection
        elif ex.has_body:
            get = ex.headers.get
            coding = f"{get('content-encoding')},{get('transfer-encoding')}"
            inspection.scanner = BodyScanner(judge.detector, inspection, coding, get("content-type"))
            # Each message is compressed by itself, and only gzip can be found by its header.
            if (get("grpc-encoding") or get("connect-content-encoding")) not in ("", "identity", "gzip"):
                inspection.unscanned("messages in a compression other than gzip")
        if ex.has_body:
            ex.request_filters.append(inspection)

    def responseheaders(self, flow: HTTPFlow) -> None:
        """Notes the tokens that a login returns, since they may go back to that host."""
        ex = exchange_of(flow)
        headers = ex.response_headers
        # A host that was sent a stray credential in a body may only be repeating it.
        if headers is None or any(found["place"] == BODY for found in ex.fields.get("findings", ())):
            return
        if tokens := issued.in_headers(headers):
            self._note_issued(ex, tokens)
        if issued.may_be_a_login(ex.method, ex.target.path, headers.get("content-type")):
            body = issued.LoginBody(headers.get("content-encoding"), lambda tokens: self._note_issued(ex, tokens))
            ex.response_filters.append(body)

    def _note_issued(self, ex: Exchange, tokens: list[bytes]) -> None:
        sent = "\n".join([ex.target.path, *(value for _, value in ex.headers)]).encode("latin-1", "replace")
        self._issued.add(ex.target, (token for token in tokens if token not in sent))

    def websocket_message(self, flow: HTTPFlow) -> Work[None]:
        assert flow.websocket
        message = flow.websocket.messages[-1]
        if message.from_client and (inspection := self._sockets.get(exchange_of(flow))):
            yield from inspection.scanner.scanning(message.content)

    def finished(self, ex: Exchange) -> None:
        if ex.record is None:
            # It may have been refused before it was screened.
            self._hide_host(ex)
            if ex.refusal and ex.verdict.approvable and "findings" not in ex.fields:
                # Whoever reviews a request that lacked a rule should know that a rule would not be enough.
                with suppress(Refused):
                    self._inspect(ex)
        self._sockets.pop(ex, None)
