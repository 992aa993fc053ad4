"""Answers the requests that the verdict gives to a mirror, with what the gate lets through.

The gate answers as a responder, after the request is recorded. What it then finds lands in the record's outcome.
"""

import base64
import contextlib
import errno
import re
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path
from typing import Any

from mitmproxy.http import HTTPFlow

from egressproxy.addons.ask import Ask
from egressproxy.addons.budgets import Budgets
from egressproxy.calls.approvals import SIGNATURES
from egressproxy.calls.identity import SKIPPING_USER
from egressproxy.exchange.exchange import Exchange, exchange_of
from egressproxy.exchange.message import Reply, error_reply
from egressproxy.exchange.services import Component, Services
from egressproxy.guard.session_state import session_state_of
from egressproxy.net import door
from egressproxy.net.failure import UpstreamFailure
from egressproxy.packages import artifacts, indexes, relay, routing
from egressproxy.packages.cache import key_of
from egressproxy.packages.clients import environment, skipping
from egressproxy.packages.filenames import canonical_project
from egressproxy.packages.gate import Gate, described
from egressproxy.packages.grammar import Kind
from egressproxy.packages.request import PackageRequest, PackageResponse, Reading
from egressproxy.packages.routing import MirrorRoute
from egressproxy.packages.trust import Subject
from egressproxy.packages.upstream import MirrorError
from egressproxy.policy.model import Policy
from egressproxy.policy.names import Target
from egressproxy.policy.suggest import Attempt
from egressproxy.refusal import Refusal, Refused, Violation
from egressproxy.text import printable
from egressproxy.verdict import judge

_ANSWERS: dict[Kind, Callable[[Gate, PackageRequest], Awaitable[PackageResponse]]] = {
    Kind.INDEX: indexes.index,
    Kind.RELEASE: indexes.index,
    Kind.ARTIFACT: artifacts.artifact,
    Kind.CORE_METADATA: artifacts.core_metadata,
    Kind.DOWNLOAD: relay.relay,
    Kind.QUERY: relay.relay,
}
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_PIP_MOVES_ON = 120
_SSH_ONLY = frozenset({22})
_ANY = "*"


class PackageGate(Component):
    def __init__(self, services: Services) -> None:
        super().__init__(services)
        self._gate = Gate(services.state, services.fetcher)
        self._gate.attestations.from_other_node = partial(services.shared.get, SIGNATURES)
        self._has_tunnels = True
        self._to_read_ahead: dict[Exchange, list[Reading]] = {}

    async def done(self) -> None:
        await self.settled()
        await self._gate.close()

    def policy_changed(self, policy: Policy) -> None:
        rules = (rule for tool in policy.tools for rule in tool.allow.rules)
        self._has_tunnels = any(rule.tunnel and rule.ports != _SSH_ONLY for rule in rules)

    def variables(self, tool: str) -> dict[str, str]:
        tunnels = self._has_tunnels or any(each.rule and each.spec.tunnel for each in self.services.approvals.all())
        return environment.variables(self.services.policy, self.services.state, decrypts_all=not tunnels)

    def requestheaders(self, flow: HTTPFlow) -> None:
        ex = exchange_of(flow)
        if (found := ex.verdict.mirror) is None:
            return
        self._refuse_if_read_only(ex)
        ask = found.ask
        if found.mirror.ecosystem == "pypi" and ask.filename and (refusal := self._refused_index(ex, ask.name or "")):
            ex.refuse(refusal)
        record = described(found.mirror, ask.name, ask.version, ask.filename) if ask.name else {}
        if not ask.filename and record:
            record["version"] = None
        ex.fields["package"] = dict(record) or None
        ex.fields["rerouted_to"] = found.url if found.replaced else None
        ex.responder = partial(self._respond, ex, found, record)

    def _refuse_if_read_only(self, ex: Exchange) -> None:
        """A session in a folder whose instructions nobody has reviewed installs nothing."""
        known = session_state_of(self.services.shared, ex.identity.session)
        if not (known and known.untrusted):
            return
        found, action = known.read_only(), ex.policy.guard.action("untrusted_spec", "", audit=ex.policy.audit)
        detail = printable(found.detail)
        refusal = Refusal(Violation.UNTRUSTED_SPEC, detail, f"guard.{found.rule}", found.remediation, firm=True)
        if action == "block":
            raise Refused(refusal)
        if action == "record":
            ex.would_block = ex.would_block or refusal

    def finished(self, ex: Exchange) -> None:
        if readings := self._to_read_ahead.pop(ex, None):
            self.spawn(self._read_ahead(ex, readings))
        self._note_refused_index(ex)

    async def _read_ahead(self, ex: Exchange, readings: list[Reading]) -> None:
        services, key = self.services, ex.identity.key

        def may_go_on() -> bool:
            stopped = (key and services.calls.lapsed(key)) or services.component(Budgets).stopped(ex)
            return ex.policy is services.policy and not stopped

        await services.trace.flush()  # The outcome that names the pages was queued before this began.
        if not services.trace.failure:
            self._gate.read_ahead.start(readings, may_go_on)

    def _note_refused_index(self, ex: Exchange) -> None:
        """pip passes over an index that fails, and takes a package of the same name from the next one."""
        refusal = ex.refusal if ex.refusal is ex.verdict.by_rules and ex.policy.packages.mirrors else None
        if refusal and _is_pip(ex) and "application/vnd.pypi.simple" in ex.headers.get("accept"):
            # A page of links may hold any project.
            page = re.search(r"/\+?simple/([^/]+)/$", ex.target.path.partition("?")[0])
            project = canonical_project(page[1]) if page else _ANY
            with contextlib.suppress(OSError):
                self._gate.cache.keep_note(_index_key(ex, project), refusal.detail, ex.policy.packages.cache_size)

    def _refused_index(self, ex: Exchange, project: str) -> Refusal | None:
        cache = self._gate.cache
        for key in (_index_key(ex, project), _index_key(ex, _ANY)) if _is_pip(ex) else ():
            if cache.age("scans", key) <= _PIP_MOVES_ON and (why := cache.note(key)):
                cache.drop("scans", key)
                detail = f"pip would take {project} from this mirror because another of its indexes was refused: {why}"
                return Refusal(Violation.OFF_MIRROR, detail, ex.policy.packages.lines["mirrors"])
        return None

    async def _respond(self, ex: Exchange, route: MirrorRoute, record: dict[str, Any]) -> Reply:
        try:
            try:
                answer = await self._answer(ex, route, record)
            finally:
                ex.fields["package"] = record or None
        except MirrorError as error:
            if not error.headers:
                raise
            ex.fields["error"] = str(error)
            reply = error_reply(error.status, str(error), tool=ex.tool, call_id=ex.identity.call_id, record_id=ex.id)
            reply.headers += error.headers.items()
            return reply
        except OSError as error:
            if error.errno not in _NO_ROOM:
                raise
            raise UpstreamFailure(
                f"the proxy cannot store this package to inspect it: {error.strerror}", 507
            ) from error
        if answer.read_ahead and not ex.finished:
            self._to_read_ahead[ex] = answer.read_ahead
        return Reply(answer.status, list(answer.headers.items()), answer.body)

    async def _answer(self, ex: Exchange, route: MirrorRoute, record: dict[str, Any]) -> PackageResponse:
        policy, body = ex.policy, ex.body if ex.method == "POST" else None
        asked = (route, ex.method, ex.target, _headers(ex), body, record, _skips_scripts(ex))
        while True:
            denied = partial(routing.denied_on_the_mirror, policy, ex.tool, ex.verb)
            hooks = (partial(_refuse, ex, policy), partial(_note, ex), denied)
            # A site's own code must see a request before the mirror hears of it.
            route_to = None if policy.checks or policy.addons else partial(_route_to, ex, policy)
            request = PackageRequest(policy.packages, not policy.audit, *asked, *hooks, ex.client.connected, route_to)
            try:
                answer = await _ANSWERS[route.ask.kind](self._gate, request)
            except Refused as refused:
                # The wait is outside this block, whose traceback would keep the artifact open.
                refusal = refused.refusal
            else:
                # A large artifact takes minutes to fetch, and must pass the policy that is in force when it leaves.
                if not record.get("inspected") or policy is self.services.policy:
                    return answer
                policy = self.services.policy
                continue
            await self._await_signature(ex, policy, refusal, record)
            policy = self.services.policy

    async def _await_signature(self, ex: Exchange, policy: Policy, refusal: Refusal, record: dict[str, Any]) -> None:
        """Raises the refusal, or returns when the package was held for a signature and is to be judged again."""
        rules = policy.packages
        if not (policy.ask and refusal.violation is Violation.UNSIGNED_SCRIPT and isinstance(rules.attestations, Path)):
            raise Refused(refusal)
        names = {name: record[name] for name in ("ecosystem", "name", "version", "filename")}
        subject = Subject(**names, sha256=record["digest"].removeprefix("sha256:"), sha512="")
        signature = await self._gate.attestations.approval(rules, subject)
        if signature is None or signature.state == "revoked" or subject.sha256 in rules.revoked:
            raise Refused(refusal)

        async def settled() -> str | None:
            now = await self._gate.attestations.approval(rules, subject)
            if policy is not self.services.policy or now is None or now.state == "revoked":
                return ""
            return f"key {now.signer}" if now.state == "signed" or "scripts" in now.waives else None

        ex.fields["package"] = record
        await self.services.component(Ask).package(ex, refusal, record, settled)


def _route_to(ex: Exchange, policy: Policy, target: Target) -> MirrorRoute | None:
    verdict = judge(policy, Attempt(ex.tool, target, "GET", ex.headers.pairs))
    return verdict.mirror if verdict.outcome(policy)[0] == "allow" else None


def _is_pip(ex: Exchange) -> bool:
    return ex.headers.get("user-agent").startswith("pip/")


def _index_key(ex: Exchange, project: str) -> str:
    return key_of("refused index", ex.identity.key or ex.tool, project)


def _skips_scripts(ex: Exchange) -> bool:
    """The credential was checked already, so it decodes."""
    if not (ex.policy.packages.skip_unsigned and ex.credential and skipping.client_can_skip(_headers(ex))):
        return False
    return base64.b64decode(ex.credential.split()[-1]).startswith(f"{SKIPPING_USER}:".encode())


def _refuse(ex: Exchange, policy: Policy, refusal: Refusal) -> None:
    """By the mode of `policy`, which may be newer than the exchange's own."""
    if policy.enforces(refusal):
        raise Refused(refusal)
    ex.would_block = ex.would_block or refusal


def _note(ex: Exchange, route: door.Route) -> None:
    if ex.finished:
        return  # A fetch outlives its client.
    if route.refusal and not route.policy.enforces(route.refusal):
        ex.would_block = ex.would_block or route.refusal
    # `dns learn` takes a record's answers for those of its host, so a replaced host must not get the mirror's.
    if route.proxy or route.host == ex.target.host:
        ex.note_route(route)


def _headers(ex: Exchange) -> dict[str, str]:
    return {name.lower(): value for name, value in ex.headers}
