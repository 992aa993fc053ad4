"""Chooses the client certificate that the proxy holds for a request's tool and host.

The choice is made for each request, and an upstream connection carries only requests that made the same one.
"""

import asyncio
import logging
import weakref
from datetime import UTC, datetime

from mitmproxy.http import HTTPFlow

from egressproxy.errors import EgressError
from egressproxy.exchange.exchange import Exchange, exchange_of
from egressproxy.exchange.services import Component, Services
from egressproxy.net.client_certificates import Loaded, load
from egressproxy.policy.model import Policy
from egressproxy.policy.sections.tls import Tls
from egressproxy.refusal import Refusal, Refused, Violation

log = logging.getLogger(__name__)

_REREAD_SECONDS = 1.0


class _Held:
    """The certificates of one policy, by name."""

    def __init__(self, tls: Tls) -> None:
        self._tls = tls
        self.loaded: dict[str, Loaded] = {}
        self.problems: dict[str, str] = {}
        self.refresh()

    def refresh(self) -> None:
        for entry in self._tls.client_certificates:
            name = entry.name
            try:
                self.loaded[name] = load(entry, self._tls.upstream_ca, self.loaded.get(name))
            except ValueError as error:
                # A renewal writes two files, so one bad reading is not yet a reason to refuse.
                failed_before = name in self.problems
                self.problems[name] = f"{entry.where}: client certificate {name!r}: {error}."
                if failed_before and name in self.loaded:
                    del self.loaded[name]
                    log.error("%s", self.problems[name])
            else:
                self.problems.pop(name, None)


class ClientCertificates(Component):
    def __init__(self, services: Services) -> None:
        super().__init__(services)
        self._held: weakref.WeakKeyDictionary[Policy, _Held] = weakref.WeakKeyDictionary()

    def accept_policy(self, policy: Policy) -> None:
        if policy.tls.client_certificates:
            held = self._held[policy] = _Held(policy.tls)
            if held.problems:
                raise EgressError("\n".join(held.problems.values()))

    async def running(self) -> None:
        self.until_done(self._reread())

    async def _reread(self) -> None:
        while True:
            await asyncio.sleep(_REREAD_SECONDS)
            if certificates := self._held.get(self.services.policy):
                await asyncio.to_thread(certificates.refresh)

    def requestheaders(self, flow: HTTPFlow) -> None:
        ex = exchange_of(flow)
        target = ex.target
        if target.scheme != "https" or ex.responder:
            return
        if (entry := ex.policy.tls.certificate_for(ex.tool, target.host, target.port)) is None:
            return
        if (loaded := self._held[ex.policy].loaded.get(entry.name)) is None:
            detail = f"the proxy cannot read the client certificate {entry.name} at present"
            raise Refused(Refusal(Violation.INTERNAL_ERROR, detail, entry.where))
        start, end = loaded.valid
        if not start <= datetime.now(UTC) <= end:
            period = f"from {start:%Y-%m-%d %H:%M} to {end:%Y-%m-%d %H:%M} UTC"
            detail = f"the client certificate {entry.name} is valid only {period}"
            raise Refused(Refusal(Violation.INTERNAL_ERROR, detail, entry.where, "Tell the user to renew it."))
        ex.client_certificate = loaded
        ex.fields["client_certificate"] = {"name": entry.name, "sha256": loaded.sha256}

    def finished(self, ex: Exchange) -> None:
        """A request that a later control refused or held has shown nothing to anyone."""
        if ex.record is None:
            ex.client_certificate = None
            ex.fields.pop("client_certificate", None)
